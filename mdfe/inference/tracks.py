"""Retrieval of tracks. A track is a sequence of images of one vehicle from one camera.

The queries and gallery of a retrieval consist of items. An item is a track or a single image.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from mdfe.datasets.dataset import ImageEntry, RetrievalTask
from mdfe.datasets.splits import group_indices
from mdfe.inference.distances import (
    DistanceBlock,
    compute_squared_norms,
    estimate_max_float32_error,
    iter_distance_blocks,
)
from mdfe.inference.evaluation import Threshold, ThresholdEstimator, concatenate_scores
from mdfe.inference.protocol import EvaluationSettings, TrackMatching
from mdfe.inference.reranking import Reranker
from mdfe.metrics import Scores, score_blocks, score_features, score_rounded_blocks

# If float32's error is a larger fraction of a threshold's distance, the thresholds are computed again in float64.
MAX_THRESHOLD_ERROR = 1e-5


@dataclass(frozen=True)
class ItemRetrievalTask:
    items: RetrievalTask  # An entry's `path` is a track's name or an image's path.
    image_indices: list[list[int]] | None = None  # Per item, into the image-level task. None without tracks.

    def get_image_indices(self, item: int) -> list[int]:
        return [item] if self.image_indices is None else self.image_indices[item]


def build_track_retrieval_task(
    task: RetrievalTask, track_names: Sequence[str], *, has_track_queries: bool, has_cameras: bool
) -> ItemRetrievalTask:
    """Group the gallery of `task` into tracks and, with `has_track_queries`, replace each query by its whole track.

    `track_names` has the track of each of `task.images`; it may be empty for an image query. If not `has_cameras`,
    `task` has content hashes as cameras, and a query is excluded from matching its own track, or else the track
    that contains a copy of it.
    """
    entries: list[ImageEntry] = []
    image_indices: list[list[int]] = []

    def add_items(groups: dict[str, list[int]], gallery_groups: dict[str, list[int]]) -> np.ndarray:
        track_by_content = {
            task.images[index].camera: name for name, group in gallery_groups.items() for index in group
        }
        for name, indices in groups.items():
            (_, identity, camera), track = task.images[indices[0]], track_names[indices[0]]
            if not has_cameras:
                camera = track if track in gallery_groups else track_by_content.get(camera, camera)
            entries.append(ImageEntry(name, identity, camera))
            image_indices.append(indices)
        return np.arange(len(entries) - len(groups), len(entries))

    def get_file_name(index: int) -> str:
        return PurePosixPath(task.images[index].path).name

    draws = []
    for query_array, gallery_array in task.draws:
        query, gallery = query_array.tolist(), gallery_array.tolist()
        gallery_groups = group_indices((track_names[index] for index in gallery), gallery)
        if has_track_queries:
            query_groups = group_indices((track_names[index] for index in query), query)
            for name, indices in query_groups.items():
                # VeRi-776 has a second copy of each query in the gallery, under the same file name.
                gallery_indices = gallery_groups.get(name, [])
                file_names = set(map(get_file_name, gallery_indices))
                indices[:] = gallery_indices + [index for index in indices if get_file_name(index) not in file_names]
        else:
            query_groups = {task.images[index].path: [index] for index in query}
        draws.append((add_items(query_groups, gallery_groups), add_items(gallery_groups, gallery_groups)))
    return ItemRetrievalTask(RetrievalTask(entries, draws), image_indices)


def compute_mean_vectors(image_vectors: np.ndarray, groups: Iterable[Sequence[int]]) -> np.ndarray:
    """Return the mean of each group's rows, normalised to unit length."""
    vectors = []
    for indices in groups:
        total = image_vectors[indices].sum(axis=0, dtype=np.float64)
        vectors.append((total / max(np.sqrt(compute_squared_norms(total)), 1e-12)).astype(image_vectors.dtype))
    return np.stack(vectors)


