"""Runs the commands as subprocesses, and reads their output."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
DOC_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def require_programs(*programs, root=False):
    """Skip where a program is missing, except in CI, which must run everything."""
    missing = [name for name in programs if not shutil.which(name)] + ["root"] * (root and os.geteuid() != 0)
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {', '.join(missing)}")


def start_command(module, *arguments, prefix=(), env=None, **options):
    command = [*map(str, prefix), sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def wait_for_exit(process, expected_exit_code=0, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == expected_exit_code, f"{stdout}\n{stderr}"
    assert "Traceback (most" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, expected_exit_code, stdout, stderr)


def run_command(module, *arguments, code=0, **options):
    return wait_for_exit(start_command(module, *arguments, **options), code)


def run_shell(script):
    """Run commands as the manual prints them. `python` is this interpreter, with this checkout on its path."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", script], env=environment, check=True)


def run_json_command(module, *arguments, **options):
    return json.loads(run_command(module, "--json", *arguments, **options).stdout)


def wait_until(condition, timeout_seconds=360, max_interval=0.3):
    """Poll until `condition` returns a true value. An expensive `condition` is polled less often, to save CPU time."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        started_at = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(min(0.02 + 4 * (time.monotonic() - started_at), max_interval))


def filter_running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name).resolve()


def extract_code_blocks(language, pages=DOC_PAGES):
    return [text for page in pages for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)]


def get_trial_scores(document):
    return {
        (trial["row"], trial["seed"]): (trial["mAP"], trial["mPSO"], trial["Rank1"]) for trial in document["trials"]
    }


def list_mlflow_runs(workspace="runs", uri=None):
    from reports.tracking.client import TrackingClient, fetch_all_pages

    client = TrackingClient(Path(workspace), uri).client
    return fetch_all_pages(client.search_runs, [experiment.experiment_id for experiment in client.search_experiments()])
