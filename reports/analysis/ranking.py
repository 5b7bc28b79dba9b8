"""The ranking of a study's rows, with each row's difference from the reference."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reports.analysis.confidence_intervals import ScoreTable, Verdict
from reports.analysis.config_summary import ConfigSummary, summarize_rows
from reports.analysis.factor_effects import (
    Factor,
    FactorialDesign,
    group_rows_differing_only_in_key,
    map_factor_names_to_keys,
)
from reports.analysis.pareto import find_pareto_front
from reports.analysis.recommendation import Recommendation, select_recommendation
from reports.analysis.seed_allocation import build_score_table, select_rows_for_next_seed
from reports.schema import METRICS, CostName, StudyRecord, TrialRecord, TrialState, format_value

# A value within this fraction of a continuous range from one of its bounds counts as at that bound.
BOUNDARY_FRACTION = 0.05
_TIE_DIGITS = 9  # Scores are rounded to this many digits, so that floating-point error does not break ties.


@dataclass(frozen=True)
class StudyAnalysis:
    study: StudyRecord
    ranking: list[ConfigSummary]  # In descending order.
    table_rows: list[ConfigSummary]  # In the order of the space file; for an open search, as `ranking`.
    best: ConfigSummary | None  # The leading row, whose lead may be noise. `winner` is the recommended row.
    reference: ConfigSummary
    compared_rows: list[ConfigSummary]  # The ranked rows whose trials have all finished: the rows of `score_table`.
    score_table: ScoreTable | None  # None with fewer than two compared rows.

    @functools.cached_property
    def recommendation(self) -> Recommendation:
        return select_recommendation(self)

    @property
    def winner(self) -> ConfigSummary | None:
        """The recommended row. None while a planned or failed trial could still change it."""
        return self.recommendation.summary

    @property
    def trials(self) -> list[TrialRecord]:
        return [trial for row in self.study.rows for trial in row.trials]

    @functools.cached_property
    def failed_trial_count(self) -> int:
        return sum(trial.outcome.status is TrialState.FAILED for trial in self.trials)

    @functools.cached_property
    def has_confirmation(self) -> bool:
        return any(trial.confirms for trial in self.trials)

    @functools.cached_property
    def has_verdicts(self) -> bool:
        return any(summary.difference and summary.difference.verdict for summary in self.compared_rows)

    @functools.cached_property
    def has_unequal_seeds(self) -> bool:
        """Whether a difference can be based on fewer seeds than the two means in the same table."""
        return len({frozenset(trial.seed for trial in summary.trials) for summary in self.compared_rows}) > 1

    @functools.cached_property
    def compares_by_difference(self) -> bool:
        """Whether the means are over different seeds, so that only differences from the reference are comparable."""
        return self.has_unequal_seeds and self.reference in self.compared_rows

    @functools.cached_property
    def feasible_rows(self) -> list[ConfigSummary]:
        """The compared rows that satisfy the space's constraints."""
        return [row for row in self.compared_rows if not row.list_exceeded_limits(self.study.constraints)]

    @functools.cached_property
    def tried_levels(self) -> dict[str, set[str]]:
        """The formatted values of each key in rows with a trial that has a result or has trained an epoch."""
        levels: dict[str, set[str]] = {}
        for summary in self.ranking:
            if any(trial.outcome.epoch or trial.outcome.scores for trial in summary.row.trials) or (
                summary.status is TrialState.DIVERGED
            ):
                for key, value in summary.levels.items():
                    levels.setdefault(key, set()).add(format_value(value))
        return levels

    @functools.cached_property
    def untried_choices(self) -> dict[str, list[str]]:
        """The formatted values of each categorical key that no trial has tried."""
        study = self.study
        # Records from before 0.3.0 list their choices only in the surrogate's predictions.
        predicted_choices = {
            key: [point.value for point in points]
            for key, points in study.expected.items()
            if key not in study.axes or not study.axes[key].continuous
        }
        return {
            key: untried_values
            for key, values in (predicted_choices | study.choices).items()
            if (untried_values := [x for x in map(format_value, values) if x not in self.tried_levels.get(key, ())])
        }

    @property
    def best_candidates(self) -> list[ConfigSummary]:
        """The leading row and the rows that are not significantly worse."""
        return [summary for summary in self.ranking if summary.is_best_candidate or summary is self.best]

    @functools.cached_property
    def factors(self) -> list[Factor]:
        if self.study.design != "grid" or self.score_table is None:
            return []
        design = FactorialDesign([summary.row for summary in self.compared_rows], self.reference.row)
        return design.summarize_factors(self.score_table)

    @property
    def published_metrics(self) -> list[str]:
        """The metrics with published scores. Empty unless the study trains and tests on the paper's benchmark."""
        study = self.study
        if (study.layout, study.split, study.scored_dataset) != ("veri776", "test", study.dataset):
            return []
        return [metric for metric in METRICS if any(metric in row.published for row in study.rows)]

    @functools.cached_property
    def search_scores(self) -> list[tuple[ConfigSummary, float]]:
        """The finished rows with their mean objective, without confirmation trials, which only some rows have."""
        scores = []
        for summary in self.ranking:
            outcomes = [trial.outcome for trial in summary.row.trials if not trial.confirms]
            if outcomes and all(outcome.status is TrialState.FINISHED for outcome in outcomes):
                scores.append((summary, float(np.mean([outcome.scores[self.study.objective] for outcome in outcomes]))))
        return scores

    def list_rows_with_verdict(self, *verdicts: Verdict) -> list[ConfigSummary]:
        """Return the rows whose verdict against the reference is one of `verdicts`, in rank order."""
        return [summary for summary in self.ranking if summary.difference and summary.difference.verdict in verdicts]

    def list_rows_for_next_seed(self, max_seeds: int | None) -> list[str]:
        """Return the names of the rows to which `seeds: {auto: max_seeds}` would add a seed."""
        study = self.study
        rows = [summary.to_row_scores(study.objective) for summary in self.compared_rows]
        return select_rows_for_next_seed(
            rows, study.reference, tolerance=study.tolerance, max_seeds=max_seeds, factorial=study.design == "grid"
        )

    def find_row_with_highest_mean(self, summaries: Sequence[ConfigSummary]) -> ConfigSummary:
        """Return the row with the highest mean objective. The reference wins a tie."""
        return max(
            summaries, key=lambda summary: (self._get_rounded_mean_objective(summary), summary is self.reference)
        )

    def _get_rounded_mean_objective(self, summary: ConfigSummary) -> float:
        return round(summary.compute_mean(self.study.objective) or 0, _TIE_DIGITS)

    def get_comparable_score(self, summary: ConfigSummary) -> float:
        """Return the mean objective, or the difference from the reference if `compares_by_difference`."""
        if not self.compares_by_difference:
            return self._get_rounded_mean_objective(summary)
        return round(summary.difference.mean, _TIE_DIGITS) if summary.difference else 0

    @property
    def pareto_cost(self) -> CostName:
        """The cost of the Pareto front. Measured latency depends on the device's other load, so it is never used."""
        return self.study.cost_objective or "flops"

    @property
    def pareto_uses_search_seed(self) -> bool:
        """A two-objective search confirms only a few rows, so its front is computed on the seed that all rows have."""
        return bool(self.study.cost_objective) and self.has_confirmation and not self.study.selection

    @functools.cached_property
    def pareto_scores(self) -> dict[ConfigSummary, float]:
        """The comparable scores of the feasible rows whose `pareto_cost` is known."""
        scores = {row: self.get_comparable_score(row) for row in self.compared_rows}
        return {
            row: score
            for row, score in (dict(self.search_scores) if self.pareto_uses_search_seed else scores).items()
            if row.get_cost(self.pareto_cost) and not row.list_exceeded_limits(self.study.constraints)
        }

    @functools.cached_property
    def pareto_front(self) -> list[ConfigSummary]:
        """The rows of `pareto_scores` that no other row dominates, in ascending cost."""
        rows, scores = list(self.pareto_scores), list(self.pareto_scores.values())
        return [rows[index] for index in find_pareto_front([row.get_cost(self.pareto_cost) for row in rows], scores)]

    def list_single_key_score_sweeps(self, key: str) -> list[list[tuple[Any, float]]]:
        """Return (value of `key`, score) points, in groups of rows that differ only in `key`.

        Pooling all rows would confound `key` with the other keys. An open search has no such groups, so it is pooled.
        """
        scored_rows = [(summary, score) for summary, score in self.search_scores if key in summary.levels]
        points = [(summary.levels[key], score) for summary, score in scored_rows]
        if self.study.design == "optimize" or not points:
            groups = [points]
        else:
            rows = [summary.row for summary, _ in scored_rows]
            index_groups = group_rows_differing_only_in_key(
                rows, map_factor_names_to_keys(rows[0])[key], self.study.bundles.get(key, {})
            )
            groups = [[points[index] for index in indices] for indices in index_groups]
        return [group for group in groups if len(group) > 1]

    def find_boundary_optima(self) -> list[tuple[str, str]]:
        """Return (key, "lower" or "upper") for each key whose optimum is at that bound of its searched range.

        Extending a range costs GPU-hours, so evidence is required: all best candidates are at the bound, and a row
        that is not is significantly worse.
        """
        optima, candidates = [], self.best_candidates
        for key in self.study.axes:
            bounds = {self._find_reached_range_bound(summary, key) for summary in candidates}
            tried_bounds = {self._find_reached_range_bound(row, key) for row in self.compared_rows if key in row.levels}
            if len(bounds) == 1 and tried_bounds > bounds and (bound := bounds.pop()):
                optima.append((key, bound))
        return optima

    def _find_reached_range_bound(self, summary: ConfigSummary, key: str) -> str | None:
        axis, value = self.study.axes[key], summary.levels.get(key)
        if value is None or not axis.low <= value <= axis.high:
            return None
        low, high, value = np.log([axis.low, axis.high, value]) if axis.log else (axis.low, axis.high, value)
        margin = BOUNDARY_FRACTION * (high - low) if axis.continuous else 0
        if axis.open_below and value <= low + margin:
            return "lower"
        return "upper" if axis.open_above and value >= high - margin else None


