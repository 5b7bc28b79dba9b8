"""Train one model on all training identities and score it on the test split. Running it again resumes."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from mdfe.cli import command_line


def run_train_command(arguments: argparse.Namespace) -> command_line.CommandResult:
    import numpy as np

    from mdfe.cli.console import print_message, track_progress
    from mdfe.cli.formatting import describe_duplicate_images, describe_unmatched_queries
    from mdfe.datasets.demo import apply_demo_overlay
    from mdfe.datasets.loading import open_dataset
    from mdfe.datasets.split_data import prepare_split
    from mdfe.datasets.splits import describe_missing_cameras
    from mdfe.errors import CudaContextError, prefix_errors
    from mdfe.io.locking import get_cache_directory
    from mdfe.io.recipe_file import parse_settings, read_recipe
    from mdfe.recipe import Recipe
    from mdfe.training.sampler import describe_epoch_coverage

    values, provenance = read_recipe(arguments.recipe) if arguments.recipe else ({}, {})
    settings, data_path = parse_settings(arguments.set), command_line.resolve_data_path(arguments.data)
    with prefix_errors(f"{arguments.recipe or '--set'}: "):
        recipe = Recipe(**(values | settings if data_path else apply_demo_overlay(values, settings)))
    if not data_path:
        print_message("No --data: this is the demo, a tiny network on generated vehicles.")
    elif provenance.get("demo"):
        print_message("This recipe was chosen on the demo, which says nothing about real data.")
    cache_directory = get_cache_directory(arguments.output or Path("runs"))
    split_data = prepare_split(
        open_dataset(data_path, cache_directory), "test", cache_directory, track_progress, require_test=False
    )
    coverage_notes = describe_epoch_coverage(np.bincount(split_data.labels), [recipe]) if data_path else []
    for note in [*split_data.dataset.notes, *coverage_notes]:
        print_message(note)

    from mdfe.training.checkpoint_store import resolve_store_location
    from mdfe.training.final import FinalTrainingPaths, train_final_model
    from mdfe.training.session import DivergenceError

    try:
        paths = FinalTrainingPaths(
            cache_directory, arguments.output, resolve_store_location(Path("runs"), arguments.storage)
        )
        record = train_final_model(recipe, split_data, paths, provenance, arguments.keep_results, arguments.device)
    except CudaContextError as error:
        print_message(f"{error}.")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {error.variable: "0"})
    except DivergenceError as error:
        print_message(f"Training diverged: {error}. Try a lower lr.")
        return {"status": "diverged", "mAP": None, "Rank1": None, "mPSO": None, "model": None}, False
    if record["mAP"] is None:
        print_message(f"{record['dataset']} has no labelled test images, so there is no test score.")
    else:
        scores = ", ".join(f"{metric} {record[metric]:.2f}" for metric in ("mAP", "mPSO", "Rank1"))
        print_message(f"{record['dataset']}: {scores}" + ", re-ranked" * recipe.rerank)
    for note in describe_missing_cameras(split_data.dataset):
        print_message(note)
    if split_data.duplicate_count:
        print_message(describe_duplicate_images(split_data.duplicate_count))
    if record["unmatched"]:
        print_message(describe_unmatched_queries(record["unmatched"]))
    print_message(f"Model: {record['model']}")
    print_message(f"Next: python -m search.record {shlex.quote(str(Path(record['model']).parent))}")
    return {key: value for key, value in record.items() if key not in ("format", "history")}, True


if __name__ == "__main__":
    parser = command_line.create_parser("mdfe.train", __doc__)
    parser.add_argument(
        "recipe",
        nargs="?",
        type=command_line.parse_path,
        metavar="RECIPE",
        help="a YAML file (default: the paper's recipe)",
    )
    command_line.add_data_option(parser)
    command_line.add_set_option(parser)
    parser.add_argument(
        "--output",
        type=command_line.parse_path,
        metavar="DIR",
        help="the output directory (default: one in runs/final/)",
    )
    parser.add_argument(
        "--storage", metavar="URI", help="a search's store, whose checkpoints are reused (default: runs/store)"
    )
    parser.add_argument(
        "--keep-results", action="store_true", help="declare that your edit of the code changes no weight"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="the training device (default: a GPU if there is one)"
    )
    command_line.run_command(parser, run_train_command)
