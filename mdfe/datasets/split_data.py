"""The images that one training trains on and is scored on, identified by content hashes rather than paths."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.datasets.annotations import CategoricalLabels, encode_cameras, read_training_attributes
from mdfe.datasets.dataset import Dataset, ImageEntry, RetrievalTask, encode_labels
from mdfe.datasets.dataset_config import CONFIG_FILE_NAME, format_config_advice, read_dataset_config
from mdfe.datasets.decoding import FULL_RANGE, PixelRange, PixelTraits, measure_pixel_range
from mdfe.datasets.integrity import find_duplicates, hash_files, make_leak_error
from mdfe.datasets.splits import make_validation_split
from mdfe.device.resources import ProgressWrapper, hide_progress
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_bytes, hash_values
from mdfe.recipe import Recipe


@dataclass(frozen=True)
class ImageSet:
    root: Path
    paths: Sequence[str]
    hashes: Sequence[str]
    traits: Mapping[str, PixelTraits] = field(default_factory=dict)  # By hash, for the files that have any.
    pixel_range: PixelRange | None = None  # Set by `resolve_pixel_range` if there are 16-bit files.

    @classmethod
    def from_entries(
        cls, root: Path, entries: Iterable[ImageEntry], cache: Path, progress: ProgressWrapper
    ) -> "ImageSet":
        paths = [entry.path for entry in entries]
        return cls(root, paths, *hash_files(root, paths, cache, progress))

    def __getitem__(self, index_range: slice) -> "ImageSet":
        return replace(self, paths=self.paths[index_range], hashes=self.hashes[index_range])

    def list_traits(self) -> list[PixelTraits]:
        return [self.traits[content] for content in self.hashes if content in self.traits] if self.traits else []

    def resolve_pixel_range(self, preferred: PixelRange | None = None) -> "ImageSet":
        """Return a copy with the declared range, else `preferred` if it retains the contrast, else the measured one."""
        if not (statistics := [traits.statistics for traits in self.list_traits() if traits.statistics]):
            return self
        measured, declared = measure_pixel_range(statistics), read_dataset_config(self.root).pixel_range
        if declared and not declared.count_shared_levels(measured):
            raise InputError(
                f"{self.root / CONFIG_FILE_NAME}: pixel_range: {declared} excludes the samples, which span {measured}"
            )
        usable = preferred if preferred and preferred.retains_contrast(measured) else None
        return replace(self, pixel_range=declared or usable or measured)

    @functools.cached_property
    def key(self) -> str:
        """Hash of the contents, with a suffix for each pixel conversion that an earlier version did differently."""
        traits = self.list_traits()
        suffixes = (
            "rescaled" * any(image.is_rescaled for image in traits),
            "recoloured" * any(image.is_recoloured for image in traits),
            str(self.pixel_range) * (self.pixel_range not in (None, FULL_RANGE)),
        )
        return hash_bytes("".join([*self.hashes, *suffixes]).encode())


@dataclass(frozen=True)
class SplitData:
    dataset: Dataset
    split: str
    train: ImageSet
    labels: np.ndarray
    scored: ImageSet
    retrieval: RetrievalTask
    duplicate_count: int = 0  # Scored images that are also trained on. Only a whole benchmark may have any.

    @functools.cached_property
    def train_key(self) -> str:
        return hash_values(self.train.key, self.labels.tolist())

    @functools.cached_property
    def scored_key(self) -> str:
        arrays = [*self.retrieval.label_codes, *(indices for draw in self.retrieval.draws for indices in draw)]
        return hash_values(self.scored.key, [array.tolist() for array in arrays])

    @functools.cached_property
    def train_cameras(self) -> CategoricalLabels:
        """Aligned with `labels`. Raises InputError if the training images have no cameras."""
        return encode_cameras(self.dataset, self.train.paths)

    @functools.cached_property
    def train_attributes(self) -> dict[str, CategoricalLabels]:
        """By attribute name, aligned with `labels`. Raises InputError if the dataset has no attributes."""
        return read_training_attributes(self.dataset, self.train.paths)

    def hash_train_metadata(self, names: Collection[str]) -> str:
        """Return a hash of the labels that `names` ("cameras", "attributes") selects, or "" if it selects none."""
        hashes = [self._camera_hash] if "cameras" in names else []
        hashes += [self._attribute_hash] if "attributes" in names else []
        return hash_values(hashes) if hashes else ""

    @functools.cached_property
    def _camera_hash(self) -> str:
        return hash_values("cameras", self.train_cameras.codes.tolist())

    @functools.cached_property
    def _attribute_hash(self) -> str:
        return hash_values(
            "attributes", {name: labels.codes.tolist() for name, labels in self.train_attributes.items()}
        )

    @property
    def identity_count(self) -> int:
        return int(self.labels[-1]) + 1

    def require_enough_identities(self, recipe: Recipe) -> None:
        required_count = recipe.batch_size // recipe.instances
        if self.identity_count < required_count and not recipe.has_plugin_sampler:
            alternative = " or validation_fraction" if self.split == "validation" else ""
            raise InputError(
                f"batch_size: a batch needs {required_count} identities ({recipe.batch_size} / {recipe.instances} "
                f"instances), but the training split has {self.identity_count}; lower batch_size{alternative}"
            )


def prepare_split(
    dataset: Dataset,
    split: str,
    cache: Path,
    progress: ProgressWrapper = hide_progress,
    *,
    require_test: bool = True,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
) -> SplitData:
    """Select, check and hash the images of `split` (validation or test). Validation opens no test image.

    Unless `require_test` is set, a dataset without a test split gives no scored images and no draws.
    """
    if not dataset.train:
        raise InputError(f"{dataset.root}: there are no training images")
    if split == "validation":
        train, retrieval = make_validation_split(dataset, validation_fraction)
    else:
        train = list(dataset.train)
        retrieval = get_default_test_task(dataset) if dataset.tests or require_test else RetrievalTask([], [])
    images = ImageSet.from_entries(dataset.root, (*train, *retrieval.images), cache, progress)
    # Sorted by identity and content hash, so that file names and list order cannot change a training.
    sort_keys = zip((entry.identity for entry in train), images.hashes, images.paths, strict=False)
    identities, hashes, paths = zip(*sorted(sort_keys), strict=True)
    trained, scored = replace(images, paths=paths, hashes=hashes), images[len(train) :]
    duplicates = _find_duplicate_images(trained, scored)
    if duplicates and not dataset.whole_benchmark:
        raise make_leak_error(dataset.root, split, duplicates)
    excluded_paths: set[str] = set()
    while duplicates and split == "validation":  # The image that replaces a duplicate may be a duplicate too.
        excluded_paths |= duplicates.keys()
        retrieval = make_validation_split(dataset, validation_fraction, excluded_paths)[1]
        scored = ImageSet.from_entries(dataset.root, retrieval.images, cache, progress)
        duplicates = _find_duplicate_images(trained, scored)
    trained, scored = _resolve_pixel_ranges(trained, scored)
    retrieval = fill_cameras_and_require_matches(retrieval, scored) if retrieval.draws else retrieval
    count = sum(path in duplicates for path in scored.paths)
    return SplitData(dataset, split, trained, encode_labels(identities), scored, retrieval, count)


def _resolve_pixel_ranges(trained: ImageSet, scored: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Return both sets with the pixel range of `trained`, so that no scored image can change a training."""
    trained = trained.resolve_pixel_range()
    scored = scored.resolve_pixel_range(trained.pixel_range)
    if trained.pixel_range and scored.pixel_range and trained.pixel_range != scored.pixel_range:
        bounds = (*trained.pixel_range, *scored.pixel_range)
        line = f"pixel_range: {PixelRange(min(bounds), max(bounds))}"
        raise InputError(
            f"{trained.root}: 16-bit samples span {trained.pixel_range} in the training images but "
            f"{scored.pixel_range} in the scored ones; convert them to one scale, or "
            f"{format_config_advice(trained.root, line)}"
        )
    return trained, scored


