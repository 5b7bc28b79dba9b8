"""Checks of the training's CUDA paths, on a small network. On a CPU they check what the two devices share."""

import functools
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import fail_on_fallback, write_dataset
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.datasets.loading import read_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.device.float32 import disable_tf32
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.acceleration import COMPILE_VARIABLE, GRAPH_VARIABLE, capture_and_verify_step
from mdfe.training.loader import DeviceData
from mdfe.training.loop import BackgroundExecutor
from mdfe.training.session import TrainingSession, explain_out_of_memory

SMALL_RECIPE = Recipe(**apply_demo_overlay({}, {"epochs": 3, "steps_per_epoch": 2, "lr": 1e-4, "precision": "float32"}))
TRIAL_COUNT = 20
# Together they use all built-in parts that need no timm.
PART_CHANGES: list[dict[str, object]] = [
    {"optimizer": "sgd", "pooling": "gem", "metric_loss": "triplet", "augmentation": "jitter", "frozen_epochs": 1},
    {"optimizer": "adamw", "nla_softmax": True, "identity_loss": "arcface", "augmentation": "autoaugment"},
    {"backbone": "resnet50_ibn_a", "identity_loss": "circle", "metric_loss": "soft_triplet", "precision": "float16"},
    {"backbone_lr_scale": 0.5, "grad_clip": 1, "ema_decay": 0.5, "warmup_per_step": True, "precision": "float16"},
]


