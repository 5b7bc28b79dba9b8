"""Synthetic score tables with known true differences, and a simulation of `seeds: auto` on them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reports.analysis.confidence_intervals import ScoreTable
from reports.analysis.factor_effects import FactorialDesign
from reports.schema import MIN_VERDICT_SEEDS, RowRecord

IDENTITY_COUNT = 86  # The size of VeRi-776's validation split.


@dataclass(frozen=True)
class SimulatedScores:
    score_sums: np.ndarray  # [rows, seeds, identities]
    query_counts: np.ndarray

    def to_score_table(self, seed_counts: int | np.ndarray, max_seeds: int | None = None) -> ScoreTable:
        """Return the table of each row's first `seed_counts` seeds."""
        seed_counts = np.broadcast_to(seed_counts, len(self.score_sums))
        seed_mask = np.arange(seed_counts.max()) < seed_counts[:, None]
        return ScoreTable(self.score_sums[:, : seed_counts.max()], self.query_counts, seed_mask, max_seeds=max_seeds)

    def simulate_interim_analyses(self, max_seeds: int, design: FactorialDesign | None = None) -> Iterator[ScoreTable]:
        """Yield the table at each round of `seeds: auto`, using the product's allocation rule."""
        seed_counts = np.full(len(self.score_sums), MIN_VERDICT_SEEDS)
        while True:
            yield (table := self.to_score_table(seed_counts, max_seeds))
            is_selected = table.select_rows_for_next_seed(0, design.contrasts.values() if design else ())
            if not is_selected.any():
                return
            seed_counts += is_selected


@dataclass(frozen=True, kw_only=True)
class NoiseModel:
    """Standard deviations of the random effects, in points of mAP. Row 0 is the reference."""

    training_std: float = 0.25  # Row × seed: affects all identities equally.
    residual_std: float = 3.0  # Row × seed × identity.
    row_identity_std: float = 1.5  # Row × identity: the same for every seed.
    noisy_row_index: int | None = None  # This row has three times `training_std` and `residual_std`.
    last_row_extra_std: float = 0.0  # Added to the last row's row × seed effect.
    forked_row_count: int = 0  # Rows that fork late from the reference's training, and so share most of its noise.
    has_heavy_tails: bool = False

    def sample_scores(self, random: np.random.Generator, gains: np.ndarray, seed_count: int) -> SimulatedScores:
        """`gains` are the rows' expected scores, up to a constant."""

        def sample_noise(*shape: int) -> np.ndarray:
            return random.standard_t(4, shape) / np.sqrt(2) if self.has_heavy_tails else random.standard_normal(shape)

        row_count = len(gains)
        row_noise = self.training_std * sample_noise(row_count, seed_count, 1)
        row_noise = row_noise + self.residual_std * sample_noise(row_count, seed_count, IDENTITY_COUNT)
        if self.noisy_row_index is not None:
            row_noise[self.noisy_row_index] *= 3
        row_noise[-1] += self.last_row_extra_std * sample_noise(seed_count, 1)
        row_noise += self.row_identity_std * sample_noise(row_count, 1, IDENTITY_COUNT)
        forked_rows = slice(1, 1 + self.forked_row_count)
        row_noise[forked_rows] = row_noise[0] + 0.3 * row_noise[forked_rows]
        common_scores = 70 + 15 * sample_noise(IDENTITY_COUNT) + 2 * sample_noise(seed_count, IDENTITY_COUNT)
        query_counts = random.poisson(6, IDENTITY_COUNT) + 2.0
        return SimulatedScores((common_scores + row_noise + gains[:, None, None]) * query_counts, query_counts)


CASES = {
    "plain": NoiseModel(),
    "one noisy row": NoiseModel(noisy_row_index=-1),
    "noisy reference": NoiseModel(noisy_row_index=0),
    "one unstable row": NoiseModel(last_row_extra_std=1.2),
    "shared prefix": NoiseModel(forked_row_count=3),
    "heavy tails": NoiseModel(has_heavy_tails=True),
    "no identity effect": NoiseModel(row_identity_std=0),
    "large seed effect": NoiseModel(training_std=2, residual_std=0.5, row_identity_std=3),
}


def create_square_design(*, outside_reference: bool) -> FactorialDesign:
    """Return a 3 × 3 grid of `a` and `b` (fastest). `outside_reference` prepends a row with neither, as in nla.yaml."""
    cells: list[dict[str, int]] = [{"on": 1, "a": a, "b": b} for a, b in itertools.product(range(3), repeat=2)]
    rows = [
        RowRecord(name=str(cell), settings=cell, recipe={}, export={"a": 0, "b": 0} | cell, published={}, trials=[])
        for cell in [{"on": 0}] * outside_reference + cells
    ]
    return FactorialDesign(rows, rows[0])
