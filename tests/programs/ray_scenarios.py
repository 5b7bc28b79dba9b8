"""Runs several job patterns on one private Ray, and prints which worker processes served each, as JSON."""

import json
import os
import re
import threading
import time
from pathlib import Path

from mdfe.errors import CudaContextError
from search.backends.ray_session import create_scratch_directory, start_local_ray
from search.execution.events import JobRequeued

CPU_COUNT = 6


class Dispatcher:
    """Records the process id that each job reports."""

    def __init__(self):
        self.job_count, self.pids = 0, []

    def start_next_job(self):
        if not self.has_job():
            return None
        self.job_count += 1
        return self.job_count

    def on_job_events(self, job, events):
        self.pids += events
        return True


class ThreeJobDispatcher(Dispatcher):
    def has_job(self):
        return self.job_count < 3


class ThreeBatchDispatcher(Dispatcher):
    """Three batches of three jobs. A batch starts only after all jobs of the previous one have ended."""

    def has_job(self):
        return self.job_count < 9 and len(self.pids) >= 3 * (self.job_count // 3)


class UntilTwoWorkersDispatcher(Dispatcher):
    def has_job(self):
        return len(set(self.pids)) < 2 and self.job_count < 400


class RequeueReasonParsingDispatcher(Dispatcher):
    """One job, which is dispatched again after it is requeued with the failed worker's process id as the reason."""

    def has_job(self):
        return self.job_count == len(self.pids) < 2

    def on_job_events(self, job, events):
        (event,) = events
        return super().on_job_events(
            job, [int(re.search(r"\d+", event.reason)[0]) if isinstance(event, JobRequeued) else event]
        )


def run_job_that_breaks_cuda(job):
    if os.environ.get("MDFE_CUDA_GRAPH") != "0":
        raise CudaContextError("MDFE_CUDA_GRAPH", f"a failed capture in process {os.getpid()}")
    yield [os.getpid()]


def run_short_job(job):
    time.sleep(0.1)
    yield [os.getpid()]


def run_job_with_batch_barrier(job, directory=Path.cwd()):  # noqa: B008 (the driver's directory, not the worker's)
    batch = (job - 1) // 3
    (directory / f"started-{batch}-{job}").touch()
    while len(list(directory.glob(f"started-{batch}-*"))) < 3:
        time.sleep(0.02)
    yield [os.getpid()]


def run_scenario(dispatcher, run_job, worker_capacity, get_slots, scratch):
    from search.execution.tune_adapter import run_jobs

    request, directory = {"CPU": CPU_COUNT // worker_capacity}, scratch / type(dispatcher).__name__
    run_jobs(dispatcher, lambda: run_job, request, get_slots, directory, Path.cwd())
    return dispatcher.pids


def free_references_through_gc(references):
    """Frees object references from cycles, as the recorder's thread does with Tune's, but throughout the shutdown."""
    while references:
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(2000)]


if __name__ == "__main__":
    with create_scratch_directory(Path.cwd()) as scratch, start_local_ray(scratch, CPU_COUNT, 0):
        import ray

        growing = UntilTwoWorkersDispatcher()
        pids = {
            "one slot": run_scenario(ThreeJobDispatcher(), run_short_job, 1, lambda: 1, scratch),
            "batches": run_scenario(ThreeBatchDispatcher(), run_job_with_batch_barrier, 3, lambda: 3, scratch),
            "late slot": run_scenario(growing, run_short_job, 2, lambda: 1 + bool(growing.pids), scratch),
            "broken context": run_scenario(
                RequeueReasonParsingDispatcher(), run_job_that_breaks_cuda, 1, lambda: 1, scratch
            ),
        }
        references = [ray.put(number) for number in range(10_000)]
        threading.Thread(target=free_references_through_gc, args=[references], daemon=True).start()
    print(json.dumps(pids))
