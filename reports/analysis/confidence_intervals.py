"""Simultaneous paired confidence intervals for differences between rows, with seeds and identities as random effects.

The model is that of multi-reader, multi-case studies, with seeds as readers and query identities as cases.
docs/reports.md gives the formulas. The inputs are plain arrays, so simulations run the same code as reports.

References:
    Obuchowski and Rockette (1995). Hypothesis testing of diagnostic accuracy for multiple readers and multiple tests:
        an ANOVA approach with dependent observations. Communications in Statistics - Simulation and Computation 24.
    Hillis (2007). A comparison of denominator degrees of freedom methods for multiple observer ROC analysis.
        Statistics in Medicine 26.
    Satterthwaite (1946). An approximate distribution of estimates of variance components. Biometrics Bulletin 2.
    Hsu (1984). Constrained simultaneous confidence intervals for multiple comparisons with the best. Annals of
        Statistics 12.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from reports.analysis.critical_values import compute_dunnett_quantile, compute_pocock_alpha
from reports.schema import DEFAULT_TOLERANCE, MIN_VERDICT_SEEDS

FAMILY_ALPHA = 0.05
# A row gets another seed while its probability of a verdict by `max_seeds` is at least this.
MIN_VERDICT_PROBABILITY = 0.1
MAX_POOLED_ROWS = 200  # Pooling more rows costs time and does not narrow the intervals measurably.
_SMALL_SAMPLE_PENALTY = 10  # About the smallest value that keeps a two-row table at `FAMILY_ALPHA` in simulation.
_MIN_VARIANCE = 1e-12  # Prevents floating-point error from being reported as a significant difference.
_UNLIMITED_SEEDS = 10**6

Verdict = Literal["better", "worse", "equal", "unsettled"]
ContrastWeights = Sequence[tuple[int, float]]  # (Row index, weight) terms. Weights of a repeated index are summed.


@dataclass(frozen=True)
class Difference:
    """The estimate of one contrast."""

    mean: float
    seed_count: int  # The number of seeds that all rows of the contrast share.
    margin: float | None = None  # The interval's half-width. None if there are too few seeds or identities.
    verdict: Verdict | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def is_significant(self) -> bool:
        return self.verdict in ("better", "worse")


class Contrasts:
    """Linear combinations of a table's rows, as a sparse [contrasts, rows] matrix."""

    def __init__(self, row_count: int, contrasts: Sequence[ContrastWeights]) -> None:
        entries = [(index, row, weight) for index, terms in enumerate(contrasts) for row, weight in terms]
        contrast_indices, row_indices, weights = zip(*entries, strict=True)
        self.count = len(contrasts)
        self.weights = sparse.csr_array((weights, (contrast_indices, row_indices)), shape=(self.count, row_count))
        self.absolute_weights = abs(self.weights)

    def get_row_indices(self, contrast_index: int) -> np.ndarray:
        return self.weights.indices[slice(*self.weights.indptr[contrast_index : contrast_index + 2])]


@functools.lru_cache(maxsize=64)
def _create_control_contrasts(row_count: int, control_index: int) -> Contrasts:
    other_indices = [index for index in range(row_count) if index != control_index]
    return Contrasts(row_count, [[(index, 1.0), (control_index, -1.0)] for index in other_indices])


