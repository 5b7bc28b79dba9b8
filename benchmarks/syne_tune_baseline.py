"""Replay Syne Tune's model-based ASHA (CQR, Salinas et al., ICML 2023) into the cache that `benchmarks.replay` reads.

It runs in any environment that has `syne-tune` and `numba`, and imports nothing of the product. The scheduler has its
default settings, except for the grace period, which is that of the other ASHA baseline. Unless `--sklearn` is given,
its trees and random candidates come from faster code for the same algorithm.
"""

import argparse
import itertools
from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd
import sklearn
from syne_tune.backend.trial_status import Trial
from syne_tune.config_space import uniform
from syne_tune.optimizer.baselines import ASHACQR
from syne_tune.optimizer.scheduler import SchedulerDecision
from syne_tune.optimizer.schedulers.searchers.conformal.surrogate import quantile_regression_model
from syne_tune.optimizer.schedulers.searchers.conformal.surrogate.surrogate_model import SurrogateModel
from threadpoolctl import threadpool_limits

from benchmarks.curve_tasks import BaselineReplay, ReplayResultCache, Task, add_task_arguments, select_tasks
from benchmarks.quantile_boosting import QuantileBoostingRegressor, assert_matches_sklearn

METHOD = "CQR"


class CqrReplay(BaselineReplay):
    def __init__(self, task: Task, worker_count: int, seed: int) -> None:
        super().__init__(task, worker_count, seed)
        np.random.seed(seed)  # Its Thompson sampling uses the global generator.
        self._trials: dict[int, Trial] = {}
        self._scheduler = ASHACQR(
            {key: uniform(0, 1) for key in task.keys},
            metric="score",
            time_attr="epoch",
            max_t=max(task.grace_period, *(run.epochs for run in task.runs)) + 1,
            do_minimize=False,
            random_seed=seed,
            grace_period=task.grace_period,
        )

    def suggest_parameters(self) -> dict[str, float]:
        return self._scheduler.suggest().config

    def on_run_start(self, run_index: int) -> None:
        self._trials[run_index] = Trial(run_index, self.task.get_parameters(run_index), datetime.now())
        self._scheduler.on_trial_add(self._trials[run_index])

    def report_score(self, run_index: int, epoch: int, score: float, is_final: bool) -> bool:
        decision = self._scheduler.on_trial_result(self._trials[run_index], {"epoch": epoch, "score": score})
        return decision == SchedulerDecision.STOP


def sample_candidates(model: SurrogateModel, n_candidates: int) -> None:
    """Replace `SurrogateModel._update_candidates`, which draws the same uniform values one at a time."""
    keys = list(model.config_space)
    points = model.random_state.uniform(size=(n_candidates, len(keys)))
    model.df_candidates = pd.DataFrame(points, columns=keys)
    model.config_candidates = [dict(zip(keys, point, strict=True)) for point in points.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_task_arguments(parser)
    parser.add_argument("--sklearn", action="store_true", help="run Syne Tune unchanged, with scikit-learn's trees")
    arguments = parser.parse_args()
    if not arguments.cache:
        parser.error("--cache is required")
    tasks, budgets = select_tasks(parser, arguments), sorted(set(arguments.budgets))
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)  # Faster, with identical results.
    if not arguments.sklearn:
        np.random.seed(0)
        assert_matches_sklearn()
        quantile_regression_model.GradientBoostingRegressor = QuantileBoostingRegressor
        SurrogateModel._update_candidates = sample_candidates
    with threadpool_limits(1):
        for seed, task, worker_count in itertools.product(range(arguments.seeds), tasks, arguments.workers):
            create_replay = partial(CqrReplay, task, worker_count, seed)
            results = ReplayResultCache(arguments.cache).get_or_compute(
                (task, METHOD, worker_count, seed), budgets, create_replay
            )
            print(
                f"{task.name}, {worker_count} workers, seed {seed}: {[result.score for result in results]}", flush=True
            )


if __name__ == "__main__":
    main()
