import multiprocessing

from sluicegate import Context
from sluicegate.execution import worker_process


def test_a_report_to_a_service_that_has_died_ends_the_reporting_quietly():
    service_end, worker_end = multiprocessing.Pipe()
    service_end.close()
    with worker_end:
        worker = worker_process._Worker(worker_end, cancelled_job=None)
        worker._context = Context("x", "kind", 1, None, lambda: worker._reported.put(None))
        worker._context.progress(0.5)
        worker._forward_reports()
    assert worker._context._take_progress() is None  # it did try to send it
