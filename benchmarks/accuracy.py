"""Whether the fast path reaches the baseline's accuracy: both sides over three seeds, from ImageNet weights."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import run_in_subprocess
from benchmarks.stock import StockTraining
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.inference.evaluation import evaluate_features
from mdfe.recipe import Recipe
from mdfe.training.loader import DeviceData
from mdfe.training.pretrained import fetch_weights
from mdfe.training.session import TrainingSession

RECIPE = Recipe(image_size=64, padding=3, epochs=8, warmup_epochs=1, milestones=(6,))
SEED_COUNT = 3


def train_and_measure_map(side: str, data_path: Path, cache_directory: Path, recipe: Recipe, epoch_count: int) -> float:
    split_data = prepare_split(read_dataset(data_path), "test", cache_directory)
    hardware, weights = detect_hardware(), fetch_weights(recipe)
    if side == "ours":
        session = TrainingSession(recipe, DeviceData(split_data, hardware, cache_directory), weights)
        for _ in range(epoch_count):
            session.train_epoch()
        return evaluation["scores"]["mAP"] if (evaluation := session.evaluate_model()) else np.nan
    stock = StockTraining(recipe, split_data, hardware.device, hardware.device == "cuda", weights.path)
    for _ in range(epoch_count):
        stock.train_epoch()
    return evaluate_features(stock.embed_test_images(), split_data.retrieval)["scores"]["mAP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data_path = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as cache_directory:
        for side in ("ours", "stock"):
            initial_map = run_in_subprocess(train_and_measure_map, side, data_path, Path(cache_directory), RECIPE, 0)
            trained_maps = [
                run_in_subprocess(
                    train_and_measure_map,
                    side,
                    data_path,
                    Path(cache_directory),
                    replace(RECIPE, seed=seed),
                    RECIPE.epochs,
                )
                for seed in range(SEED_COUNT)
            ]
            print(
                f"{side}: mAP {initial_map:.1f} untrained, "
                f"then {np.mean(trained_maps):.1f} ± {np.std(trained_maps, ddof=1):.1f} {np.round(trained_maps, 1)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
