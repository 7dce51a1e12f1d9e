"""Durable calls: what a handler records, and how a replay is answered. It knows no store.

A durable call stores its outcome as a *record* in the task's *journal*. A *run* is one call of the
handler, so an attempt that waits and wakes has several. Each runs from the top, and a recorded call
returns what it did before, which is a *replay*. A failed attempt makes the records that failed it
*void*, so that a retry does them again. `calls.py` is the handler's side, and `replay.py` the
node's.
"""
