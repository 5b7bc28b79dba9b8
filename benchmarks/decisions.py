"""The time of one decision of an open search, beside one proposal of Optuna's samplers after as many trials."""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution

from benchmarks.common import measure_seconds
from benchmarks.curve_tasks import RecordedRun, Task
from benchmarks.search_methods import RecordedPool
from search.schedulers.bayesian.candidates import get_rung_epochs
from search.schedulers.bayesian.policy import MultiFidelityPolicy

EPOCH_COUNT = 40
PARAMETER_NAMES = ("a", "b", "c", "d")
UNUSED_RUN_COUNT = 500
REPEAT_COUNT = 5


def create_task(run_count: int) -> Task:
    """Return noisy curves of a quadratic objective. They are synthetic, for timing only."""
    generator, epochs, runs = np.random.default_rng(0), range(1, EPOCH_COUNT + 1), []
    progress = 1 - np.exp(-5 * np.array(epochs) / EPOCH_COUNT)
    for point in generator.random((run_count, len(PARAMETER_NAMES))):
        scores = progress * (60 - 20 * np.square(point - 0.6).sum()) + generator.normal(0, 0.3, EPOCH_COUNT)
        settings = dict(zip(PARAMETER_NAMES, point.tolist(), strict=True))
        runs.append(RecordedRun(settings, dict(zip(epochs, scores.tolist(), strict=True)), EPOCH_COUNT))
    return Task("quadratic", runs)


def prepare_decision(task: Task, training_count: int, *, refits: bool) -> Callable[[], object]:
    """Return a decision after `training_count` trainings, which are spread evenly over the rungs."""
    pool = RecordedPool(task, shares_prefixes=False)
    rung_epochs = itertools.cycle(reversed(get_rung_epochs(pool.candidates[0])))
    pool.trained_epochs.update(zip(range(training_count), rung_epochs, strict=False))
    policy = MultiFidelityPolicy(pool.candidates[0], pool, seed=0)
    for index, epoch in pool.trained_epochs.items():
        policy.history.on_segment_end(pool.candidates[index], task.runs[index].get_scores_until(epoch))

    def select_segment() -> object:
        return policy.select_segment(25 * EPOCH_COUNT)

    if not refits:
        select_segment()
    return select_segment


def prepare_proposal(task: Task, trial_count: int, sampler: optuna.samplers.BaseSampler) -> Callable[[], object]:
    """Return a proposal after `trial_count` completed trials and one earlier proposal, which fills the caches."""
    distributions: dict[str, BaseDistribution] = dict.fromkeys(task.keys, FloatDistribution(0, 1))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for index, run in enumerate(task.runs[:trial_count]):
        parameters = task.get_parameters(index)
        study.add_trial(optuna.create_trial(params=parameters, distributions=distributions, value=run.final_score))

    def propose_trial() -> None:
        study.tell(study.ask(distributions), state=optuna.trial.TrialState.FAIL)

    propose_trial()
    return propose_trial


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainings", type=int, nargs="+", default=[30, 300, 1500])
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print(f"Seconds, medians of {REPEAT_COUNT}")
    for count in parser.parse_args().trainings:
        task = create_task(count + UNUSED_RUN_COUNT)
        refits = [prepare_decision(task, count, refits=True) for _ in range(REPEAT_COUNT)]
        seconds = {
            "ours": measure_seconds(prepare_decision(task, count, refits=False), REPEAT_COUNT),
            "ours with a refit": np.median([measure_seconds(decision) for decision in refits]),
            "GPSampler": measure_seconds(
                prepare_proposal(task, count, optuna.samplers.GPSampler(seed=0)), REPEAT_COUNT
            ),
            "TPE": measure_seconds(prepare_proposal(task, count, optuna.samplers.TPESampler(seed=0)), REPEAT_COUNT),
        }
        print(f"{count:,} trainings: " + ", ".join(f"{name} {value:.3f}" for name, value in seconds.items()))
