"""The backend that runs trials on this machine, with a private Ray."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from mdfe.cli.console import print_message, track_progress
from mdfe.datasets.cache import load_cached_pixels
from mdfe.device.mig import expose_mig_devices
from mdfe.recipe import Recipe
from search.backends.base import ImageCacheRequirement, count_memory_slots, count_node_slots, get_local_node_info
from search.backends.ray_session import start_local_ray
from search.backends.worker_config import WorkerConfig
from search.storage.result_store import ResultStore


class LocalBackend:
    def __init__(
        self,
        scratch_directory: Path,
        cache_directory: Path,
        gpus_per_trial: float | None,
        recipes: list[Recipe],
        max_concurrent: int | None = None,
    ) -> None:
        """Without `gpus_per_trial`, each trial uses one GPU if there is any, and otherwise the CPU."""
        import torch

        self._scratch_directory = scratch_directory
        self.cache_directory: Path | None = cache_directory
        mig_count = None if gpus_per_trial == 0 else expose_mig_devices()  # Before CUDA reads its environment.
        self.node_info = get_local_node_info(None if gpus_per_trial is None else "cuda" if gpus_per_trial else "cpu")
        self.trial_resources: dict[str, float]
        if self.node_info.hardware.device == "cuda":
            self.trial_resources, self._gpu_count = {"GPU": gpus_per_trial or 1}, mig_count or torch.cuda.device_count()
        else:
            self.trial_resources, self._gpu_count = {"CPU": self.node_info.count_trial_cpus(recipes)}, 0
        device_slots = count_node_slots(
            {"CPU": self.node_info.core_count, "GPU": self._gpu_count}, self.trial_resources
        )
        requested_slots = min(device_slots, max_concurrent or device_slots)
        self._slot_count = min(requested_slots, count_memory_slots())
        if self._slot_count < requested_slots:
            print_message(
                f"The memory limit allows {self._slot_count} of {requested_slots} concurrent trials; raise it."
            )

    def count_slots(self) -> int:
        return self._slot_count

    @contextlib.contextmanager
    def prepare_workers(
        self, config: WorkerConfig, store: ResultStore, images: Sequence[ImageCacheRequirement]
    ) -> Iterator[None]:
        for required in images:
            for image_set in (required.data.train, required.data.scored):
                load_cached_pixels(image_set, required.size, config.node_cache, track_progress)
        with start_local_ray(self._scratch_directory, self.node_info.core_count, self._gpu_count):
            yield
