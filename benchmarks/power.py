"""The trainings per row that detect a true gain with 80% power: unpaired intervals against the paired ones."""

import argparse
import math
from collections.abc import Callable

import numpy as np
from scipy import stats

from benchmarks.simulated_tables import NoiseModel, SimulatedScores, create_square_design
from reports.analysis.confidence_intervals import FAMILY_ALPHA, ScoreTable, SimultaneousIntervals
from reports.analysis.factor_effects import FactorialDesign

POWER = 0.8
SEED_COUNTS = (*range(3, 13), 14, 16, 18, 20, 23, 26, 30, 35, 40, 50, 60)
# Each noise model with the true gains that it is simulated at.
SETTINGS = ((NoiseModel(), (1.25, 1.5, 2.0)), (NoiseModel(training_std=1.0), (1.5, 2.0, 3.0)))

# (Scores, seed count) → (the fraction of gains detected, trainings per row).
PowerEstimator = Callable[[SimulatedScores, int], tuple[float, float]]


def compute_unpaired_power(simulated: SimulatedScores, seed_count: int, gain_indices: list[int]) -> float:
    """Return the detection rate of Welch's interval plus the identity variance, Bonferroni-corrected for all pairs."""
    sums, counts = simulated.score_sums[[0, *gain_indices], :seed_count], simulated.query_counts
    scores = sums.sum(2) / counts.sum()
    differences, seed_variances = scores.mean(1)[1:] - scores[0].mean(), scores.var(1, ddof=1) / seed_count
    # The limit of a bootstrap over identities.
    residuals = sums.mean(1)[1:] - sums[0].mean(0) - differences[:, None] * counts
    identity_variances = np.square(residuals).sum(1) / counts.sum() ** 2
    variances = seed_variances[1:] + seed_variances[0] + identity_variances
    denominators = (seed_variances[1:] ** 2 + seed_variances[0] ** 2) / (seed_count - 1)
    denominators += identity_variances**2 / (len(counts) - 1)
    p_values = stats.t.sf(differences / np.sqrt(variances), variances**2 / denominators)
    return float(np.mean(p_values < FAMILY_ALPHA / 2 / math.comb(len(simulated.score_sums), 2)))


def is_significantly_better(intervals: SimultaneousIntervals) -> np.ndarray:
    return intervals.is_significant() & (intervals.mean > 0)


def find_required_trainings(samples: list[SimulatedScores], estimate_power: PowerEstimator) -> float:
    """Return the mean trainings per row at the smallest of `SEED_COUNTS` that reaches `POWER`."""
    for seed_count in SEED_COUNTS:
        power, training_count = np.mean([estimate_power(sample, seed_count) for sample in samples], 0)
        if power >= POWER:
            return float(training_count)
    return math.inf


def compute_required_trainings_by_method(
    samples: list[SimulatedScores],
    gain_indices: list[int],
    compute_detection_rate: Callable[[ScoreTable], float],
    design: FactorialDesign | None = None,
) -> list[float]:
    """Return the required trainings per row with unpaired intervals, with fixed seeds, and with `seeds: auto`."""

    def estimate_adaptive_power(sample: SimulatedScores, max_seeds: int) -> tuple[float, float]:
        *_, final_table = sample.simulate_interim_analyses(max_seeds, design)
        return compute_detection_rate(final_table), final_table.seed_mask.sum(1).mean()

    estimators: list[PowerEstimator] = [
        lambda sample, seed_count: (compute_unpaired_power(sample, seed_count, gain_indices), seed_count),
        lambda sample, seed_count: (compute_detection_rate(sample.to_score_table(seed_count)), seed_count),
        estimate_adaptive_power,
    ]
    return [find_required_trainings(samples, estimator) for estimator in estimators]


def find_required_trainings_for_row_gain(noise: NoiseModel, gain: float, table_count: int) -> list[float]:
    random, gains = np.random.default_rng(0), gain * np.isin(range(10), (1, 2))
    samples = [noise.sample_scores(random, gains, SEED_COUNTS[-1]) for _ in range(table_count)]
    return compute_required_trainings_by_method(
        samples, [1, 2], lambda table: is_significantly_better(table.compare_with_control(0))[:2].mean()
    )


def find_required_trainings_for_factor_gain(noise: NoiseModel, gain: float, table_count: int) -> list[float]:
    """Return the trainings per row by method. The unpaired baseline uses the one row that changes only that level."""
    random, design = np.random.default_rng(0), create_square_design(outside_reference=False)
    samples = [noise.sample_scores(random, gain * (np.arange(9) % 3 == 1), SEED_COUNTS[-1]) for _ in range(table_count)]
    return compute_required_trainings_by_method(
        samples, [1], lambda table: is_significantly_better(design.estimate_effects(table)["b"])[0], design
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=500, help="tables per setting")
    table_count = parser.parse_args().tables
    scenarios = {
        "two rows of ten gain": find_required_trainings_for_row_gain,
        "one level of a factor gains": find_required_trainings_for_factor_gain,
    }
    for title, find_trainings_for_gain in scenarios.items():
        print(f"{title}\ntraining SD  gain  unpaired  fixed seeds   seeds: auto")
        for noise, gains in SETTINGS:
            for gain in gains:
                unpaired_count, *paired_counts = find_trainings_for_gain(noise, gain, table_count)
                cells = "  ".join(f"{count:5.1f} ({unpaired_count / count:.1f}×)" for count in paired_counts)
                print(f"{noise.training_std:11} {gain:5}  {unpaired_count:8.0f}  {cells}", flush=True)


if __name__ == "__main__":
    main()
