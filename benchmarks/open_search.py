"""A real search on the demo: ours and Ray Tune with Optuna and ASHA, with equal wall-clock time.

Both sides use our trainer, start from the paper's recipe, evaluate every fifth epoch and use all cores, so only the
search differs. Ours also writes checkpoints and the MLflow record; the stock side writes neither.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from mdfe.device.resources import count_usable_cores

EPOCHS, WARMUP = 60, 5
RANGES = {"lr": (1e-4, 1e-1), "weight_decay": (1e-5, 1e-2), "beta": (5e-5, 5e-2), "gamma": (0.25, 4)}
DECAYS = ((6, 26), (30, 54))
REFERENCE = {"lr": 3.5e-4, "weight_decay": 5e-4, "beta": 5e-4, "gamma": 1.0, "first": 7, "second": 33}

Completions = list[tuple[float, float]]  # Seconds from the command, and the final score.


def run_module_and_get_start_time(directory: Path, *arguments: object) -> float:
    start_time = time.time()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    process = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=directory, env=environment, capture_output=True
    )
    if process.returncode:
        sys.exit((process.stdout + process.stderr).decode())
    return start_time


def run_our_search(directory: Path, seed: int, training_count: int) -> Completions:
    from search.storage.result_store import ResultStore

    vary: dict[str, Any] = {key: {"low": low, "high": high, "log": True} for key, (low, high) in RANGES.items()}
    vary["milestones"] = [{"low": low, "high": high} for low, high in DECAYS]
    base = {"epochs": EPOCHS, "warmup_epochs": WARMUP, "milestones": [REFERENCE["first"], REFERENCE["second"]]}
    space = {"design": "optimize", "base": base | {"seed": seed}, "vary": vary, "budget": {"trials": training_count}}
    (directory / "space.yaml").write_text(json.dumps(space | {"confirm": {"top": 0}}))
    start_time, store = (
        run_module_and_get_start_time(directory, "search.run", "space.yaml"),
        ResultStore(str(directory / "runs" / "store")),
    )
    results = filter(None, map(store.get_result, store.list_result_keys()))
    return sorted((result.history[-1]["time"] - start_time, result.evaluation["scores"]["mAP"]) for result in results)


def run_stock_search(directory: Path, seed: int, seconds: float) -> Completions:
    start_time = run_module_and_get_start_time(
        directory, "benchmarks.open_search", "--stock", seed, time.time() + seconds
    )
    lines = (directory / "finished.txt").read_text().splitlines()
    return sorted((float(line.split()[0]) - start_time, float(line.split()[1])) for line in lines)


def train_stock_trial(config: dict[str, Any], seed: int, directory: Path) -> None:
    from ray import tune

    from mdfe.datasets.demo import apply_demo_overlay
    from mdfe.datasets.loading import open_dataset
    from mdfe.datasets.split_data import prepare_split
    from mdfe.device.detection import detect_hardware
    from mdfe.io.locking import get_cache_directory
    from mdfe.recipe import Recipe
    from mdfe.training.loader import DeviceData
    from mdfe.training.session import DivergenceError, TrainingSession

    values = {key: config[key] for key in RANGES} | {"milestones": (config["first"], config["second"]), "seed": seed}
    recipe, cache = (
        Recipe(**apply_demo_overlay({}, values), epochs=EPOCHS, warmup_epochs=WARMUP),
        get_cache_directory(directory),
    )
    data = prepare_split(open_dataset(None, cache), "validation", cache)
    session = TrainingSession(recipe, DeviceData(data, detect_hardware("cpu"), cache, 1), None)
    while session.epoch < EPOCHS:
        try:
            session.train_epoch()
        except DivergenceError:
            return tune.report({"epoch": session.epoch, "mAP": 0})
        if session.epoch % 5 == 0:
            score = evaluation["scores"]["mAP"] if (evaluation := session.evaluate_model()) else 0
            if session.epoch == EPOCHS:
                with (directory / "finished.txt").open("a") as log:
                    log.write(f"{time.time()} {score}\n")
            tune.report({"epoch": session.epoch, "mAP": score})


def tune_until_deadline(seed: int, deadline: float) -> None:
    from search.backends.ray_session import create_scratch_directory, start_local_ray

    directory = Path.cwd()
    with create_scratch_directory(directory) as scratch, start_local_ray(scratch, count_usable_cores(), 0):
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search.optuna import OptunaSearch

        space: dict[str, Any] = {key: tune.loguniform(*span) for key, span in RANGES.items()}
        space |= {
            name: tune.randint(low, high + 1) for name, (low, high) in zip(("first", "second"), DECAYS, strict=True)
        }
        tune_config = tune.TuneConfig(
            metric="mAP",
            mode="max",
            search_alg=OptunaSearch(points_to_evaluate=[REFERENCE], seed=seed),
            scheduler=ASHAScheduler("epoch", max_t=EPOCHS, grace_period=5),
            num_samples=-1,
            max_concurrent_trials=count_usable_cores(),
            time_budget_s=deadline - time.time(),
            reuse_actors=True,
        )
        run_config = tune.RunConfig(storage_path=str(scratch / "tune"), verbose=0)
        trainable = tune.with_parameters(train_stock_trial, seed=seed, directory=directory)
        tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run_config).fit()


def compute_mean_best_scores(
    searches: list[Completions], time_fractions: np.ndarray, durations: list[float]
) -> np.ndarray:
    """Return the mean over seeds of the best final score after each fraction of the seed's time."""
    best = [
        [
            max((score for seconds, score in completions if seconds <= fraction * duration), default=0)
            for fraction in time_fractions
        ]
        for completions, duration in zip(searches, durations, strict=True)
    ]
    return np.mean(best, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trainings", type=int, default=10, help="our budget, which sets the time for both")
    parser.add_argument("--stock", nargs=2, type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stock:
        return tune_until_deadline(int(arguments.stock[0]), arguments.stock[1])
    searches: dict[str, list[Completions]] = {"ours": [], "stock": []}
    durations = []
    with tempfile.TemporaryDirectory() as name:
        os.environ["MDFE_CACHE"] = f"{name}/cache"
        run_module_and_get_start_time(Path(name), "search.run", "nla", "--dry-run")  # Generates the demo.
        for seed in range(arguments.seeds):
            (directory := Path(name, str(seed))).mkdir()
            searches["ours"].append(run_our_search(directory, seed, arguments.trainings))
            durations.append(searches["ours"][-1][-1][0] + 1e-6)
            searches["stock"].append(run_stock_search(directory, seed, durations[-1] + 1))
            final_scores = {
                side: compute_mean_best_scores(runs[-1:], np.ones(1), durations[-1:])[0]
                for side, runs in searches.items()
            }
            scores_text = f"ours {final_scores['ours']:.2f} mAP, stock {final_scores['stock']:.2f}"
            print(f"seed {seed}, {durations[-1]:.0f} s: {scores_text}", flush=True)
    time_fractions = np.linspace(0.01, 1, 100)
    our_curve, stock_curve = (compute_mean_best_scores(runs, time_fractions, durations) for runs in searches.values())
    print(f"Mean best after {np.mean(durations):.0f} s: ours {our_curve[-1]:.2f}, stock {stock_curve[-1]:.2f}")
    if (reached := np.flatnonzero(our_curve >= stock_curve[-1])).size:
        print(f"Ours has the stock side's score after {time_fractions[reached[0]]:.0%} of that time")


if __name__ == "__main__":
    main()
