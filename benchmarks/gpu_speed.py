"""Training rates on a GPU. The sides compile in parallel processes, and are then timed one at a time."""

import itertools
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.common import fail_on_fallback, measure_seconds
from benchmarks.training import ImplementationUnderTest
from mdfe.recipe import Recipe
from mdfe.training.session import TrainingSession

DEFAULT_SIDE = "ours, replayed, compiled"
SIDES = (
    "stock, mixed",
    "stock, tuned, compiled",
    "ours, eager",
    "ours, replayed",
    DEFAULT_SIDE,
    f"{DEFAULT_SIDE}, deterministic",
)
TRIAL_COUNTS = (1, 2, 4)

_implementation: ImplementationUnderTest  # One per worker process.


class ImplementationProcess:
    """Runs an `ImplementationUnderTest` in a separate process. Calls are asynchronous."""

    def __init__(self, pool: ProcessPoolExecutor, name: str, directory: Path, recipe: Recipe, device: str) -> None:
        self.pool = pool
        self.created = pool.submit(_create_process_implementation, name, directory, recipe, device)

    def call(self, function: Any, *arguments: object) -> Future[Any]:
        """Run `function(side, *arguments)`."""
        return self.pool.submit(_call_with_process_implementation, function, *arguments)


def _create_process_implementation(name: str, directory: Path, recipe: Recipe, device: str) -> None:
    global _implementation
    _implementation = ImplementationUnderTest(name, directory, recipe, device)


def _call_with_process_implementation(function: Any, *arguments: object) -> Any:
    return function(_implementation, *arguments)


@contextmanager
def start_implementation_processes(
    names: Sequence[str], directory: Path, recipe: Recipe, device: str
) -> Iterator[tuple[list[ImplementationProcess], list[float]]]:
    """Yield the warmed-up processes, and the seconds of each one's first epoch, which includes compiling."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in names]
        processes = [
            ImplementationProcess(pool, name, directory, recipe, device)
            for pool, name in zip(pools, names, strict=True)
        ]
        for process in processes:
            process.created.result()
            process.call(ImplementationUnderTest.run_cudnn_autotuning).result()
        first_epochs = [process.call(_time_epoch) for process in processes]
        yield processes, [future.result() for future in first_epochs]


def _time_epoch(side: ImplementationUnderTest) -> float:
    return measure_seconds(side.train_epoch)


def measure_throughput_by_implementation(
    names: Sequence[str], directory: Path, recipe: Recipe, device: str, process_limit: int
) -> dict[str, dict[str, float]]:
    results = {}
    for group in itertools.batched(names, process_limit):
        with start_implementation_processes(group, directory, recipe, device) as (processes, first_epochs):
            for name, process, first_epoch in zip(group, processes, first_epochs, strict=True):
                results[name] = {
                    "training_images_per_second": process.call(ImplementationUnderTest.measure_training_rate).result(),
                    "first_epoch_seconds": first_epoch,
                }
                if name in (*SIDES[:2], DEFAULT_SIDE):
                    results[name]["embedding_images_per_second"] = process.call(
                        ImplementationUnderTest.measure_embedding_rate
                    ).result()
    return results


def measure_gpu_sharing_throughput(
    name: str, directory: Path, recipe: Recipe, device: str, process_limit: int
) -> dict[str, Any]:
    """Return the total images per second by the number of concurrent trials, and the start-up times of later jobs."""
    trial_counts = [count for count in TRIAL_COUNTS if count <= process_limit]
    rates = {}
    with start_implementation_processes([name] * trial_counts[-1], directory, recipe, device) as (processes, _):
        for count in trial_counts:
            start_time = time.perf_counter()
            for future in [process.call(ImplementationUnderTest.train_epoch) for process in processes[:count]]:
                future.result()
            rates[count] = count * recipe.steps_per_epoch * recipe.batch_size / (time.perf_counter() - start_time)
        later_jobs = {"another seed": replace(recipe, seed=1), "another r": replace(recipe, r=recipe.r // 2)}
        start_seconds = {label: processes[0].call(_time_job_start, job).result() for label, job in later_jobs.items()}
    return {"images_per_second_by_trial_count": rates, "job_start_seconds": start_seconds}


def _time_job_start(side: ImplementationUnderTest, recipe: Recipe) -> float:
    """Return the seconds from the end of the previous job until the next one's first step can run."""
    assert isinstance(side.implementation, TrainingSession)
    start_time, device_data = time.perf_counter(), side.implementation.device_data
    del side.implementation
    side.implementation = TrainingSession(recipe, device_data, None)
    side.implementation.prepare_step(fail_on_fallback)
    device_data.upload_images_that_fit()
    return time.perf_counter() - start_time
