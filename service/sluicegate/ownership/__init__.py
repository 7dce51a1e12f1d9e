"""Who owns each task at each moment. Private, but for `BoundedTaskQueue`. Knows no HTTP."""
