"""The settings that a retrieval score depends on. This module imports no library, so that `--help` is fast."""

from dataclasses import dataclass
from enum import StrEnum


class EvaluationProtocol(StrEnum):
    NORMAL = "normal"  # Query images against gallery images.
    SWAPPED = "swapped"  # The same, with query and gallery exchanged.
    IMAGE_TO_TRACK = "image-to-track"
    TRACK_TO_TRACK = "track-to-track"

    @property
    def uses_tracks(self) -> bool:
        return self in (EvaluationProtocol.IMAGE_TO_TRACK, EvaluationProtocol.TRACK_TO_TRACK)


class TrackMatching(StrEnum):
    MEAN = "mean"  # A track's vector is the normalised mean of its images' unit vectors.
    NEAREST = "nearest"  # The distance to a track is the minimum over its images.

    def describe(self) -> str:
        return f"tracks matched by their {'mean vector' if self is TrackMatching.MEAN else 'nearest image'}"


@dataclass(frozen=True)
class EvaluationSettings:
    protocol: EvaluationProtocol = EvaluationProtocol.NORMAL
    track_matching: TrackMatching | None = None  # Set exactly if `protocol.uses_tracks`.
    trapezoid: bool = False
    rerank: bool = False

    def describe_protocol(self) -> str:
        return (
            f"{self.protocol} protocol ({self.track_matching.describe() if self.track_matching else 'image-to-image'})"
        )
