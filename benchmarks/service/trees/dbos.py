"""DBOS's side: `WORK ADDRESS COUNT CONNECTIONS`.

Children are started directly, with no queue to poll, and on SQLite the file is in WAL mode.
"""

import gc
import json
import os
import sys
import time

from dbos import DBOS

from ..checks import check


@DBOS.step()
def double(number):
    return 2 * number


@DBOS.workflow()
def child(number):
    return 2 * number


@DBOS.workflow()
def takes_steps(count):
    return sum(double(number) for number in range(count))


@DBOS.workflow()
def maps(count):
    children = [DBOS.start_workflow(child, number) for number in range(count)]
    return sum(each.get_result() for each in children)


def rate(workflow, count, tasks=1):
    began = time.perf_counter()
    handles = [DBOS.start_workflow(workflow, count) for _ in range(tasks)]
    results = [each.get_result() for each in handles]
    check(results == [count * (count - 1)] * tasks, "a result is wrong")
    return {"rate": count * tasks / (time.perf_counter() - began)}


WORK = {
    "steps": lambda count: rate(takes_steps, count),
    "steps_at_once": lambda count: rate(takes_steps, count // 100, 100),
    "map": lambda count: rate(maps, count),
}

if __name__ == "__main__":
    gc.set_threshold(20_000)
    work, address, count, connections = sys.argv[1:]
    DBOS(
        config={
            "name": "benchmark",
            "application_version": "1",
            "system_database_url": address if "://" in address else f"sqlite:///{address}",
            "sys_db_pool_size": int(connections),
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    rate(maps, 10)
    print(json.dumps(WORK[work](int(count))), flush=True)
    os._exit(0)  # Its threads take seconds to stop.
