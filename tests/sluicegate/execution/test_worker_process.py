import multiprocessing

from sluicegate import Context
from sluicegate.execution.processes import worker as worker_process
from sluicegate.execution.processes.messages import Started, StopFlag


def test_a_message_to_a_service_that_has_died_is_dropped_quietly():
    service_end, worker_end = multiprocessing.Pipe()
    service_end.close()
    with worker_end:
        worker = worker_process._Worker(worker_end, StopFlag())
        worker._job, worker._context = 1, Context("x", "kind", 1, None, lambda: None)
        assert worker.send(Started()) is False
