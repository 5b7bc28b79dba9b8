"""Benchmark steps that call the inner API of the checkout on PYTHONPATH, which may be version 0.2.0.

This runs as a file, with `checkouts.TASK_ARGUMENTS`, so it imports nothing from its own checkout.
"""

import importlib
import importlib.util
import random
import sys
from collections.abc import Callable


def simulate_score(recipe: object, epoch: int) -> float:
    return 60 + random.Random(str(recipe)).gauss(0, 1)


def fill_store(*run_arguments: str) -> None:
    """Store simulated trainings for the arguments of `search.run`, through the real plan and worker."""
    if importlib.util.find_spec("tests.driving"):
        importlib.import_module("tests.driving").plan(*run_arguments, curve=simulate_score).drive()
    else:
        importlib.import_module("tests.support.driver").train_in_process(*run_arguments, curve=simulate_score)


def measure_scale(trial_count: str, epoch_count: str, epoch_seconds: str, gpu_count: str) -> None:
    scale = importlib.import_module("benchmarks.scale")
    sizes = int(trial_count), int(epoch_count), float(epoch_seconds)
    if hasattr(scale, "GPUS"):
        vars(scale)["GPUS"] = int(gpu_count)
        print(scale.measure(*sizes))
    else:
        print(scale.measure_driver(*sizes, int(gpu_count)))


if __name__ == "__main__":
    tasks: dict[str, Callable[..., None]] = {"fill_store": fill_store, "measure_scale": measure_scale}
    tasks[sys.argv[1]](*sys.argv[2:])
