"""Workers start under `uv run`, and workers that cannot start end the run with their error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from search.execution import worker_process
from search.execution.worker_process import MAX_START_FAILURES, WorkerStartupMonitor
from tests.support.commands import ROOT, run_command, write_file

PROGRAM = "tests.programs.run_one_job"
RAYLET_TIMEOUT = "[2027-01-01 00:00:00,000 E 1 1] (raylet) worker_pool.cc:660: The process is still alive, probably..."


@pytest.mark.slow
def test_under_uv_run_a_worker_starts_or_ends_the_run_with_its_error(tmp_path):
    write_file("project/pyproject.toml", '[project]\nname = "study"\nversion = "0"\nrequires-python = ">=3.12"\n')
    write_file(".env", "FROM_ENV_FILE=value\nCUDA_VISIBLE_DEVICES=MIG-a\n")
    uv_run = [find_uv_bin(), "run", "--offline", "--no-sync", "--env-file", ".env", "--project", tmp_path / "project"]
    environment = {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_PYTHON": sys.executable, "UV_CACHE_DIR": "uv-cache"}
    outcomes = json.loads(run_command(PROGRAM, "raise", "crash", "start", prefix=uv_run, env=environment).stdout)
    assert outcomes == {
        "raise": "a worker failed at start: ImportError: No module named 'example'",
        "crash": "3 workers died at start:\n  Illegal instruction in libexample.so",
        "start": ["value", "MIG-a"],
    }


@pytest.mark.slow
def test_a_worker_process_that_exits_before_it_connects_ends_the_run_with_its_output():
    python_path = os.pathsep.join(map(str, [ROOT, ROOT / "tests/programs/failing_site"]))
    outcome = json.loads(run_command(PROGRAM, "start", env={"PYTHONPATH": python_path}).stdout)["start"]
    assert outcome.endswith("before they connect to Ray:\n  libexample.so: cannot open shared object file")


@pytest.mark.parametrize(("has_worker_started", "error_log"), [(True, "Killed"), (False, f"warning\n{RAYLET_TIMEOUT}")])
def test_a_failure_that_may_be_transient_ends_the_run_only_if_it_repeats(monkeypatch, has_worker_started, error_log):
    monkeypatch.setattr(worker_process, "POLL_SECONDS", 0)
    write_file("raylet.err", error_log)
    monitor = WorkerStartupMonitor(Path())
    if has_worker_started:
        monitor.on_worker_started()

    def log_exited_process(*, has_connected):
        with subprocess.Popen(["true"]) as process, Path("raylet.out").open("a") as log:
            log.write(f"Started worker process with pid {process.pid} worker_id=a\n")
        if has_connected:
            write_file(f"python-core-worker-a_{process.pid}.log", "")
        monitor.check_for_exits_before_connection()

    for has_connected in [*[False] * (MAX_START_FAILURES - 1), True, *[False] * (MAX_START_FAILURES - 1)]:
        log_exited_process(has_connected=has_connected)
    with pytest.raises(OSError, match="exit before they connect"):
        log_exited_process(has_connected=False)
