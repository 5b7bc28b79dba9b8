"""New candidates for the policy to choose from: the initial design, Optuna's proposals and local perturbations."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial.distance import cdist

from search.schedulers.bayesian.candidates import Candidate, CandidatePool
from search.schedulers.bayesian.gaussian_process import PRIOR_LENGTH_SCALE, GaussianProcess
from search.schedulers.bayesian.observations import ObservationHistory
from search.schedulers.bayesian.sampling import get_sequence_points, propose_points

INITIAL_DESIGN_SIZE = 4  # Candidates besides the reference that start before the surrogate is used.
INITIAL_DESIGN_STD = 0.25
INITIAL_SAMPLE_COUNT = 16

# Proposals per decision with a named sampler. GPSampler is slow, and has itself optimised an acquisition function.
PROPOSAL_COUNTS = {"tpe": 4, "gp": 1, "qmc": 8, "random": 8}
# The default combines TPE's proposals with these.
QMC_SAMPLE_COUNT = 48
LOCAL_SAMPLE_COUNT = 80
MIN_LOCAL_STD, MAX_LOCAL_STD = 0.04, 0.25
FALLBACK_SAMPLE_COUNT = 256  # For a nearly exhausted space, when the other proposals yield no new candidate.

# At this distance in length scales, the Matérn correlation is 0.99: the expected difference is below the noise.
DUPLICATE_DISTANCE = 0.11


class ProposalGenerator:
    """Proposals depend only on the seed and the history. `sampler_name` None selects the default mixture."""

    def __init__(
        self,
        history: ObservationHistory,
        pool: CandidatePool,
        seed: int,
        sampler_name: str | None,
        enqueued: Sequence[Candidate],
    ) -> None:
        self._history, self._pool, self._seed = history, pool, seed
        self._sampler_name, self._enqueued = sampler_name, enqueued
        self._model_proposals: tuple[tuple[int, int], np.ndarray] | None = None  # With the counts that they are for.

    def iterate_initial_candidates(self, scored_count: int) -> Iterator[Candidate]:
        """Yield what starts without the acquisition function: enqueued recipes, untried choices, the initial design."""
        history, pool = self._history, self._pool
        yield from self._enqueued
        tried_choices = frozenset().union(*(candidate.choices for candidate in history.candidates))
        for choice in pool.transform.choices:
            if choice not in tried_choices:
                # Points far from the reference are tried second; a constraint may exclude the choice near it.
                for points in (self._sample_initial_points(), self._get_sequence_points("qmc", QMC_SAMPLE_COUNT)):
                    candidates = pool.find_candidates(pool.transform.force_choice(points, choice))
                    matching = (candidate for candidate in candidates if choice in candidate.choices)
                    yield from sorted(matching, key=lambda candidate: -len(candidate.choices - tried_choices))
        if len(history.candidates) <= INITIAL_DESIGN_SIZE or scored_count < 2:
            candidates = self._drop_near_duplicates_of_started(pool.find_candidates(self._sample_initial_points()))
            yield from candidates or self._propose_fallback_candidates()

    def propose_candidates(self, leader_indices: list[int]) -> list[Candidate]:
        """Return the sampler's proposals, and the schedule variants of the leaders, which are cheap to train."""
        history, pool = self._history, self._pool
        if self._sampler_name:
            points = self._get_sampler_proposals(self._sampler_name)
        else:
            generator = self._create_generator()
            centres = generator.choice(history.points[leader_indices], LOCAL_SAMPLE_COUNT)
            stds = np.exp(generator.uniform(math.log(MIN_LOCAL_STD), math.log(MAX_LOCAL_STD), (LOCAL_SAMPLE_COUNT, 1)))
            # TPE's proposals are renewed only with the kernel, which keeps a decision fast.
            tpe_points = self._get_model_based_sampler_proposals("tpe", history.fit_count, history.fit_count)
            qmc_points = self._get_sequence_points("qmc", QMC_SAMPLE_COUNT)
            points = np.concatenate([np.clip(generator.normal(centres, stds), 0, 1), tpe_points, qmc_points])
        leaders = (history.candidates[index] for index in sorted(set(leader_indices)))
        variants = [variant for leader in leaders for variant in pool.list_schedule_variants(leader)]
        candidates = (
            self._drop_near_duplicates_of_started(pool.find_candidates(points)) or self._propose_fallback_candidates()
        )
        return [*candidates, *self._drop_near_duplicates_of_started(variants)]

    def _propose_fallback_candidates(self) -> list[Candidate]:
        points = self._get_sequence_points("qmc", FALLBACK_SAMPLE_COUNT)
        return self._drop_near_duplicates_of_started(self._pool.find_candidates(points))

    def _create_generator(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, len(self._history.observations), len(self._history.running_until)])

    def _sample_initial_points(self) -> np.ndarray:
        if self._sampler_name:
            return self._get_sampler_proposals(self._sampler_name)
        centre = self._history.points[0]
        return np.clip(
            self._create_generator().normal(centre, INITIAL_DESIGN_STD, (INITIAL_SAMPLE_COUNT, len(centre))), 0, 1
        )

    def _get_sampler_proposals(self, sampler_name: str) -> np.ndarray:
        if sampler_name in ("qmc", "random"):
            return self._get_sequence_points(sampler_name, PROPOSAL_COUNTS[sampler_name])
        return self._get_model_based_sampler_proposals(
            sampler_name, len(self._history.observations), self._history.segment_count
        )

    def _get_sequence_points(self, sampler_name: str, count: int) -> np.ndarray:
        """Return a window of the sampler's sequence that advances by one point per segment."""
        return get_sequence_points(self._pool.transform, sampler_name, self._seed, self._history.segment_count, count)

    def _get_model_based_sampler_proposals(
        self, sampler_name: str, observation_count: int, log_length: int
    ) -> np.ndarray:
        if self._model_proposals is None or self._model_proposals[0] != (observation_count, log_length):
            points, objectives = self._predict_objectives(observation_count)
            count = PROPOSAL_COUNTS[sampler_name]
            proposals = propose_points(
                self._pool.transform, sampler_name, (self._seed, log_length), points, objectives, count
            )
            self._model_proposals = (observation_count, log_length), proposals
        return self._model_proposals[1]

    def _predict_objectives(self, observation_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scored points and their objectives for Optuna, which has no paused state.

        The score is the surrogate's posterior mean of the final score, so that all rungs are comparable.
        """
        history = self._history
        points, scores = history.points, history.build_score_matrix(observation_count)
        indices, means = np.flatnonzero(~np.isnan(scores).all(1)), np.empty(0)
        if indices.size:
            surrogate = GaussianProcess(history.get_kernel(), points, scores, np.zeros(scores.shape, bool))
            means, _ = surrogate.predict_final(points[indices], indices)
        costs = history.inference_costs
        return points[indices], np.stack([means, -costs[indices]] if costs.any() else [means], axis=1)

    def _drop_near_duplicates_of_started(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Drop the candidates that the surrogate cannot distinguish from a started one with the same choices."""
        history = self._history
        if not candidates:
            return []
        prior_scale = PRIOR_LENGTH_SCALE * math.sqrt(self._pool.transform.dimension_count)
        # The fit is uncertain. Unbounded, a parameter that wrongly seems irrelevant would never be varied again.
        scales = (
            np.clip(history.get_kernel().length_scales, prior_scale / 2, prior_scale)
            if history.observations
            else prior_scale
        )
        distances = cdist(np.array([candidate.point for candidate in candidates]) / scales, history.points / scales)
        duplicates = {
            position
            for position, index in np.argwhere(distances < DUPLICATE_DISTANCE).tolist()
            if candidates[position].choices == history.candidates[index].choices
        }
        return [candidate for position, candidate in enumerate(candidates) if position not in duplicates]
