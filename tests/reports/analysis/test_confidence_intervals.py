import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.simulated_tables import NoiseModel
from reports.analysis.confidence_intervals import ScoreTable
from reports.analysis.critical_values import compute_dunnett_quantile, compute_pocock_alpha


def create_score_table(scores, counts, **options):
    """Return a table whose `scores`, [rows, seeds], are the same for every identity."""
    scores, counts = np.array(scores, float), np.array(counts, float)
    return ScoreTable(np.nan_to_num(scores)[..., None] * counts, counts, ~np.isnan(scores), **options)


@pytest.mark.parametrize(("degrees_of_freedom", "alpha"), list(itertools.product([2, 2.7, 9, 45, 800], [0.05, 1e-4])))
def test_dunnett_quantile_of_one_comparison_equals_students_t(degrees_of_freedom, alpha):
    assert compute_dunnett_quantile(1, np.array(degrees_of_freedom), alpha) == pytest.approx(
        stats.t.isf(alpha / 2, degrees_of_freedom), rel=0.005
    )


@pytest.mark.parametrize(("comparison_count", "degrees_of_freedom"), [(2, 4), (9, 18)])
def test_dunnett_quantile_matches_the_multivariate_t(comparison_count, degrees_of_freedom):
    bound = np.full(comparison_count, compute_dunnett_quantile(comparison_count, np.array(degrees_of_freedom), 0.05))
    joint = stats.multivariate_t(shape=(1 + np.eye(comparison_count)) / 2, df=degrees_of_freedom, seed=0)
    assert joint.cdf(bound, lower_limit=-bound) == pytest.approx(0.95, abs=0.002)


def test_interim_analyses_spend_alpha_in_total():
    z_statistics = np.random.default_rng(0).normal(size=(200_000, 10)).cumsum(1) / np.sqrt(np.arange(1, 11))
    bound = stats.norm.isf(compute_pocock_alpha(0.5, 50, 10) / 50 / 2)
    assert (abs(z_statistics[:, 2:]) > bound).any(1).mean() == pytest.approx(0.01, rel=0.08)


def test_without_identity_variance_the_interval_is_the_paired_t_over_shared_seeds():
    reference, row = [69.0, 69.2, 68.5, 69.9, 60.0], [70.0, 70.4, 71.1, 70.2]
    (difference,) = create_score_table([reference, [*row, np.nan]], [1, 2, 3]).compare_with_control(0).to_differences()
    assert difference.seed_count == 4
    assert difference.interval == pytest.approx(stats.ttest_rel(row, reference[:4]).confidence_interval(), rel=1e-3)


def test_without_seed_variance_the_interval_is_the_paired_t_over_identities():
    scores = np.random.default_rng(0).normal(70, 5, (2, 1, 31))
    (difference,) = (
        ScoreTable(scores.repeat(3, 1), np.ones(31), np.ones((2, 3), bool)).compare_with_control(0).to_differences()
    )
    assert difference.interval == pytest.approx(stats.ttest_rel(*scores[::-1, 0]).confidence_interval(), rel=1e-3)


@pytest.mark.parametrize(
    ("differences", "tolerance", "verdict"),
    [
        ([2, 2.1, 1.9], 1, "better"),
        ([0.2, 0.21, 0.19], 1, "better"),
        ([-2, -2.1, -1.9], 1, "worse"),
        ([0.1, -0.1, 0], 1, "equal"),
        ([0, 0, 0], 1, "equal"),
        ([0.1, -0.1, 0], 0.1, "unsettled"),
        ([3, -1, 1], 1, "unsettled"),
        ([2, 2.1, np.nan], 1, None),
    ],
)
def test_verdict_follows_from_interval_and_tolerance(differences, tolerance, verdict):
    reference = np.array([60.1, 70.3, 65.7])
    (difference,) = (
        create_score_table([reference, reference + differences], [1, 2, 3], tolerance=tolerance)
        .compare_with_control(0)
        .to_differences()
    )
    assert (difference.verdict, difference.interval is None) == (verdict, verdict is None)


@pytest.mark.parametrize("seed", range(10))
def test_intervals_are_invariant_to_common_effects_and_identity_order(seed):
    random = np.random.default_rng(seed)
    simulated, seeds = NoiseModel().sample_scores(random, random.normal(size=6), 7), random.integers(3, 8, 6)
    common_effects, order = (
        random.normal(0, 50, simulated.score_sums.shape[1:]),
        random.permutation(len(simulated.query_counts)),
    )
    other = replace(
        simulated,
        score_sums=(simulated.score_sums + common_effects)[..., order],
        query_counts=simulated.query_counts[order],
    )
    first, second = (sample.to_score_table(seeds).compare_with_control(2) for sample in (simulated, other))
    assert (*first.mean, *first.margin) == pytest.approx((*second.mean, *second.margin))


def test_two_point_gain_is_detected_with_three_seeds():
    random = np.random.default_rng(0)
    tables = [NoiseModel().sample_scores(random, 2.0 * (np.arange(10) == 1), 3).to_score_table(3) for _ in range(200)]
    assert np.mean([sample.compare_with_control(0).to_differences()[0].verdict == "better" for sample in tables]) > 0.85
    assert np.mean([sample.find_rows_not_worse_than_leader(1).sum() for sample in tables]) < 3
