"""Summary statistics of one row of a study, over the trials that determine its rank."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reports.analysis.confidence_intervals import Difference
from reports.analysis.factor_effects import get_factor_levels
from reports.analysis.seed_allocation import RowScores
from reports.schema import RowRecord, StudyRecord, TrialOutcome, TrialRecord, TrialState

# In order of precedence for the state of a row.
_UNFINISHED_STATES = (TrialState.DIVERGED, TrialState.FAILED, TrialState.PAUSED, TrialState.RUNNING, TrialState.PLANNED)


@dataclass(eq=False)
class ConfigSummary:
    row: RowRecord
    trials: list[TrialRecord]  # The row's confirmation trials, or all its trials if it has none.
    is_ranked: bool  # False for an unconfirmed row of a search that confirmed other rows.
    difference: Difference | None = None  # This row minus the reference.
    is_best_candidate: bool = False  # Whether it is not the leading row, and not significantly worse than that.

    @functools.cached_property
    def finished_outcomes(self) -> list[TrialOutcome]:
        return [trial.outcome for trial in self.trials if trial.outcome.status is TrialState.FINISHED]

    @functools.cached_property
    def status(self) -> TrialState:
        """`FINISHED` only if every trial is: a mean over the surviving seeds has survivorship bias."""
        states = {trial.outcome.status for trial in self.trials}
        return next((state for state in _UNFINISHED_STATES if state in states), TrialState.FINISHED)

    @functools.cached_property
    def levels(self) -> dict[str, Any]:
        """The row's settings, with conditional keys named as in `StudyRecord.axes`."""
        return get_factor_levels(self.row)

    @property
    def is_finished(self) -> bool:
        return self.status is TrialState.FINISHED

    @property
    def is_reranked(self) -> bool:
        return bool(self.row.recipe.get("rerank"))

    @property
    def title(self) -> str:
        """The displayed name. Re-ranked scores are always labelled, because they are not comparable with others."""
        return self.row.name + " (re-ranked)" * self.is_reranked

    def _list_scores(self, metric: str) -> list[float]:
        return [outcome.scores[metric] for outcome in self.finished_outcomes if metric in outcome.scores]

    def compute_mean(self, metric: str) -> float | None:
        return float(np.mean(scores)) if (scores := self._list_scores(metric)) else None

    def compute_std(self, metric: str) -> float | None:
        """Return the sample standard deviation over seeds."""
        return float(np.std(scores, ddof=1)) if len(scores := self._list_scores(metric)) > 1 else None

    def get_cost(self, name: str) -> float:
        """Return `parameters`, `flops` or `image_seconds`; 0 if unknown. The minimum excludes contention."""
        return min(filter(None, (getattr(outcome, name) for outcome in self.finished_outcomes)), default=0)

    def list_exceeded_limits(self, limits: Mapping[str, float]) -> list[str]:
        """Return the names of the costs that are above their upper limit in `limits`."""
        return [name for name, limit in limits.items() if self.get_cost(name) > limit]

    def compute_initial_mean(self, metric: str) -> float | None:
        """Return the mean score of the finished trials' initial weights, if all of those were scored."""
        scores = [outcome.initial_scores[metric] for outcome in self.finished_outcomes if outcome.initial_scores]
        return float(np.mean(scores)) if scores and len(scores) == len(self.finished_outcomes) else None

    def to_row_scores(self, objective: str) -> RowScores:
        row, outcomes_by_seed = self.row, {trial.seed: trial.outcome for trial in self.trials}
        return RowScores.from_outcomes(row.name, outcomes_by_seed, objective, row.settings, row.export, row.conditions)


def summarize_rows(study: StudyRecord) -> list[ConfigSummary]:
    """Return the rows in the order of the space file, without comparisons."""
    has_confirmation = any(trial.confirms for row in study.rows for trial in row.trials)
    summaries = []
    for row in sorted(study.rows, key=lambda row: row.place):
        confirmation_trials = [trial for trial in row.trials if trial.confirms]
        is_ranked = bool(confirmation_trials) or not has_confirmation
        summaries.append(ConfigSummary(row, confirmation_trials or row.trials, is_ranked))
    return summaries
