"""The store's rules, written a second time in plain Python, and a check of both stores against it.

`state` is what the model remembers, `rules` has a method for each command, and `reads` has one for
each query. `workload` makes up commits, and `check` gives each to the model and to a real store.

To add a command, give `Rules` a method of its name and `Workload` a way to make it.
"""
