"""Connecting the trainer to a parts file's optimizer and batch sampler, and to losses that take metadata."""

import io
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from mdfe.datasets.split_data import SplitData
from mdfe.errors import InputError
from mdfe.training.optimizers import SERIALIZED_STATE_NAME, ParameterGroups
from mdfe.training.seeding import seed_torch

MAX_BATCHES_PER_PASS = 100_000
# For a constructor that declares `lr`. It is not the recipe's, because trials with other schedules share checkpoints.
PLACEHOLDER_LEARNING_RATE = 1e-3


class PluginOptimizerAdapter:
    """Has the interface of `FusedOptimizerAdapter`, for any `Optimizer`. Its state may be created lazily."""

    def __init__(
        self,
        bind_optimizer: Callable[[Mapping[str, float]], Callable[[ParameterGroups], Any]],
        groups: ParameterGroups,
        *,
        weight_decay: float,
    ) -> None:
        settings = {"lr": PLACEHOLDER_LEARNING_RATE, "weight_decay": weight_decay}
        lr_scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
        optimizer = bind_optimizer(settings)([{"params": group["params"], **settings} for group in groups])
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"it must be or return a torch.optim.Optimizer, not {type(optimizer).__name__}")
        self.optimizer, self._lr_scales = optimizer, []
        for group in optimizer.param_groups:
            group_scales = {lr_scales.get(parameter, 1.0) for parameter in group["params"]}
            if len(group_scales) > 1:
                raise InputError("it merges parameter groups, which backbone_lr_scale and layer_decay keep apart")
            self._lr_scales.append(next(iter(group_scales), 1.0))

    def set_learning_rate(self, learning_rate: float) -> None:
        for group, lr_scale in zip(self.optimizer.param_groups, self._lr_scales, strict=True):
            group["lr"] = lr_scale * learning_rate

    def get_state(self) -> dict[str, Tensor]:
        torch.save(self.optimizer.state_dict(), buffer := io.BytesIO())
        return {SERIALIZED_STATE_NAME: torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        content = io.BytesIO(state[SERIALIZED_STATE_NAME].cpu().numpy().tobytes())
        self.optimizer.load_state_dict(torch.load(content, weights_only=True))


class TrainingMetadata:
    """The camera and attribute labels of the training images. `names` selects "cameras", "attributes" or both."""

    def __init__(self, data: SplitData, names: Collection[str]) -> None:
        self.codes: dict[str, Any] = {}  # "cameras": int64 [N]. "attributes": such tensors by name, -1 if unknown.
        self.class_counts: dict[str, Any] = {}  # With the same structure.
        if "cameras" in names:
            self.codes["cameras"] = torch.from_numpy(data.train_cameras.codes)
            self.class_counts["cameras"] = len(data.train_cameras.names)
        if "attributes" in names:
            attributes = sorted(data.train_attributes.items())
            self.codes["attributes"] = {name: torch.from_numpy(labels.codes) for name, labels in attributes}
            self.class_counts["attributes"] = {name: len(labels.names) for name, labels in attributes}

    def move_to_device(self, device: torch.device) -> None:
        self.codes = map_metadata(lambda codes: codes.to(device), self.codes)

    def select_batch(self, indices: Tensor) -> dict[str, Any]:
        return map_metadata(lambda codes: codes[indices], self.codes)


def map_metadata(function: Callable[[Any], Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `function` to the value of "cameras", and to that of each attribute."""
    return {
        name: map_metadata(function, value) if isinstance(value, Mapping) else function(value)
        for name, value in metadata.items()
    }


class PluginSamplerAdapter:
    """Has the interface of `IdentitySampler`. The plugin is rebuilt for each pass, so it has no state to save."""

    def __init__(
        self,
        bind_sampler: Callable[[Mapping[str, Any]], Callable[[Tensor, int, int], Iterable[Any]]],
        labels: np.ndarray,
        metadata_codes: Mapping[str, Any],
        *,
        batch_size: int,
        instances: int,
    ) -> None:
        self._bind_sampler, self._labels = bind_sampler, labels
        self._metadata_codes = map_metadata(Tensor.cpu, metadata_codes)
        self._batch_size, self._instances = batch_size, instances

    def sample_epoch(self, generator: np.random.Generator, step_count: int = 0) -> np.ndarray:
        """Return image indices [steps, B]: `step_count` batches, or for 0 one pass of the plugin."""
        batches: list[np.ndarray] = []
        with seed_torch(int(generator.integers(2**63)), "batch sampler"):
            while len(batches) < max(step_count, 1):
                batches += self._sample_batches_for_one_pass(
                    step_count - len(batches) if step_count else MAX_BATCHES_PER_PASS + 1
                )
        if not step_count and len(batches) > MAX_BATCHES_PER_PASS:
            raise InputError(
                f"the sampler yields over {MAX_BATCHES_PER_PASS:,} batches; end it, or set steps_per_epoch"
            )
        return np.stack(batches)

    def _sample_batches_for_one_pass(self, max_batch_count: int) -> list[np.ndarray]:
        # The plugin gets copies, which it may modify.
        create_sampler = self._bind_sampler(map_metadata(Tensor.clone, self._metadata_codes))
        sampler = create_sampler(torch.tensor(self._labels), self._batch_size, self._instances)
        batches = [self._validate_batch(batch) for batch in itertools.islice(sampler, max_batch_count)]
        if not batches:
            raise InputError("the sampler yields no batch")
        return batches

    def _validate_batch(self, batch: Any) -> np.ndarray:
        indices = np.array(batch.tolist() if isinstance(batch, Tensor) else batch)
        if indices.shape != (self._batch_size,):
            raise InputError(
                f"the sampler yields a batch of shape {list(indices.shape)}, but each must have batch_size "
                f"({self._batch_size}) image indices; drop an incomplete last batch"
            )
        if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= len(self._labels):
            raise InputError(
                f"the sampler yields {indices.dtype} values from {indices.min()} to {indices.max()}, but image indices "
                f"are integers from 0 to {len(self._labels) - 1}"
            )
        return indices.astype(np.int64)
