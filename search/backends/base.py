"""The interface of a compute backend, and the resource arithmetic that all backends share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mdfe.datasets.geometry import ImageSize
from mdfe.datasets.split_data import SplitData
from mdfe.device.hardware import Hardware
from mdfe.device.resources import count_usable_cores, get_memory_limit
from mdfe.recipe import Recipe
from search.backends.worker_config import WorkerConfig
from search.storage.result_store import ResultStore
from search.study.trial import SplitKey

MAX_THREADS_PER_TRIAL = 8
# Under a job's or a container's memory limit, the allowance for each trial, and for the driver together with Ray.
PROCESS_MEMORY_BYTES = 2 * 2**30
MEMORY_SLOT_RESOURCE = "memory_slots"  # A custom Ray resource of the nodes of a Slurm job.
UNLIMITED_SLOTS = 10_000


@dataclass(frozen=True)
class NodeInfo:
    """The hardware of a node that runs trials."""

    hardware: Hardware
    device_name: str
    core_count: int

    @property
    def max_threads(self) -> int:
        return min(self.core_count, MAX_THREADS_PER_TRIAL)

    def count_trial_cpus(self, recipes: Iterable[Recipe]) -> int:
        """Return the CPUs to reserve for each trial: the most threads that one of `recipes` uses."""
        return max(self.hardware.get_thread_count(recipe, self.max_threads) for recipe in recipes)


@dataclass(frozen=True)
class ImageCacheRequirement:
    """The images of one split at one size, which the image cache must hold before training."""

    split: SplitKey
    data: SplitData
    size: ImageSize


class ComputeBackend(Protocol):
    node_info: NodeInfo
    trial_resources: dict[str, float]  # Ray's resource request for one trial.
    cache_directory: Path | None  # None if each node has its own.

    def count_slots(self) -> int:
        """Return how many trials may run concurrently now."""

    def prepare_workers(
        self, config: WorkerConfig, store: ResultStore, images: Sequence[ImageCacheRequirement]
    ) -> AbstractContextManager[None]:
        """Check the nodes and fill their image caches. Ray is running within the context."""


def get_local_node_info(device: str | None) -> NodeInfo:
    """Return this node's hardware. `device` is "cuda", "cpu", or None for the best available."""
    from mdfe.device.detection import detect_hardware, get_device_name

    hardware = detect_hardware(device)
    return NodeInfo(hardware, get_device_name(hardware.device), count_usable_cores())


def count_memory_slots() -> int:
    """Return how many trials fit within the memory limit of this process's job or container."""
    limit_bytes = get_memory_limit()
    return max(1, limit_bytes // PROCESS_MEMORY_BYTES - 1) if limit_bytes else UNLIMITED_SLOTS


def count_node_slots(node_resources: Mapping[str, float], trial_resources: Mapping[str, float]) -> int:
    """Return how many trials fit on a node. A trial's fraction of a GPU cannot span two GPUs."""
    if "GPU" in trial_resources:
        slot_count = int(node_resources.get("GPU", 0)) * int(1 / trial_resources["GPU"] + 1e-9)
    else:
        slot_count = int(node_resources.get("CPU", 0) // trial_resources["CPU"])
    return min(slot_count, int(node_resources.get(MEMORY_SLOT_RESOURCE, UNLIMITED_SLOTS)))