@dataclass(frozen=True)
class SimultaneousIntervals:
    """Confidence intervals with family-wise error rate `alpha`. Each array has one entry per contrast."""

    mean: np.ndarray
    seed_counts: np.ndarray
    seed_variance: np.ndarray  # The component of the mean's variance that more seeds reduce.
    identity_variance: np.ndarray  # The component that only more identities reduce.
    seed_degrees_of_freedom: np.ndarray
    identity_count: int
    tolerance: float
    comparison_count: int
    alpha: float

    def compute_margin(self, seed_counts: np.ndarray | int) -> np.ndarray:
        """Return the half-widths, projected to `seed_counts` seeds. NaN where there are too few seeds or identities."""
        seed_variance = self.seed_variance * self.seed_counts / seed_counts
        seed_dof = self.seed_degrees_of_freedom * np.maximum(seed_counts - 1, 1) / np.maximum(self.seed_counts - 1, 1)
        # Satterthwaite's approximation overstates the degrees of freedom when a variance from few seeds is
        # underestimated, which gave up to 8% false verdicts for two rows. The penalty raises that component's weight.
        seed_weight = seed_variance * (1 + _SMALL_SAMPLE_PENALTY / seed_dof**2)
        denominator = seed_weight**2 / seed_dof + self.identity_variance**2 / max(self.identity_count - 1, 2)
        degrees_of_freedom = (seed_weight + self.identity_variance) ** 2 / denominator
        quantile = compute_dunnett_quantile(self.comparison_count, degrees_of_freedom, self.alpha)
        margin = quantile * np.sqrt(seed_variance + self.identity_variance)
        return np.where((self.seed_counts >= MIN_VERDICT_SEEDS) & (self.identity_count > 2), margin, np.nan)

    @functools.cached_property
    def margin(self) -> np.ndarray:
        return self.compute_margin(self.seed_counts)

    def is_significant(self) -> np.ndarray:
        return abs(self.mean) > self.margin

    def is_equivalent(self) -> np.ndarray:
        return ~self.is_significant() & (abs(self.mean) + self.margin <= self.tolerance)

    def is_unsettled(self) -> np.ndarray:
        return ~(self.is_significant() | self.is_equivalent() | np.isnan(self.margin))

    def is_limited_by_identities(self) -> np.ndarray:
        """Return where a contrast would stay unsettled with any number of seeds, at its current mean."""
        settling_margin = np.maximum(abs(self.mean), self.tolerance - abs(self.mean))
        return self.is_unsettled() & (self.compute_margin(_UNLIMITED_SEEDS) > settling_margin)

    def may_reach_verdict_by_max_seeds(self, max_seeds: int) -> np.ndarray:
        """Return where an unsettled contrast has at least `MIN_VERDICT_PROBABILITY` of a verdict by `max_seeds`."""
        if not (is_open := self.is_unsettled() & (self.seed_counts < max_seeds)).any():
            return is_open
        final_margin = self.compute_margin(np.maximum(self.seed_counts, max_seeds))
        # Only the remaining seeds can still change the mean.
        final_mean_std = np.sqrt(self.seed_variance * np.maximum(1 - self.seed_counts / max_seeds, _MIN_VARIANCE))

        def compute_probability_within_bound(bound: np.ndarray) -> np.ndarray:
            return ndtr((bound - self.mean) / final_mean_std) - ndtr((-bound - self.mean) / final_mean_std)

        equivalence_bound = np.minimum(np.maximum(self.tolerance - final_margin, 0), final_margin)
        probability = (
            1 - compute_probability_within_bound(final_margin) + compute_probability_within_bound(equivalence_bound)
        )
        return is_open & (probability >= MIN_VERDICT_PROBABILITY)

    def to_differences(self) -> list[Difference]:
        conditions = [self.is_significant() & (self.mean > 0), self.is_significant(), self.is_equivalent()]
        verdicts = np.select(conditions, ["better", "worse", "equal"], "unsettled")
        columns = (column.tolist() for column in (self.mean, self.seed_counts, self.margin, verdicts))
        return [
            Difference(mean, seed_count) if np.isnan(margin) else Difference(mean, seed_count, margin, verdict)
            for mean, seed_count, margin, verdict in zip(*columns, strict=True)
        ]


