"""A seeded fault campaign on real processes. Run it with `python -m verification.campaign`.

`clients` ask and `faults` strike while the handlers in `app` write a `ledger`. `checker` then
compares that ledger with every answer in the `history`.
"""
