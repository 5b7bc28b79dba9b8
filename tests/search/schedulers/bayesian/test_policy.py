"""The policy as a pure function: budgets, crossing curves, stored prefixes, and rebuilding from the log."""

import itertools
import random

import numpy as np
import pytest
from optuna.distributions import FloatDistribution
from scipy.optimize import check_grad

from search.schedulers.bayesian import gaussian_process
from search.schedulers.bayesian.candidates import (
    FINAL_LEVEL,
    LEVEL_COUNT,
    Candidate,
    get_level_epochs,
    get_rung_epochs,
    interpolate_level_scores,
)
from search.schedulers.bayesian.observations import SegmentOutcome
from search.schedulers.bayesian.policy import MultiFidelityPolicy
from search.schedulers.bayesian.search_space_transform import SearchSpaceTransform
from search.space.parameters import Parameter

EPOCH_COUNT, DECAY_EPOCH = 40, 20


def compute_quadratic_score(candidate, epoch):
    x, y = candidate.point
    return (60 - 60 * (x - 0.7) ** 2 - 30 * (y - 0.3) ** 2) * (1 - np.exp(-5 * epoch / candidate.epochs))


def compute_crossing_score(candidate, epoch):
    """A higher learning rate has a lower score before the decay, and a higher one after it."""
    rate, _ = candidate.point
    return (40 - 15 * rate) * epoch / (epoch + 3) if epoch <= DECAY_EPOCH else 60 - 60 * (rate - 0.8) ** 2


def create_grid(x_count, y_count, get_epochs=lambda x, y: EPOCH_COUNT):
    points = itertools.product(np.linspace(0, 1, x_count).tolist(), np.linspace(0, 1, y_count).tolist())
    return [Candidate(f"{x} {y}", (x, y), get_epochs(x, y), (DECAY_EPOCH,)) for x, y in points]


