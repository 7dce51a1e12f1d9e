"""Worker processes, for the handlers that are declared with `process=True`.

A process is used again after its task returns, fails or waits, unless a wait left threads or
subprocesses running. Between tasks it restores context variables, `os.environ`, the working folder,
the umask, signal handlers and masks, alarms, a closed event loop and the standard streams. It is
replaced if a task changed its resource limits, priority, CPU affinity, user or `TZ`.
"""
