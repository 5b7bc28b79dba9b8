"""Run one job on a private Ray, once for each worker behaviour in the arguments, and print the outcomes as JSON."""

import functools
import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from search.backends.ray_session import create_scratch_directory, start_local_ray

TIMEOUT_SECONDS = 120


class OneJobDispatcher:
    """Retries the job after every failure."""

    def __init__(self):
        self.events, self.is_running = [], False
        self.deadline = time.monotonic() + TIMEOUT_SECONDS

    def count_slots(self):
        if time.monotonic() > self.deadline:
            raise OSError("the test timed out")
        return 1

    def start_next_job(self):
        if self.events or self.is_running:
            return None
        self.is_running = True
        return "job"

    def on_job_events(self, job, events):
        self.events += events
        return True

    def on_job_error(self, job, cause, *, worker_lost=False):
        self.is_running = False


def report_environment(job):
    yield [os.environ.get("FROM_ENV_FILE"), os.environ.get("CUDA_VISIBLE_DEVICES")]


def start_worker(behaviour):
    if behaviour == "raise":
        raise ImportError("No module named 'example'")
    if behaviour == "crash":
        print("Illegal instruction in libexample.so", file=sys.stderr, flush=True)
        os._exit(4)
    return report_environment


def run_job_with_worker_behaviour(behaviour, scratch):
    from search.execution.tune_adapter import run_jobs

    dispatcher, starter = OneJobDispatcher(), functools.partial(start_worker, behaviour)
    try:
        run_jobs(dispatcher, starter, {"GPU": 1}, dispatcher.count_slots, scratch, Path.cwd())
    except OSError as error:
        return str(error)
    return dispatcher.events


if __name__ == "__main__":
    # Ray prints its own messages until it has shut down.
    with redirect_stdout(sys.stderr), create_scratch_directory(Path.cwd()) as scratch, start_local_ray(scratch, 1, 1):
        outcomes = {behaviour: run_job_with_worker_behaviour(behaviour, scratch) for behaviour in sys.argv[1:]}
    print(json.dumps(outcomes))