class SimulatedSearch:
    """A `CandidatePool` with its workers. Unlike the replay's pool, it also returns candidates that were started."""

    transform = SearchSpaceTransform([Parameter(name, FloatDistribution(0, 1)) for name in "xy"])

    def __init__(self, candidates, curve=compute_quadratic_score, seed=0):
        self.candidates, self.curve, self.seed = candidates, curve, seed
        self.points = np.array([candidate.point for candidate in candidates])
        self.reference = candidates[len(candidates) // 2]
        self.trained_epochs, self.log, self.final_scores, self.used_epochs = {}, [], {}, 0
        self.rebuild_policy()

    def find_candidates(self, points):
        return [self.candidates[index] for index in np.square(points[:, None] - self.points).sum(2).argmin(1)]

    def list_schedule_variants(self, candidate):
        return []

    def get_stored_prefix(self, candidate):
        epoch = self.trained_epochs.get(candidate.id, 0)
        return epoch, self.get_scores(candidate, epoch)

    def has_common_prefix(self, first, second, epoch):
        return False

    def get_scores(self, candidate, last_epoch):
        return {epoch: self.curve(candidate, epoch) for epoch in {*range(5, last_epoch, 5), last_epoch} - {0}}

    def call_hook(self, name, *arguments):
        self.log.append((name, arguments))
        getattr(self.policy.history, name)(*arguments)

    def report_scores(self, candidate, last_epoch, outcome=SegmentOutcome.PAUSED):
        self.call_hook("on_segment_end", candidate, self.get_scores(candidate, last_epoch), outcome)

    def rebuild_policy(self):
        self.policy = MultiFidelityPolicy(self.reference, self, self.seed)
        for name, arguments in self.log:
            getattr(self.policy.history, name)(*arguments)

    def run_search(self, budget_epochs, worker_count=1, before_step=lambda: None, outcomes=None):
        running, generator = [], random.Random(self.seed)
        while True:
            before_step()
            if len(running) < worker_count and (
                segment := self.policy.select_segment(budget_epochs - self.used_epochs)
            ):
                assert segment.until in get_rung_epochs(segment.candidate)
                assert segment.candidate not in [*self.final_scores, *(other.candidate for other in running)]
                self.used_epochs += segment.until - self.get_stored_prefix(segment.candidate)[0]
                self.call_hook("on_segment_start", segment.candidate, segment.until)
                running.append(segment)
            elif running:
                segment = running.pop(generator.randrange(len(running)))
                self.finish_segment(segment, outcomes[segment.candidate] if outcomes else SegmentOutcome.PAUSED)
            else:
                return self

    def finish_segment(self, segment, outcome):
        candidate, is_healthy = segment.candidate, outcome is SegmentOutcome.PAUSED
        self.trained_epochs[candidate.id] = segment.until
        self.report_scores(candidate, segment.until if is_healthy else 0, outcome)
        if not is_healthy or segment.until == candidate.epochs:
            self.final_scores[candidate] = self.curve(candidate, segment.until) if is_healthy else -np.inf


def test_rungs_increase_to_the_last_epoch_for_any_schedule():
    generator = random.Random(0)
    for _ in range(500):
        epoch_count = generator.randint(1, 200)
        decays = tuple(sorted(generator.sample(range(1, 220), generator.randint(0, 4))))
        rungs = get_rung_epochs(Candidate(0, (0.5,), epoch_count, decays, generator.randint(0, 30)))
        assert list(rungs) == sorted(set(rungs))
        assert (rungs[0] >= 1, rungs[-1]) == (True, epoch_count)


def test_rungs_follow_decays_and_skip_the_start_of_the_warmup():
    assert get_rung_epochs(Candidate(0, (0.5,), 90, (30, 60), 10)) == (5, 15, 32, 62, 90)


def test_scores_between_rungs_are_interpolated_up_to_the_last_scored_epoch():
    candidate = Candidate(0, (0.5,), 40)
    level_scores = interpolate_level_scores(candidate, {5: 7.0, 10: 7.0, 15: 7.0, 20: 7.0})
    assert get_level_epochs(candidate) == (1, 3, 7, 15, 25, 40)
    np.testing.assert_array_equal(level_scores, [np.nan, 7, 7, 7, np.nan, np.nan])


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_the_optimum_is_found_when_curves_cross_at_the_decay(seed, worker_count):
    search = SimulatedSearch(create_grid(11, 3), compute_crossing_score, seed).run_search(
        10 * EPOCH_COUNT, worker_count
    )
    assert max(search.final_scores, key=search.final_scores.get).point[0] == pytest.approx(0.8, abs=0.11)


def test_it_approaches_a_smooth_optimum_and_completes_few_of_the_started_candidates():
    searches = [SimulatedSearch(create_grid(21, 21), seed=seed).run_search(8 * EPOCH_COUNT) for seed in range(9)]
    gains = [max(search.final_scores.values()) - search.final_scores[search.reference] for search in searches]
    assert np.median(gains) > 2  # The maximum is 3.6.
    started_count = sum(len(search.trained_epochs) for search in searches)
    assert started_count > 2 * sum(len(search.final_scores) for search in searches)


@pytest.mark.parametrize("seed", range(12))
def test_the_budget_holds_with_evictions_failures_and_mixed_lengths(seed):
    generator = random.Random(seed)
    search = SimulatedSearch(create_grid(7, 7, lambda x, y: 2 + round(60 * y)), seed=seed)
    budget_epochs = generator.randint(32, 250)
    possible_outcomes = [SegmentOutcome.PAUSED] * 6 + [SegmentOutcome.DIVERGED, SegmentOutcome.FAILED]
    outcomes = {candidate: generator.choice(possible_outcomes) for candidate in search.candidates}

    def evict_checkpoints():
        for candidate in search.policy.rank_paused_candidates()[3:]:
            search.trained_epochs.pop(candidate.id, None)

    search.run_search(budget_epochs, generator.choice([1, 3, 8]), evict_checkpoints, outcomes)
    assert budget_epochs - 62 < search.used_epochs <= budget_epochs
    assert search.reference in search.final_scores


def test_a_budget_too_small_for_the_reference_starts_nothing():
    assert SimulatedSearch(create_grid(5, 5)).run_search(EPOCH_COUNT - 1).used_epochs == 0


@pytest.mark.parametrize("worker_count", [1, 8])
def test_the_end_of_the_budget_completes_a_paused_training(worker_count):
    search = SimulatedSearch(create_grid(21, 21)).run_search(int(2.6 * EPOCH_COUNT), worker_count)
    assert len(search.final_scores) == 2 < len(search.trained_epochs)


@pytest.mark.parametrize("worker_count", [1, 8])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (4, 3)])
def test_a_small_space_is_trained_exhaustively(shape, worker_count):
    search = SimulatedSearch(create_grid(*shape), lambda candidate, epoch: 5.0).run_search(
        100 * EPOCH_COUNT, worker_count
    )
    assert set(search.final_scores) == set(search.candidates)
    assert search.used_epochs == EPOCH_COUNT * len(search.candidates)


@pytest.mark.parametrize("worker_count", [1, 4])
def test_a_policy_rebuilt_from_its_log_before_every_decision_decides_identically(worker_count):
    original, rebuilt, other_seed = (SimulatedSearch(create_grid(15, 15), seed=seed) for seed in (3, 3, 4))

    def query_policy():
        original.policy.select_segment(77)
        original.policy.rank_paused_candidates()

    original.run_search(5 * EPOCH_COUNT, worker_count, query_policy)
    assert rebuilt.run_search(5 * EPOCH_COUNT, worker_count, rebuilt.rebuild_policy).log == original.log
    assert other_seed.run_search(5 * EPOCH_COUNT, worker_count).log != original.log


