"""The decision rule of `seeds: auto`, as a pure function of per-identity scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from reports.analysis.confidence_intervals import ScoreTable
from reports.analysis.factor_effects import FactorialDesign
from reports.schema import TrialOutcome


@dataclass(frozen=True)
class RowScores:
    """The objective per seed and identity of a row whose trials have all finished."""

    name: str
    query_counts: Sequence[float]  # Per identity.
    score_sums: Mapping[int, Sequence[float]]  # By seed: the objective's sum over each identity's queries.
    # As in `RowRecord`. Only the factor effects of a grid need them.
    settings: Mapping[str, Any] = field(default_factory=dict)
    export: Mapping[str, Any] = field(default_factory=dict)
    conditions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_outcomes(
        cls,
        name: str,
        outcomes_by_seed: Mapping[int, TrialOutcome],
        objective: str,
        settings: Mapping[str, Any] | None = None,
        export: Mapping[str, Any] | None = None,
        conditions: Mapping[str, str] | None = None,
    ) -> Self:
        query_counts = next(iter(outcomes_by_seed.values())).identities["queries"]
        score_sums = {seed: outcome.identities[objective] for seed, outcome in outcomes_by_seed.items()}
        return cls(name, query_counts, score_sums, settings or {}, export or {}, conditions or {})


def build_score_table(rows: Sequence[RowScores], tolerance: float, max_seeds: int | None) -> ScoreTable:
    """Return the table of `rows`, with their trials paired by seed."""
    seed_indices = {seed: index for index, seed in enumerate(sorted({seed for row in rows for seed in row.score_sums}))}
    query_counts = np.array(rows[0].query_counts, float)
    score_sums = np.zeros((len(rows), len(seed_indices), len(query_counts)))
    seed_mask = np.zeros(score_sums.shape[:2], bool)
    for row_index, row in enumerate(rows):
        for seed, sums in row.score_sums.items():
            score_sums[row_index, seed_indices[seed]] = sums
            seed_mask[row_index, seed_indices[seed]] = True
    return ScoreTable(score_sums, query_counts, seed_mask, tolerance, max_seeds)


def select_rows_for_next_seed(
    rows: Sequence[RowScores], reference: str, *, tolerance: float, max_seeds: int | None, factorial: bool
) -> list[str]:
    """Return the names of the rows that get another seed. With `factorial`, unsettled factor effects count too."""
    names = [row.name for row in rows]
    if not max_seeds or len(names) < 2 or reference not in names:
        return []
    reference_index = names.index(reference)
    effects = FactorialDesign(rows, rows[reference_index]).contrasts if factorial else {}
    score_table = build_score_table(rows, tolerance, max_seeds)
    mask = score_table.select_rows_for_next_seed(reference_index, effects.values())
    return [name for name, is_selected in zip(names, mask, strict=True) if is_selected]
