"""Types for initial weights, checkpoints and the epoch history. This module does not import torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NotRequired, TypedDict

from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_bytes


class EpochRecord(TypedDict):
    """One entry of the history, as it is stored in JSON."""

    epoch: int  # Counted from 1.
    rate: float  # The learning rate of its first step.
    losses: dict[str, float]  # Empty if they were not finite.
    seconds: float
    time: float  # The Unix time at the end of the epoch.
    device: str
    versions: NotRequired[dict[str, str]]  # Of the software that trained it. Missing before release 0.3.0.
    scores: NotRequired[dict[str, float]]
    initial_scores: NotRequired[dict[str, float]]  # Of pretrained initial weights; only in epoch 1.


History = list[EpochRecord]


class CheckpointType(StrEnum):
    """Why a checkpoint was written, which determines how long it is retained."""

    FORK = "fork"  # Another schedule, or the same one after a pause, may resume from it.
    END = "end"  # The final state of a trial.
    RESUME = "resume"  # Bounds the work that a crash loses. The next checkpoint replaces it.


@dataclass(frozen=True)
class WeightsFile:
    """A file of initial weights, with its name in fingerprints."""

    name: str  # A hub name or a URL; for the user's own file, the hash of its contents.
    path: Path

    def read_verified_bytes(self) -> bytes:
        """Return the file's contents. Raise `InputError` if `name` is a hash and the contents no longer match it."""
        content = self.path.read_bytes()
        if "/" not in self.name and hash_bytes(content) != self.name:
            raise InputError(f"pretrained: {self.path} has changed since the run began; run again to train from it")
        return content
