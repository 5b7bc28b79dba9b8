"""The first thing to run on a GPU: CUDA checks, training throughput against two baselines, and a small study.

Except for the study, it runs from a checkout with only torch, torchvision, safetensors, Pillow, numpy and
filelock. Its images take 4 GB in $TMPDIR.
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import run_in_subprocess, write_dataset
from benchmarks.gpu_checks import GpuChecks
from benchmarks.gpu_speed import (
    DEFAULT_SIDE,
    SIDES,
    measure_gpu_sharing_throughput,
    measure_throughput_by_implementation,
)
from benchmarks.gpu_study import measure_study_gpu_utilization
from mdfe.device.detection import detect_hardware, get_device_name
from mdfe.errors import InputError
from mdfe.recipe import Recipe

SECTIONS = ("checks", "speed", "sharing", "study")
BYTES_PER_PROCESS = 10 * 2**30  # Of GPU memory, for the paper's network and the resident images.


def run_checks(device: str) -> dict[str, str]:
    """Return each check's measurement, or raise after all have run."""
    results, failed_names = {}, []
    with tempfile.TemporaryDirectory() as directory:
        for name, check in GpuChecks(device, Path(directory)).list_checks():
            start_time = time.monotonic()
            try:
                results[name] = check()
                print(f"ok      {name} ({time.monotonic() - start_time:.0f} s)", flush=True)
            except Exception:  # Run the remaining checks too: GPU time is paid for.
                print(f"FAILED  {name}\n{traceback.format_exc(limit=-6)}", flush=True)
                failed_names.append(name)
    assert not failed_names, f"failed checks: {failed_names}"
    return results


def get_max_processes_per_gpu() -> int:
    return max(1, torch.cuda.mem_get_info()[1] // BYTES_PER_PROCESS)


def build_benchmark_sections(device: str, directory: Path) -> dict[str, Callable[[], Any]]:
    """On a CPU the sizes are tiny and nothing is compiled: that only tests this script."""
    if device == "cuda":
        write_dataset(directory / "data", 576, 4096, 16)
        recipe, sizes = Recipe(pretrained=False, steps_per_epoch=250), (256, 128)
        sides, shared_side, process_limit = list(SIDES), DEFAULT_SIDE, run_in_subprocess(get_max_processes_per_gpu)
    else:
        write_dataset(directory / "data", 4, 8)
        recipe = Recipe(pretrained=False, image_size=32, padding=2, batch_size=8, steps_per_epoch=1)
        sizes, sides, shared_side, process_limit = (32,), ["stock, float32", "ours, eager"], "ours", 1  # type: ignore[assignment]
    return {
        "checks": lambda: run_in_subprocess(run_checks, device),
        "speed": lambda: measure_throughput_by_implementation(sides, directory, recipe, device, process_limit),
        "sharing": lambda: {
            f"{size} px": measure_gpu_sharing_throughput(
                shared_side, directory, replace(recipe, image_size=size), device, process_limit
            )
            for size in sizes
        },
        "study": lambda: measure_study_gpu_utilization(directory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="with --device cpu: a toy size, only to test this script")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="the sections to run (all)")
    parser.add_argument("--output", type=Path, default=Path("gpu-benchmark.json"), help="the JSON file (%(default)s)")
    arguments, start_time = parser.parse_args(), time.monotonic()
    if (arguments.device == "cpu") != arguments.small:
        parser.error("--device cpu and --small require each other; python -m benchmarks.training times a CPU")
    try:
        hardware = run_in_subprocess(detect_hardware, arguments.device)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    results: dict[str, Any] = {
        "device": run_in_subprocess(get_device_name, hardware.device),
        "precision": hardware.precision,
    }
    results |= {"torch": torch.__version__, "failed": [], "seconds": {}}
    print(f"{results['device']}, {hardware.precision}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        sections = build_benchmark_sections(hardware.device, Path(directory))
        for name in arguments.only or (SECTIONS[:-1] if arguments.small else SECTIONS):
            section_start_time = time.monotonic()
            try:
                results[name] = sections[name]()
                print(f"{name}: {json.dumps(results[name], indent=1)}", flush=True)
            except Exception:
                print(f"FAILED  {name}\n{traceback.format_exc(limit=-6)}", flush=True)
                results["failed"].append(name)
            results["seconds"] |= {name: time.monotonic() - section_start_time, "total": time.monotonic() - start_time}
            arguments.output.write_text(json.dumps(results, indent=1))
    print(f"{len(results['failed'])} sections failed; {time.monotonic() - start_time:.0f} s; wrote {arguments.output}")
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()
