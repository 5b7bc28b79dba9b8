"""Hashes of the images that a model and its ancestors were trained on, as far as they are known."""

import base64
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # The result store imports this module, and needs no reader.
    from mdfe.datasets.split_data import ImageSet


@dataclass(frozen=True)
class TrainingImageHashes:
    hashes: np.ndarray = field(default_factory=lambda: _truncate_hashes([]))  # The first 64 bits of each, sorted.
    unlisted_datasets: tuple[str, ...] = ()  # Names of training datasets whose images are not in `hashes`.
    unknown: bool = False  # An ancestor was trained on images that are neither listed nor named.

    @classmethod
    def from_training(cls, dataset_name: str, image_hashes: Sequence[str] | None) -> "TrainingImageHashes":
        return (
            cls(np.unique(_truncate_hashes(image_hashes))) if image_hashes else cls(unlisted_datasets=(dataset_name,))
        )

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "TrainingImageHashes":
        """Version 0.2.0 wrote only `hashes` and `complete`."""
        hashes = np.frombuffer(base64.b64decode(document["hashes"]), ">u8").astype(np.uint64)
        unknown = document.get("unknown", not document["complete"])
        return cls(hashes, tuple(document.get("unlisted_datasets", ())), unknown)

    def to_json(self) -> dict[str, Any]:
        return {
            "hashes": base64.b64encode(self.hashes.astype(">u8").tobytes()).decode(),
            "complete": self.is_complete,
            "unlisted_datasets": list(self.unlisted_datasets),
            "unknown": self.unknown,
        }

    @property
    def is_complete(self) -> bool:
        """Whether `hashes` lists every training image."""
        return not (self.unknown or self.unlisted_datasets)

    def __or__(self, other: "TrainingImageHashes") -> "TrainingImageHashes":
        dataset_names = tuple(sorted({*self.unlisted_datasets, *other.unlisted_datasets}))
        return TrainingImageHashes(np.union1d(self.hashes, other.hashes), dataset_names, self.unknown or other.unknown)

    def apply_pretrained_on(self, pretrained_on: str) -> "TrainingImageHashes":
        """Attribute the unknown images to the datasets in the recipe key `pretrained_on`, if it is set."""
        statement = pretrained_on.strip()
        return replace(self, unknown=False) | TrainingImageHashes(unlisted_datasets=(statement,)) if statement else self

    def find_trained_paths(self, images: "ImageSet") -> list[str]:
        return list(itertools.compress(images.paths, np.isin(_truncate_hashes(images.hashes), self.hashes)))


def _truncate_hashes(hashes: Sequence[str]) -> np.ndarray:
    return np.array([int(content[:16], 16) for content in hashes], np.uint64)
