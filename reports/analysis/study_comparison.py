"""Paired comparison of the recommended rows of several studies that were scored on the same images."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reports.analysis.config_summary import ConfigSummary
from reports.analysis.ranking import StudyAnalysis, analyze_study
from reports.schema import RowRecord, TableOptions, TrialRecord


@dataclass(frozen=True)
class ComparedStudy:
    name: str  # Unique among the compared studies, unlike the record's name.
    analysis: StudyAnalysis
    summary: ConfigSummary  # The recommended row, or the leading row of a study that has none yet.


@dataclass(frozen=True)
class StudyComparison:
    studies: list[ComparedStudy]  # The first is the control.
    analysis: StudyAnalysis  # Its `table_rows` correspond to `studies`.


def compare_studies(analyses: Mapping[str, StudyAnalysis]) -> tuple[list[StudyComparison], dict[str, str]]:
    """Return a comparison per group of studies with the same scored images, and why each other study is in none."""
    groups: dict[str, list[ComparedStudy]] = {}
    exclusion_reasons = {}
    for name, analysis in analyses.items():
        if not analysis.study.scored:
            exclusion_reasons[name] = "its record does not identify the scored images; run the study again"
        elif summary := analysis.winner or _find_leading_row(analysis):
            groups.setdefault(analysis.study.scored, []).append(ComparedStudy(name, analysis, summary))
        else:
            exclusion_reasons[name] = "it has no feasible row that finished on all its seeds"
    for group in groups.values():
        if len(group) == 1:
            study = group[0].analysis.study
            exclusion_reasons[group[0].name] = (
                f"no other comparable study was scored on its images (the {study.split} split of "
                f"{study.scored_dataset}, hash {study.scored[:8]}); `search.run --score-on PATH` scores studies on one "
                "test split"
            )
    return [_compare_recommended_rows(group) for group in groups.values() if len(group) > 1], exclusion_reasons


def _find_leading_row(analysis: StudyAnalysis) -> ConfigSummary | None:
    if analysis.study.selection:  # Its row was selected on another split, and must not be replaced by test scores.
        return analysis.best
    return next((summary for summary in analysis.ranking if summary in analysis.feasible_rows), None)


def _compare_recommended_rows(studies: list[ComparedStudy]) -> StudyComparison:
    """Analyse the rows as one table, with the objective and tolerance of the control's study."""
    control_seeds = [trial.seed for trial in studies[0].summary.trials]
    rows = [
        RowRecord(
            name=f"{study.name}: {study.summary.row.name}",
            settings={},
            recipe=study.summary.row.recipe,
            export=study.summary.row.export,
            published={},
            trials=_relabel_seeds_to_pair_with_control(study.summary.trials, control_seeds),
            place=index,
        )
        for index, study in enumerate(studies)
    ]
    records = [study.analysis.study for study in studies]
    record = replace(
        records[0],
        name=" against ".join(record.name for record in records),
        design="rows",
        reference=rows[0].name,
        rows=rows,
        # Seeds that were added adaptively need the sequential correction here too.
        most_seeds=max(record.most_seeds or 0 for record in records) or None,
        constraints={},
        table=TableOptions(),
        table_override=None,
        selection=None,
    )
    return StudyComparison(studies, analyze_study(record))


def _relabel_seeds_to_pair_with_control(
    trials: Sequence[TrialRecord], control_seeds: Sequence[int]
) -> list[TrialRecord]:
    """Relabel the seeds that the control lacks with the control's unmatched seeds, in order.

    Different seeds are independent, so any pairing of them that ignores the scores gives a valid interval.
    """
    own_seeds = {trial.seed for trial in trials}
    unmatched_seeds = itertools.chain(
        (seed for seed in control_seeds if seed not in own_seeds), itertools.count(-1, -1)
    )
    return [
        replace(trial, confirms=False, seed=trial.seed if trial.seed in control_seeds else next(unmatched_seeds))
        for trial in trials
    ]
