"""The standard streams of a process that may end without Python's own shutdown."""

import sys
from contextlib import suppress


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # It may be closed, broken or None.
            stream.flush()
