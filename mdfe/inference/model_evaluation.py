"""Evaluating a saved model on a dataset's test split: leak check, embedding, scores, thresholds and timing."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from mdfe.cli.formatting import describe_unmatched_queries, format_count
from mdfe.datasets.annotations import read_tracks
from mdfe.datasets.dataset import Dataset, ImageEntry, RetrievalTask
from mdfe.datasets.decoding import FULL_RANGE, PixelRange
from mdfe.datasets.integrity import make_file_list_error
from mdfe.datasets.split_data import ImageSet, fill_cameras_and_require_matches, select_leaked_paths
from mdfe.datasets.splits import describe_missing_cameras, group_indices
from mdfe.device.resources import ProgressWrapper
from mdfe.inference.evaluation import Threshold
from mdfe.inference.model_file import LoadedModel, ModelFile
from mdfe.inference.protocol import EvaluationProtocol, EvaluationSettings
from mdfe.inference.reranking import RERANKING_LABEL
from mdfe.inference.tracks import GalleryRanker, ItemRetrievalTask, build_track_retrieval_task
from mdfe.metrics import Scores


class CameraScores(TypedDict):
    camera: str
    queries: int  # Those from this camera that have a true match.
    mAP: float
    Rank1: float


@dataclass(frozen=True)
class EvaluationSplit:
    """One test list of a dataset, arranged for a protocol."""

    dataset: Dataset
    name: str
    entries: list[ImageEntry]  # The images, with the dataset's own camera labels.
    images: ImageSet
    task: ItemRetrievalTask
    cache_directory: Path

    def get_entry(self, item: int) -> ImageEntry:
        """Return the image that represents `item`: for a track, its middle image."""
        indices = self.task.get_image_indices(item)
        return self.entries[indices[len(indices) // 2]]

    def list_queries(self) -> list[int]:
        """Return the query items of all draws, in the order of `ModelEvaluation.scores`."""
        return [item for query, _ in self.task.items.draws for item in query.tolist()]


@dataclass(frozen=True)
class ModelEvaluation:
    model: LoadedModel
    model_path: Path
    split: EvaluationSplit
    settings: EvaluationSettings
    ranker: GalleryRanker
    scores: Scores
    thresholds: list[Threshold]
    duplicate_count: int  # Test images that the model was trained on, which only a whole benchmark may have.
    pixel_range: PixelRange | None  # None without 16-bit images.
    inference_seconds: float

    @property
    def unmatched_count(self) -> int:
        return self.scores.unmatched // len(self.split.task.items.draws)

    @property
    def batch_seconds(self) -> float:
        return self.inference_seconds / math.ceil(len(self.split.entries) / self.model.batch_size)

    def describe_settings(self) -> str:
        """Return the label that accompanies every score."""
        settings = self.settings
        return (
            settings.describe_protocol()
            + ", trapezoid AP" * settings.trapezoid
            + f", {RERANKING_LABEL}" * settings.rerank
        )

    def list_notes(self) -> list[str]:
        """Return the caveats that apply to the scores."""
        notes = describe_missing_cameras(self.split.dataset)
        if not self.model.file.training_images.is_complete:
            notes.append(
                "This model does not list all its training images, so a leak into the test split may be undetected."
            )
        if self.duplicate_count:
            trained_images = describe_train_test_overlap(self.model_path, self.duplicate_count)
            notes.append(f"{trained_images}. They are scored, as in the benchmark's protocol.")
        if self.unmatched_count:
            notes.append(describe_unmatched_queries(self.unmatched_count))
        if self.pixel_range:
            notes.append(f"16-bit samples are scaled from the range {self.pixel_range}.")
        return notes

    def compute_camera_scores(self) -> list[CameraScores]:
        """Return the scores of each camera's queries against the whole gallery. Empty without cameras."""
        queries, positions = self.split.list_queries(), np.flatnonzero(self.scores.matched).tolist()
        groups = group_indices((self.split.get_entry(queries[position]).camera for position in positions), positions)
        return [
            {
                "camera": camera,
                "queries": len(groups[camera]),
                "mAP": float(self.scores.ap[groups[camera]].mean()),
                "Rank1": float(100 * np.mean(self.scores.first_rank[groups[camera]] == 1)),
            }
            for camera in sorted(filter(None, groups), key=lambda camera: (len(camera) * camera.isdecimal(), camera))
        ]


