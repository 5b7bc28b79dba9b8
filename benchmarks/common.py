"""Helpers of the benchmarks."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mdfe.device.resources import map_in_threads


def write_dataset(directory: Path, identities: int, test_images: int, per_identity: int = 8) -> Path:
    """Write JPEGs of about VeRi-776's size, with a manifest. They are random noise, for timing only."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = [(f"train{index // per_identity}", index % 4, "train") for index in range(identities * per_identity)]
    rows += [(f"test{index // 4}", index % 4, "gallery" if index % 4 else "query") for index in range(test_images)]

    def write_image(index: int) -> str:
        noise = Image.fromarray(np.random.default_rng(index).integers(0, 256, (24, 28, 3), np.uint8))
        noise.resize((240, 210), Image.Resampling.BICUBIC).save(directory / f"{index}.jpg", quality=90)
        return ",".join(map(str, (f"{index}.jpg", *rows[index])))

    lines = ["path,identity,camera,split", *map_in_threads(write_image, range(len(rows)))]
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def fail_on_fallback(message: str) -> None:
    """Pass as `warn` to `TrainingSession.train_epoch`, so that a fallback is never measured as the optimised step."""
    raise AssertionError(message)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call in a new process, so that neither side inherits the other's allocator settings or warm caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
