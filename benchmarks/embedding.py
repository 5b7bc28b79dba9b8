"""Time from image files to vectors with `mdfe.embed`, `embed()` and onnxruntime, each in a new process."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import write_dataset
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.inference.model_file import save_model
from mdfe.recipe import Recipe
from tests.support.networks import build_calibrated_network

CLIENT_MODULE = "benchmarks.embedding_client"


def print_module_run_time(label: str, module: str, *arguments: object) -> None:
    started_at = time.perf_counter()
    stdout = subprocess.check_output([sys.executable, "-m", module, *map(str, arguments)], text=True)
    details = f", {stdout.strip()}" if module == CLIENT_MODULE else ""
    print(f"{label}: {time.perf_counter() - started_at:.2f} s{details}", flush=True)


def compare_embedding_methods(directory: Path, recipe: Recipe, image_counts: list[int]) -> None:
    model_path, onnx_path = directory / "model.safetensors", directory / "model.onnx"
    data = prepare_split(open_dataset(write_dataset(directory / "data", 8, 8), directory), "test", directory)
    save_model(model_path, build_calibrated_network(recipe), recipe, data)
    print_module_run_time("mdfe.export", "mdfe.export", model_path, "--onnx", onnx_path)
    source_paths = sorted((directory / "data").glob("*.jpg"))
    for image_count in image_counts:
        (image_directory := directory / str(image_count)).mkdir()
        for index in range(image_count):
            (image_directory / f"{index}.jpg").hardlink_to(source_paths[index % len(source_paths)])
        print(f"{image_count:,} images at {recipe.image_size} px, width {recipe.width}")
        print_module_run_time(
            "  mdfe.embed", "mdfe.embed", model_path, image_directory, "--to", directory / "vectors.npz"
        )
        print_module_run_time("  embed()", CLIENT_MODULE, model_path, image_directory)
        print_module_run_time(
            "  embed() in float32", CLIENT_MODULE, model_path, image_directory, "--precision", "float32"
        )
        print_module_run_time("  onnxruntime in float32", CLIENT_MODULE, onnx_path, image_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=float, default=0.25)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--images", type=int, nargs="+", default=[10, 10_000])
    arguments = parser.parse_args()
    recipe = Recipe(pretrained=False, width=arguments.width, image_size=arguments.size)
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_embedding_methods(Path(temporary_directory), recipe, arguments.images)
