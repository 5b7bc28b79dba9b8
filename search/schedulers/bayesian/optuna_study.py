"""Converts a study record of any design into an Optuna study, for optuna-dashboard and `optuna.visualization`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from mdfe.training.checkpoint import History
from reports.analysis.factor_effects import get_factor_levels
from reports.schema import StudyRecord, TrialRecord, TrialState
from search.schedulers.bayesian.sampling import silence_optuna

# Optuna has no paused state. Planned trials are left out.
_OPTUNA_STATES = {
    TrialState.RUNNING: optuna.trial.TrialState.RUNNING,
    TrialState.FINISHED: optuna.trial.TrialState.COMPLETE,
    TrialState.PAUSED: optuna.trial.TrialState.PRUNED,
    TrialState.DIVERGED: optuna.trial.TrialState.FAIL,
    TrialState.FAILED: optuna.trial.TrialState.FAIL,
}


def export_study(
    record: StudyRecord,
    get_history: Callable[[str], History],
    storage: BaseStorage | None = None,
    study_name: str | None = None,
) -> optuna.Study:
    """Create the study in `storage`, by default in memory. `get_history` takes a trial's key."""
    metric_names = [record.objective, *filter(None, [record.cost_objective])]
    params_by_row = [get_factor_levels(row) for row in record.rows]
    distributions = _create_distributions(record, params_by_row)
    with silence_optuna():
        directions = [optuna.study.StudyDirection.MAXIMIZE, optuna.study.StudyDirection.MINIMIZE][: len(metric_names)]
        study = optuna.create_study(storage=storage, study_name=study_name or record.name, directions=directions)
        study.set_metric_names(metric_names)
        study.set_user_attr("dataset", record.scored_dataset)
        study.set_user_attr("split", record.split)
        for row, params in zip(record.rows, params_by_row, strict=True):
            for trial in row.trials:
                if trial.outcome.status in _OPTUNA_STATES:
                    attributes = {"row": row.name, "seed": trial.seed, "confirms": trial.confirms, "key": trial.key}
                    history = get_history(trial.key)
                    study.add_trial(_create_trial(record, trial, history, params, distributions, attributes))
    return study


def _create_distributions(record: StudyRecord, params_by_row: Sequence[dict[str, Any]]) -> dict[str, BaseDistribution]:
    """Optuna refuses a value outside its distribution, so each is widened to include the reference's."""
    values_by_name = defaultdict(list)
    for params in params_by_row:
        for name, value in params.items():
            values_by_name[name].append(value)
    distributions: dict[str, BaseDistribution] = {}
    for name, values in values_by_name.items():
        axis = record.axes.get(name)
        if axis and axis.continuous and all(type(value) in (int, float) for value in values):
            low, high = min(axis.low, *values), max(axis.high, *values)
            if all(type(value) is int for value in values) and low == int(low) and high == int(high):
                distributions[name] = IntDistribution(int(low), int(high), log=axis.log and low > 0)
            else:
                distributions[name] = FloatDistribution(low, high, log=axis.log and low > 0)
        else:
            distributions[name] = CategoricalDistribution([*dict.fromkeys([*record.choices.get(name, ()), *values])])
    return distributions


def _create_trial(
    record: StudyRecord,
    trial: TrialRecord,
    history: History,
    params: dict[str, Any],
    distributions: dict[str, BaseDistribution],
    attributes: dict[str, Any],
) -> FrozenTrial:
    outcome, values = trial.outcome, None
    score = outcome.scores.get(record.objective)
    if score is not None and outcome.status is TrialState.FINISHED:
        values = [score, *([getattr(outcome, record.cost_objective)] if record.cost_objective else [])]
    elif score is not None and outcome.status is TrialState.PAUSED and not record.cost_objective:
        values = [score]
    optuna_trial = optuna.trial.create_trial(
        state=_OPTUNA_STATES[outcome.status],
        values=values,
        params=params,
        distributions={name: distributions[name] for name in params},
        intermediate_values={
            epoch["epoch"]: epoch["scores"][record.objective] for epoch in history if "scores" in epoch
        },
        user_attrs=attributes | outcome.scores | ({"cause": outcome.cause} if outcome.cause else {}),
    )
    if history:
        optuna_trial.datetime_start = datetime.fromtimestamp(history[0]["time"]) - timedelta(
            seconds=history[0]["seconds"]
        )
        if optuna_trial.state.is_finished():
            optuna_trial.datetime_complete = datetime.fromtimestamp(history[-1]["time"])
    return optuna_trial
