import json
from pathlib import Path

import pytest
import torch

from tests.support.commands import ROOT, run_command, write_file

HIDDEN_PACKAGES = (
    "ray",
    "mlflow",
    "optuna",
    "rich",
    "pydantic",
    "ruamel",
    "pyarrow",
    "huggingface_hub",
    "timm",
    "psutil",
)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.slow
def test_the_gpu_benchmark_passes_with_the_trainers_dependencies_alone():
    site_path = write_file("bare/sitecustomize.py", f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN_PACKAGES}))")
    stdout = run_command(
        "benchmarks.gpu", "--device", "cpu", "--small", env={"PYTHONPATH": f"{site_path.parent}:{ROOT}"}
    ).stdout
    results = json.loads(Path("gpu-benchmark.json").read_text())
    assert "ok      float32 resumes" in stdout
    assert results["failed"] == []
    assert results["speed"]["ours, eager"]["training_images_per_second"] > 0
    assert results["sharing"]["32 px"]["job_start_seconds"].keys() == {"another seed", "another r"}


@pytest.mark.slow
@requires_cuda
def test_the_checks_pass_on_a_gpu():
    assert "ok      every built-in part replays" in run_command("benchmarks.gpu", "--only", "checks").stdout
