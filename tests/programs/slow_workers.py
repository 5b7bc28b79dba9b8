"""Run jobs on a private Ray whose second worker starts late or never, and print as JSON whether they completed."""

import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from search.backends.ray_session import create_scratch_directory, start_local_ray

TIMEOUT_SECONDS = 150


def report_pid(job):
    time.sleep(0.2)
    yield [os.getpid()]


class DelayedWorkerFactory:
    """Unpickling it takes `delay_seconds` in every worker process but the first."""

    def __init__(self, delay_seconds):
        self.delay_seconds, self.driver_pid = delay_seconds, os.getpid()
        self.marker_path = Path(f"first-worker-{delay_seconds}").resolve()

    def __setstate__(self, state):
        vars(self).update(state)
        if os.getpid() != self.driver_pid:
            try:
                self.marker_path.touch(exist_ok=False)
            except FileExistsError:
                time.sleep(self.delay_seconds)

    def __call__(self):
        return report_pid


class EndlessDispatcher:
    """Has more jobs until the first two have ended and `worker_count` workers have run one, or until the timeout."""

    def __init__(self, worker_count):
        self.expected_worker_count, self.worker_pids = worker_count, set()
        self.job_count, self.ended_jobs = 0, set()
        self.deadline, self.is_complete = time.monotonic() + TIMEOUT_SECONDS, False

    def start_next_job(self):
        if self.is_complete or time.monotonic() > self.deadline:
            return None
        self.job_count += 1
        return self.job_count

    def on_job_events(self, job, batch):
        self.worker_pids.update(batch)
        self.ended_jobs.add(job)
        has_all_workers = len(self.worker_pids) >= self.expected_worker_count
        self.is_complete |= has_all_workers and {1, 2} <= self.ended_jobs and time.monotonic() < self.deadline
        return True

    def on_job_error(self, job, cause, *, worker_lost=False):
        raise OSError(cause)


def run_scenario(delay_seconds, worker_count, scratch_directory):
    from search.execution import tune_adapter

    pytest.MonkeyPatch().setattr(tune_adapter, "WORKER_GRACE_SECONDS", 1)
    dispatcher, factory = EndlessDispatcher(worker_count), DelayedWorkerFactory(delay_seconds)
    tune_adapter.run_jobs(
        dispatcher, factory, {"CPU": 1}, lambda: 2, scratch_directory / str(delay_seconds), Path.cwd()
    )
    return dispatcher.is_complete


if __name__ == "__main__":
    with redirect_stdout(sys.stderr), create_scratch_directory(Path.cwd()) as scratch, start_local_ray(scratch, 2, 0):
        # The worker that never starts is last, since it may keep its CPU.
        results = {
            "late worker": run_scenario(4, 2, scratch),
            "worker that never starts": run_scenario(1000, 1, scratch),
        }
    print(json.dumps(results))