class ScoreTable:
    """Scores of rows on the same identities. A contrast is estimated on the seeds that all of its rows have."""

    def __init__(
        self,
        score_sums: np.ndarray,  # [rows, seeds, identities]: the sum over each identity's queries.
        query_counts: np.ndarray,  # [identities]
        seed_mask: np.ndarray,  # [rows, seeds]: which entries of `score_sums` are valid.
        tolerance: float = DEFAULT_TOLERANCE,
        max_seeds: int | None = None,
    ) -> None:
        self.row_count, self.identity_count, self.seed_mask = len(score_sums), len(query_counts), seed_mask
        self.tolerance, self.max_seeds = tolerance, max_seeds
        self._scores = score_sums.sum(2) / query_counts.sum()  # [rows, seeds]
        self._residuals = (score_sums - self._scores[..., None] * query_counts) / query_counts.mean()
        # Verdicts and seed allocation request the same intervals.
        self.estimate_contrasts = functools.cache(self._estimate_contrasts)

    def compare_with_control(self, control_index: int) -> SimultaneousIntervals:
        """Return the intervals of each other row minus the control row, in row order."""
        return self.estimate_contrasts(_create_control_contrasts(self.row_count, control_index))

    def find_rows_not_worse_than_leader(self, leader_index: int) -> np.ndarray:
        """Return a mask of the rows that are not significantly worse than the leading row (Hsu, 1984).

        With the two-sided quantile the set never contradicts a verdict, and keeps its coverage if the best row has a
        high variance.
        """
        intervals = self.compare_with_control(leader_index)
        return _insert_control_value(~(intervals.is_significant() & (intervals.mean < 0)), leader_index, True)

    def select_rows_for_next_seed(
        self, reference_index: int, effects: Iterable[tuple[Contrasts, float]] = ()
    ) -> np.ndarray:
        """Return a mask of the unsettled rows for which more seeds may settle their verdict or one of `effects`.

        `effects` holds each factor's contrasts and its fraction of alpha. The reference is selected whenever a row
        would otherwise have more seeds than it.
        """
        seed_counts, max_seeds = self.seed_mask.sum(1), self.max_seeds or 0
        row_intervals = self.compare_with_control(reference_index)
        is_promising = _insert_control_value(
            row_intervals.may_reach_verdict_by_max_seeds(max_seeds), reference_index, False
        )
        is_settled = _insert_control_value(~row_intervals.is_unsettled(), reference_index, False)
        for contrasts, alpha_fraction in effects:
            effect_intervals = self.estimate_contrasts(contrasts, alpha_fraction)
            for effect_index in np.flatnonzero(effect_intervals.may_reach_verdict_by_max_seeds(max_seeds)).tolist():
                row_indices = contrasts.get_row_indices(effect_index)
                limiting_indices = row_indices[seed_counts[row_indices] == effect_intervals.seed_counts[effect_index]]
                is_promising[limiting_indices] |= not is_settled[limiting_indices].any()
        # A seed that the reference lacks adds no pair.
        is_selected = is_promising & (seed_counts <= seed_counts[reference_index])
        is_selected[reference_index] = (is_promising & (seed_counts >= seed_counts[reference_index])).any()
        return is_selected

    def _estimate_contrasts(
        self, contrasts: Contrasts, alpha_fraction: float = 1.0, *, has_common_control: bool = True
    ) -> SimultaneousIntervals:
        """Return intervals that spend `alpha_fraction` jointly if `has_common_control` (Dunnett), else each."""
        comparison_count = contrasts.count if has_common_control else 1
        shared_seeds = contrasts.absolute_weights @ ~self.seed_mask == 0
        residuals = (contrasts.weights @ self._residuals.reshape(self.row_count, -1)).reshape(*shared_seeds.shape, -1)
        squares = _compute_mean_squares(contrasts.weights @ self._scores, residuals, shared_seeds)
        variance_ratio, pooled_dof = self._pooled_variance_ratio
        seed_counts, pooled_variance = shared_seeds.sum(1), squares.interaction * variance_ratio
        # A contrast's seed variance above the pooled estimate is added, with its own degrees of freedom.
        excess_variance = np.maximum(squares.seed - pooled_variance, 0)
        combined_dof = (pooled_variance + excess_variance) ** 2 / (
            pooled_variance**2 / pooled_dof + excess_variance**2 / np.maximum(seed_counts - 1, 2)
        )
        return SimultaneousIntervals(
            mean=squares.mean,
            seed_counts=seed_counts,
            seed_variance=pooled_variance + excess_variance,
            identity_variance=np.maximum(squares.identity - squares.interaction, 0),
            seed_degrees_of_freedom=np.minimum(combined_dof, pooled_dof),
            identity_count=self.identity_count,
            tolerance=self.tolerance,
            comparison_count=comparison_count,
            alpha=compute_pocock_alpha(FAMILY_ALPHA * alpha_fraction, comparison_count, self.max_seeds),
        )

    @functools.cached_property
    def _pooled_variance_ratio(self) -> tuple[float, float]:
        """The pooled ratio MS(seed) / MS(seed × identity), and its degrees of freedom.

        MS(seed × identity) has hundreds of degrees of freedom per contrast, so only the ratio needs pooling. It is
        pooled over Helmert contrasts, which are independent, unlike differences from the reference.
        """
        order = np.argsort(-self.seed_mask.sum(1), kind="stable")[:MAX_POOLED_ROWS]
        preceding_counts = np.arange(1, len(order))[:, None]
        scores, residuals = self._scores[order], self._residuals[order]
        shared_seeds = np.logical_and.accumulate(self.seed_mask[order])[1:]
        squares = _compute_mean_squares(
            scores[1:] - scores.cumsum(0)[:-1] / preceding_counts,
            residuals[1:] - residuals.cumsum(0)[:-1] / preceding_counts[..., None],
            shared_seeds,
        )
        # Rows with identical scores carry no information about the variance.
        dof = np.maximum(shared_seeds.sum(1) - 1, 0) * (squares.seed + squares.interaction > _MIN_VARIANCE)
        if dof.sum() < 2:
            return 1.0, 2.0
        return max(1.0, (squares.seed / squares.interaction) @ dof / dof.sum()), dof.sum()


def _insert_control_value(values: np.ndarray, control_index: int, control_value: bool) -> np.ndarray:
    return np.concatenate([values[:control_index], [control_value], values[control_index:]])


class _MeanSquares(NamedTuple):
    """Per contrast: its mean, and the two-way ANOVA's mean squares divided by seed count × identity count."""

    mean: np.ndarray
    seed: np.ndarray
    identity: np.ndarray
    interaction: np.ndarray


def _compute_mean_squares(scores: np.ndarray, residuals: np.ndarray, shared_seeds: np.ndarray) -> _MeanSquares:
    """`scores` and the mask `shared_seeds` are [contrasts, seeds]; `residuals` is [contrasts, seeds, identities]."""
    seed_counts, identity_count = np.maximum(shared_seeds.sum(1), 1), residuals.shape[2]
    seed_dof, identity_dof = np.maximum(seed_counts - 1, 1), max(identity_count - 1, 1)
    mean = (scores * shared_seeds).sum(1) / seed_counts
    seed_square = (np.square(scores - mean[:, None]) * shared_seeds).sum(1) / seed_dof / seed_counts
    identity_means = np.einsum("cs,csi->ci", shared_seeds / seed_counts[:, None], residuals)
    identity_square = np.square(identity_means).sum(1) / identity_dof / identity_count
    total = (np.einsum("csi,csi->cs", residuals, residuals) * shared_seeds).sum(1) / identity_dof / identity_count
    interaction_square = (total / seed_counts - identity_square) / seed_dof
    return _MeanSquares(mean, seed_square, identity_square, np.maximum(interaction_square, _MIN_VARIANCE))
