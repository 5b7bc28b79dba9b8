"""The rule that selects a study's recommended row. Every output reads it from `StudyAnalysis.recommendation`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mdfe.cli.formatting import format_count
from reports.analysis.config_summary import ConfigSummary
from reports.schema import MIN_VERDICT_SEEDS, RowSelection

if TYPE_CHECKING:
    from reports.analysis.ranking import StudyAnalysis

MIN_FLOPS_SAVING_PERCENT = 20


@dataclass(frozen=True)
class Recommendation:
    summary: ConfigSummary | None  # None if no row can be recommended.
    reason: str


def select_recommendation(analysis: StudyAnalysis) -> Recommendation:
    """Replace the reference only with a feasible row that is significantly better, or equivalent and cheaper."""
    study = analysis.study
    if analysis.failed_trial_count:
        failed_trials = format_count(analysis.failed_trial_count, "trial")
        return Recommendation(None, f"{failed_trials} failed, so no row is recommended.")
    if not study.complete:
        return Recommendation(None, "The study is not finished, so no row is recommended.")
    if analysis.best is None:
        cause = "was compared with the reference" if analysis.compared_rows else "finished on all its seeds"
        return Recommendation(None, f"No row {cause}, so no row is recommended.")
    if study.selection:
        return Recommendation(analysis.best, _describe_source_study_selection(study.selection))
    if not analysis.feasible_rows:
        return Recommendation(
            None, f"No finished row has {format_cost_limits(study.constraints)}, so none is recommended."
        )
    recommendation = _recommend_among_rows(analysis, analysis.feasible_rows)
    if len(analysis.feasible_rows) < len(analysis.compared_rows):
        return _add_limits_to_reason(recommendation, study.constraints)
    return recommendation


def recommend_within_cost_limits(analysis: StudyAnalysis, limits: Mapping[str, float]) -> Recommendation:
    """Apply the rule to the rows whose costs are known to be within `limits`. The study must have a `winner`."""
    study = analysis.study

    def is_eligible(row: ConfigSummary) -> bool:
        has_known_costs = all(row.get_cost(name) for name in limits)
        return has_known_costs and not (row.list_exceeded_limits(limits) or row.list_exceeded_limits(study.constraints))

    if analysis.winner and is_eligible(analysis.winner):
        return _add_limits_to_reason(analysis.recommendation, limits)
    # An open search confirms only its leading rows, so the best row within the limits may be an unconfirmed one.
    search_scores = {row: score for row, score in analysis.search_scores if is_eligible(row)}
    if search_scores and not (leader := max(search_scores, key=search_scores.__getitem__)).is_ranked:
        reason = (
            f"“{leader.title}” has the highest {study.objective} on the search seed. It was not confirmed, so "
            "selection biases that score upwards."
        )
        return _add_limits_to_reason(Recommendation(leader, reason), limits)
    if eligible_rows := [row for row in analysis.compared_rows if is_eligible(row)]:
        return _add_limits_to_reason(_recommend_among_rows(analysis, eligible_rows), limits)
    finished_rows = [row for row in analysis.ranking if row.is_finished]
    minima = {name: min(filter(None, (row.get_cost(name) for row in finished_rows)), default=0) for name in limits}
    details = " and ".join(format_cost(name, x) if x else f"unrecorded {name}" for name, x in minima.items())
    return Recommendation(None, f"no finished row has {format_cost_limits(limits)}; the cheapest has {details}")


def format_cost(name: str, value: float) -> str:
    return f"{value:,.0f} {'FLOPs' if name == 'flops' else name}"


def format_cost_limits(limits: Mapping[str, float]) -> str:
    return "at most " + " and ".join(format_cost(name, limit) for name, limit in limits.items())


def _add_limits_to_reason(recommendation: Recommendation, limits: Mapping[str, float]) -> Recommendation:
    return replace(recommendation, reason=f"Among the rows with {format_cost_limits(limits)}: {recommendation.reason}")


def _recommend_among_rows(analysis: StudyAnalysis, rows: list[ConfigSummary]) -> Recommendation:
    """Apply the rule to `rows`, a non-empty subset of the compared rows."""
    study, reference, eligible_rows = analysis.study, analysis.reference, set(rows)
    if better_rows := [row for row in analysis.list_rows_with_verdict("better") if row in eligible_rows]:
        return _recommend_among_better_rows(analysis, better_rows)
    equal_rows = [row for row in analysis.list_rows_with_verdict("equal") if row in eligible_rows]
    if cheaper_rows := [row for row in equal_rows if _has_flops_saving(row, reference)]:
        cheapest = min(cheaper_rows, key=lambda row: row.get_cost("flops"))
        saving = 1 - cheapest.get_cost("flops") / reference.get_cost("flops")
        return Recommendation(
            cheapest,
            f"“{cheapest.title}” equals the reference to within {study.tolerance:g} {study.objective}, and needs "
            f"{saving:.0%} fewer FLOPs.",
        )
    if analysis.has_verdicts and reference not in eligible_rows:
        leader = next(row for row in analysis.ranking if row in eligible_rows)
        return Recommendation(leader, f"“{leader.title}” ranks first; the reference exceeds the limit.")
    if analysis.has_verdicts:
        return Recommendation(
            reference,
            f"No row is significantly better than “{reference.title}”, or equal to it with at least "
            f"{MIN_FLOPS_SAVING_PERCENT}% fewer FLOPs.",
        )
    highest = analysis.find_row_with_highest_mean(rows)
    if len(rows) == 1:
        return Recommendation(highest, f"“{highest.title}” is the only row that finished on all its seeds.")
    return Recommendation(
        highest,
        f"“{highest.title}” has the highest mean {study.objective}, which may be noise: "
        f"{_explain_missing_intervals(analysis)}.",
    )


def _recommend_among_better_rows(analysis: StudyAnalysis, better_rows: list[ConfigSummary]) -> Recommendation:
    """Return the recommendation among `better_rows`, which must be in rank order."""
    assert analysis.score_table
    # With unequal seeds, a row can have the highest mean and still be worse than another on their shared seeds.
    mask = analysis.score_table.find_rows_not_worse_than_leader(analysis.compared_rows.index(better_rows[0]))
    unbeaten_rows = {row for row, is_candidate in zip(analysis.compared_rows, mask, strict=True) if is_candidate}
    candidates = [row for row in better_rows if row in unbeaten_rows]
    selected = analysis.find_row_with_highest_mean(candidates)
    qualifier = (
        "" if selected is analysis.find_row_with_highest_mean(better_rows) else " and not beaten on shared seeds"
    )
    return Recommendation(
        selected,
        f"“{selected.title}” has the highest mean {analysis.study.objective} of the rows that are significantly better "
        f"than the reference{qualifier}.",
    )


def _has_flops_saving(row: ConfigSummary, reference: ConfigSummary) -> bool:
    """Return whether `row` saves `MIN_FLOPS_SAVING_PERCENT`. 0 FLOPs means unknown, as in release 0.1."""
    return 0 < 100 * row.get_cost("flops") <= (100 - MIN_FLOPS_SAVING_PERCENT) * reference.get_cost("flops")


def _explain_missing_intervals(analysis: StudyAnalysis) -> str:
    if analysis.reference not in analysis.compared_rows:
        return "the reference did not finish, so there are no confidence intervals"
    if any(row.difference and row.difference.seed_count >= MIN_VERDICT_SEEDS for row in analysis.compared_rows):
        return "too few identities were scored for confidence intervals"
    return "there are too few seeds for confidence intervals"


def _describe_source_study_selection(selection: RowSelection) -> str:
    return f"“{selection.row}” was selected on the {selection.split} split of {selection.dataset}. {selection.reason}"
