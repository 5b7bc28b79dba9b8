"""Whole studies from the command line, ours compared with stock Ray Tune's, with cold caches.

`tables` is the paper's Tables 3 to 8 and `steps` is twelve schedules. Both train the full ResNet-50 from random weights
on small images. `--shrink N` divides every epoch count and milestone by N, which keeps the fraction of shared epochs.
`overhead` runs one-epoch trials, to time the start and the cost per trial.
"""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.checkouts import THIS_CHECKOUT, add_baseline_option, run_python
from benchmarks.common import write_dataset
from mdfe.device.resources import count_usable_cores
from mdfe.recipe import Recipe
from search.space.builtin_spaces import find_spaces
from search.space.designs import expand_design
from search.space.schema import load_space

SPACE_NAMES = {"tables": [f"table{number}" for number in range(3, 9)], "steps": ["steps"]}

type SpaceRecipes = list[list[dict[str, Any]]]  # The recipes of each space.


@dataclass(frozen=True)
class Timeline:
    """The Unix times of a study's start, end and epochs."""

    started_at: float
    ended_at: float
    epoch_spans: list[tuple[float, float]]  # Sorted by start.


def list_recipes(study: str, shrink_factor: int, overrides: dict[str, Any]) -> SpaceRecipes:
    if study == "overhead":
        return [[Recipe(**overrides, epochs=1, lr=1e-4 * (1 + index)).to_dict() for index in range(16)]]
    return [
        [
            row.recipe.to_dict()
            | overrides
            | {key: getattr(row.recipe, key) // shrink_factor for key in ("epochs", "warmup_epochs")}
            | {"milestones": [epoch // shrink_factor for epoch in row.recipe.milestones]}
            for row in expand_design(load_space(find_spaces(name)[0]), False)
        ]
        for name in SPACE_NAMES[study]
    ]


def run_our_study(checkout: Path, directory: Path, data: Path, spaces: SpaceRecipes) -> Timeline:
    defaults = Recipe().to_dict()  # Left out, since a baseline checkout may not know every key.
    for space_index, recipes in enumerate(spaces):
        rows = {
            f"row {index}": {key: value for key, value in recipe.items() if value != defaults.get(key)}
            for index, recipe in enumerate(recipes)
        }
        space = {"rows": rows, "reference": "row 0", "split": "test"}
        (directory / f"{space_index}.yaml").write_text(json.dumps(space))
    started_at = time.time()
    run_python(checkout, directory, "-m", "search.run", *sorted(directory.glob("*.yaml")), "--data", data)
    ended_at = time.time()
    results = (json.loads(path.read_text()) for path in directory.glob("runs/store/results/*.json"))
    spans = {(epoch["time"] - epoch["seconds"], epoch["time"]) for result in results for epoch in result["history"]}
    return Timeline(started_at, ended_at, sorted(spans))


def run_stock_study(directory: Path, data: Path, spaces: SpaceRecipes) -> Timeline:
    recipes_path, output_directory = directory / "recipes.json", directory / "stock"
    recipes_path.write_text(json.dumps([recipe for recipes in spaces for recipe in recipes]))
    started_at = time.time()
    run_python(THIS_CHECKOUT, directory, "-m", "benchmarks.stock_study", recipes_path, data, output_directory)
    ended_at = time.time()
    lines = map(str.split, (output_directory / "epochs.txt").read_text().splitlines())
    return Timeline(started_at, ended_at, sorted((float(start), float(end)) for start, end in lines))


def describe_timeline(timeline: Timeline, slot_count: int) -> str:
    spans = timeline.epoch_spans
    first_start, last_end = spans[0][0], max(end for _, end in spans)
    training_seconds = sum(end - start for start, end in spans)
    other_seconds = slot_count * (last_end - first_start) - training_seconds
    return (
        f"{timeline.ended_at - timeline.started_at:.0f} s for {len(spans)} epochs; "
        f"first step after {first_start - timeline.started_at:.1f} s; per epoch {training_seconds / len(spans):.2f} s "
        f"of training and scoring, and {other_seconds / len(spans):.2f} s of other slot time; "
        f"{timeline.ended_at - last_end:.1f} s after the last epoch"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=[*SPACE_NAMES, "overhead"])
    parser.add_argument("--shrink", type=int, choices=(1, 2, 5, 10), default=1)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2, help="steps per epoch")
    parser.add_argument("--slots", type=int, default=count_usable_cores(), help="concurrent trials, for the slot time")
    add_baseline_option(parser)
    arguments = parser.parse_args()
    overrides = {"pretrained": False, "image_size": arguments.size, "padding": 2, "steps_per_epoch": arguments.steps}
    spaces = list_recipes(arguments.study, arguments.shrink, overrides)
    sides: dict[str, Callable[[Path, Path, SpaceRecipes], Timeline]] = {"stock": run_stock_study}
    for side, checkout in (("ours", THIS_CHECKOUT), ("baseline", arguments.baseline)):
        if checkout:
            sides[side] = functools.partial(run_our_study, checkout)
    total_seconds = {}
    for side, run_side in sides.items():
        with tempfile.TemporaryDirectory() as directory:
            timeline = run_side(Path(directory), write_dataset(Path(directory, "data"), 40, 32), spaces)
        total_seconds[side] = timeline.ended_at - timeline.started_at
        speedup = f"; {total_seconds['stock'] / total_seconds[side]:.2f}× as fast as stock" * (side != "stock")
        print(f"{side}: {describe_timeline(timeline, arguments.slots)}{speedup}", flush=True)


if __name__ == "__main__":
    main()
