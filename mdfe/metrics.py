"""mAP, Rank-k and mPSO. Only ranks of true matches are computed, so a row is argsorted only if it has many ties."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdfe.device.resources import count_usable_cores, map_in_threads, split_range
from mdfe.errors import InputError
from mdfe.inference.distances import (
    BLOCK_ROWS,
    DistanceBlock,
    center_features,
    compute_group_offsets,
    compute_squared_norms,
    estimate_center,
    estimate_float32_error,
    iter_distance_blocks,
    split_into_row_blocks,
)

BLOCK_VALUES = 1 << 20
# A query is ranked again in float64 if float32 error could shift a match by more than `rank // EXACT_RANK_COUNT`.
EXACT_RANK_COUNT = 256
MAX_THREADS = 4  # Each thread holds a few blocks in memory.
MAX_COUNTED_TIES = 16  # With more tied matches in a row, a stable argsort is faster than counting.
_NEEDS_FLOAT64 = -1.0

# Maps (query indices, gallery indices, distances) to the rounding error of those distances.
_ErrorBound = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Scores:
    """Retrieval metrics in percent. The arrays have one value per query, and NaN for a query without a true match."""

    ap: np.ndarray
    pso: np.ndarray
    first_rank: np.ndarray  # 1-based rank of the first true match.

    @property
    def matched(self) -> np.ndarray:
        return ~np.isnan(self.ap)

    @property
    def unmatched(self) -> int:
        return int(np.isnan(self.ap).sum())

    @property
    def mAP(self) -> float:
        return float(np.nanmean(self.ap))

    @property
    def mPSO(self) -> float:
        return float(np.nanmean(self.pso))

    @property
    def rank1(self) -> float:
        return self.rank(1)

    def rank(self, k: int) -> float:
        return float(100 * np.mean(self.first_rank[self.matched] <= k))

    def summary(self) -> dict[str, float]:
        return {"mAP": self.mAP, "mPSO": self.mPSO, **{f"Rank{k}": self.rank(k) for k in (1, 5, 10)}}


def score(
    distances: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    trapezoid: bool = False,
) -> Scores:
    """Score a [queries, gallery] matrix of distances, in which smaller is more similar. Negate similarities first.

    Matches from the query's own camera are removed. Ties are broken by gallery index.

    >>> round(score([[0.1, 0.2, 0.3]], ["a"], ["a", "b", "a"]).mPSO, 1)
    66.7
    """
    distances = _to_numpy(distances)
    if distances.shape != (len(query_ids), len(gallery_ids)):
        raise InputError(
            f"distances has shape {distances.shape}, but there are {len(query_ids)} query_ids and "
            f"{len(gallery_ids)} gallery_ids"
        )
    blocks = [(range(len(distances)), distances)]
    return score_blocks(blocks, query_ids, gallery_ids, query_cameras, gallery_cameras, trapezoid=trapezoid)


def score_features(
    queries: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    trapezoid: bool = False,
) -> Scores:
    """Score unit vectors by Euclidean distance, in float64's order, without materialising the distance matrix."""
    queries, gallery = _to_numpy(queries), _to_numpy(gallery)
    if (len(queries), len(gallery)) != (len(query_ids), len(gallery_ids)):
        raise InputError(
            f"every feature vector needs one id, but there are {len(queries)} queries with {len(query_ids)} "
            f"query_ids and {len(gallery)} gallery vectors with {len(gallery_ids)} gallery_ids"
        )
    match_index = _TrueMatchIndex(query_ids, gallery_ids, query_cameras, gallery_cameras, trapezoid)
    center = estimate_center(gallery)
    metrics = _compute_float32_metrics(
        match_index, center_features(queries, center, np.float32), center_features(gallery, center, np.float32)
    )
    match_index.recompute_ambiguous_metrics(metrics, lambda indices: iter_distance_blocks(queries[indices], gallery))
    return match_index.build_scores(metrics)


def score_blocks(
    blocks: Iterable[DistanceBlock],
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    trapezoid: bool = False,
) -> Scores:
    """Like `score`, for a distance matrix that is streamed in blocks of rows."""
    match_index = _TrueMatchIndex(query_ids, gallery_ids, query_cameras, gallery_cameras, trapezoid)
    return match_index.build_scores(match_index.compute_metrics(np.arange(len(query_ids)), blocks))


