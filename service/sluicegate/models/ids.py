"""Ids for tasks and nodes that were given none."""

import os
import time


def new_id() -> str:
    # The time comes first so that new ids land together in the store's index.
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"
