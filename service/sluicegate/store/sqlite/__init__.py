"""The embedded store: one file, and any number of processes on one machine.

Between Python's statements, a writer would have to wait for the GIL. So the rules are temporary
triggers, and a commit is one statement, which runs without the GIL while the event loop goes on.
"""
