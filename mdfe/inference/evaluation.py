"""Retrieval scores and similarity thresholds of a set of features."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from mdfe.datasets.dataset import RetrievalTask
from mdfe.inference.reranking import score_reranked_features
from mdfe.metrics import Scores, score_features

FALSE_MATCH_PERCENTS = (1.0, 0.1)


class Evaluation(TypedDict):
    scores: dict[str, float]
    unmatched: int
    # For each query identity in sorted order: the number of "queries", and their sums of "mAP", "mPSO" and "Rank1".
    identities: dict[str, list[float]]


class Threshold(TypedDict):
    false_matches: float  # Upper limit on the percentage of different-identity pairs above `similarity`.
    similarity: float | None  # None if there are too few different-identity pairs for that percentage.
    true_matches: float | None  # The percentage of same-identity pairs above `similarity`.


def evaluate_features(
    features: np.ndarray, task: RetrievalTask, trapezoid: bool = False, rerank: bool = False
) -> Evaluation:
    """Score `features`, which has a row for each of `task.images`. The queries of all draws are pooled."""
    identities, cameras = task.label_codes
    score_draw = score_reranked_features if rerank else score_features
    draw_scores = [
        score_draw(
            *(features[query], features[gallery], identities[query], identities[gallery]),
            *(cameras[query], cameras[gallery]),
            trapezoid=trapezoid,
        )
        for query, gallery in task.draws
    ]
    scores = concatenate_scores(draw_scores)
    query_identities = np.concatenate([identities[query] for query, _ in task.draws])[scores.matched]
    identity_indices = np.unique(query_identities, return_inverse=True)[1]
    metrics = {"queries": scores.matched, "mAP": scores.ap, "mPSO": scores.pso, "Rank1": 100 * (scores.first_rank == 1)}
    return {
        "scores": scores.summary(),
        "unmatched": scores.unmatched // len(task.draws),
        "identities": {
            name: np.bincount(identity_indices, values[scores.matched]).round(4).tolist()
            for name, values in metrics.items()
        },
    }


def concatenate_scores(draw_scores: Sequence[Scores]) -> Scores:
    return Scores(*np.hstack([(scores.ap, scores.pso, scores.first_rank) for scores in draw_scores]))


class ThresholdEstimator:
    """Computes similarity thresholds from all query-gallery pairs that `task` scores, in one streaming pass."""

    def __init__(self, task: RetrievalTask) -> None:
        self._identities, self._cameras = task.label_codes
        pair_count = sum(len(query) * len(gallery) for query, gallery in task.draws)
        # Only this many of the smallest distances between different identities can set a threshold.
        self._retained_count = int(pair_count * max(FALSE_MATCH_PERCENTS) / 100) + 1
        self._true_distances: list[np.ndarray] = []
        self._false_distances: list[np.ndarray] = []
        self._cutoff, self._false_pair_count = np.inf, 0

    def add_block(self, query: np.ndarray, gallery: np.ndarray, block: np.ndarray) -> None:
        """`block` has the squared distances between the unit vectors with the indices `query` and `gallery`."""
        gallery_identities, gallery_cameras = self._identities[gallery], self._cameras[gallery]
        for index, distances in zip(query, block, strict=True):  # A row's masks stay in the CPU cache.
            matches = np.flatnonzero(gallery_identities == self._identities[index])
            self._true_distances.append(distances[matches[gallery_cameras[matches] != self._cameras[index]]])
            self._false_pair_count += len(gallery) - len(matches)
            is_retained = distances < self._cutoff
            is_retained[matches] = False
            self._false_distances.append(distances.compress(is_retained))
        if sum(map(len, self._false_distances)) > 2 * self._retained_count:
            smallest = np.partition(np.concatenate(self._false_distances), self._retained_count - 1)
            self._false_distances, self._cutoff = [smallest[: self._retained_count]], smallest[self._retained_count - 1]

    def compute_thresholds(self) -> list[Threshold]:
        return [self._compute_threshold(percent) for percent in FALSE_MATCH_PERCENTS]

    def _compute_threshold(self, percent: float) -> Threshold:
        allowed_count = self._false_pair_count // round(100 / percent)
        if not allowed_count:
            return {"false_matches": percent, "similarity": None, "true_matches": None}
        distance = float(np.partition(np.concatenate(self._false_distances), allowed_count)[allowed_count])
        true_percent = float(100 * np.mean(np.concatenate(self._true_distances) < distance))
        return {"false_matches": percent, "similarity": 1 - distance / 2, "true_matches": true_percent}


def describe_threshold(threshold: Threshold) -> str:
    rate, similarity = f"At {threshold['false_matches']:g}% false matches", threshold["similarity"]
    if similarity is None:
        return f"{rate}: there are too few pairs to set a threshold"
    # Four significant digits of 1 - similarity.
    decimals = 3 - math.floor(math.log10(min(0.9, max(1 - similarity, 1e-12))))
    return f"{rate}: similarity above {similarity:.{decimals}f} keeps {threshold['true_matches']:.1f}% of true matches"
