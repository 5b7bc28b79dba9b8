"""The wall time of the commands that list, load, compare and delete studies, with 20 and with 2,000 trials."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import measure_seconds

ROOT = Path(__file__).resolve().parents[1]
LOADED_ATTRIBUTES = ("trials", "curves", "to_optuna")


def measure_python_process_seconds(*arguments: object, repeat_count: int) -> float:
    """Return the median wall time of a new Python process."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(ROOT)}
    return measure_seconds(
        lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL), repeat_count
    )


def create_workspace(workspace: Path, trial_count: int, epoch_count: int) -> None:
    """Record the study `large`, and `small`, which shares its reference. Mock trainings write the real store."""
    from search.execution.recorder import StudyRecorder
    from tests.support.driver import MockTrainingSession, plan_run

    MockTrainingSession.measure_inference_cost = lambda session: {"flops": 16000 // session.recipe.r}
    base = f"base: {{epochs: {epoch_count}}}\nseeds: 4\n"
    vary = {"lr": np.geomspace(1e-4, 1e-3, max(1, trial_count // 20)).tolist(), "r": [1, 2, 4, 8, 16]}
    for name, text in (("large", f"{base}vary: {vary}"), ("small", base)):
        (space_path := Path(f"{name}.yaml")).write_text(text)
        run = plan_run(
            space_path, "--output", workspace, curve=lambda recipe, _: random.Random(str(recipe)).gauss(60, 1)
        )
        run.run_jobs()
        StudyRecorder(run.controller.store, [run.study], workspace, None).finish()


def print_timings(trial_count: int, epoch_count: int, repeat_count: int) -> None:
    create_workspace(workspace := Path(f"trials-{trial_count}").resolve(), trial_count, epoch_count)
    output_option = f"--output={workspace}"
    commands = {
        "search.list": ("-m", "search.list", output_option),
        "search.status": ("-m", "search.status", "large", output_option),
        **{f"load_study, {name}": ("-m", "benchmarks.load_study", workspace, name) for name in LOADED_ATTRIBUTES},
        "reports A B": ("-m", "reports", "large", "small", output_option),
        "search.export --max-flops": ("-m", "search.export", "large", "--max-flops=1e12", output_option),
        "search.clean --study --dry-run": ("-m", "search.clean", "--study=large", "--dry-run", output_option),
    }
    for label, arguments in commands.items():
        seconds = measure_python_process_seconds(*arguments, repeat_count=repeat_count)
        print(f"{trial_count:,} trials, {label}: {seconds:.2f} s", flush=True)
    # Deleting the small study rebuilds optuna.log with the large one.
    for name in ("small", "large"):
        seconds = measure_python_process_seconds("-m", "search.clean", f"--study={name}", output_option, repeat_count=1)
        print(f"{trial_count:,} trials, search.clean --study {name}: {seconds:.2f} s", flush=True)
    shutil.rmtree(workspace)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[20, 2000])
    parser.add_argument("--epochs", type=int, default=90, help="of each trial")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for count in options.trials:
            print_timings(count, options.epochs, options.repeats)
