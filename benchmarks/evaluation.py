"""Time the track protocols, the error report, `--tracks` and the ONNX export, each as a whole command.

The small input is embedded by a real network. The large one has real files, but synthetic features replace the
network's: see `benchmarks.synthetic_command`. Without the embedding time, the report's ratio is an upper bound.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import write_dataset
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.resources import hide_progress
from mdfe.inference.model_evaluation import prepare_evaluation_split
from mdfe.inference.model_file import save_model
from mdfe.inference.protocol import EvaluationProtocol
from mdfe.io.locking import get_cache_directory
from mdfe.recipe import Recipe
from tests.support.networks import build_calibrated_network
from tests.support.synthetic_features import generate_clustered_features

CAMERA_COUNT = 20
TRACKS_PER_IDENTITY = 8
IMAGES_PER_TRACK = 5


def write_track_dataset(root: Path, source_paths: list[Path], identities: np.ndarray, query_count: int) -> None:
    """Write image `i` as `SPLIT/i.jpg`, a hard link to one of `source_paths`, and a manifest with tracks."""
    rows = [("path", "identity", "camera", "split", "track")]
    tracks = np.random.default_rng(1).integers(0, TRACKS_PER_IDENTITY, len(identities))
    for split in ("query", "gallery"):
        (root / split).mkdir(parents=True)
    for index, (identity, track) in enumerate(zip(identities.tolist(), tracks.tolist(), strict=True)):
        split = "query" if index < query_count else "gallery"
        (root / split / f"{index}.jpg").hardlink_to(source_paths[index % len(source_paths)])
        camera = (identity + track) % CAMERA_COUNT
        rows.append((f"{split}/{index}.jpg", f"v{identity}", f"c{camera:02}", split, f"t{identity}-{track}"))
    with (root / "manifest.csv").open("w") as file:
        csv.writer(file).writerows(rows)


def print_command_timings(commands: dict[str, list[object]], launcher: list[object], repeat_count: int) -> None:
    """Print each command's median. The repeats are interleaved, so that drift affects all commands equally."""
    durations: dict[str, list[float]] = {label: [] for label in commands}
    for _ in range(repeat_count):
        for label, arguments in commands.items():
            started_at = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", *map(str, launcher + arguments)], check=True, stdout=subprocess.DEVNULL
            )
            durations[label].append(time.perf_counter() - started_at)
    medians = {label: statistics.median(seconds) for label, seconds in durations.items()}
    for label, seconds in medians.items():
        ratio = f" ({seconds / medians['evaluate']:.2f}× evaluate)" if label.startswith("evaluate ") else ""
        print(f"  {label}: {seconds:.2f} s{ratio}", flush=True)


def list_commands(model: Path, root: Path) -> dict[str, list[object]]:
    output = root.parent / "output"
    evaluate: list[object] = ["mdfe.evaluate", model, "--data", root, "--output", output]
    track_options = ("image-to-track", "track-to-track", "track-to-track --track-matching nearest")
    return {
        "evaluate": evaluate,
        "evaluate --report": [*evaluate, "--report", output],
        "evaluate --report --compare (two models)": [*evaluate, "--report", output, "--compare", model],
        **{f"evaluate --protocol {option}": [*evaluate, "--protocol", *option.split()] for option in track_options},
        "embed --tracks": ["mdfe.embed", model, root / "gallery", "--tracks", "--to", output / "tracks.npz"],
        "retrieve --tracks": [
            *("mdfe.retrieve", model, "--query", root / "query", "--gallery", output / "tracks.npz"),
            *("--tracks", "--output", output),
        ],
    }


def run_benchmark(directory: Path, arguments: argparse.Namespace) -> None:
    recipe = Recipe(pretrained=False, width=arguments.width, image_size=arguments.size)
    source_root, model = write_dataset(directory / "source", 8, 400), directory / "model.safetensors"
    data = prepare_split(open_dataset(source_root, directory), "test", directory)
    save_model(model, build_calibrated_network(recipe), recipe, data)
    source_paths = [source_root / path for path in data.scored.paths]

    for name in arguments.inputs:
        query_count, gallery_count = getattr(arguments, name)
        identity_count = max(2, gallery_count // (TRACKS_PER_IDENTITY * IMAGES_PER_TRACK))
        features, identities = generate_clustered_features(
            query_count + gallery_count, arguments.features, identities=identity_count, noise=3
        )
        write_track_dataset(root := directory / name, source_paths, identities, query_count)
        cache_directory = get_cache_directory(directory / "output")
        dataset = open_dataset(root, cache_directory)  # Hash the files once, so that no timed command has to.
        prepare_evaluation_split(
            dataset, next(iter(dataset.tests)), EvaluationProtocol.NORMAL, cache_directory, hide_progress
        )
        commands = list_commands(model, root)
        if name == "small":
            print(
                f"{query_count:,} × {gallery_count:,} images, embedded at {recipe.image_size} px, width {recipe.width}"
            )
            for precision in ("float32", "float16"):
                commands[f"export --precision {precision}"] = [
                    *("mdfe.export", model, "--onnx", directory / "model.onnx", "--precision", precision)
                ]
            print_command_timings(commands, [], arguments.repeats)
        else:
            print(f"{query_count:,} × {gallery_count:,} images, {arguments.features:,} synthetic features")
            np.save(directory / "features.npy", features)
            print_command_timings(commands, ["benchmarks.synthetic_command", directory / "features.npy"], 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=("small", "large"), default=["small", "large"])
    parser.add_argument("--small", type=int, nargs=2, default=(40, 200), metavar=("QUERIES", "GALLERY"))
    parser.add_argument("--large", type=int, nargs=2, default=(12_000, 80_000), metavar=("QUERIES", "GALLERY"))
    parser.add_argument("--features", type=int, default=512, help="the width of the synthetic features")
    parser.add_argument("--width", type=float, default=0.25)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="for the small input")
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory), parser.parse_args())
