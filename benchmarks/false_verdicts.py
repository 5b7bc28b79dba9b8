"""False verdicts on real trainings: one demo recipe with many seeds, assigned at random to tables of equal rows."""

import argparse
import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.error_rates import has_significant_effect, has_significant_row
from benchmarks.simulated_tables import SimulatedScores
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.session import TrainingSession
from reports.schema import DEFAULT_MAX_SEEDS

TABLE_COUNT = 2000


@functools.cache
def load_demo_data(cache: Path) -> DeviceData:
    return DeviceData(
        prepare_split(open_dataset(None, cache), "validation", cache), detect_hardware(), cache, thread_count=1
    )


def train_and_score(cache: Path, seed: int) -> dict[str, list[float]]:
    training = TrainingSession(recipe := Recipe(**apply_demo_overlay({}, {"seed": seed})), load_demo_data(cache), None)
    for _ in range(recipe.epochs):
        training.train_epoch()
    if (evaluation := training.evaluate_model()) is None:
        raise SystemExit(f"seed {seed} diverged")
    return evaluation["identities"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40, choices=range(30, 1001), metavar="N", help="at least 30")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        load_demo_data(Path(directory))  # Generates the demo once, before the workers read it.
        with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(functools.partial(train_and_score, Path(directory)), range(arguments.seeds)))
    score_sums, query_counts = np.array([result["mAP"] for result in results]), np.array(results[0]["queries"])
    scores = score_sums.sum(1) / query_counts.sum()
    print(f"{len(scores)} seeds on {len(query_counts)} identities: mAP {scores.mean():.2f} ± {scores.std(ddof=1):.2f}")
    random = np.random.default_rng(0)

    def sample_tables(row_count: int, seed_count: int) -> list[SimulatedScores]:
        assignments = (random.choice(len(scores), (row_count, seed_count), replace=False) for _ in range(TABLE_COUNT))
        return [SimulatedScores(score_sums[indices], query_counts) for indices in assignments]

    print(f"The fraction of {TABLE_COUNT} tables with a false verdict:")
    for row_count, seed_count in (2, 3), (5, 3), (10, 3), (5, 5):
        tables = [sample.to_score_table(seed_count) for sample in sample_tables(row_count, seed_count)]
        rate = np.mean([has_significant_row(table) for table in tables])
        margin = np.median([table.compare_with_control(0).margin for table in tables])
        print(f"{row_count} rows, {seed_count} seeds: {rate:.1%}, median interval ±{margin:.2f}")
    rate = np.mean([has_significant_effect(sample.to_score_table(3)) for sample in sample_tables(10, 3)])
    print(f"effects of a 3 × 3 grid, 3 seeds: {rate:.1%}")
    for row_count in 2, len(scores) // DEFAULT_MAX_SEEDS:
        errors = [
            any(map(has_significant_row, sample.simulate_interim_analyses(DEFAULT_MAX_SEEDS)))
            for sample in sample_tables(row_count, DEFAULT_MAX_SEEDS)
        ]
        print(f"{row_count} rows, at any round of seeds: auto: {np.mean(errors):.1%}")


if __name__ == "__main__":
    main()
