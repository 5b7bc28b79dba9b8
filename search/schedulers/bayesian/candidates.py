"""The candidates of a Bayesian search, and the rungs at which their trainings may pause."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from mdfe.training.lr_schedule import EVALUATION_DELAY_AFTER_DECAY, EVALUATION_INTERVAL
from search.schedulers.bayesian.search_space_transform import Choice, SearchSpaceTransform

# Fidelity levels, as fractions of a training's length. They make trainings of different lengths comparable.
LEVEL_FRACTIONS = (0.025, 0.07, 0.17, 0.35, 0.6, 1.0)
LEVEL_COUNT = len(LEVEL_FRACTIONS)
FINAL_LEVEL = LEVEL_COUNT - 1
# The largest factors by which a level's epoch moves to coincide with a regular evaluation, or to follow a decay.
MAX_EVALUATION_SHIFT = 1.3
MAX_DECAY_SHIFT = 1.6
# Before this fraction of the warm-up, the learning rate is too far below its target for a score to be informative.
MIN_WARMUP_FRACTION = 1 / 3
# An intermediate score is raised by SLOPE_WEIGHT times its gain since SLOPE_START_FRACTION of the epochs so far.
SLOPE_START_FRACTION = 0.7
SLOPE_WEIGHT = 0.5


@dataclass(frozen=True)
class Candidate:
    id: Hashable
    point: tuple[float, ...]  # In the unit cube of `SearchSpaceTransform`.
    epochs: int
    decays: tuple[int, ...] = ()
    warmup_epochs: int = 0
    choices: frozenset[Choice] = frozenset()  # Those of the space's choices that take effect in its recipe.
    inference_cost: float = 0.0  # Parameters or FLOPs if that is an objective, and otherwise 0.


@dataclass(frozen=True)
class TrainingSegment:
    candidate: Candidate
    until: int  # The epoch after which the training is scored, and pauses or ends.


class CandidatePool(Protocol):
    """The search space and its stored training progress. Results change only when something is trained."""

    transform: SearchSpaceTransform

    def find_candidates(self, points: np.ndarray) -> Sequence[Candidate]:
        """Return the valid candidate nearest to each of `points` [count, dimensions], with repeats and omissions."""

    def list_schedule_variants(self, candidate: Candidate) -> Sequence[Candidate]:
        """Return the candidates that differ only in the late schedule, and so share their first epochs with it."""

    def get_stored_prefix(self, candidate: Candidate) -> tuple[int, Mapping[int, float]]:
        """Return the epoch of the deepest checkpoint that it can resume from, and the scores by epoch up to there."""

    def has_common_prefix(self, first: Candidate, second: Candidate, epoch: int) -> bool:
        """Return whether the two trainings are identical up to and including `epoch`."""


def get_rung_epochs(candidate: Candidate) -> tuple[int, ...]:
    """Return the epochs at which the candidate may pause, followed by its last epoch."""
    return tuple(epoch for epoch in get_level_epochs(candidate) if epoch)


def get_level_epochs(candidate: Candidate) -> tuple[int, ...]:
    """Return each level's epoch; 0 for a level that is early in the warm-up, or not earlier than the next level."""
    return _compute_level_epochs(candidate.epochs, candidate.decays, candidate.warmup_epochs)


@cache
def _compute_level_epochs(epoch_count: int, decays: tuple[int, ...], warmup_epochs: int) -> tuple[int, ...]:
    epochs = []
    for fraction in LEVEL_FRACTIONS[:FINAL_LEVEL]:
        target = fraction * epoch_count
        # Pausing at a regular evaluation needs no extra one, and matches the stored scores of other studies.
        evaluated = round(target / EVALUATION_INTERVAL) * EVALUATION_INTERVAL
        is_near = target / MAX_EVALUATION_SHIFT <= evaluated <= target * MAX_EVALUATION_SHIFT
        epochs.append(evaluated if is_near else max(1, round(target)))
    # A high learning rate depresses the score until it decays, so a score just after a decay predicts more than one
    # just before. If two decays are nearest to the same level, the level uses the earlier decay.
    for settled_epoch in sorted((decay + EVALUATION_DELAY_AFTER_DECAY for decay in decays), reverse=True):
        log_distance, level = min(
            (abs(math.log(settled_epoch / (fraction * epoch_count))), level)
            for level, fraction in enumerate(LEVEL_FRACTIONS[:FINAL_LEVEL])
        )
        if settled_epoch < epoch_count and log_distance <= math.log(MAX_DECAY_SHIFT):
            epochs[level] = settled_epoch
    epochs.append(epoch_count)
    intermediate_epochs = (
        epoch if MIN_WARMUP_FRACTION * warmup_epochs <= epoch < min(epochs[level + 1 :]) else 0
        for level, epoch in enumerate(epochs[:FINAL_LEVEL])
    )
    return (*intermediate_epochs, epoch_count)


def interpolate_level_scores(
    candidate: Candidate, scores: Mapping[int, float], *, is_completed: bool = False
) -> np.ndarray:
    """Return the score at each level that the training has reached, and NaN at the others.

    Intermediate scores include a slope bonus, so that a rising curve outranks a flat one of the same height.
    """
    level_scores = np.full(LEVEL_COUNT, np.nan)
    epochs = sorted(epoch for epoch, score in scores.items() if math.isfinite(score))
    if not epochs:
        return level_scores
    values, level_epochs = [scores[epoch] for epoch in epochs], np.array(get_level_epochs(candidate))
    peaks = np.maximum.accumulate(values)
    gains = np.interp(level_epochs, epochs, peaks) - np.interp(SLOPE_START_FRACTION * level_epochs, epochs, peaks)
    # The first score is extrapolated to the level just before it, but not to earlier ones.
    first_level_epoch = level_epochs[level_epochs <= epochs[0]].max(initial=1)
    is_reached = (level_epochs >= first_level_epoch) & (is_completed | (level_epochs <= epochs[-1]))
    level_scores[is_reached] = (np.interp(level_epochs, epochs, values) + SLOPE_WEIGHT * gains)[is_reached]
    level_scores[FINAL_LEVEL] = values[-1] if is_completed else np.nan
    return level_scores
