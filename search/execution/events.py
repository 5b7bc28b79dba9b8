"""The events that a worker sends to the driver. The store already has the data of each event."""

from collections.abc import Generator
from dataclasses import dataclass

from mdfe.training.checkpoint import CheckpointType, EpochRecord, History
from search.study.trial import Divergence, TrialResult


@dataclass(frozen=True)
class JobStarted:
    history: History  # Up to the checkpoint that the job resumes from.


@dataclass(frozen=True)
class EpochTrained:
    epoch: EpochRecord


@dataclass(frozen=True)
class CheckpointSaved:
    state_key: str
    checkpoint_type: CheckpointType


@dataclass(frozen=True)
class CheckpointDeleted:
    state_key: str
    checkpoint_type: CheckpointType


@dataclass(frozen=True)
class StateScored:
    """For the final state of the job's trial, or of a shorter trial that is its prefix."""

    state_key: str
    result: TrialResult | Divergence


@dataclass(frozen=True)
class LossDiverged:
    state_key: str
    divergence: Divergence


@dataclass(frozen=True)
class JobPaused:
    history: History


@dataclass(frozen=True)
class JobRequeued:
    """The job has ended early. Its trial must be planned again from the current checkpoints."""

    reason: str


@dataclass(frozen=True)
class WorkerMessage:
    text: str


Event = (
    JobStarted
    | EpochTrained
    | CheckpointSaved
    | CheckpointDeleted
    | StateScored
    | LossDiverged
    | JobPaused
    | JobRequeued
    | WorkerMessage
)

# A job's events in batches. After `send(True)`, the job writes a checkpoint and ends with its next batch.
EventStream = Generator[list[Event], bool | None]
