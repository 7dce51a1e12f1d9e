"""Worker processes, for the handlers that are declared with `process=True`."""
