"""Compiling and capturing the training step, and verifying on the device that a replay matches the eager step."""

import functools
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mdfe.device.cuda_graph import capture_cuda_graph, is_cuda_usable
from mdfe.errors import CudaContextError, InputError
from mdfe.training.trainer import Step, Trainer

COMPILE_VARIABLE, GRAPH_VARIABLE = "MDFE_COMPILE", "MDFE_CUDA_GRAPH"
CAPTURE_FUNCTIONS = {"cuda": capture_cuda_graph}  # By device type.
UNCAPTURED_SLOTS = ("augmentation", "batch_sampler")  # Their parts run outside the graph.
# Counted over the whole recipe, not one job, because later jobs and other trials reuse the compiled kernels.
MIN_COMPILED_STEP_COUNT = 20_000
# One probe step each, as multiples of the recipe's `lr`; the graph is captured at rate 0. Only the last step changes
# the weights, because further steps would amplify the rounding noise of non-deterministic kernels.
PROBE_RATE_FACTORS = (0.0, 0.0, 1.0)
PROBE_LOSS_SCALE = 64.0  # At float16's initial scale the probe steps could overflow, and update nothing.
NOISE_FACTOR = 4.0
MAX_TOLERANCE = 0.5  # A stale learning rate gives a relative error of 1.


class ReplayMismatchError(Exception):
    """The replayed step does not update the state as the eager step does."""


def compile_and_capture_step(trainer: Trainer, epoch: int, warn: Callable[[str], None]) -> None:
    """Make `trainer` use the fastest step that works for `epoch`. Its state is unchanged afterwards."""
    trainer.is_compiled = should_compile_step(trainer)
    if trainer.is_compiled and (
        failure := _run_probe_and_describe_failure(warm_up_step, trainer, epoch, COMPILE_VARIABLE)
    ):
        trainer.is_compiled = False
        warn(f"Training without torch.compile, which failed: {failure}")
    if should_capture_cuda_graph(trainer) and (
        failure := _run_probe_and_describe_failure(capture_and_verify_step, trainer, epoch, GRAPH_VARIABLE)
    ):
        trainer.step_graphs.clear()
        warn(f"Training without a CUDA graph, which failed: {failure}")


