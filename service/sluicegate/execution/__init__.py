"""One run of a handler: in a coroutine, a thread or a process. It knows no store."""
