"""Squared Euclidean distances between features, precise enough to rank by.

Unit vectors 1e-4 apart have dot products that differ in the ninth significant digit, which float32 lacks. Centring the
features on their mean restores that precision. With several tight clusters, float64 is required.
"""

from collections.abc import Iterator

import numpy as np

from mdfe.device.resources import split_range

# A range of rows of a distance matrix, and their values in all columns.
DistanceBlock = tuple[range, np.ndarray]

BLOCK_VALUES = 1 << 23
BLOCK_ROWS = 256  # Minimum rows per block, since each block reads the whole gallery.
CHUNK_ROWS = 64  # Minimum gallery rows per product. With few queries, their float64 copy stays in the CPU cache.
MEAN_SAMPLE_SIZE = 256


def iter_distance_blocks(queries: np.ndarray, gallery: np.ndarray, dtype: type = np.float64) -> Iterator[DistanceBlock]:
    """Yield the distances in `dtype`, without converting the whole gallery at once."""
    center = estimate_center(gallery)
    gallery_norms: np.ndarray = np.empty(len(gallery), dtype)
    for rows in split_into_row_blocks(len(queries), len(gallery)):
        block_queries = center_features(queries[rows.start : rows.stop], center, dtype)
        block: np.ndarray = np.empty((len(rows), len(gallery)), dtype)
        scaled_queries = -2 * block_queries
        for columns in split_into_slices(len(gallery), max(CHUNK_ROWS, 2 * len(rows))):
            gallery_chunk = center_features(gallery[columns], center, dtype)
            if not rows.start:
                gallery_norms[columns] = compute_squared_norms(gallery_chunk)
            np.matmul(scaled_queries, gallery_chunk.T, out=block[:, columns])
        block += gallery_norms
        block += compute_squared_norms(block_queries)[:, None]
        yield rows, block


def estimate_center(features: np.ndarray) -> np.ndarray | None:
    """Return the mean of a sample of `features`, or None if it is too near the origin for centring to help."""
    sample = features[:: len(features) // MEAN_SAMPLE_SIZE + 1]
    mean = sample.sum(axis=0) / max(1, len(sample))
    return mean if 2 * len(sample) * (mean @ mean) > compute_squared_norms(sample).sum() else None


def center_features(features: np.ndarray, center: np.ndarray | None, dtype: type) -> np.ndarray:
    if center is not None:
        features = np.subtract(features, center, dtype=np.result_type(features, dtype))
    return features.astype(dtype, copy=False)


def compute_squared_norms(features: np.ndarray) -> np.ndarray:
    return np.vecdot(features, features)


def estimate_float32_error(query_norms: np.ndarray, gallery_norms: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return each distance's rounding error relative to the same query's other distances. The norms are squared."""
    return np.finfo(np.float32).eps * (gallery_norms + 3 * abs(query_norms + gallery_norms - distances))


def estimate_max_float32_error(queries: np.ndarray, gallery: np.ndarray) -> float:
    """Return an upper estimate of the rounding error of `iter_distance_blocks` in float32."""
    center = estimate_center(gallery)
    max_norm = np.max(
        [
            compute_squared_norms(center_features(features[rows], center, np.float32)).max()
            for features in (queries, gallery)
            for rows in split_into_slices(len(features), BLOCK_ROWS)
        ]
    )
    # These distances also include the query's norm, which can double the error; and a ranking compares two of them.
    return 4 * float(estimate_float32_error(max_norm, max_norm, np.zeros(())))


def split_into_slices(count: int, step: int) -> list[slice]:
    return [slice(indices.start, indices.stop) for indices in split_range(count, step)]


def split_into_row_blocks(row_count: int, column_count: int) -> list[range]:
    return split_range(row_count, max(BLOCK_ROWS, BLOCK_VALUES // max(1, column_count)))


def compute_group_offsets(sorted_groups: np.ndarray) -> np.ndarray:
    """Return each element's index within its group: [0, 0, 0, 2, 2] gives [0, 1, 2, 0, 1]."""
    sizes = np.bincount(sorted_groups)
    return np.arange(len(sorted_groups)) - (sizes.cumsum() - sizes)[sorted_groups]


def find_smallest_columns(block: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` smallest values in ascending order. Ties are broken by column."""
    count = min(count, block.shape[1])
    limits = np.partition(block, count - 1, axis=1)[:, count - 1 : count]
    rows, columns = np.divmod(np.flatnonzero(block <= limits), block.shape[1])
    order = np.lexsort((block[rows, columns], rows))
    return columns[order][compute_group_offsets(rows) < count].reshape(len(block), count)