def prepare_evaluation_split(
    dataset: Dataset, name: str, protocol: EvaluationProtocol, cache_directory: Path, progress: ProgressWrapper
) -> EvaluationSplit:
    task = (
        dataset.tests[name].swap_query_and_gallery() if protocol is EvaluationProtocol.SWAPPED else dataset.tests[name]
    )
    entries = list(task.images)
    track_names = _read_track_names(dataset, task, protocol) if protocol.uses_tracks else []
    images = ImageSet.from_entries(dataset.root, entries, cache_directory, progress)
    item_task = ItemRetrievalTask(fill_cameras_and_require_matches(task, images))
    if protocol.uses_tracks:
        item_task = build_track_retrieval_task(
            item_task.items,
            track_names,
            has_track_queries=protocol is EvaluationProtocol.TRACK_TO_TRACK,
            has_cameras=all(entry.camera for entry in entries),
        )
    return EvaluationSplit(dataset, name, entries, images, item_task, cache_directory)


def _read_track_names(dataset: Dataset, task: RetrievalTask, protocol: EvaluationProtocol) -> list[str]:
    if protocol is EvaluationProtocol.TRACK_TO_TRACK:
        return read_tracks(dataset, task.images)
    gallery_paths = {task.images[index].path for _, gallery in task.draws for index in gallery.tolist()}
    return read_tracks(dataset, task.images, optional_paths={entry.path for entry in task.images} - gallery_paths)


def count_duplicates_and_reject_leaks(
    file: ModelFile, model_path: Path, split: EvaluationSplit, progress: ProgressWrapper
) -> int:
    """Return how many images of `split` the model was trained on. Raise `InputError` if any of them is a leak."""
    paths = file.training_images.find_trained_paths(split.images)
    if leaked_paths := select_leaked_paths(paths, split.images, split.dataset, split.cache_directory, progress):
        leak = describe_train_test_overlap(model_path, len(leaked_paths))
        raise make_file_list_error(
            f"{leak}, so scores would be too high; remove them from {split.dataset.root}:", leaked_paths
        )
    return len(paths)


def describe_train_test_overlap(model_path: Path, image_count: int) -> str:
    return f"{model_path} was trained on {format_count(image_count, 'image')} of this test split, byte for byte"


def evaluate_on_split(
    model: LoadedModel,
    model_path: Path,
    split: EvaluationSplit,
    settings: EvaluationSettings,
    progress: ProgressWrapper,
) -> ModelEvaluation:
    """Embed and score `split`, and return the result. Also sets `model.pixel_range` if `split` has 16-bit images."""
    duplicate_count = count_duplicates_and_reject_leaks(model.file, model_path, split, progress)
    if pixel_range := _resolve_pixel_range(model.file, split, progress):
        model.pixel_range = pixel_range
    paths = [split.dataset.root / entry.path for entry in split.entries]
    model.embed(paths[: model.batch_size])  # Warm-up, excluded from the timing.
    started_at = time.perf_counter()
    vectors = model.embed(paths, progress)
    inference_seconds = time.perf_counter() - started_at
    ranker = GalleryRanker(vectors, split.task, settings)
    scores, thresholds = ranker.evaluate_queries()
    return ModelEvaluation(
        model=model,
        model_path=model_path,
        split=split,
        settings=settings,
        ranker=ranker,
        scores=scores,
        thresholds=thresholds,
        duplicate_count=duplicate_count,
        pixel_range=pixel_range,
        inference_seconds=inference_seconds,
    )


def _resolve_pixel_range(file: ModelFile, split: EvaluationSplit, progress: ProgressWrapper) -> PixelRange | None:
    pixel_range = split.images.resolve_pixel_range(file.pixel_range).pixel_range
    if pixel_range and not file.pixel_range:
        # A model without a range that was trained on 16-bit files is of version 0.2.0, which kept their high byte.
        train = ImageSet.from_entries(split.dataset.root, split.dataset.train, split.cache_directory, progress)
        if any(traits.statistics for traits in train.list_traits()) and file.training_images.find_trained_paths(train):
            return FULL_RANGE
    return pixel_range