def analyze_study(study: StudyRecord) -> StudyAnalysis:
    summaries = summarize_rows(study)
    reference = next(summary for summary in summaries if summary.row.name == study.reference)
    compared_rows = [summary for summary in summaries if summary.is_ranked and summary.is_finished]
    score_table = None
    if len(compared_rows) > 1:
        row_scores = [summary.to_row_scores(study.objective) for summary in compared_rows]
        score_table = build_score_table(row_scores, study.tolerance, study.most_seeds)
    paired_rows = set(compared_rows) if reference in compared_rows else set()
    if score_table and paired_rows:
        differences = score_table.compare_with_control(compared_rows.index(reference)).to_differences()
        for summary, difference in zip((r for r in compared_rows if r is not reference), differences, strict=True):
            summary.difference = difference

    def get_rank_key(summary: ConfigSummary) -> tuple[bool, bool, bool, float, bool]:
        mean = summary.compute_mean(study.objective)
        # The paired difference removes seed effects, which bias the means of rows with different seeds.
        score = (summary.difference.mean if summary.difference else 0) if summary in paired_rows else mean or 0
        is_compared = summary.is_finished and summary.is_ranked
        rounded_score = round(score, _TIE_DIGITS)
        return not is_compared, not summary.is_finished, mean is None, -rounded_score, summary is not reference

    ranking = sorted(summaries, key=get_rank_key)
    best = ranking[0] if compared_rows else None
    if study.selection:  # Selecting on the test split biases the score upwards, so the source study's row stays.
        best = next((summary for summary in compared_rows if summary.row.name == study.selection.row), None)
    else:
        if score_table and best:
            candidate_mask = score_table.find_rows_not_worse_than_leader(compared_rows.index(best)).tolist()
            for summary, is_candidate in zip(compared_rows, candidate_mask, strict=True):
                summary.is_best_candidate = is_candidate and summary is not best
        if (
            study.design == "optimize"
            and best is reference
            and not any(map(_is_ranked_with_training_outcome, ranking[1:]))
        ):
            best = None
    table_rows = ranking if study.design == "optimize" else summaries
    return StudyAnalysis(study, ranking, table_rows, best, reference, compared_rows, score_table)


def _is_ranked_with_training_outcome(summary: ConfigSummary) -> bool:
    return summary.is_ranked and summary.status in (TrialState.FINISHED, TrialState.PAUSED, TrialState.DIVERGED)
