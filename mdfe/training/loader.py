"""Batches of decoded images on the training device, streamed or resident in GPU memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mdfe.datasets.cache import load_cached_pixels
from mdfe.datasets.geometry import ImageSize
from mdfe.datasets.split_data import ImageSet, SplitData
from mdfe.device.detection import apply_process_performance_settings
from mdfe.device.hardware import Hardware
from mdfe.device.resources import ProgressWrapper, hide_progress, map_in_threads, split_range

UPLOAD_BATCH_SIZE = 128
RETAINED_FRACTION = 0.25  # Of a worker's GPU memory: resident images up to this size are retained for its next job.
MIN_HEADROOM_BYTES = 2 * 2**30  # For evaluation, which cannot use the memory pool of a captured step.
_DEFAULT_THREAD_COUNT = torch.get_num_threads()


class BatchLoader:
    """Unless the images are resident on the GPU, threads prefetch batches into pinned memory."""

    def __init__(self, pixels: np.ndarray, device: torch.device) -> None:
        self.pixels = pixels  # uint8 [N, H, W, 3], usually a memory map.
        self.device = device
        self.resident_pixels: Tensor | None = None

    def upload_pixels_to_device(self) -> None:
        resident_pixels = torch.empty(self.pixels.shape, dtype=torch.uint8, device=self.device)
        destinations = resident_pixels.split(UPLOAD_BATCH_SIZE)
        for destination, images in zip(destinations, self.iterate_in_order(UPLOAD_BATCH_SIZE), strict=True):
            destination.copy_(images)
        self.resident_pixels = resident_pixels

    def iterate_batches(self, batch_indices: Sequence[np.ndarray]) -> Iterator[Tensor]:
        if self.resident_pixels is not None:
            device_indices = torch.from_numpy(np.concatenate(batch_indices)).to(self.device)
            for indices in device_indices.split([len(batch) for batch in batch_indices]):
                yield self.resident_pixels[indices]
        elif self.device.type == "cuda":
            for images in map_in_threads(lambda batch: self._read_batch(batch).pin_memory(), batch_indices, 2):
                yield images.to(self.device, non_blocking=True)
        else:
            yield from map(self._read_batch, batch_indices)

    def iterate_in_order(self, batch_size: int) -> Iterator[Tensor]:
        return self.iterate_batches([np.asarray(indices) for indices in split_range(len(self.pixels), batch_size)])

    def _read_batch(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.pixels[indices])


class DeviceData:
    """A split with its loaders on one device. It is reused by consecutive trainings, one at a time."""

    def __init__(
        self,
        data: SplitData,
        hardware: Hardware,
        cache_directory: Path,
        thread_count: int | None = None,
        gpu_fraction: float = 1.0,
    ) -> None:
        self.data, self.hardware, self.cache_directory = data, hardware, cache_directory
        self.thread_count = thread_count or _DEFAULT_THREAD_COUNT
        self.gpu_fraction = gpu_fraction
        self._image_size: ImageSize | None = None
        self._loaders: dict[str, BatchLoader] = {}  # By `ImageSet.key`, all of `_image_size`.
        apply_process_performance_settings(hardware.device)

    def get_loader(
        self, images: ImageSet, image_size: ImageSize, progress: ProgressWrapper = hide_progress
    ) -> BatchLoader:
        if image_size != self._image_size:
            self._image_size, self._loaders = image_size, {}
        if images.key not in self._loaders:
            pixels = load_cached_pixels(images, image_size, self.cache_directory, progress)
            self._loaders[images.key] = BatchLoader(pixels, torch.device(self.hardware.device))
        return self._loaders[images.key]

    @property
    def resident_bytes(self) -> int:
        return sum(loader.pixels.nbytes for loader in self._loaders.values() if loader.resident_pixels is not None)

    def upload_images_that_fit(self) -> None:
        """Upload each image set that fits into the GPU memory that steps have not reserved, training images first."""
        for loader in self._loaders.values():
            if loader.resident_pixels is None and loader.pixels.nbytes < self._get_available_image_bytes():
                with suppress(torch.OutOfMemoryError):  # Another process allocated it. Streaming is equivalent.
                    loader.upload_pixels_to_device()

    def reserve_step_memory(self, run_step: Callable[[], None]) -> None:
        """Call `run_step` to measure its memory, and evict the resident images if too little memory remains."""
        if self.resident_bytes:
            with suppress(torch.OutOfMemoryError):
                run_step()
                if self._get_available_image_bytes() > 0:
                    return
            self.release_memory()
        run_step()

    def release_memory(self, *, keep_small: bool = False) -> None:
        """Free device memory. `keep_small` retains images of up to `RETAINED_FRACTION` of this worker's memory."""
        if self.hardware.device == "cuda":
            keep_small &= self.resident_bytes <= RETAINED_FRACTION * self.gpu_fraction * torch.cuda.mem_get_info()[1]
        for loader in () if keep_small else self._loaders.values():
            loader.resident_pixels = None
        if self.hardware.device == "cuda":
            torch.cuda.empty_cache()

    def _get_available_image_bytes(self) -> int:
        return get_available_image_bytes(self.hardware.device, self.gpu_fraction, self.resident_bytes)


def get_available_image_bytes(device: str, gpu_fraction: float, resident_bytes: int) -> int:
    """Return the GPU memory left for more images. Call it after a step, while PyTorch still reserves its memory."""
    if device != "cuda":
        return 0
    (free_bytes, total_bytes), reserved_bytes = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    # Free memory beyond `gpu_fraction` may belong to another worker that is between two trials.
    usable_bytes = int(min(free_bytes, gpu_fraction * total_bytes - reserved_bytes))
    return usable_bytes - max(MIN_HEADROOM_BYTES, (reserved_bytes - resident_bytes) // 2)