class GalleryRanker:
    """Computes the distances between the items of `task` from the vectors of their images, in blocks of queries."""

    def __init__(self, image_vectors: np.ndarray, task: ItemRetrievalTask, settings: EvaluationSettings) -> None:
        self._items, self._settings = task.items, settings
        self._vectors, self._item_rows = image_vectors, task.image_indices  # Without `_item_rows`, row i is item i.
        if task.image_indices and settings.track_matching is TrackMatching.MEAN:
            self._vectors, self._item_rows = compute_mean_vectors(image_vectors, task.image_indices), None
        self._first_draw_reranker: Reranker | None = None  # Cached for the error report.

    def evaluate_queries(self) -> tuple[Scores, list[Threshold]]:
        """Return the scores of the queries of all draws, and the thresholds before re-ranking."""
        estimator, draws = ThresholdEstimator(self._items), self._items.draws
        max_error = max(estimate_max_float32_error(*map(self._select_vectors, draw)) for draw in draws)
        scores = [self._score_draw(draw_index, estimator, max_error) for draw_index in range(len(draws))]
        thresholds = estimator.compute_thresholds()
        similarities = [threshold["similarity"] for threshold in thresholds if threshold["similarity"] is not None]
        if any(max_error > MAX_THRESHOLD_ERROR * 2 * (1 - similarity) for similarity in similarities):
            estimator = ThresholdEstimator(self._items)
            for query, gallery in draws:
                for _ in self._iter_blocks_updating_estimator(estimator, query, gallery, np.float64):
                    pass
            thresholds = estimator.compute_thresholds()
        return concatenate_scores(scores), thresholds

    def _score_draw(self, draw_index: int, estimator: ThresholdEstimator, max_error: float) -> Scores:
        """Also add the draw's float32 distances, which have up to `max_error` of rounding, to `estimator`."""
        (query, gallery), (identities, cameras) = self._items.draws[draw_index], self._items.label_codes
        labels = identities[query], identities[gallery], cameras[query], cameras[gallery]
        trapezoid = self._settings.trapezoid
        blocks = self._iter_blocks_updating_estimator(estimator, query, gallery, np.float32)

        def iter_exact_blocks(query_positions: np.ndarray) -> Iterator[DistanceBlock]:
            return self.iter_euclidean_blocks(query[query_positions], gallery)

        if self._settings.track_matching and not self._settings.rerank:  # One pass gives scores and thresholds.
            return score_rounded_blocks(blocks, max_error, iter_exact_blocks, labels, trapezoid=trapezoid)
        for _ in blocks:
            pass
        if self._settings.rerank:
            return score_blocks(
                self.iter_reranked_blocks(draw_index, np.arange(len(query))), *labels, trapezoid=trapezoid
            )
        # As in training, so that a model's score equals that of its trial bit for bit.
        return score_features(self._vectors[query], self._vectors[gallery], *labels, trapezoid=trapezoid)

    def _iter_blocks_updating_estimator(
        self, estimator: ThresholdEstimator, query: np.ndarray, gallery: np.ndarray, dtype: type
    ) -> Iterator[DistanceBlock]:
        for rows, block in self.iter_euclidean_blocks(query, gallery, dtype):
            estimator.add_block(query[rows.start : rows.stop], gallery, block)
            yield rows, block

    def iter_euclidean_blocks(
        self, query: np.ndarray, gallery: np.ndarray, dtype: type = np.float64
    ) -> Iterator[DistanceBlock]:
        """Yield the squared Euclidean distances between the items `query` and `gallery`."""
        blocks = iter_distance_blocks(self._select_vectors(query), self._select_vectors(gallery), dtype)
        return self._reduce_image_distances_to_items(blocks, query, gallery)

    def iter_reranked_blocks(self, draw_index: int, query_positions: np.ndarray) -> Iterator[DistanceBlock]:
        """Yield the re-ranked distances, for the draw's queries at `query_positions` in ascending order."""
        query, gallery = self._items.draws[draw_index]
        reranker = self._first_draw_reranker if draw_index == 0 else None
        reranker = reranker or Reranker(self._select_vectors(query), self._select_vectors(gallery))
        if draw_index == 0:
            self._first_draw_reranker = reranker
        row_positions = np.repeat(np.arange(len(query)), self._count_vectors_per_item(query))
        blocks = reranker.iter_blocks(np.flatnonzero(np.isin(row_positions, query_positions)))
        return self._reduce_image_distances_to_items(blocks, query[query_positions], gallery)

    def _select_vectors(self, items: np.ndarray) -> np.ndarray:
        item_rows = self._item_rows
        return self._vectors[items if item_rows is None else [row for item in items for row in item_rows[item]]]

    def _count_vectors_per_item(self, items: np.ndarray) -> np.ndarray:
        item_rows = self._item_rows
        return np.ones(len(items), int) if item_rows is None else np.array([len(item_rows[item]) for item in items])

    def _reduce_image_distances_to_items(
        self, blocks: Iterator[DistanceBlock], query: np.ndarray, gallery: np.ndarray
    ) -> Iterator[DistanceBlock]:
        if self._item_rows is None:
            return blocks
        return _reduce_blocks_to_group_minima(
            blocks, self._count_vectors_per_item(query), self._count_vectors_per_item(gallery)
        )


def _reduce_blocks_to_group_minima(
    blocks: Iterable[DistanceBlock], query_sizes: np.ndarray, gallery_sizes: np.ndarray
) -> Iterator[DistanceBlock]:
    """Yield the minimum over each group of consecutive rows and columns. A row group may span several blocks."""
    row_groups = np.repeat(np.arange(len(query_sizes)), query_sizes)
    column_starts = gallery_sizes.cumsum() - gallery_sizes
    carried_minima = None
    for rows, block in blocks:
        groups = row_groups[rows.start : rows.stop]
        if groups[-1] - groups[0] + 1 < len(groups):  # Rows first, since that reduction is vectorised.
            block = np.stack([band.min(axis=0) for band in np.split(block, np.flatnonzero(np.diff(groups)) + 1)])
        minima = np.minimum.reduceat(block, column_starts, axis=1)
        if carried_minima is not None:
            np.minimum(minima[0], carried_minima, out=minima[0])
        is_last_group_open = rows.stop < len(row_groups) and row_groups[rows.stop] == groups[-1]
        carried_minima = minima[-1] if is_last_group_open else None
        if complete_count := len(minima) - int(is_last_group_open):
            yield range(groups[0], groups[0] + complete_count), minima[:complete_count]
