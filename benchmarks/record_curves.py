"""Record learning curves on the demo, for `benchmarks.replay`.

The tasks are a grid of step schedules, random draws from `joint.yaml`, and a grid of widths and learning rates.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mdfe.datasets.demo import apply_demo_overlay
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.keys import compute_recipe_key
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.lr_schedule import compute_learning_rates, get_evaluation_epochs
from mdfe.training.session import DivergenceError, TrainingSession
from search.schedulers.bayesian.candidates import Candidate, get_rung_epochs
from search.schedulers.bayesian.search_space_transform import SearchSpaceTransform
from search.space.builtin_spaces import find_spaces
from search.space.parameters import decode_parameters, list_parameters
from search.space.schema import load_space

CURVES_DIRECTORY = Path(__file__).parent / "curves"
SCHEDULE_GRID: dict[str, list[Any]] = {
    "lr": [3.5e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1],
    "weight_decay": [5e-4, 1e-2],
    "beta": [5e-4, 2e-2],
    "milestones": [(10, 50), (20, 50), (30, 60), (40, 70)],
}
WIDTH_GRID: dict[str, list[Any]] = {
    "width": [channels / 64 for channels in (4, 5, 6, 7, 8, 10, 12, 16)],
    "lr": [float(f"{rate:.2g}") for rate in np.geomspace(1e-4, 1e-1, 10)],
}
JOINT_RUN_COUNT = 120


def iterate_grid(grid: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def sample_joint_space() -> list[dict[str, Any]]:
    vary = load_space(find_spaces("joint")[0]).vary
    transform = SearchSpaceTransform(list_parameters(vary))
    points = np.random.default_rng(0).random((JOINT_RUN_COUNT, transform.dimension_count)).tolist()
    return [decode_parameters(vary, transform.decode_point(point)) for point in points]


def train_and_record_curve(recipe: Recipe, cache_directory: Path) -> tuple[dict[str, Any], TrainingSession]:
    """Return the run's schedule and scores, in the format of `benchmarks.curve_tasks`, and the ended session."""
    data = prepare_split(open_dataset(None, cache_directory), "validation", cache_directory)
    session, scores = TrainingSession(recipe, DeviceData(data, detect_hardware("cpu"), cache_directory, 1), None), {}
    rung_epochs = get_rung_epochs(Candidate(0, (), recipe.epochs, recipe.decay_epochs, recipe.warmup_epochs))
    scored_epochs = {*get_evaluation_epochs(recipe), *rung_epochs}
    try:
        while session.epoch < recipe.epochs:
            session.train_epoch()
            if session.epoch in scored_epochs and (evaluation := session.evaluate_model()):
                scores[session.epoch] = round(evaluation["scores"]["mAP"], 2)
    except DivergenceError:
        scores[session.epoch] = 0
    schedule = {"planned": recipe.epochs, "decays": recipe.decay_epochs, "warmup": recipe.warmup_epochs}
    return schedule | {"scores": scores}, session


def record_schedule_run(changes: dict[str, Any], cache_directory: Path) -> dict[str, Any]:
    """Train with the paper's schedule at half its length."""
    recipe = Recipe(**apply_demo_overlay({}, changes))
    recipe = replace(recipe, epochs=45, warmup_epochs=5, milestones=tuple(epoch // 2 for epoch in recipe.milestones))
    settings = {key: value for key, value in changes.items() if key not in ("milestones", "placement")}
    settings |= {"blocks": len(recipe.placement), "first decay": recipe.decay_epochs[0]}
    settings |= {"second decay": recipe.decay_epochs[1]} if "placement" in changes else {}
    return {
        "settings": settings,
        **train_and_record_curve(recipe, cache_directory)[0],
        "family": hash_values(compute_recipe_key(recipe))[:8],
        "rates": [float(f"{rate:.4g}") for rate in compute_learning_rates(recipe)],
    }


def record_width_run(changes: dict[str, Any], cache_directory: Path) -> dict[str, Any]:
    recipe = Recipe(**apply_demo_overlay({}, changes), epochs=30, warmup_epochs=3, milestones=(16, 24))
    curve, session = train_and_record_curve(recipe, cache_directory)
    return {"settings": changes, **curve, "cost": session.measure_inference_cost()["flops"]}


def main() -> None:
    tasks = {
        "demo-steps": (record_schedule_run, iterate_grid(SCHEDULE_GRID)),
        "demo-joint": (record_schedule_run, iter(sample_joint_space())),
        "pareto/demo-width": (record_width_run, iterate_grid(WIDTH_GRID)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tasks, default=list(tasks))
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as cache_directory, ProcessPoolExecutor() as executor:
        open_dataset(None, Path(cache_directory))
        for name in names:
            runs = executor.map(*tasks[name], itertools.repeat(Path(cache_directory)))
            lines = [json.dumps(run, separators=(",", ":")) + "\n" for run in runs]
            (CURVES_DIRECTORY / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