class GpuChecks:
    """Each check raises `AssertionError` or returns a description of its measurement."""

    def __init__(self, device: str, directory: Path) -> None:
        data = prepare_split(read_dataset(write_dataset(directory / "data", 32, 64)), "test", directory)
        self.is_cuda = device == "cuda"
        self.device_data = DeviceData(data, detect_hardware(device), directory, thread_count=1)
        cpu_data = DeviceData(data, detect_hardware("cpu"), directory, thread_count=1)
        self.expected_losses = _get_losses(_train_session(TrainingSession(SMALL_RECIPE, cpu_data, None)))

    def list_checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        native_precision = self.device_data.hardware.precision
        for precision in sorted({"float32", native_precision, "float16" if self.is_cuda else native_precision}):
            yield f"{precision} trains as the CPU does", functools.partial(self.check_losses_match_cpu, precision)
            yield f"{precision} resumes", functools.partial(self.check_resuming, precision)
        yield "resident and streamed images are equal", self.check_resident_images_match_streamed
        yield f"{TRIAL_COUNT} trials keep memory flat", self.check_memory_growth
        if self.is_cuda:
            yield "every built-in part replays", self.check_graph_replay_of_components
            yield "a learning rate kept in Python is detected", self.check_stale_rate_detection
            yield "a host read is detected", self.check_host_read_detection
            yield "float32 is not TF32", self.check_ieee_float32
            yield "out of memory names a batch", self.check_out_of_memory_message
            yield "compiled trains as eager does", self.check_compiled_step

    def check_losses_match_cpu(self, precision: str) -> str:
        session = _train_session(self._create_session(precision=precision))
        assert bool(session.trainer.step_graphs) == self.is_cuda, "the step was not captured"
        assert session.evaluate_model(), "the features are not finite"
        return _assert_losses_close(_get_losses(session), self.expected_losses, 0.03 if precision == "float32" else 0.1)

    def check_resuming(self, precision: str) -> str:
        """Resume from a checkpoint that was evaluated and serialised concurrently with the next epoch."""
        original = _train_session(self._create_session(precision=precision), 2)
        state = {name: tensor.clone() for name, tensor in original.trainer.get_state().items()}
        with closing(BackgroundExecutor[object](self.device_data.hardware.device)) as executor:
            executor.submit(original.begin_evaluation())
            executor.submit(original.capture_snapshot())
            original.train_epoch()
            _, checkpoint = executor.collect_results(wait=True)
        assert isinstance(checkpoint, bytes)
        resumed = TrainingSession(original.recipe, self.device_data, None, checkpoint)
        assert "scores" in resumed.history[-1], "the checkpoint lacks its scores"
        resumed_state = resumed.trainer.get_state()
        assert all(torch.equal(tensor, state[name]) for name, tensor in resumed_state.items()), "the state differs"
        return _assert_losses_close(
            _get_losses(_train_session(resumed)), _get_losses(original), 0.02 if self.is_cuda else 0
        )

    def check_resident_images_match_streamed(self) -> str:
        loader = _train_session(self._create_session()).trainer.loader
        assert (loader.resident_pixels is not None) == self.is_cuda, "the images did not move to the GPU"
        indices = list(np.random.default_rng(0).integers(len(loader.pixels), size=(50, 32)))
        for change_residency in (self.device_data.release_memory, loader.upload_pixels_to_device):
            change_residency()
            actual = torch.stack(list(loader.iterate_batches(indices))).cpu().numpy()
            assert np.array_equal(actual, loader.pixels[np.stack(indices)]), (
                f"wrong pixels after {change_residency.__name__}"
            )
        return f"{len(indices)} batches"

    def check_memory_growth(self) -> str:
        reserved_bytes = []
        gc.collect()
        gc.disable()
        try:
            for seed in range(TRIAL_COUNT):
                session = _train_session(self._create_session(seed=seed), 2)
                session.evaluate_model()
                session.serialize_checkpoint()
                del session
                reserved_bytes.append(_get_reserved_bytes() if self.is_cuda else _count_tensor_bytes())
        finally:
            gc.enable()
        assert max(reserved_bytes[2:]) <= reserved_bytes[1] + 2**25, f"bytes after each: {reserved_bytes}"
        return f"{reserved_bytes[1] / 2**20:.1f} MiB after the second, {reserved_bytes[-1] / 2**20:.1f} after the last"

    def check_compiled_step(self) -> str:
        eager, compiled = _train_session(self._create_session(precision="auto")), self._create_session(precision="auto")
        with patch.dict(os.environ, {COMPILE_VARIABLE: "1"}):
            _train_session(compiled)
        assert compiled.trainer.is_compiled, "the step was not compiled"
        assert compiled.evaluate_model(), "the features are not finite"
        return _assert_losses_close(_get_losses(compiled), _get_losses(eager), 0.05)

    def check_graph_replay_of_components(self) -> str:
        worst_error = 0.0
        for changes in PART_CHANGES:
            recipe_changes = {"precision": "auto"} | changes
            with patch.dict(os.environ, {GRAPH_VARIABLE: "0"}):
                eager = _train_session(self._create_session(**recipe_changes))
            replayed = _train_session(self._create_session(**recipe_changes))
            _assert_losses_close(_get_losses(replayed), _get_losses(eager), 0.05)
            replayed.trainer.step_graphs.clear()
            errors = capture_and_verify_step(replayed.trainer, SMALL_RECIPE.epochs)
            worst_error = max(worst_error, *(error for error, _ in errors.values()))
        return f"relative error of updates at most {worst_error:.1e}"

    def check_stale_rate_detection(self) -> str:
        session = self._create_session()
        parameter_group = session.trainer.optimizer.param_groups[0]
        with patch.object(session.trainer, "set_learning_rate", lambda rate: parameter_group.update(lr=rate)):
            return self._assert_eager_fallback(session)

    def check_host_read_detection(self) -> str:
        session = self._create_session()
        session.trainer.network.neck.register_forward_pre_hook(
            lambda _, inputs: (inputs[0] + 0 * inputs[0].max().item(),)
        )
        return self._assert_eager_fallback(session)

    def _assert_eager_fallback(self, session: TrainingSession) -> str:
        messages: list[str] = []
        session.prepare_step(messages.append)
        assert messages, "no fallback was reported"
        assert not session.trainer.step_graphs, "the faulty graph is in use"
        comparison = _assert_losses_close(_get_losses(_train_session(session)), self.expected_losses, 0.03)
        return f"{messages[0]}; then {comparison}"

    def check_ieee_float32(self) -> str:
        images, filters = torch.randn(16, 256, 16, 16), torch.randn(256, 256, 3, 3)
        expected = torch.conv2d(images.double(), filters.double())
        with disable_tf32():
            actual = torch.conv2d(images.cuda().contiguous(memory_format=torch.channels_last), filters.cuda()).cpu()
        error = float((actual - expected).norm() / expected.norm())
        assert error < 5e-5, f"relative error {error:.1e}"
        return f"relative error {error:.1e}"

    def check_out_of_memory_message(self) -> str:
        session = TrainingSession(Recipe(pretrained=False, steps_per_epoch=1), self.device_data, None)
        message = "the paper's batch fitted into 3 GiB"
        torch.cuda.set_per_process_memory_fraction(min(1.0, 3 * 2**30 / torch.cuda.mem_get_info()[1]))
        try:
            with explain_out_of_memory(session):
                session.train_epoch()
        except InputError as error:
            message = str(error)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert "a step with batch_size" in message, message
        return message

    def _create_session(self, **changes: object) -> TrainingSession:
        return TrainingSession(replace(SMALL_RECIPE, **changes), self.device_data, None)  # type: ignore[arg-type]


def _train_session(session: TrainingSession, epochs: int = SMALL_RECIPE.epochs) -> TrainingSession:
    while session.epoch < epochs:
        session.train_epoch(fail_on_fallback)
    return session


def _get_losses(session: TrainingSession) -> np.ndarray:
    return np.array([list(epoch["losses"].values()) for epoch in session.history])


def _assert_losses_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    relative_error = float(np.abs(actual / expected - 1).max())
    assert relative_error <= tolerance, (
        f"losses differ by {relative_error:.2%}: {actual.tolist()} against {expected.tolist()}"
    )
    return f"losses within {relative_error:.2%}"


def _get_reserved_bytes() -> int:
    """Unlike `memory_allocated`, this counts the memory pool of a graph that is still alive."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _count_tensor_bytes() -> int:
    return sum(value.nbytes for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))
