"""Estimates of the disk space and the device time that a plan needs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mdfe.fingerprint.digests import hash_values
from search.study.execution_plan import ExecutionPlan
from search.study.trial import Trial

if TYPE_CHECKING:
    from search.study.study import Study

_SPEED_KEYS = ("backbone", "width", "last_stride", "image_size", "batch_size", "steps_per_epoch")


@dataclass(frozen=True)
class ModelCost:
    """The same two values that a finished trial reports."""

    parameters: int
    flops: int


def estimate_store_bytes(studies: Mapping[str, Study], plan: ExecutionPlan) -> int:
    """Return the size of the checkpoints of the waiting trials, and of those that the schedulers may still add."""
    planned_bytes = sum(
        checkpoint_count * studies[trial.study].scheduler.context.estimate_checkpoint_bytes(trial.recipe)
        for trial, checkpoint_count in Counter(plan.get_future_checkpoints().values()).items()
    )
    return planned_bytes + sum(study.scheduler.estimate_future_bytes() for study in studies.values())


def compute_timing_key(trial: Trial) -> str:
    """Return a key that is equal for trials whose epochs take about the same time."""
    sizes = [getattr(trial.recipe, key) for key in _SPEED_KEYS]
    if trial.recipe.branches:
        sizes.append(trial.recipe.branches)
    return hash_values(trial.fingerprint.data, trial.fingerprint.device, trial.fingerprint.precision, sizes)[:16]


def count_epochs_to_train(studies: Iterable[Study], plan: ExecutionPlan) -> Counter[str]:
    """Return the epochs by timing key. For a scheduler that adds trials, this counts the maximum."""
    epoch_counts: Counter[str] = Counter()
    for trial, epoch_count in plan.count_epochs_per_trial().items():
        epoch_counts[compute_timing_key(trial)] += epoch_count
    for study in studies:
        if future_epochs := study.scheduler.count_future_epochs():
            epoch_counts[compute_timing_key(study.trials[0])] += future_epochs
    return +epoch_counts


def estimate_hours(epoch_counts: Mapping[str, int], hours_per_epoch: Mapping[str, float]) -> float | None:
    """Both are by timing key. Return None if a key has no measured time."""
    if not epoch_counts.keys() <= hours_per_epoch.keys():
        return None
    return sum(hours_per_epoch[key] * epoch_count for key, epoch_count in epoch_counts.items())