def score_rounded_blocks(
    blocks: Iterable[DistanceBlock],
    max_error: float,
    iter_exact_blocks: Callable[[np.ndarray], Iterable[DistanceBlock]],
    labels: tuple[Any, Any, Any, Any],
    *,
    trapezoid: bool = False,
) -> Scores:
    """Like `score_blocks`, for distances with up to `max_error` of rounding. `labels` are its ids and cameras.

    The queries whose scores that error could change are ranked again by `iter_exact_blocks(query_indices)`.
    """
    match_index = _TrueMatchIndex(*labels, trapezoid)
    metrics = match_index.compute_metrics(
        np.arange(len(labels[0])), blocks, lambda rows, columns, distances: np.full(len(distances), max_error)
    )
    match_index.recompute_ambiguous_metrics(metrics, iter_exact_blocks)
    return match_index.build_scores(metrics)


def _compute_float32_metrics(match_index: "_TrueMatchIndex", queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Rank by float32 distances without the query's norm. Stop if most queries of the first block need float64."""
    query_norms, gallery_norms = compute_squared_norms(queries), compute_squared_norms(gallery)

    def iter_blocks(query_indices: np.ndarray) -> Iterable[DistanceBlock]:
        for rows in split_into_row_blocks(len(query_indices), len(gallery)):
            distances = (-2 * queries[query_indices[rows]]) @ gallery.T
            distances += gallery_norms
            yield rows, distances

    def estimate_error(rows: np.ndarray, columns: np.ndarray, distances: np.ndarray) -> np.ndarray:
        return estimate_float32_error(query_norms[rows], gallery_norms[columns], distances + query_norms[rows])

    metrics = np.full((3, len(queries)), _NEEDS_FLOAT64)
    for query_indices in np.split(np.arange(len(queries)), [BLOCK_ROWS]):
        metrics[:, query_indices] = match_index.compute_metrics(
            query_indices, iter_blocks(query_indices), estimate_error
        )
        if 2 * np.count_nonzero(metrics[0, query_indices] == _NEEDS_FLOAT64) > len(query_indices):
            break
    return metrics


def _to_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    return np.asarray(values)


class _TrueMatchIndex:
    """For each query, the gallery images of its identity. Those from the query's camera are removed when scoring."""

    def __init__(
        self, query_ids: Any, gallery_ids: Any, query_cameras: Any, gallery_cameras: Any, trapezoid: bool
    ) -> None:
        query_ids, gallery_ids = _to_numpy(query_ids), _to_numpy(gallery_ids)
        self.trapezoid = trapezoid
        self.cameras = None
        if query_cameras is not None or gallery_cameras is not None:
            self.cameras = _to_numpy(query_cameras), _to_numpy(gallery_cameras)
            if (self.cameras[0].shape, self.cameras[1].shape) != (query_ids.shape, gallery_ids.shape):
                raise InputError(
                    f"query_cameras and gallery_cameras have shapes {self.cameras[0].shape} and "
                    f"{self.cameras[1].shape}; pass a camera for every query and every gallery image, or for none"
                )
        self.gallery_order = np.argsort(gallery_ids, kind="stable")
        self.match_starts = gallery_ids[self.gallery_order].searchsorted(query_ids, "left")
        self.match_counts = gallery_ids[self.gallery_order].searchsorted(query_ids, "right") - self.match_starts

    def compute_metrics(
        self, query_indices: np.ndarray, blocks: Iterable[DistanceBlock], estimate_error: _ErrorBound | None = None
    ) -> np.ndarray:
        """Return AP, PSO and first rank as [3, queries], or `_NEEDS_FLOAT64` where rounding could change them."""
        chunk_rows = max(1, BLOCK_VALUES // max(1, len(self.gallery_order)))
        chunks = (
            (query_indices[rows.start + chunk.start : rows.start + chunk.stop], block[chunk.start : chunk.stop])
            for rows, block in blocks
            for chunk in split_range(len(rows), chunk_rows)
        )
        metrics = map_in_threads(
            lambda chunk: self._compute_block_metrics(*chunk, estimate_error),
            chunks,
            min(count_usable_cores(), MAX_THREADS),
        )
        return np.hstack([np.empty((3, 0)), *metrics])

    def recompute_ambiguous_metrics(
        self, metrics: np.ndarray, iter_exact_blocks: Callable[[np.ndarray], Iterable[DistanceBlock]]
    ) -> None:
        """Replace the `_NEEDS_FLOAT64` columns of `metrics` in place, from `iter_exact_blocks(query_indices)`."""
        if (ambiguous := np.flatnonzero(metrics[0] == _NEEDS_FLOAT64)).size:
            metrics[:, ambiguous] = self.compute_metrics(ambiguous, iter_exact_blocks(ambiguous))

    def build_scores(self, metrics: np.ndarray) -> Scores:
        if np.isnan(metrics[0]).all():
            raise InputError("no query has a true match in the gallery" + (" on another camera" * bool(self.cameras)))
        return Scores(*metrics)

    def _compute_block_metrics(
        self, query_indices: np.ndarray, block: np.ndarray, estimate_error: _ErrorBound | None
    ) -> np.ndarray:
        match_counts = self.match_counts[query_indices]
        rows = np.repeat(np.arange(len(query_indices)), match_counts)
        columns = self.gallery_order[self.match_starts[query_indices[rows]] + compute_group_offsets(rows)]
        errors = estimate_error(query_indices[rows], columns, block[rows, columns]) if estimate_error else None
        ranks, is_ambiguous = _compute_ranks(block, rows, columns, match_counts, errors)
        order = np.argsort(rows * block.shape[1] + ranks)
        ranks, columns = ranks[order], columns[order]
        is_scored = ~is_ambiguous[rows]
        if self.cameras:
            is_scored &= self.cameras[0][query_indices[rows]] != self.cameras[1][columns]
        # Subtracting the same-identity images that precede a match leaves the false matches that precede it.
        preceding_false_counts = (ranks - compute_group_offsets(rows))[is_scored]
        metrics = _compute_query_metrics(rows[is_scored], preceding_false_counts, len(query_indices), self.trapezoid)
        metrics[:, is_ambiguous] = _NEEDS_FLOAT64
        return metrics


def _compute_ranks(
    block: np.ndarray, rows: np.ndarray, columns: np.ndarray, match_counts: np.ndarray, errors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 0-based stable-sort rank of each `block[rows, columns]`, and which rows `errors` make ambiguous."""
    sorted_block = np.sort(block, axis=1)
    if np.isnan(sorted_block[:, -1:]).any():
        raise InputError("the distances contain NaN")
    distances = block[rows, columns]
    ends = match_counts.cumsum().tolist()
    row_slices = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    ranks = np.concatenate(
        [row.searchsorted(distances[row_slice]) for row, row_slice in zip(sorted_block, row_slices, strict=True)]
    )
    is_ambiguous = np.zeros(len(block), bool)
    if errors is not None:
        for direction in (-1, 1):
            shifted_ranks = (ranks + direction * (1 + ranks // EXACT_RANK_COUNT)).clip(0, block.shape[1] - 1)
            is_within_error = abs(sorted_block[rows, shifted_ranks] - distances) <= errors
            is_ambiguous[rows[(shifted_ranks != ranks) & is_within_error]] = True
    next_ranks = np.minimum(ranks + 1, block.shape[1] - 1)
    is_tied = (sorted_block[rows, next_ranks] == distances) & (next_ranks > ranks) & ~is_ambiguous[rows]
    for row in np.unique(rows[is_tied]).tolist():
        ties = row_slices[row].start + np.flatnonzero(is_tied[row_slices[row]])
        if len(ties) <= MAX_COUNTED_TIES:
            ranks[ties] += [np.count_nonzero(block[row, : columns[tie]] == distances[tie]) for tie in ties]
        else:
            column_ranks = np.empty(block.shape[1], int)
            column_ranks[np.argsort(block[row], kind="stable")] = np.arange(block.shape[1])
            ranks[ties] = column_ranks[columns[ties]]
    return ranks, is_ambiguous


def _compute_query_metrics(
    rows: np.ndarray, preceding_false_counts: np.ndarray, query_count: int, trapezoid: bool
) -> np.ndarray:
    """Return AP, PSO and first rank as [3, queries], from the true matches in rank order."""
    hit_counts = compute_group_offsets(rows) + 1
    ranks = preceding_false_counts + hit_counts
    precisions = areas = hit_counts / ranks
    if trapezoid:
        areas = (precisions + np.where(ranks > 1, (hit_counts - 1) / np.maximum(ranks - 1, 1), 1)) / 2
    match_counts = np.bincount(rows, minlength=query_count)
    has_match = match_counts > 0
    last_matches = match_counts.cumsum()[has_match] - 1
    metrics = np.full((3, query_count), np.nan)
    metrics[0, has_match] = 100 * (np.bincount(rows, areas, query_count)[has_match] / match_counts[has_match])
    metrics[1, has_match] = 100 * precisions[last_matches]
    metrics[2, has_match] = ranks[hit_counts == 1]
    return metrics
