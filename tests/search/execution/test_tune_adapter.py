"""How long Tune's worker processes live, on a real Ray."""

import json

import pytest

from tests.support.commands import run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker_pids(tmp_path_factory):
    """By scenario, the process id of the worker that ran each job."""
    return json.loads(run_command("tests.programs.ray_scenarios", cwd=tmp_path_factory.mktemp("scenarios")).stdout)


def test_garbage_collection_in_another_thread_does_not_abort_the_shutdown(worker_pids):
    # The program prints its result after the shutdown.
    assert list(worker_pids) == ["one slot", "batches", "late slot", "broken context"]


def test_a_job_that_breaks_the_cuda_context_continues_in_a_new_process_without_the_graph(worker_pids):
    assert len(set(worker_pids["broken context"])) == 2


def test_one_worker_process_runs_consecutive_jobs(worker_pids):
    assert (len(worker_pids["one slot"]), len(set(worker_pids["one slot"]))) == (3, 1)


def test_workers_that_are_idle_together_are_kept(worker_pids):
    assert (len(worker_pids["batches"]), len(set(worker_pids["batches"]))) == (9, 3)


def test_a_second_worker_starts_while_the_first_runs_short_jobs(worker_pids):
    assert len(set(worker_pids["late slot"])) == 2


def test_a_worker_that_exceeds_the_grace_period_still_joins_and_blocks_no_job():
    completed_in_time = json.loads(run_command("tests.programs.slow_workers").stdout)
    assert completed_in_time == {"late worker": True, "worker that never starts": True}
