"""The shipped sbatch script under real Slurm, and the requeue logic with a mock of scontrol."""

import contextlib
import json
import re
import time
from pathlib import Path

import psutil
import pytest

from mdfe.cli.signals import StopRequest
from search.backends.slurm import MAX_REQUEUES, run_slurm_job
from tests.support.commands import (
    ROOT,
    filter_running,
    get_trial_scores,
    require_programs,
    run_command,
    wait_until,
    write_file,
)
from tests.support.slurm_cluster import start_slurm

SPACE = "name: forks\nbase: {epochs: 40, milestones: [20]}\nvary: {milestones: [[20], [30]]}\nseeds: 2\n"


def find_descendants(*title_prefixes):
    matches = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if Path("".join(process.cmdline()[:1])).name.startswith(title_prefixes):
                matches.append(process)
    return matches


def read_job_log(job_id):
    path = Path(f"{job_id}.txt")
    return path.read_text() if path.exists() else ""


def wait_unless_job_fails(job_id, condition):
    wait_until(lambda: condition() or re.search("^(error:|Traceback)", read_job_log(job_id), re.M), 240)
    assert condition(), read_job_log(job_id)


def wait_for_job_result(run_on_login_node, job_id):
    command = f"scontrol show job {job_id}"
    wait_until(lambda: re.search("JobState=(COMPLETED|FAILED|TIMEOUT)", run_on_login_node(command)), 300)
    assert "JobState=COMPLETED" in run_on_login_node(command), read_job_log(job_id)
    return json.loads(Path(f"{job_id}.json").read_text())


def test_the_script_is_printed_and_its_command_requires_a_slurm_job():
    assert run_command("search.slurm").stdout.startswith("#!/bin/bash\n")
    assert "sbatch" in run_command("search.slurm", "--job", "nla", code=2).stderr


@pytest.mark.slow
@require_programs("unshare", "nsenter", "ip", "slurmctld", "slurmd", "sbatch", "munged", root=True)
def test_a_job_is_requeued_at_its_time_limit_and_equals_an_uninterrupted_job_on_the_same_node():
    write_file("forks.yaml", SPACE)
    write_file("search.sbatch", run_command("search.slurm").stdout)
    sbatch = "sbatch --parsable --gres=none --cpus-per-task=1 --mem=8G --time=30 --signal=B:USR1@300"
    sbatch += " --output=%j.json --error=%j.txt"
    script = "search.sbatch forks.yaml --gpus-per-trial 0 --json"
    with start_slurm() as shell:
        reference_id = shell(f"RAY_ADDRESS=127.0.0.1:9 {sbatch} {script} --output uninterrupted")
        job_id = shell(f"{sbatch} --nodes=2 {script}")
        wait_unless_job_fails(job_id, lambda: list(Path("runs/store").glob("checkpoints/*")))
        assert "2 trials at a time" in read_job_log(job_id)

        # Slurm checks time limits every 30 s. The workers are suspended, so that their trials are still running then.
        shell(f"scontrol update job={job_id} TimeLimit=5")
        suspended_workers = set()
        while "Stopping once" not in read_job_log(job_id):
            assert "JobState=RUNNING" in shell(f"scontrol show job {job_id}"), read_job_log(job_id)
            for worker in set(find_descendants("ray::ResourceTrainable", "ray::_Inner")) - suspended_workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.suspend()
                suspended_workers.add(worker)
            time.sleep(0.3)
        shell(f"scontrol update job={job_id} TimeLimit=30")
        for worker in suspended_workers:
            with contextlib.suppress(psutil.NoSuchProcess):  # Tune kills workers that it started in advance.
                worker.resume()
        wait_unless_job_fails(job_id, lambda: "Requeueing" in read_job_log(job_id))
        assert list(Path("runs/store").glob("checkpoints/*.resume"))

        expected, requeued = wait_for_job_result(shell, reference_id), wait_for_job_result(shell, job_id)
        assert "1 trial at a time" in read_job_log(reference_id)
        assert "Restarts=1" in shell(f"scontrol show job {job_id}")
        assert get_trial_scores(requeued) == get_trial_scores(expected)
        assert 0 < requeued["epochs_trained"] < expected["epochs_trained"]
        wait_until(lambda: not filter_running(find_descendants("raylet", "gcs_server", "ray::")), 15)


@pytest.mark.parametrize(
    ("search_command", "restart_count", "expected_exit_code", "is_requeued"),
    [
        ("trap '' USR1; kill -USR1 $PPID; exec sleep 60", 0, 130, True),
        ("kill -USR1 $PPID; exec sleep 60", MAX_REQUEUES, 130, False),
        ("kill -TERM $PPID; exec sleep 60", 0, 130, False),
        ("trap '' USR1; kill -USR1 $PPID", 0, 0, False),
        ("exit 2", 0, 2, False),
    ],
    ids=["epoch exceeds the limit", "too many requeues", "cancelled", "finished before the limit", "invalid input"],
)
def test_only_a_job_stopped_by_its_time_limit_is_requeued(
    monkeypatch, tmp_path, search_command, restart_count, expected_exit_code, is_requeued
):
    variables = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "one", "SLURM_JOB_NODELIST": "one"}
    for name, value in (variables | {"SLURM_RESTART_COUNT": str(restart_count), "MDFE_CACHE": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(ROOT / "tests" / "programs"), prepend=":")
    with StopRequest():  # Restores this process's signal handlers.
        assert run_slurm_job(["sh", "-c", search_command], tmp_path) == expected_exit_code
    assert [path.read_text() for path in tmp_path.glob("request.txt")] == ["requeue 7\n"] * is_requeued
