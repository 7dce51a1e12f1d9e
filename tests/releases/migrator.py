"""Runs `sluicegate migrate`, and kills itself as a step begins: ADDRESS STEP."""

import logging
import signal
import sys

from sluicegate.cli import main

address, step = sys.argv[1:]


def interrupt(record):
    if f"step {step} of" in record.getMessage():
        signal.raise_signal(signal.SIGKILL)
    return True


logging.getLogger("sluicegate").addFilter(interrupt)
main(["migrate", "--store", address])
