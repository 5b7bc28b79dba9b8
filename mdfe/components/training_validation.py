"""Validating a parts file's optimizer and batch sampler through the adapters that training uses."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mdfe.components.registry import OPTIMIZER_ADAPTER, SAMPLER_ADAPTER, ComponentSpec
from mdfe.components.resume_validation import check_exact_resume
from mdfe.components.slots import METADATA_INPUTS
from mdfe.datasets.split_data import SplitData
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.plugin_adapters import TrainingMetadata, map_metadata
from mdfe.training.seeding import create_generator, seed_torch

LEARNING_RATE = 0.01
# For the labels 0, 1, 2, 0, 1, 2, these give positives and negatives both within and across cameras.
BATCH_CAMERAS = (0, 0, 1, 1, 0, 1)
_OPTIMIZER_ADVICE = "keep it in self.state or self.param_groups, and draw random numbers with torch"
_SAMPLER_ADVICE = "keep no state between epochs, and draw random numbers with torch"


class _OptimizerHarness:
    """A small network with a convolution, a batch norm and a linear layer, and the recipe's optimizer."""

    def __init__(self, recipe: Recipe) -> None:
        with seed_torch(recipe.seed, "check"):
            self.network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
            self.network.to(memory_format=torch.channels_last)
            parameters = list(self.network.parameters())
            groups = [{"params": parameters, "lr_scale": 1.0}]
            if recipe.has_parameter_groups:
                groups = [{"params": parameters[:4], "lr_scale": 0.5}, {"params": parameters[4:], "lr_scale": 1.0}]
            bind_optimizer = functools.partial(recipe.selected_parts["optimizer"].bind_options, recipe)
            self.adapter = OPTIMIZER_ADAPTER(recipe, bind_optimizer, groups)

    def run_step(self, index: int, learning_rate: float = LEARNING_RATE) -> Tensor:
        """Return the concatenated parameters after the step."""
        with seed_torch(0, "check", index):
            self.adapter.set_learning_rate(learning_rate)
            self.network(torch.rand(6, 3, 3, 3)).square().mean().backward()
            self.adapter.optimizer.step()
            self.adapter.optimizer.zero_grad()
        return torch.cat([parameter.detach().flatten() for parameter in self.network.parameters()])


def validate_optimizer(recipe: Recipe) -> None:
    """Raise unless the optimizer follows the scheduled learning rate, is deterministic and resumes exactly."""

    def train_and_get_parameters(learning_rate: float) -> Tensor:
        harness = _OptimizerHarness(recipe)
        return torch.cat([harness.run_step(index, learning_rate) for index in range(3)])

    def build_optimizer() -> torch.optim.Optimizer:
        harness = _OptimizerHarness(recipe)
        harnesses[harness.adapter.optimizer] = harness
        return harness.adapter.optimizer

    def copy_checkpoint(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
        harnesses[target].network.load_state_dict(harnesses[source].network.state_dict())
        harnesses[target].adapter.load_state(harnesses[source].adapter.get_state())

    parameters = train_and_get_parameters(LEARNING_RATE)
    if not parameters.isfinite().all():
        raise InputError("its step makes the parameters non-finite")
    if not torch.equal(parameters, train_and_get_parameters(LEARNING_RATE)):
        raise InputError(f"it is not deterministic for a fixed seed; {_OPTIMIZER_ADVICE}")
    if torch.equal(parameters, train_and_get_parameters(LEARNING_RATE / 2)):
        raise InputError("its step ignores the schedule; read group['lr'] of each parameter group in every step")
    harnesses: dict[torch.optim.Optimizer, _OptimizerHarness] = {}
    check_exact_resume(
        build_optimizer,
        lambda optimizer, index: harnesses[optimizer].run_step(index),
        _load_parts_module(recipe.selected_parts["optimizer"]),
        copy_checkpoint,
        _OPTIMIZER_ADVICE,
    )


def validate_sampler(recipe: Recipe, data: SplitData) -> None:
    """Sample some epochs of `data`. Raise unless the batches are valid and a function of the seed and the epoch."""
    part = recipe.selected_parts["batch_sampler"]
    metadata_codes = TrainingMetadata(data, part.constructor_inputs).codes
    sampler = SAMPLER_ADAPTER(recipe, functools.partial(part.bind_options, recipe), data.labels, metadata_codes)

    def sample_epoch(_: object, epoch: int) -> Tensor:
        generator = create_generator(recipe.seed, "batches", epoch)
        return torch.from_numpy(sampler.sample_epoch(generator, recipe.steps_per_epoch))

    check_exact_resume(lambda: None, sample_epoch, _load_parts_module(part), advice=_SAMPLER_ADVICE)


def make_batch_metadata(part: ComponentSpec, class_counts: dict[str, Any], labels: Tensor) -> dict[str, Any]:
    """Return the metadata that the loss `part` declares, for a batch with `labels`, within the real class counts."""
    codes = {"cameras": torch.tensor(BATCH_CAMERAS), "attributes": labels}
    return {name: map_metadata(codes[name].remainder, {name: class_counts[name]})[name] for name in part.call_inputs}


def reject_undetected_metadata_inputs(part: ComponentSpec, loss: Callable[..., Any]) -> None:
    """Raise if the built loss has a metadata parameter that static parsing missed, and that would not be passed."""
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters
    for name in METADATA_INPUTS:
        is_declared = name in parameters and parameters[name].default in (None, inspect.Parameter.empty)
        if is_declared and name not in (*part.call_inputs, *list(parameters)[:2]):
            raise InputError(f"to get `{name}`, it must be a class of this file that declares it in `forward`")


def _load_parts_module(part: ComponentSpec) -> Any:
    assert part.parts_file
    return part.parts_file.load_module()
