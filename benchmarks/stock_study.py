"""A list of recipes on the stock stack: the baseline's training under Ray Tune with MLflowLoggerCallback."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from mdfe.device.resources import count_usable_cores
from mdfe.recipe import Recipe
from search.backends.ray_session import create_scratch_directory, start_local_ray


def train_trial(config: dict[str, Any], data: Path, output_directory: Path, device: str) -> None:
    import torch
    from ray import tune

    from benchmarks.stock import StockTraining
    from mdfe.datasets.loading import read_dataset
    from mdfe.datasets.split_data import prepare_split
    from mdfe.inference.evaluation import evaluate_features

    recipe, split_data = Recipe(**config["recipe"]), prepare_split(read_dataset(data), "test", output_directory)
    training = StockTraining(recipe, split_data, device, mixed=device == "cuda")
    for epoch in range(1, recipe.epochs + 1):
        started_at = time.time()
        result = {"loss": training.train_epoch()}
        if epoch % 5 == 0 or epoch == recipe.epochs:
            result |= evaluate_features(training.embed_test_images(), split_data.retrieval)["scores"]
        with (output_directory / "epochs.txt").open("a") as log:
            log.write(f"{started_at} {time.time()}\n")
        if epoch == recipe.epochs:  # Only the final model is kept, which is less than ours writes.
            torch.save(training.network.state_dict(), "model.pt")
        tune.report(result)


def main(recipes_path: Path, data: Path, output_directory: Path) -> None:
    import torch

    import reports  # noqa: F401 (keeps MLflow from reporting usage)

    gpu_count = torch.cuda.device_count()
    output_directory.mkdir()
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])
    if not gpu_count:
        os.environ["STOCK_WORKERS"] = "0"  # A trial per core, which is the baseline's fastest set-up on a CPU.
    # Ray is started like ours, so that it stays on loopback. Tune's default settings are then restored.
    with (
        create_scratch_directory(output_directory) as scratch,
        start_local_ray(scratch, count_usable_cores(), gpu_count),
    ):
        for name in [name for name in os.environ if name.startswith("TUNE_")]:
            del os.environ[name]
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        trainable = tune.with_parameters(
            train_trial, data=data, output_directory=output_directory, device="cuda" if gpu_count else "cpu"
        )
        mlflow = MLflowLoggerCallback(f"sqlite:///{output_directory}/mlflow.db", experiment_name="stock")
        results = tune.Tuner(
            tune.with_resources(
                trainable, {"gpu": 1, "cpu": count_usable_cores() // gpu_count} if gpu_count else {"cpu": 1}
            ),
            param_space={"recipe": tune.grid_search(json.loads(recipes_path.read_text()))},
            tune_config=tune.TuneConfig(reuse_actors=os.environ.get("STOCK_REUSE", "1") == "1"),
            run_config=tune.RunConfig(storage_path=str(output_directory), callbacks=[mlflow], verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