def _find_duplicate_images(trained: ImageSet, scored: ImageSet) -> dict[str, str]:
    return find_duplicates(
        zip(trained.paths, trained.hashes, strict=True), zip(scored.paths, scored.hashes, strict=True)
    )


def get_default_test_task(dataset: Dataset) -> RetrievalTask:
    if not dataset.tests:
        raise InputError(f"{dataset.root}: there are no labelled query and gallery images to test on")
    return next(iter(dataset.tests.values()))


def fill_cameras_and_require_matches(retrieval: RetrievalTask, image_set: ImageSet) -> RetrievalTask:
    """Return `retrieval` with content hashes in place of missing cameras. Raise InputError if no query has a match.

    A duplicate of the query is then removed from its results, like the query itself.
    """
    images = [
        entry._replace(camera=entry.camera or content)
        for entry, content in zip(retrieval.images, image_set.hashes, strict=True)
    ]
    result = RetrievalTask(images, retrieval.draws)
    if result.count_unmatched_queries() == len(result.draws[0][0]):
        raise InputError(
            f"{image_set.root}: no query has a match in the gallery on another camera, so nothing can be scored; "
            "check the identities; if the cameras mean nothing, "
            f"{format_config_advice(image_set.root, 'cameras: none')}"
        )
    return result


def prepare_cross_dataset_split(
    data: SplitData, evaluation_dataset: Dataset, cache: Path, progress: ProgressWrapper = hide_progress
) -> SplitData:
    """Return `data` with the test split of `evaluation_dataset`, which may be the training dataset itself."""
    test = get_default_test_task(evaluation_dataset)
    scored = ImageSet.from_entries(evaluation_dataset.root, test.images, cache, progress).resolve_pixel_range(
        data.train.pixel_range
    )
    duplicates = _find_duplicate_images(data.train, scored)
    if leaked_paths := select_leaked_paths(list(duplicates), scored, evaluation_dataset, cache, progress):
        raise make_leak_error(evaluation_dataset.root, "test", {path: duplicates[path] for path in leaked_paths})
    count = sum(path in duplicates for path in scored.paths)
    return replace(
        data,
        dataset=evaluation_dataset,
        scored=scored,
        retrieval=fill_cameras_and_require_matches(test, scored),
        duplicate_count=count,
    )


def select_leaked_paths(
    paths: list[str], scored: ImageSet, dataset: Dataset, cache: Path, progress: ProgressWrapper = hide_progress
) -> list[str]:
    """Return those `paths` of `scored` that are leaks: all but a whole benchmark's own training duplicates."""
    if not (paths and dataset.whole_benchmark):
        return paths
    training_hashes = set(ImageSet.from_entries(dataset.root, dataset.train, cache, progress).hashes)
    scored_hashes = dict(zip(scored.paths, scored.hashes, strict=True))
    return [path for path in paths if scored_hashes[path] not in training_hashes]
