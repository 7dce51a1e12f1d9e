"""The store for several machines. `schema` and `staging` work without psycopg.

Behind an open snapshot, two things slow down until it closes. A claim steps over the kind's tasks
that have run since, when it passes from one priority to another or from an old task to a new one.
And a task with thousands of steps or signals pays for each earlier one. `rules/_epochs.sql` says
why nothing else does.

A statement that a node gives up on is cancelled, so a lost synchronous replica leaves no session
behind. Time in which the node's own event loop was blocked does not count as the database's
silence. Of several hosts in an address, each has 2 s to answer, within 4 s in all. A submit takes
the store's lock once fewer than 512 places of `capacity` are free: see `rules/_submits.sql`.
"""