def test_a_schedule_variant_with_a_stored_prefix_fits_into_the_last_epochs(monkeypatch):
    search = SimulatedSearch(create_grid(5, 5)).run_search(3 * EPOCH_COUNT)
    variant = Candidate("later decay", (0.5, 0.6), EPOCH_COUNT, (35,))
    monkeypatch.setattr(search, "list_schedule_variants", lambda candidate: [variant])
    search.trained_epochs = {variant.id: 35}
    segment = search.policy.select_segment(5)
    assert (segment.candidate, segment.until) == (variant, 37)
    search.trained_epochs = {}
    assert search.policy.select_segment(5) is None


def test_a_divergence_lowers_predictions_and_a_failure_does_not():
    medians = {}
    for outcome in (SegmentOutcome.DIVERGED, SegmentOutcome.FAILED):
        search = SimulatedSearch(create_grid(5, 5))
        for candidate in search.candidates:
            is_healthy = candidate.point[0] < 0.7
            search.report_scores(
                candidate, EPOCH_COUNT * is_healthy, SegmentOutcome.COMPLETED if is_healthy else outcome
            )
        medians[outcome] = search.policy.predict_final_scores(np.array([[0.9, 0.3]]))[0, 0]
    assert medians[SegmentOutcome.DIVERGED] < 30 < 45 < medians[SegmentOutcome.FAILED]


def test_paused_candidates_are_ranked_by_expected_improvement_after_the_reference():
    search = SimulatedSearch(create_grid(5, 5))
    for candidate in search.candidates:
        search.report_scores(candidate, 25)
    ranking = search.policy.rank_paused_candidates()
    assert (len(ranking), ranking[0], ranking[1].point) == (25, search.reference, (0.75, 0.25))
    search.call_hook("on_segment_start", ranking[1], EPOCH_COUNT)
    assert ranking[1] not in search.policy.rank_paused_candidates()


def test_predictions_are_in_score_units_and_their_intervals_cover_the_true_scores():
    search = SimulatedSearch(create_grid(21, 21))
    assert np.isnan(search.policy.predict_final_scores(search.points)).all()
    for candidate in random.Random(0).sample(search.candidates, 30):
        search.report_scores(candidate, EPOCH_COUNT)
    median, low, high = search.policy.predict_final_scores(search.points)
    true_scores = np.array([compute_quadratic_score(candidate, EPOCH_COUNT) for candidate in search.candidates])
    assert np.median(np.abs(median - true_scores)) < 1
    assert np.mean((low <= true_scores) & (true_scores <= high)) > 0.8
    assert np.median(high - low) < 8


def test_the_analytic_gradient_of_the_kernel_fit_matches_finite_differences(monkeypatch):
    generator, errors, minimize = np.random.default_rng(0), [], gaussian_process.minimize
    is_observed = np.arange(LEVEL_COUNT) <= generator.integers(0, FINAL_LEVEL + 1, (20, 1))
    scores = np.where(is_observed, generator.normal(size=(20, LEVEL_COUNT)), np.nan)

    def check_and_minimize(compute_loss, start, **options):
        point = generator.normal(0, 0.3, len(start))
        errors.append(check_grad(lambda x: compute_loss(x)[0], lambda x: compute_loss(x)[1], point))
        return minimize(compute_loss, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", check_and_minimize)
    gaussian_process.fit_kernel(generator.random((20, 3)), scores)
    assert errors[0] < 1e-2


@pytest.mark.parametrize("training_count", [500, 1500])
def test_the_matrices_that_a_decision_factorises_do_not_grow_with_the_search(training_count, monkeypatch):
    """Factorising is cubic in the matrix size. `benchmarks.decisions` measures the time."""
    search = SimulatedSearch(create_grid(40, 40))
    for index, candidate in enumerate(random.Random(0).sample(search.candidates, training_count)):
        search.report_scores(candidate, get_rung_epochs(candidate)[index % LEVEL_COUNT])
    search.report_scores(search.reference, EPOCH_COUNT)
    assert np.isfinite(search.policy.history.build_score_matrix()).sum() > 1200
    sizes, factorise = [], np.linalg.cholesky

    def record_and_factorise(matrix):
        sizes.append(len(matrix))
        return factorise(matrix)

    monkeypatch.setattr(np.linalg, "cholesky", record_and_factorise)
    assert search.policy.select_segment(1000).candidate != search.reference
    # The last two are the posteriors, for the acquisition function and for TPE. The others fit the kernel.
    assert max(sizes[:-2]) <= 220
    assert max(sizes[-2:]) <= 1100
