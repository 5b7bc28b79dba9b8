"""Multi-fidelity Bayesian optimisation that pauses and promotes trainings.

Each free slot gets the segment, of a new candidate or a paused one, with the highest expected improvement of the final
score per epoch that is not yet stored. docs/search.md describes the method.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from reports.analysis.pareto import find_pareto_front
from search.schedulers.bayesian.acquisition import (
    HypervolumeImprovement,
    Improvement,
    ScoreImprovement,
    compute_improvement_per_epoch,
)
from search.schedulers.bayesian.candidates import (
    FINAL_LEVEL,
    LEVEL_COUNT,
    Candidate,
    CandidatePool,
    TrainingSegment,
    get_level_epochs,
    interpolate_level_scores,
)
from search.schedulers.bayesian.gaussian_process import NEW_TRAINING_INDEX, GaussianProcess
from search.schedulers.bayesian.observations import REFERENCE_INDEX, ObservationHistory, SegmentOutcome
from search.schedulers.bayesian.proposals import ProposalGenerator

MIN_LEADER_LEVEL = 2  # Leading at an earlier level mostly indicates a high learning rate.
MAX_SKIP_LEVEL = 3  # A segment may pass earlier rungs without a pause, but none from this level on.

# Corrects two biases of the acquisition function: the maximum over many samples is optimistic, and a late score is
# more informative for the surrogate than an early one.
NEW_CANDIDATE_DISCOUNT = 0.6
RESERVED_CANDIDATE_COUNT = 2  # The budget always covers finishing this many of the best started candidates.
# While more than EXPLOITATION_TRAININGS remain, the improvement threshold is raised by EXPLORATION_MARGIN prior
# standard deviations, because a small gain would probably be superseded. With two objectives it is not raised.
EXPLORATION_MARGIN = 0.5
EXPLOITATION_TRAININGS = 2.5
HYPERVOLUME_COST_FACTOR = 1.1  # The hypervolume extends to this multiple of the highest inference cost.
SHORTLIST_SIZE = 16
PREDICTION_COVERAGE = 0.9

# On matrices this small, more BLAS threads are several times slower, and their count can change a sum's last bit.
_limit_blas_threads = partial(ThreadpoolController().limit, limits=1, user_api="blas")


@dataclass(frozen=True)
class _TrainableCandidate:
    """A candidate that can be trained further."""

    candidate: Candidate
    index: int  # NEW_TRAINING_INDEX if it was never started.
    resume_epoch: int
    scored_epoch: int  # Later than `resume_epoch` after its checkpoint was evicted.
    prefix_scores: Mapping[int, float]  # Of a stored prefix that was not reported to the policy.

    @property
    def is_new(self) -> bool:
        return self.index == NEW_TRAINING_INDEX

    @property
    def next_rung(self) -> int:
        rungs = (epoch for epoch in get_level_epochs(self.candidate) if epoch > self.scored_epoch)
        return next(rungs, self.candidate.epochs)

    @property
    def next_segment(self) -> TrainingSegment:
        return TrainingSegment(self.candidate, self.next_rung)

    @property
    def segment_epochs(self) -> int:
        return self.next_rung - self.resume_epoch

    @property
    def remaining_epochs(self) -> int:
        return self.candidate.epochs - self.resume_epoch

    @property
    def level_epochs(self) -> list[float]:
        rung = self.next_rung
        return [epoch - self.resume_epoch if epoch >= rung else math.nan for epoch in get_level_epochs(self.candidate)]


class MultiFidelityPolicy:
    """Selects training segments from the results that its `history` has recorded.

    A selection depends only on the seed, the pool, the ordered results and the running segments, so a policy that is
    rebuilt from the search log continues identically. If candidates have an inference cost, it searches the Pareto
    front of score and cost.
    """

    def __init__(
        self,
        reference: Candidate,
        pool: CandidatePool,
        seed: int,
        sampler_name: str | None = None,
        enqueued: Sequence[Candidate] = (),
    ) -> None:
        self.reference, self._pool = reference, pool
        self.history = ObservationHistory(reference)
        self._proposals = ProposalGenerator(self.history, pool, seed, sampler_name, enqueued)

    def select_segment(self, budget_epochs: int) -> TrainingSegment | None:
        """Return the next segment of a candidate that can finish within `budget_epochs`. It has no side effect.

        `budget_epochs` excludes the epochs of running segments. None means to wait for a result, or, if nothing is
        running, that the search is over.
        """
        unfinished = self._list_unfinished_candidates()
        if unfinished and unfinished[0].index == REFERENCE_INDEX:
            # Every result is compared with the reference's, so its epochs have priority.
            reference = unfinished.pop(0)
            if self._can_start(reference) and reference.remaining_epochs <= budget_epochs:
                return reference.next_segment
            budget_epochs = max(0, budget_epochs - reference.remaining_epochs)
        scores = self.history.build_score_matrix()
        started = [option for option in unfinished if option.remaining_epochs <= budget_epochs]
        scored_count = int((~np.isnan(scores)).any(1).sum())
        unreserved_epochs = budget_epochs - min((option.remaining_epochs for option in started), default=0)
        with _limit_blas_threads():
            initial_candidates = self._proposals.iterate_initial_candidates(scored_count)
            for option in self._iterate_affordable_new_candidates(initial_candidates, budget_epochs):
                if option.segment_epochs <= unreserved_epochs:
                    return option.next_segment
            if not scored_count:
                return next((option.next_segment for option in started if self._can_start(option)), None)
            surrogate = self.history.build_surrogate(scores)
            proposals = self._proposals.propose_candidates(self._find_leading_candidate_indices(surrogate, scores))
            options = [*started, *self._iterate_affordable_new_candidates(proposals, budget_epochs)]
            return self._maximize_acquisition(options, surrogate, scores, budget_epochs) if options else None

    def rank_paused_candidates(self) -> list[Candidate]:
        """Return the paused candidates by descending expected improvement, after the reference if that is paused."""
        indices = self.history.latest_observations.keys() - self.history.running_until.keys()
        paused = [option for option in self._list_unfinished_candidates() if option.index in indices]
        scores = self.history.build_score_matrix()
        if paused and not np.isnan(scores).all():
            with _limit_blas_threads():
                surrogate = self.history.build_surrogate(scores)
                improvement = self._create_improvement(paused, surrogate, scores, margin=0)
                expectations = _compute_expected_improvements(paused, surrogate, improvement)
            order = np.lexsort((-expectations, np.array([option.index != REFERENCE_INDEX for option in paused])))
            paused = [paused[position] for position in order]
        return [option.candidate for option in paused]

    def predict_final_scores(self, points: np.ndarray) -> np.ndarray:
        """Return the median and the prediction interval [3, points] of the final score of new trainings at `points`.

        All are NaN until a training has completed, because nothing else determines the level of final scores.
        """
        scores = self.history.build_score_matrix()
        if np.isnan(scores[:, FINAL_LEVEL]).all():
            return np.full((3, len(points)), np.nan)
        with _limit_blas_threads():
            surrogate = self.history.build_surrogate(scores)
            mean, std = surrogate.predict_final(points, np.full(len(points), NEW_TRAINING_INDEX))
        half_width = ndtri((1 + PREDICTION_COVERAGE) / 2) * std
        quantiles = surrogate.unwarp_final_scores(np.array([mean, mean - half_width, mean + half_width]))
        return np.maximum(quantiles, np.nanmin(scores))  # The surrogate's lower tail is unbounded, but scores are not.

    def _list_unfinished_candidates(self) -> list[_TrainableCandidate]:
        """Return the reference and the started candidates. A running one counts from the end of its segment."""
        options = []
        for index, candidate in enumerate(self.history.candidates):
            observation = self.history.latest_observations.get(index)
            if index in self.history.running_until:
                if (until := self.history.running_until[index]) < candidate.epochs:
                    options.append(_TrainableCandidate(candidate, index, until, until, {}))
            elif observation is None or observation.outcome is SegmentOutcome.PAUSED:
                resume_epoch, _ = self._pool.get_stored_prefix(candidate)
                scored_epoch = max(resume_epoch, observation.epoch if observation else 0)
                options.append(_TrainableCandidate(candidate, index, resume_epoch, scored_epoch, {}))
        return options

    def _iterate_affordable_new_candidates(
        self, candidates: Iterable[Candidate], budget_epochs: int
    ) -> Iterator[_TrainableCandidate]:
        seen_ids: set[Hashable] = set(self.history.indices)
        for candidate in candidates:
            if candidate.id not in seen_ids:
                seen_ids.add(candidate.id)
                epoch, scores = self._pool.get_stored_prefix(candidate)
                option = _TrainableCandidate(candidate, NEW_TRAINING_INDEX, epoch, epoch, scores)
                if option.remaining_epochs <= budget_epochs and self._can_start(option):
                    yield option

    def _can_start(self, option: _TrainableCandidate) -> bool:
        """Return False if a running segment trains the option's next epoch, which would then be charged twice."""
        return option.index not in self.history.running_until and not any(
            option.remaining_epochs
            and option.resume_epoch < until
            and self._pool.has_common_prefix(option.candidate, self.history.candidates[index], option.resume_epoch + 1)
            for index, until in self.history.running_until.items()
        )

    def _find_leading_candidate_indices(self, surrogate: GaussianProcess, scores: np.ndarray) -> list[int]:
        """Return the reference's index and those of each late level's two best, or of the predicted Pareto front."""
        if self.reference.inference_cost:
            indices = np.flatnonzero(~np.isnan(scores).all(1))
            means, _ = surrogate.predict_final(surrogate.points[indices], indices)
            front = find_pareto_front(self.history.inference_costs[indices].tolist(), means.tolist())
            return [REFERENCE_INDEX, *indices[front].tolist()]
        late_scores = scores[:, MIN_LEADER_LEVEL:]
        top_indices = np.argsort(-late_scores, axis=0, kind="stable")[:2]
        return [REFERENCE_INDEX, *top_indices[~np.isnan(np.take_along_axis(late_scores, top_indices, 0))].tolist()]

    def _create_improvement(
        self, options: Sequence[_TrainableCandidate], surrogate: GaussianProcess, scores: np.ndarray, margin: float
    ) -> Improvement:
        """Return the improvement on the final scores, with predictions for the reference and running final segments."""
        history = self.history
        finishing = (
            index for index, until in history.running_until.items() if until >= history.candidates[index].epochs
        )
        predicted_indices = np.array([REFERENCE_INDEX, *finishing])
        predicted, _ = surrogate.predict_final(surrogate.points[predicted_indices], predicted_indices)
        final_scores = surrogate.warp_scores(scores)[:, FINAL_LEVEL]
        final_scores[predicted_indices] = np.fmax(final_scores[predicted_indices], predicted)
        if not self.reference.inference_cost:
            return ScoreImprovement(float(np.nanmax(final_scores)) + margin)
        is_final, costs = ~np.isnan(final_scores), history.inference_costs
        final_scores, final_costs = final_scores[is_final], costs[is_final]
        front = find_pareto_front(final_costs.tolist(), final_scores.tolist())
        max_cost = max(costs.max(), *(option.candidate.inference_cost for option in options))
        # Below the cheapest completed candidate, the score to beat is the worst that is predicted for any started one.
        all_means, _ = surrogate.predict_final(surrogate.points, np.arange(len(costs)))
        return HypervolumeImprovement(
            edges=np.r_[0, final_costs[front], HYPERVOLUME_COST_FACTOR * max_cost],
            thresholds=np.r_[min(all_means.min(), final_scores.min()), final_scores[front]],
        )

    def _maximize_acquisition(
        self, options: list[_TrainableCandidate], surrogate: GaussianProcess, scores: np.ndarray, budget_epochs: int
    ) -> TrainingSegment | None:
        is_exploring = budget_epochs > EXPLOITATION_TRAININGS * self.reference.epochs
        margin = EXPLORATION_MARGIN * surrogate.kernel.prior_std if is_exploring else 0
        improvement = self._create_improvement(options, surrogate, scores, margin)
        expectations = _compute_expected_improvements(options, surrogate, improvement)
        # Only a completed training is a result, so the epochs to complete the best started candidates are reserved.
        ranked = [options[position] for position in np.argsort(-expectations, kind="stable")]
        reserved_indices, unreserved_epochs = set(), budget_epochs
        for option in [option for option in ranked if not option.is_new][:RESERVED_CANDIDATE_COUNT]:
            if option.remaining_epochs <= unreserved_epochs:
                reserved_indices.add(option.index)
                unreserved_epochs -= option.remaining_epochs
        # `compute_forecast` is expensive: evaluate only the top SHORTLIST_SIZE options per category (paused, new, and
        # new with a stored prefix).
        categories: dict[tuple[bool, bool], list[_TrainableCandidate]] = {}
        remaining_fractions = [max(option.remaining_epochs, 1) / option.candidate.epochs for option in options]
        for position in np.argsort(-expectations / remaining_fractions):
            option = options[position]
            is_affordable = option.index in reserved_indices or option.segment_epochs <= unreserved_epochs
            if is_affordable and self._can_start(option):
                categories.setdefault((option.is_new, bool(option.prefix_scores)), []).append(option)
        shortlist = [option for category in categories.values() for option in category[:SHORTLIST_SIZE]]
        if not shortlist:
            return None
        prefix_scores = np.array([interpolate_level_scores(item.candidate, item.prefix_scores) for item in shortlist])
        forecast = surrogate.compute_forecast(*_stack_surrogate_inputs(shortlist), prefix_scores)
        level_epochs = np.array([item.level_epochs for item in shortlist])
        values = compute_improvement_per_epoch(forecast, improvement, _stack_inference_costs(shortlist), level_epochs)
        # Normalise by each candidate's own length; otherwise the shortest trainings, which seldom win, take the budget.
        values *= [[item.candidate.epochs * (NEW_CANDIDATE_DISCOUNT if item.is_new else 1)] for item in shortlist]
        position, level = divmod(int(np.nanargmax(values)), LEVEL_COUNT)
        selected = shortlist[position]
        # Early rungs are skipped if the surrogate has learned that their scores predict too little.
        until = max(selected.next_rung, *get_level_epochs(selected.candidate)[: min(level, MAX_SKIP_LEVEL) + 1])
        is_affordable = until - selected.resume_epoch <= unreserved_epochs
        return TrainingSegment(selected.candidate, until if is_affordable else selected.next_rung)


def _stack_surrogate_inputs(options: Sequence[_TrainableCandidate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the options' points and indices, as the surrogate takes them."""
    return np.array([option.candidate.point for option in options]), np.array([option.index for option in options])


def _stack_inference_costs(options: Sequence[_TrainableCandidate]) -> np.ndarray:
    return np.array([option.candidate.inference_cost for option in options])


def _compute_expected_improvements(
    options: Sequence[_TrainableCandidate], surrogate: GaussianProcess, improvement: Improvement
) -> np.ndarray:
    return improvement.compute_expectation(
        *surrogate.predict_final(*_stack_surrogate_inputs(options)), _stack_inference_costs(options)
    )
