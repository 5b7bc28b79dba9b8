"""The results of a search's training segments, and the surrogate that is fitted to them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from search.schedulers.bayesian.candidates import LEVEL_COUNT, Candidate, get_level_epochs, interpolate_level_scores
from search.schedulers.bayesian.gaussian_process import GaussianProcess, Kernel, fit_kernel

REFERENCE_INDEX = 0
REFIT_GROWTH_FACTOR = 1.2


class SegmentOutcome(Enum):
    PAUSED = auto()
    COMPLETED = auto()
    DIVERGED = auto()  # Modelled as the worst score.
    FAILED = auto()  # Carries no information about the recipe.


@dataclass(frozen=True)
class Observation:
    index: int  # Of the candidate.
    epoch: int
    level_scores: np.ndarray
    outcome: SegmentOutcome


class ObservationHistory:
    """Candidates are indexed in the order in which they were started, the reference first."""

    def __init__(self, reference: Candidate) -> None:
        self.candidates = [reference]
        self.indices = {reference.id: REFERENCE_INDEX}
        self.running_until: dict[int, int] = {}  # By candidate index.
        self.observations: list[Observation] = []
        self.latest_observations: dict[int, Observation] = {}  # By candidate index.
        self._fitted_kernel: tuple[int, Kernel] | None = None  # With its `fit_count`.

    @property
    def segment_count(self) -> int:
        return len(self.observations) + len(self.running_until)

    @property
    def points(self) -> np.ndarray:
        return np.array([candidate.point for candidate in self.candidates])

    @property
    def inference_costs(self) -> np.ndarray:
        return np.array([candidate.inference_cost for candidate in self.candidates])

    @property
    def fit_count(self) -> int:
        """The observation count at the last refit. Fitting is expensive, so the counts form a geometric series."""
        count = 1
        while (next_count := math.ceil(count * REFIT_GROWTH_FACTOR)) <= len(self.observations):
            count = next_count
        return count

    def on_segment_start(self, candidate: Candidate, until: int) -> None:
        self.running_until[self._register_candidate(candidate)] = until

    def on_segment_end(
        self, candidate: Candidate, scores: Mapping[int, float], outcome: SegmentOutcome = SegmentOutcome.PAUSED
    ) -> None:
        """Record all of the candidate's `scores` so far, by epoch. It needs no preceding `on_segment_start`.

        A score at the last epoch completes the training, so COMPLETED is needed only for one that stops earlier.
        """
        index, epoch = self._register_candidate(candidate), max(scores, default=0)
        if outcome is SegmentOutcome.PAUSED and epoch >= candidate.epochs:
            outcome = SegmentOutcome.COMPLETED
        level_scores = interpolate_level_scores(candidate, scores, is_completed=outcome is SegmentOutcome.COMPLETED)
        self.running_until.pop(index, None)
        self.observations.append(Observation(index, epoch, level_scores, outcome))
        self.latest_observations[index] = self.observations[-1]

    def build_score_matrix(self, observation_count: int | None = None) -> np.ndarray:
        """Return the scores [candidates, levels] of the first `observation_count` observations, by default of all.

        A diverged training gets the worst score at its missing levels.
        """
        observations: Iterable[Observation] = self.latest_observations.values()
        if observation_count is not None:
            observations = self.observations[:observation_count]
        scores = np.full((len(self.candidates), LEVEL_COUNT), np.nan)
        is_diverged = np.zeros((len(self.candidates), 1), bool)
        for observation in observations:
            scores[observation.index] = observation.level_scores
            is_diverged[observation.index] = observation.outcome is SegmentOutcome.DIVERGED
        worst_score = np.fmin.reduce(scores, axis=None)
        return np.where(is_diverged & np.isnan(scores) & ~np.isnan(scores).all(0), worst_score, scores)

    def get_kernel(self) -> Kernel:
        fit_count = self.fit_count
        if self._fitted_kernel is None or self._fitted_kernel[0] != fit_count:
            self._fitted_kernel = fit_count, fit_kernel(self.points, self.build_score_matrix(fit_count))
        return self._fitted_kernel[1]

    def build_surrogate(self, scores: np.ndarray) -> GaussianProcess:
        """Return the posterior given `scores` and the running segments."""
        is_pending = np.zeros(scores.shape, bool)
        for index, until in self.running_until.items():
            is_pending[index] = [0 < epoch <= until for epoch in get_level_epochs(self.candidates[index])]
        return GaussianProcess(self.get_kernel(), self.points, scores, is_pending & np.isnan(scores))

    def _register_candidate(self, candidate: Candidate) -> int:
        if candidate.id not in self.indices:
            self.indices[candidate.id] = len(self.candidates)
            self.candidates.append(candidate)
        return self.indices[candidate.id]
