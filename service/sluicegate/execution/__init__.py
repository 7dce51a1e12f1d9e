"""One run of a handler: in a coroutine, a thread or a process. It knows no store.

If an asyncio task that a handler started calls `sys.exit()`, whoever awaits it gets the
`SystemExit` inside an exception group, and the event loop goes on. An exit from a plain loop
callback belongs to no task: `serve` and `work` log it, drain, and exit with status 1.
"""
