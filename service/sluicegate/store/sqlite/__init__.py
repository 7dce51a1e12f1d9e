"""The embedded store: one file, and any number of processes on one machine."""
