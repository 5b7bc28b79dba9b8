"""A Bayesian search's progress and surrogate predictions, for its report."""

from typing import Any

import numpy as np

from reports.schema import SurrogatePrediction, TrialState
from search.schedulers.bayesian.search_state import SearchState
from search.space.distributions import Choices
from search.space.parameters import Parameter
from search.space.schema import Space

MIN_FINISHED_TRIALS = 2  # For predictions.


def list_cumulative_epochs_at_completion(state: SearchState) -> list[tuple[int, str]]:
    """Return, for each finished row, the search epochs up to and including its last segment, and its name."""
    trials_by_last_entry = {entries[-1]: trial for trial, entries in state.entries.items()}
    used_epochs, costs = 0, []
    for entry in state.budget_tracker.entries:
        if not entry.confirms:
            used_epochs += entry.charged_epochs
            if (trial := trials_by_last_entry.get(entry)) and trial.outcome.status is TrialState.FINISHED:
                costs.append((used_epochs, trial.row.name))
    return costs


def predict_scores_along_each_parameter(state: SearchState, space: Space) -> dict[str, list[SurrogatePrediction]]:
    """Return the predicted final score along each parameter, with the others at the best recipe's values.

    A choice that was never tried has no prediction, which would only be the prior.
    """
    pool, transform = state.pool, state.pool.transform
    finished = [trial for trial in pool.trials.values() if trial.outcome.status is TrialState.FINISHED]
    if len(finished) < MIN_FINISHED_TRIALS:
        return {}
    finished.sort(key=lambda trial: -trial.outcome.scores[space.objective])
    # Later entries take precedence, so that each conditional parameter has its value in the best trial that uses it.
    best_params: dict[str, Any] = {}
    for trial in [*pool.trials.values(), *reversed(finished)]:
        best_params |= pool.find_nearest_params(trial.row)
    tried_choices = frozenset().union(*(candidate.choices for candidate in state.policy.history.candidates))
    keys, points = [], []
    for name in best_params:
        parameter = transform.parameters[name]
        params = best_params | dict([parameter.condition] if parameter.condition else [])
        for param in transform.list_axis_params(name):
            if not isinstance(parameter.dimension, Choices) or (name, param) in tried_choices:
                keys.append((name, _get_axis_value(parameter, param)))
                points.append(transform.encode_params(params | {name: param}))
    if not points or not np.isfinite(quantiles := state.policy.predict_final_scores(np.array(points))).all():
        return {}
    predictions: dict[str, list[SurrogatePrediction]] = {}
    for (name, value), row in zip(keys, np.round(quantiles, 3).T.tolist(), strict=True):
        predictions.setdefault(name, []).append(SurrogatePrediction(value, *row))
    return predictions


def _get_axis_value(parameter: Parameter, param: Any) -> Any:
    """Numeric choices are plotted by value, and others by label."""
    dimension = parameter.dimension
    return dimension.values[param] if isinstance(dimension, Choices) and dimension.is_numeric else param
