"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, CVPR 2017), with sparse matrices and blocks of queries.

The conventions are those of the authors' code, which produced the published scores: queries and gallery are one set,
an image is its own first neighbour, its squared distances are divided by their maximum, and its weights sum to 1.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mdfe.device.resources import map_in_threads, split_range
from mdfe.errors import InputError
from mdfe.inference.distances import (
    DistanceBlock,
    center_features,
    compute_group_offsets,
    compute_squared_norms,
    estimate_center,
    estimate_float32_error,
    find_smallest_columns,
    iter_distance_blocks,
    split_into_slices,
)
from mdfe.metrics import Scores, score_blocks

K1, K2, LAMBDA = 20, 6, 0.3
RERANKING_LABEL = f"re-ranked (k-reciprocal: k1 {K1}, k2 {K2}, λ {LAMBDA})"
TILE_SIZE = 2048
EXTRA_CANDIDATES = 3  # Kept beyond the requested neighbours, since float32 may misorder the last ones.
PAIR_VALUES = 1 << 18


def score_reranked_features(queries: np.ndarray, gallery: np.ndarray, *labels: Any, trapezoid: bool = False) -> Scores:
    """Like `mdfe.metrics.score_features`, on re-ranked distances."""
    return score_blocks(iter_reranked_blocks(queries, gallery), *labels, trapezoid=trapezoid)


