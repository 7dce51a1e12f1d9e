"""Runs `sluicegate migrate`, and sends itself a signal as a step begins: ADDRESS STEP SIGNAL."""

import logging
import signal
import sys

from sluicegate.cli import main

address, step, signal_name = sys.argv[1:]


def interrupt(record):
    if f"step {step} of" in record.getMessage():
        print(f"{signal_name} at {record.getMessage()}", flush=True)
        logging.getLogger("sluicegate").filters.clear()
        signal.raise_signal(signal.Signals[signal_name])
    return True


logging.getLogger("sluicegate").addFilter(interrupt)
main(["migrate", "--store", address])
