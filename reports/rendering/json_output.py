"""The findings of a study as entries of `--json`."""

from typing import Any

from reports.analysis.confidence_intervals import Difference
from reports.analysis.ranking import StudyAnalysis


def build_recommendation_json(analysis: StudyAnalysis) -> dict[str, Any]:
    """Return the study's entry of `recommendations`. Its `row` is None if no row is recommended."""
    row_name = analysis.winner.row.name if analysis.winner else None
    return {"study": analysis.study.name, "row": row_name, "reason": analysis.recommendation.reason}


def build_comparisons_json(analysis: StudyAnalysis) -> list[dict[str, Any]]:
    """Return the entries of `comparisons`: each compared row minus the reference."""
    return [
        {"study": analysis.study.name, "row": summary.row.name, **build_difference_json(summary.difference)}
        for summary in analysis.table_rows
        if summary.difference
    ]


def build_effects_json(analysis: StudyAnalysis) -> list[dict[str, Any]]:
    """Return the entries of `effects`: each level of a grid's factors minus the baseline level, `against`."""
    return [
        {"study": analysis.study.name, "key": factor.key, "value": effect.value, "against": factor.baseline}
        | build_difference_json(effect.difference)
        | {"interacts_with": factor.interacts_with}
        for factor in analysis.factors
        for effect in factor.effects
    ]


def build_pareto_front_json(analysis: StudyAnalysis) -> list[dict[str, Any]]:
    """Return the entries of `pareto_front`, in ascending cost. Empty unless the study has a cost objective."""
    study, search_scores = analysis.study, dict(analysis.search_scores)
    return [
        {"study": study.name, "row": summary.row.name, "score": search_scores[summary]}
        | {name: summary.get_cost(name) or None for name in ("parameters", "flops")}
        for summary in (analysis.pareto_front if study.cost_objective and not study.selection else ())
    ]


def build_difference_json(difference: Difference) -> dict[str, Any]:
    low, high = difference.interval or (None, None)
    estimate = {"difference": difference.mean, "low": low, "high": high}
    return estimate | {"verdict": difference.verdict, "seeds": difference.seed_count}