def should_compile_step(trainer: Trainer) -> bool:
    recipe = trainer.recipe
    step_count = recipe.epochs * (recipe.steps_per_epoch or len(trainer.labels) // recipe.batch_size)
    return _read_boolean_env_variable(
        COMPILE_VARIABLE, trainer.device.type == "cuda" and step_count >= MIN_COMPILED_STEP_COUNT
    )


def should_capture_cuda_graph(trainer: Trainer) -> bool:
    """Return False for a plugin inside the step: its Python control flow may change after the probe steps."""
    parts = trainer.recipe.selected_parts
    has_user_part = any(part.parts_file for slot, part in parts.items() if slot not in UNCAPTURED_SLOTS)
    augmentation = trainer.augmentation
    trains_augmentation = isinstance(augmentation, nn.Module) and any(
        parameter.requires_grad for parameter in augmentation.parameters()
    )
    is_capturable = trainer.device.type in CAPTURE_FUNCTIONS and not has_user_part and not trains_augmentation
    return _read_boolean_env_variable(GRAPH_VARIABLE, True) and is_capturable


def _read_boolean_env_variable(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "auto")
    if value not in ("auto", "0", "1"):
        raise InputError(f"{variable} is '{value}'; it must be auto, 0 or 1")
    return default if value == "auto" else value == "1"


def warm_up_step(trainer: Trainer, epoch: int) -> None:
    """Run the probe steps and undo them, so that kernels are compiled and selected, and memory is reserved."""
    with _preserve_trainer_state(trainer, torch.device("cpu")) as state:  # A CPU copy needs no extra GPU memory.
        _run_probe_steps(trainer, epoch, state)


def capture_and_verify_step(trainer: Trainer, epoch: int) -> dict[str, tuple[float, float]]:
    """Capture the step of `epoch`, and return its relative error and tolerance for each group of state tensors."""
    with _preserve_trainer_state(trainer, trainer.device) as state:
        expected = _measure_state_updates(trainer, epoch, state)
        noise = _compute_relative_errors(_measure_state_updates(trainer, epoch, state), expected)
        trainer.step_graphs[trainer.is_backbone_frozen(epoch)] = capture_step(trainer, epoch)
        errors = _compute_relative_errors(_measure_state_updates(trainer, epoch, state), expected)
    min_tolerance = torch.finfo(getattr(torch, trainer.precision)).eps ** 0.5
    tolerances = {group: min(MAX_TOLERANCE, min_tolerance + NOISE_FACTOR * noise[group]) for group in errors}
    for group, error in errors.items():
        if error > tolerances[group]:
            raise ReplayMismatchError(
                f"replayed updates of '{group}' have relative error {error:.2g}, tolerance {tolerances[group]:.2g}"
            )
    return {group: (error, tolerances[group]) for group, error in errors.items()}


def capture_step(trainer: Trainer, epoch: int) -> Step:
    """Return a function that replays `Trainer.run_step` on a batch. Capturing modifies the trainer's state."""
    trainer.set_learning_rate(0.0)
    # Fused Adam computes the same either way, but raises in a capture without this flag and warns outside one with it.
    for group in trainer.optimizer.param_groups:
        group["capturable"] = trainer.device.type == "cuda"
    try:
        with trainer.enter_epoch(epoch):
            (batch,) = trainer.iterate_batches(epoch, trainer.sample_batches(epoch, 1))
            static_inputs = [tensor.clone() for tensor in batch]
            replay = CAPTURE_FUNCTIONS[trainer.device.type](functools.partial(trainer.run_step, *static_inputs))
    finally:
        for group in trainer.optimizer.param_groups:
            group["capturable"] = False

    def replay_step(*batch: Tensor) -> None:
        for static_input, tensor in zip(static_inputs, batch, strict=True):
            static_input.copy_(tensor)
        replay()

    return replay_step


def _run_probe_and_describe_failure(
    probe: Callable[[Trainer, int], object], trainer: Trainer, epoch: int, variable: str
) -> str | None:
    """Return the first line of the error that `probe` raises, or None. An eager step's error recurs in training."""
    try:
        probe(trainer, epoch)
    except Exception as error:  # The compiler and CUDA share no error type.
        traceback.clear_frames(error.__traceback__)  # They hold the failed step's activations.
        failure = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        if trainer.device.type == "cuda" and not is_cuda_usable():
            raise CudaContextError(variable, failure) from error
        return failure
    return None


@contextmanager
def _preserve_trainer_state(trainer: Trainer, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Yield the state that probes start from, on `device`, and restore the trainer's own on exit."""
    state = {name: tensor.to(device, copy=True) for name, tensor in trainer.get_state().items()}
    try:
        yield state | ({"scaler": torch.tensor([PROBE_LOSS_SCALE, 0.0])} if "scaler" in state else {})
    finally:
        trainer.optimizer.zero_grad()
        trainer.load_state(state)


def _run_probe_steps(trainer: Trainer, epoch: int, state: Mapping[str, Tensor]) -> None:
    trainer.load_state(state)
    with trainer.enter_epoch(epoch) as step:
        batches = trainer.iterate_batches(epoch, trainer.sample_batches(epoch, len(PROBE_RATE_FACTORS)))
        for factor, batch in zip(PROBE_RATE_FACTORS, batches, strict=True):
            trainer.set_learning_rate(factor * trainer.recipe.lr)
            step(*batch)


def _measure_state_updates(trainer: Trainer, epoch: int, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the probe steps' change of `state`, concatenated by the last part of the name: `weight`, `exp_avg`, ..."""
    _run_probe_steps(trainer, epoch, state)
    updates = defaultdict(list, loss=[trainer.loss_sums])
    for name, tensor in trainer.get_state().items():
        updates[name.rpartition(".")[2]].append((tensor.float() - state[name].float()).flatten())
    return {group: torch.cat(tensors) for group, tensors in updates.items()}


def _compute_relative_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the error by group; 0 if both updates are non-finite, which `train_epoch` reports as a divergence."""
    errors = {}
    for group, update in expected.items():
        if update.isfinite().all():
            error = torch.dist(actual[group], update) / update.norm().clamp(min=torch.finfo(update.dtype).tiny)
            errors[group] = float(error.nan_to_num(torch.inf))
        else:
            errors[group] = torch.inf if actual[group].isfinite().all() else 0.0
    return errors
