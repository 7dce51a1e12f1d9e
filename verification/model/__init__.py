"""The store's rules, written a second time in plain Python, and a check of both stores against it.

`state` is what the model remembers. `rules` has a method for each command, with those of trees in
`journals` and `trees`, and those of quotas in `quotas`. `reads` and `tree_reads` have one for each
query. `workload` makes up commits, and `check` gives each to the model and to a real store.
`tree_workload` and `tree_check` do the same for trees, and also hold the real store's tables to
`invariants`. `bugs` has wrong models, which the checks must tell from a store.

To add a command, give `Rules` a method of its name and a workload a way to make it.
"""
