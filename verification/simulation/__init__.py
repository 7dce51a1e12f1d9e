"""Real nodes and the real SQLite rules, in one thread, on a virtual clock and under seeded faults.

A seed makes one short `world`. Each `process` in it has a `Service` on an event loop of its own,
and `loop` decides whose turn comes next. `store` puts them all on one database, and `seams` gives
them the world's clock, chance and ids. `callers` and `handlers` use every feature, while
`faults` strike.

`checker` holds each commit to the model, and what callers and handlers see to the model's state.
`features` counts what was reached, `history` tells what happened, and `postgres` sends a world's
commits to the other store.
"""
