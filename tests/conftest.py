import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import reports  # noqa: F401 (switches MLflow's telemetry off before any test imports MLflow)
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# Test processes share the cores, and OpenMP's and OpenBLAS's idle threads would spin. Results do not depend on these.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# At Ray's default niceness of 15, other tests would starve its workers and timeouts would expire.
os.environ.setdefault("RAY_worker_niceness", "0")
# The hub's client passes this timeout to epoll, which overflows above 24 days, so an inherited value is not used.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

# pytest-xdist distributes files in collection order. With the longest first, its workers finish together.
LONGEST_FILES = (
    "integration/test_run.py",
    "integration/test_cluster.py",
    "test_releases.py",
    "benchmarks/test_gpu_benchmark.py",
    "test_project.py",
    "search/backends/test_slurm.py",
    "mdfe/inference/test_onnx_export.py",
    "integration/test_parts_manual.py",
    "search/execution/test_tune_adapter.py",
    "search/backends/test_ray_session.py",
)


def pytest_collection_modifyitems(items):
    ranks = {f"tests/{name}": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One image cache for all tests, and none of the developer's own settings."""
    for name in ("MDFE_DATA", "MDFE_COMPILE", "MDFE_CUDA_GRAPH", "RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(name, None)
    directory = tmp_path_factory.mktemp("cache")
    os.environ["MDFE_CACHE"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def demo(cache):
    return prepare_split(open_dataset(None, cache), "validation", cache)


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command with --json in this process, which saves its imports. Returns the JSON document and stderr."""
    monkeypatch.setattr("mdfe.cli.command_line.install_interrupt_handlers", lambda: None)

    def run_in_process(module, *arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [module, "--json", *map(str, arguments)])
        for name in (module, f"{module}.__main__"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_module(module, run_name="__main__")
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == code, stderr
        return json.loads(stdout or "null"), stderr

    return run_in_process


@pytest.fixture(scope="session")
def empty_mlflow_workspace(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so tests copy this."""
    from reports.tracking.client import TrackingClient

    return TrackingClient(tmp_path_factory.mktemp("mlflow"), None, create=True).workspace


@pytest.fixture
def tracking(empty_mlflow_workspace):
    """A client of the database in the workspace `runs`."""
    from reports.tracking.client import TrackingClient

    shutil.copytree(empty_mlflow_workspace, "runs", dirs_exist_ok=True)
    return TrackingClient(Path("runs"), None)


@pytest.fixture
def stub_rendering(monkeypatch):
    """For tests of where a report is written: drawing its figures would take most of their time."""

    def render_report(analysis, get_curve, stamp):
        page = f"{len(analysis.study.rows)} rows, complete: {analysis.study.complete}"
        return {"index.html": page.encode(), f"{analysis.study.objective}.png": b""}

    monkeypatch.setattr("reports.storage.report_files.render_report", render_report)
