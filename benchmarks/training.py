"""Images per second in training and in embedding, ours and the baselines', on the GPU if there is one.

It runs from a checkout with only torch, torchvision, safetensors, Pillow, numpy and filelock.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.common import fail_on_fallback, measure_seconds, run_in_subprocess, write_dataset
from benchmarks.stock import StockTraining
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware, get_device_name
from mdfe.inference.embedder import Embedder
from mdfe.recipe import Recipe
from mdfe.training.acceleration import COMPILE_VARIABLE, GRAPH_VARIABLE, warm_up_step
from mdfe.training.loader import DeviceData
from mdfe.training.session import TrainingSession

REPEAT_COUNT = 2
SIDES = (
    "ours",
    "ours, eager",
    "ours, compiled",
    "stock, float32",
    "stock, mixed",
    "stock, tuned",
    "stock, tuned, compiled",
)


class ImplementationUnderTest:
    """Our trainer or a stock baseline. It changes process-wide settings, so run each in a separate process."""

    def __init__(self, name: str, directory: Path, recipe: Recipe, device: str | None = None) -> None:
        self.recipe, self.hardware = recipe, detect_hardware(device)
        self.data = prepare_split(read_dataset(directory / "data"), "test", directory)
        self.implementation: TrainingSession | StockTraining
        if "deterministic" in name:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if name.startswith("ours"):
            os.environ[COMPILE_VARIABLE] = str(int("compiled" in name))
            os.environ[GRAPH_VARIABLE] = str(int("eager" not in name))
            self.implementation = TrainingSession(recipe, DeviceData(self.data, self.hardware, directory), None)
        else:
            tuning = {"tuned": "tuned" in name, "compiled": "compiled" in name}
            self.implementation = StockTraining(
                recipe, self.data, self.hardware.device, "float32" not in name, None, **tuning
            )

    def run_cudnn_autotuning(self) -> None:
        """Run uncompiled steps, in which cuDNN times its algorithms. Nothing else should use the GPU meanwhile."""
        if isinstance(self.implementation, TrainingSession):
            warm_up_step(self.implementation.trainer, 1)
        else:
            self.implementation.run_cudnn_autotuning()

    def train_epoch(self) -> None:
        if isinstance(self.implementation, TrainingSession):
            self.implementation.train_epoch(fail_on_fallback)
        else:
            self.implementation.train_epoch()

    def embed_files(self) -> None:
        if isinstance(self.implementation, TrainingSession):
            trainer, images = self.implementation.trainer, self.data.scored
            # The features of an untrained network are collapsed, so the embedder would fall back to float32.
            embedder = Embedder(trainer.network, self.recipe, trainer.precision, force_precision=True)
            embedder.embed([images.root / path for path in images.paths])
        else:
            self.implementation.embed_test_images()

    def measure_training_rate(self) -> float:
        """Return images per second."""
        return self.recipe.steps_per_epoch * self.recipe.batch_size / measure_seconds(self.train_epoch, REPEAT_COUNT)

    def measure_embedding_rate(self) -> float:
        """Return images per second, starting from the files on all sides."""
        self.embed_files()
        return len(self.data.scored.paths) / measure_seconds(
            self.embed_files, REPEAT_COUNT if self.hardware.device == "cuda" else 1
        )


def measure_implementation_throughput(
    name: str, directory: Path, recipe: Recipe, device: str | None = None
) -> dict[str, float]:
    side = ImplementationUnderTest(name, directory, recipe, device)
    return {
        "first epoch": measure_seconds(side.train_epoch),
        "training": side.measure_training_rate(),
        "embedding": side.measure_embedding_rate(),
    }


def measure_release_throughput(checkout: Path, directory: Path, recipe: Recipe) -> dict[str, float]:
    (release_directory := directory / "release").mkdir()
    (release_directory / "data").symlink_to(directory / "data")
    values = {key: getattr(recipe, key) for key in ("pretrained", "image_size", "batch_size", "steps_per_epoch")}
    command = [
        sys.executable,
        "-B",
        "-P",
        str(Path(__file__).with_name("measure_checkout.py")),
        json.dumps([str(release_directory), REPEAT_COUNT, values]),
    ]
    output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
    return json.loads(output.splitlines()[-1])


def print_throughput_comparison(
    sides: list[str], directory: Path, recipe: Recipe, device: str, release: Path | None = None
) -> None:
    """Measure each side in its own process, and print its ratio to the first."""
    baseline: dict[str, float] = {}
    for side in [sides[0], *["release"] * bool(release), *sides[1:]]:
        if release and side == "release":
            result = measure_release_throughput(release.resolve(), directory, recipe)
        else:
            result = run_in_subprocess(measure_implementation_throughput, side, directory, recipe, device)
        baseline = baseline or result
        rates = (
            f"{phase} {result[phase]:.1f}/s ({sides[0]}: {baseline[phase] / result[phase]:.2f}×)"
            for phase in ("training", "embedding")
        )
        print(
            f"{recipe.image_size} px, {side}: {', '.join(rates)}; first epoch {result['first epoch']:.1f} s", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", help="default: 256, and on a CPU also 64")
    parser.add_argument("--batch-size", type=int, default=Recipe().batch_size)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="ours and the tuned baseline")
    parser.add_argument("--sides", nargs="+", choices=SIDES, metavar="SIDE", help=f"of: {'; '.join(SIDES)}")
    parser.add_argument("--release", type=Path, metavar="DIR", help="time this other checkout too")
    arguments = parser.parse_args()
    has_gpu = (hardware := run_in_subprocess(detect_hardware)).device == "cuda"
    print(f"{run_in_subprocess(get_device_name, hardware.device)}, {hardware.precision}")
    compiled = ", compiled" * (has_gpu if arguments.compile is None else arguments.compile)
    sides = arguments.sides or [f"ours{compiled}", "stock, mixed", f"stock, tuned{compiled}"]
    for size in arguments.sizes or ([256] if has_gpu else [256, 64]):
        scale = min(4, max(1, 256 // size))
        step_count = 200 if has_gpu else scale
        recipe = Recipe(pretrained=False, image_size=size, batch_size=arguments.batch_size, steps_per_epoch=step_count)
        with tempfile.TemporaryDirectory() as name:
            write_dataset(Path(name, "data"), 576 if has_gpu else 72, 4096 if has_gpu else 64 * scale)
            print_throughput_comparison(sides, Path(name), recipe, hardware.device, arguments.release)


if __name__ == "__main__":
    main()
