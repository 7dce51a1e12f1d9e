"""A module for each peer. In its own processes it runs `producer`, `fill` and `work`; the harness
calls `queued` and `has_finished`.

`TUNING` has the settings that no documentation settles; the `tuning` section tries others.
`BACKLOG_PER_SECOND` only sizes the drain, so that every contender's takes about as long.
"""
