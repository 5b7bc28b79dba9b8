"""A dataset as lists of labelled images, and the retrieval tasks that are scored on them."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np


class ImageEntry(NamedTuple):
    path: str  # Relative to the dataset's root, with forward slashes. It may end in a crop: see `geometry`.
    identity: str
    camera: str = ""


# The key "" holds data without splits. Every key except "" and "train" belongs to the test split.
EntriesBySplit = dict[str, list[ImageEntry]]


class IdentityKind(IntEnum):
    """What the source of the identities says about their scope, from most to least likely to be global."""

    EXPLICIT = 0  # Such as `identity` or `vehicle_id`.
    GENERIC = 1  # Such as `id` or `label`.
    TRACK = 2  # A tracker's numbers.


@dataclass
class Annotations:
    """Labels that change no identity, camera or split, by image path. The module `annotations` interprets them."""

    tracks: dict[str, str] = field(default_factory=dict)  # A name may recur for other identities and cameras.
    tracks_from: str = ""  # Empty without tracks.
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)  # By attribute name.

    def merge(self, other: "Annotations") -> None:
        self.tracks |= other.tracks
        self.tracks_from = self.tracks_from or other.tracks_from
        for name, values in other.attributes.items():
            self.attributes.setdefault(name, {}).update(values)


@dataclass
class DatasetLabels:
    """The labels as a reader found them, which `assemble_dataset` turns into a `Dataset`."""

    splits: EntriesBySplit
    identities_from: str
    cameras_from: str = ""
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # As in `Dataset`.
    label_files: list[str] = field(default_factory=list)  # As in `Dataset`.
    identity_kind: IdentityKind = IdentityKind.EXPLICIT
    scopes: tuple[str, ...] = ()  # Values of `numbering` that the layout implies.
    videos: dict[str, str] = field(default_factory=dict)  # By path, if the layout names videos.
    videos_from: str = ""
    annotations: Annotations = field(default_factory=Annotations)

    def iter_entries(self, splits: list[str]) -> Iterator[ImageEntry]:
        return (entry for split in splits for entry in self.splits[split])

    def map_entries(self, splits: list[str], transform: Callable[[ImageEntry], ImageEntry]) -> None:
        self.splits |= {split: [transform(entry) for entry in self.splits[split]] for split in splits}

    @property
    def split_groups(self) -> tuple[list[str], list[str]]:
        """The names of the splits that may be trained on, and the names of the test splits."""
        training_splits = [split for split in self.splits if split in ("", "train")]
        return training_splits, [split for split in self.splits if split not in training_splits]


@dataclass(frozen=True)
class RetrievalTask:
    """Images to embed, and one or more draws of (query, gallery) indices into them."""

    images: Sequence[ImageEntry]
    draws: Sequence[tuple[np.ndarray, np.ndarray]]

    @classmethod
    def from_query_and_gallery(cls, query: Sequence[ImageEntry], gallery: Sequence[ImageEntry]) -> "RetrievalTask":
        indices = np.arange(len(query) + len(gallery))
        return cls([*query, *gallery], [(indices[: len(query)], indices[len(query) :])])

    def swap_query_and_gallery(self) -> "RetrievalTask":
        return RetrievalTask(self.images, [(gallery, query) for query, gallery in self.draws])

    def extend_gallery(self, entries: Sequence[ImageEntry]) -> "RetrievalTask":
        new_indices = len(self.images) + np.arange(len(entries))
        return RetrievalTask(
            [*self.images, *entries], [(query, np.append(gallery, new_indices)) for query, gallery in self.draws]
        )

    @functools.cached_property
    def label_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Identities and cameras as integers. An image without a camera gets a unique camera code."""
        identities = encode_labels(entry.identity for entry in self.images)
        return identities, encode_labels(entry.camera or entry.path for entry in self.images)

    def count_unmatched_queries(self) -> int:
        """Return how many queries of the first draw have no true match on another camera."""
        identities, cameras = (codes.tolist() for codes in self.label_codes)
        query, gallery = (indices.tolist() for indices in self.draws[0])
        gallery_cameras: dict[int, set[int]] = {}
        for index in gallery:
            gallery_cameras.setdefault(identities[index], set()).add(cameras[index])
        return sum(gallery_cameras.get(identities[index], set()) <= {cameras[index]} for index in query)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    layout: str
    root: Path
    train: Sequence[ImageEntry]
    tests: dict[str, RetrievalTask]  # The first is the default.
    extra_validation_entries: Sequence[ImageEntry] = ()  # Scored in validation, and never trained on.
    whole_benchmark: bool = False  # A complete public dataset, whose protocol is kept even where it leaks.
    identities_from: str = ""
    cameras_from: str = ""  # Empty without cameras.
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # Files, columns and file-name fields, one line per kind.
    label_files: Sequence[str] = ()  # The files that the labels were read from, relative to `root`.
    splits: EntriesBySplit = field(default_factory=dict)  # The splits as they were read, before any was held out.
    annotations: Annotations = field(default_factory=Annotations)


def is_functional_relation(pairs: Iterable[tuple[Hashable, Hashable]]) -> bool:
    """Return whether each first value is paired with only one second value."""
    distinct = set(pairs)
    return len(distinct) == len({first for first, _ in distinct})


def is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return is_functional_relation(pairs) and is_functional_relation((second, first) for first, second in pairs)


def encode_labels(labels: Iterable[str]) -> np.ndarray:
    """Return each label's index among the sorted, distinct labels."""
    labels = list(labels)
    codes = {label: code for code, label in enumerate(sorted(set(labels)))}
    return np.array([codes[label] for label in labels], np.int64)


# Training images, queries and gallery images, without junk. Distributed copies differ in their training images.
BENCHMARK_SIZES: dict[str, tuple[Sequence[int], int, int]] = {
    "VeRi-776": ((37_746, 37_778), 1_678, 11_579),
    "VRIC": ((54_808,), 2_811, 2_811),
    "VehicleID": (range(110_000, 114_000), 5_693, 800),
    "VERI-Wild": ((277_794, 277_797), 3_000, 38_861),
    "CityFlow": ((36_935, 52_717), 0, 0),
    "Market-1501": ((12_936,), 3_368, 15_913),
    "DukeMTMC-reID": ((16_522,), 2_228, 17_661),
}


def identify_benchmark(train: Sequence[ImageEntry], tests: dict[str, RetrievalTask]) -> str | None:
    """Return the name of the complete public benchmark that has these numbers of images, in whatever layout."""
    test_counts = tuple(map(len, next(iter(tests.values())).draws[0])) if tests else (0, 0)
    matches = (name for name, sizes in BENCHMARK_SIZES.items() if len(train) in sizes[0] and test_counts == sizes[1:])
    return next(matches, None)
