"""The node: who owns each task at each moment. It knows no HTTP."""
