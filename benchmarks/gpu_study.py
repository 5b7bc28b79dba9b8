"""A small study through `search.run`, with the GPU's utilisation sampled by nvidia-smi."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from mdfe.training.acceleration import COMPILE_VARIABLE

SAMPLE_MILLISECONDS = 100
BUSY_PERCENT = 80  # The first and the last sample above this delimit the training.
SPACE = {
    "base": {"pretrained": False, "epochs": 3, "warmup_epochs": 1, "milestones": [], "steps_per_epoch": 1000},
    "vary": {"lr": [1e-4, 2e-4, 3.5e-4]},
    "seeds": 1,
    "split": "test",
}


def measure_study_gpu_utilization(directory: Path) -> dict[str, float]:
    """Train three trials of the paper's network, compiled as a full-length training would be."""
    (space_path := directory / "study.yaml").write_text(json.dumps(SPACE))
    command = [sys.executable, "-m", "search.run", space_path, "--json", "--gpus-per-trial=1"]
    command += ["--data", directory / "data", "--output", directory / "runs"]
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    environment = os.environ | {COMPILE_VARIABLE: "1", "MDFE_CACHE": str(directory), "CUDA_VISIBLE_DEVICES": gpu}
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    start_time = time.perf_counter()
    with subprocess.Popen([*query, f"--loop-ms={SAMPLE_MILLISECONDS}"], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            document = json.loads(subprocess.check_output(command, env=environment))  # type: ignore[arg-type]
        finally:
            sampler.terminate()
        utilization = np.array(sampler.communicate()[0].split(), dtype=float)
    busy_indices = np.flatnonzero(utilization > BUSY_PERCENT)
    return {
        "seconds": time.perf_counter() - start_time,
        "epochs_trained": document["epochs_trained"],
        "seconds_before_training": busy_indices[0] * SAMPLE_MILLISECONDS / 1000,
        "busy_percent_of_command": utilization.mean(),
        "busy_percent_from_first_to_last_step": utilization[busy_indices[0] : busy_indices[-1] + 1].mean(),
    }
