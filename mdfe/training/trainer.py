"""The training step. An epoch is a pure function of the previous state, the seed and the learning rate."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from mdfe.components import registry
from mdfe.device.compilation import compile_function, run_eagerly_on_guard_failure, use_compiled_blocks
from mdfe.device.cpu_convolution import use_cpu_convolutions
from mdfe.losses.objective import Objective
from mdfe.models.network import Network, create_autocast_context
from mdfe.recipe import Recipe
from mdfe.training.loader import BatchLoader
from mdfe.training.optimizers import FusedOptimizerAdapter
from mdfe.training.sampler import IdentitySampler
from mdfe.training.seeding import create_generator, seed_torch
from mdfe.training.transforms import apply_transforms, sample_transform_parameters

if TYPE_CHECKING:
    from mdfe.training.plugin_adapters import PluginOptimizerAdapter, PluginSamplerAdapter, TrainingMetadata

Step = Callable[[Tensor, Tensor, Tensor], None]


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        loader: BatchLoader,
        labels: np.ndarray,
        precision: str,
        weights: Mapping[str, Tensor] | None,
        metadata: "TrainingMetadata | None" = None,
    ) -> None:
        self.recipe, self.loader, self.labels, self.precision = recipe, loader, labels, precision
        self.device = loader.device
        self.metadata, self._device_labels = metadata, torch.from_numpy(labels).to(self.device)
        self.sampler = self._create_sampler()
        if metadata:
            metadata.move_to_device(self.device)
        self.network = Network(recipe, weights)
        if self.device.type == "cpu":
            use_cpu_convolutions(self.network)
        build_objective: Callable[..., Objective] = Objective
        if recipe.branches:
            build_objective = registry.BRANCH_LOSSES.bind_options(recipe)
        class_counts = metadata.class_counts if metadata else None
        self.objective = build_objective(recipe, int(labels.max()) + 1, self.network.channels, class_counts)
        self.modules = nn.ModuleDict({"network": self.network, "objective": self.objective})
        with seed_torch(recipe.seed, "augmentation"):
            augmentation_part = recipe.selected_parts.get("augmentation")
            self.augmentation = augmentation_part.create_callable(recipe) if augmentation_part else None
        if isinstance(self.augmentation, nn.Module):
            self.modules["augmentation"] = self.augmentation
        self.modules.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.weight_average = registry.WEIGHT_AVERAGE(recipe, self.network) if recipe.ema_decay else None
        if self.weight_average:  # A checkpoint's `network` is always the one that is scored and exported.
            self.modules.update({"network": self.weight_average.network, "online_network": self.network})
        self.inference_network: Network = self.weight_average.network if self.weight_average else self.network
        self.optimizer_adapter = self._create_optimizer_adapter()
        self.optimizer = self.optimizer_adapter.optimizer
        self._clip_gradients = registry.GRADIENT_CLIPPING.bind_options(recipe) if recipe.grad_clip else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "float16")
        self.loss_sums = torch.zeros(len(self.objective.names), device=self.device)
        self.scaler.scale(self.loss_sums)  # Allocates the scale tensor, which GradScaler otherwise does in the step.
        self.is_compiled = False
        self.step_graphs: dict[bool, Step] = {}  # Captured `run_step`, indexed by whether the backbone is frozen.

    def _create_sampler(self) -> "IdentitySampler | PluginSamplerAdapter":
        recipe, part = self.recipe, self.recipe.selected_parts["batch_sampler"]
        if not part.parts_file:
            return IdentitySampler(self.labels, recipe.batch_size, recipe.instances)
        metadata_codes = self.metadata.codes if self.metadata else {}
        return registry.SAMPLER_ADAPTER(
            recipe, functools.partial(part.bind_options, recipe), self.labels, metadata_codes
        )

    def _create_optimizer_adapter(self) -> "FusedOptimizerAdapter | PluginOptimizerAdapter":
        recipe = self.recipe
        parameters = {name: tensor for name, tensor in self.modules.named_parameters() if tensor.requires_grad}
        groups = [{"params": list(parameters.values()), "lr_scale": 1.0}]
        if recipe.has_parameter_groups:
            groups = registry.PARAMETER_GROUPS(recipe, parameters.values(), self.network.backbone)
        part = recipe.selected_parts["optimizer"]
        if not part.parts_file:
            return FusedOptimizerAdapter(part.bind_options(recipe), groups, parameters)
        with seed_torch(recipe.seed, "optimizer"):
            return registry.OPTIMIZER_ADAPTER(recipe, functools.partial(part.bind_options, recipe), groups)

    def run_step(self, images: Tensor, transform_parameters: Tensor, indices: Tensor) -> None:
        """Train on one batch. To stay capturable, keep all mutable state in tensors, updated in place."""
        transform = compile_function(apply_transforms) if self.is_compiled else apply_transforms
        pixels = transform(images, transform_parameters, self.network.mean)
        with create_autocast_context(self.device, self.precision):
            pooled, normalized = self.network(pixels)
        labels, metadata = self._device_labels[indices], self.metadata and self.metadata.select_batch(indices)
        total_loss, loss_terms = self.objective(pooled, normalized, labels, metadata)
        self.loss_sums += loss_terms
        self.scaler.scale(total_loss).backward()
        if self._clip_gradients:
            self._clip_gradients(self.optimizer, self.scaler)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.objective.centre is not None:
            self.objective.centre.update_centres(pooled.detach(), labels)
        if self.weight_average:
            self.weight_average.update_average()

    def set_learning_rate(self, learning_rate: float) -> None:
        self.optimizer_adapter.set_learning_rate(learning_rate)

    def is_backbone_frozen(self, epoch: int) -> bool:
        return epoch <= self.recipe.frozen_epochs

    @contextmanager
    def enter_epoch(self, epoch: int) -> Iterator[Step]:
        """Set the random state and module modes of `epoch`, and yield its step: the graph if one was captured."""
        with ExitStack() as stack:
            stack.enter_context(seed_torch(self.recipe.seed, "epoch", epoch, self.device))
            if self.is_backbone_frozen(epoch):
                stack.enter_context(registry.FREEZING(self.recipe, self.network.backbone))
            if self.is_compiled:
                stack.enter_context(use_compiled_blocks(self.network.backbone, self.objective))
            self.loss_sums.zero_()
            yield self.step_graphs.get(self.is_backbone_frozen(epoch), self.run_step)

    def sample_batches(self, epoch: int, step_count: int) -> np.ndarray:
        """Return image indices [steps, B]. `step_count` 0 means one pass over the images."""
        return self.sampler.sample_epoch(create_generator(self.recipe.seed, "batches", epoch), step_count)

    def iterate_batches(self, epoch: int, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the arguments of `run_step` for each row of `indices`."""
        recipe = self.recipe
        generator = create_generator(recipe.seed, "augment", epoch)
        parameters = sample_transform_parameters(
            generator, indices.size, recipe.input_size[:2], recipe.padding, recipe.erasing
        )
        epoch_parameters = torch.from_numpy(parameters).view(*indices.shape, -1).to(self.device)
        device_indices = torch.from_numpy(indices).to(self.device)
        batches = zip(self.loader.iterate_batches(list(indices)), epoch_parameters, device_indices, strict=True)
        for images, transform_parameters, batch_indices in batches:
            if self.augmentation is not None:  # Outside `run_step`, so it may use Python control flow.
                images = self.augmentation(images.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1) * 255
            yield images, transform_parameters, batch_indices

    def train_epoch(self, epoch: int, learning_rate: float, rate_increase: float = 0.0) -> dict[str, float]:
        """Train `epoch`, counted from 1, and return its mean losses. The host synchronises only at the end.

        Step i of n has the learning rate `learning_rate + rate_increase * i / n`.
        """
        self.set_learning_rate(learning_rate)
        indices = self.sample_batches(epoch, self.recipe.steps_per_epoch)
        with self.enter_epoch(epoch) as step, run_eagerly_on_guard_failure() if self.is_compiled else nullcontext():
            for step_index, batch in enumerate(self.iterate_batches(epoch, indices)):
                if rate_increase:
                    self.set_learning_rate(learning_rate + rate_increase * step_index / len(indices))
                step(*batch)
        means = self.loss_sums / len(indices)
        losses = {f"loss_{name}": mean for name, mean in zip(self.objective.names, means.tolist(), strict=True)}
        return {"loss": float((means * self.objective.weights).sum()), **losses}

    def get_state(self) -> dict[str, Tensor]:
        """Return the checkpoint's tensors by name. Only `scaler` and a plugin optimizer's state are copies."""
        state = dict(self.modules.state_dict()) | self.optimizer_adapter.get_state()
        if scaler := self.scaler.state_dict():
            state["scaler"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.modules.state_dict().items():
            tensor.copy_(state[name])
        self.optimizer_adapter.load_state(state)
        if scaler := self.scaler.state_dict():
            scale, growth_tracker = state["scaler"].tolist()
            self.scaler.load_state_dict(scaler | {"scale": scale, "_growth_tracker": int(growth_tracker)})


@contextmanager
def freeze_backbone(backbone: nn.Module) -> Iterator[None]:
    """Disable the backbone's gradients and the updates of its batch statistics."""
    trainable_parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    training_modules = [module for module in backbone.modules() if module.training]
    backbone.eval().requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)
        for module in training_modules:
            module.training = True