def iter_reranked_blocks(queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
    return Reranker(queries, gallery).iter_blocks()


class Reranker:
    """Holds the k-reciprocal features of all queries and gallery images, whose encoding is the expensive step."""

    def __init__(self, queries: np.ndarray, gallery: np.ndarray) -> None:
        self._queries, self._gallery = queries, gallery
        self._encoded, self._scales = _encode_k_reciprocal_features(np.concatenate([queries, gallery]))
        # Row i lists the gallery images whose k-reciprocal feature is non-zero at image i.
        self._inverted_index = self._encoded[len(queries) :].T.tocsr()

    def iter_blocks(self, query_indices: np.ndarray | slice = slice(None)) -> Iterator[DistanceBlock]:
        """Yield the paper's final distances, from 0 to 1, of the queries at `query_indices`."""
        image_indices = np.arange(len(self._queries))[query_indices]
        for rows, block in iter_distance_blocks(self._queries[query_indices], self._gallery):
            block_indices = image_indices[rows.start : rows.stop]
            block *= LAMBDA / self._scales[block_indices, None]
            encoded = self._encoded[block_indices]
            for row, (start, stop) in enumerate(itertools.pairwise(encoded.indptr)):
                postings = self._inverted_index[encoded.indices[start:stop]]
                minima = np.minimum(postings.data, np.repeat(encoded.data[start:stop], np.diff(postings.indptr)))
                intersections = np.bincount(postings.indices, minima, len(self._gallery))
                columns = np.flatnonzero(intersections > 0)
                # Both vectors sum to 1, so the sum of their maxima is 2 minus the sum of their minima.
                block[row, columns] -= (1 - LAMBDA) * intersections[columns] / (2 - intersections[columns])
            block += 1 - LAMBDA
            yield rows, block


def _encode_k_reciprocal_features(features: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return each image's k-reciprocal feature after query expansion, as sparse [N, N], and its distance scale."""
    from scipy import sparse  # Training without re-ranking does not depend on SciPy.

    if not np.isfinite(features.sum()):
        raise InputError("the features are not finite")
    image_count = len(features)
    neighbours, max_distances = find_nearest_neighbours(features, K1 + 1)
    scales = np.where(max_distances > 0, max_distances, 1).astype(np.float64)

    def build_knn_graph(k: int) -> Any:
        columns = neighbours[:, :k].flatten()
        row_starts = np.arange(0, len(columns) + 1, len(columns) // image_count)
        return sparse.csr_array((np.ones(len(columns)), columns, row_starts), (image_count, image_count))

    def build_reciprocal_graph(k: int) -> Any:
        return build_knn_graph(k + 1) * build_knn_graph(k + 1).T

    full_sets, half_sets = build_reciprocal_graph(K1), build_reciprocal_graph(K1 // 2)
    # A member's K1/2 set is added if more than two thirds of it is in the K1 set already.
    expansions = (full_sets @ half_sets.T) * full_sets
    expansions.data = (3 * expansions.data > 2 * np.diff(half_sets.indptr)[expansions.indices]).astype(np.float64)
    expansions.eliminate_zeros()
    weights = full_sets + expansions @ half_sets
    rows = np.repeat(np.arange(image_count), np.diff(weights.indptr))
    weights.data = np.exp(-compute_pair_distances(features, rows, weights.indices, features.dtype.type) / scales[rows])
    weights.data /= np.bincount(rows, weights.data)[rows]
    return build_knn_graph(K2) @ weights / min(K2, image_count), scales


def find_nearest_neighbours(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [N, count] indices in float64's order (self first, ties by index), and each row's maximum distance."""
    centered = center_features(features, estimate_center(features), np.float32)
    norms = compute_squared_norms(centered)
    indices, distances, max_distances = _find_float32_neighbour_candidates(
        centered, norms, min(count + EXTRA_CANDIDATES, len(features))
    )
    errors = 4 * estimate_float32_error(norms[:, None], norms[indices], distances.clip(0))
    may_miss_neighbour = np.zeros(len(features), bool)
    if indices.shape[1] < len(features):
        may_miss_neighbour = distances[:, -1] - distances[:, count - 1] <= errors[:, -1]

    is_near_next = np.diff(distances, axis=1) <= errors[:, 1:]
    is_ambiguous = np.pad(is_near_next, ((0, 0), (0, 1))) | np.pad(is_near_next, ((0, 0), (1, 0)))
    rows, ranks = np.nonzero(is_ambiguous & ~may_miss_neighbour[:, None])
    distances = distances.astype(np.float64)
    distances[rows, ranks] = compute_pair_distances(features, rows, indices[rows, ranks], np.float64)
    indices = np.take_along_axis(indices, np.lexsort((indices, distances)), axis=1)[:, :count]

    float64_rows = np.flatnonzero(may_miss_neighbour)
    for block_rows, block in iter_distance_blocks(features[float64_rows], features):
        rows = float64_rows[block_rows.start : block_rows.stop]
        block[np.arange(len(rows)), rows] = -np.inf
        indices[rows] = find_smallest_columns(block, count)
    return indices, max_distances


def compute_pair_distances(
    features: np.ndarray, left_indices: np.ndarray, right_indices: np.ndarray, dtype: type
) -> np.ndarray:
    """Square the differences directly, which avoids cancellation and gives equal features equal distances."""

    def compute_chunk(pairs: range) -> np.ndarray:
        differences = features[left_indices[pairs.start : pairs.stop]].astype(dtype, copy=False)
        differences -= features[right_indices[pairs.start : pairs.stop]]
        return compute_squared_norms(differences)

    chunks = split_range(len(left_indices), PAIR_VALUES // features.shape[1] + 1)
    return np.concatenate([[], *map_in_threads(compute_chunk, chunks)])


def _find_float32_neighbour_candidates(
    features: np.ndarray, squared_norms: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's `count` nearest indices, their distances and its maximum distance, all in float32.

    The matrix is symmetric, so each tile is computed once and used for both its rows and its columns.
    """
    indices = np.zeros((len(features), count), np.int64)
    distances = np.full((len(features), count), np.inf, np.float32)
    max_distances = np.zeros(len(features), np.float32)

    def merge_candidates(target: slice, rows: np.ndarray, new_indices: np.ndarray, new_distances: np.ndarray) -> None:
        """Merge candidates into the lists of `target`. `rows` is sorted and relative to `target.start`."""
        columns = count + compute_group_offsets(rows)
        padding = ((0, 0), (0, columns.max(initial=count) + 1 - count))
        merged_indices = np.pad(indices[target], padding)
        merged_distances = np.pad(distances[target], padding, constant_values=np.inf)
        merged_indices[rows, columns], merged_distances[rows, columns] = new_indices, new_distances
        order = np.argsort(merged_distances, axis=1, kind="stable")[:, :count]
        indices[target] = np.take_along_axis(merged_indices, order, 1)
        distances[target] = np.take_along_axis(merged_distances, order, 1)

    def compute_tile(row_slice: slice, column_slice: slice) -> np.ndarray:
        tile = features[row_slice] @ features[column_slice].T
        tile *= -2
        tile += squared_norms[column_slice]
        tile += squared_norms[row_slice, None]
        np.maximum(max_distances[row_slice], tile.max(axis=1), out=max_distances[row_slice])
        np.maximum(max_distances[column_slice], tile.max(axis=0), out=max_distances[column_slice])
        return tile

    tile_slices = split_into_slices(len(features), TILE_SIZE)
    # The diagonal tiles give each row an upper bound that rejects most values of the other tiles.
    for diagonal in tile_slices:
        tile = compute_tile(diagonal, diagonal)
        np.fill_diagonal(tile, -np.inf)
        nearest = find_smallest_columns(tile, count)
        indices[diagonal, : nearest.shape[1]] = diagonal.start + nearest
        distances[diagonal, : nearest.shape[1]] = np.take_along_axis(tile, nearest, axis=1)
    for row_slice, column_slice in itertools.combinations(tile_slices, 2):
        tile = compute_tile(row_slice, column_slice)
        rows, columns = np.divmod(np.flatnonzero(tile < distances[row_slice, -1:]), tile.shape[1])
        merge_candidates(row_slice, rows, column_slice.start + columns, tile[rows, columns])
        rows, columns = np.divmod(np.flatnonzero(tile < distances[column_slice, -1].copy()), tile.shape[1])
        order = np.argsort(columns, kind="stable")
        merge_candidates(column_slice, columns[order], row_slice.start + rows[order], tile[rows, columns][order])
    return indices, distances, max_distances
