"""`TrainingSession`: a trainer with its history, evaluation and checkpoints, for search trials and final training."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch

from mdfe.components.registry import TRAINING_METADATA
from mdfe.device.detection import get_device_name, resolve_hardware
from mdfe.device.float32 import disable_tf32
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_scorer_key
from mdfe.fingerprint.versions import get_software_versions
from mdfe.inference.embedder import TIMED_IMAGE_COUNT, Embedder, InferenceCost, measure_inference_cost
from mdfe.inference.evaluation import Evaluation, evaluate_features
from mdfe.io.tensor_file import CorruptFileError, deserialize_tensors, require_matching_tensors, serialize_tensors
from mdfe.recipe import Recipe
from mdfe.training.acceleration import compile_and_capture_step, warm_up_step
from mdfe.training.checkpoint import History, WeightsFile
from mdfe.training.loader import DeviceData
from mdfe.training.lr_schedule import compute_learning_rates, compute_warmup_rate_increases
from mdfe.training.optimizers import SERIALIZED_STATE_NAME
from mdfe.training.pretrained import load_initial_tensors
from mdfe.training.trainer import Trainer

# A crash loses at most 300 s of training; the remainder is for writing the checkpoint.
CHECKPOINT_INTERVAL_SECONDS = 270.0


class DivergenceError(Exception):
    """The loss or the features are not finite."""


class TrainingSession:
    def __init__(
        self, recipe: Recipe, device_data: DeviceData, weights: WeightsFile | None, checkpoint: bytes | None = None
    ) -> None:
        """Resume from `checkpoint` if it is given, else start from the initial weights."""
        self.recipe, self.device_data = recipe, device_data
        data, hardware = device_data.data, device_data.hardware
        precision = hardware.resolve_precision(recipe)
        resolve_hardware(hardware.device).require_precision(precision)
        device_data.release_memory(keep_small=True)
        torch.set_num_threads(hardware.get_thread_count(recipe, device_data.thread_count))
        self.history: History = []
        self._learning_rates = compute_learning_rates(recipe)
        self._rate_increases = compute_warmup_rate_increases(recipe)
        self._last_evaluation: tuple[int, Evaluation | None] | None = None  # With its epoch.
        loads_weights = recipe.needs_weights_file and checkpoint is None
        initial_tensors = load_initial_tensors(recipe, weights) if loads_weights else None
        loader = device_data.get_loader(data.train, recipe.input_size)
        metadata = TRAINING_METADATA(recipe, data, recipe.metadata_inputs) if recipe.metadata_inputs else None
        self.trainer = Trainer(recipe, loader, data.labels, precision, initial_tensors, metadata)
        self.scorer_key = compute_scorer_key(recipe, data.scored_key)
        if checkpoint is not None:
            self._restore_checkpoint(checkpoint)
        self._saved_at = time.monotonic()
        self._is_prepared_backbone_frozen: bool | None = (
            None  # `Trainer.is_backbone_frozen` for the step that was prepared last.
        )

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return len(self.history)

    @property
    def parameter_count(self) -> int:
        """The parameter count of the retrieval network, without the classifier."""
        return sum(parameter.numel() for parameter in self.trainer.network.parameters())

    def prepare_step(self, warn: Callable[[str], None] = print) -> None:
        """Compile and capture the next epoch's step unless that is done. `warn` gets each reason for a fallback."""
        epoch = self.epoch + 1
        if self._is_prepared_backbone_frozen == (is_backbone_frozen := self.trainer.is_backbone_frozen(epoch)):
            return
        self.trainer.step_graphs.clear()
        with self._disable_tf32_for_float32():
            if self.trainer.device.type == "cuda":
                self.device_data.reserve_step_memory(lambda: warm_up_step(self.trainer, epoch))
            compile_and_capture_step(self.trainer, epoch, warn)
        self._is_prepared_backbone_frozen = is_backbone_frozen

    def train_epoch(self, warn: Callable[[str], None] = print) -> None:
        """Train the next epoch and append it to the history. Raise `DivergenceError` if its loss is not finite."""
        learning_rate, start_time = self._learning_rates[self.epoch], time.monotonic()
        self.prepare_step(warn)
        self.device_data.upload_images_that_fit()
        with self._disable_tf32_for_float32():
            losses = self.trainer.train_epoch(self.epoch + 1, learning_rate, self._rate_increases[self.epoch])
        is_finite = all(map(math.isfinite, losses.values()))
        self.history.append(
            {
                "epoch": self.epoch + 1,
                "rate": learning_rate,
                "losses": losses if is_finite else {},
                "seconds": time.monotonic() - start_time,
                "time": time.time(),
                "device": get_device_name(self.device_data.hardware.device),
                "versions": get_software_versions(),
            }
        )
        if not is_finite:
            raise DivergenceError(f"the loss was not finite in epoch {self.epoch}")

    def evaluate_model(self) -> Evaluation | None:
        """Score the current state and add the scores to the history. Return None if the features are not finite."""
        if self._last_evaluation and self._last_evaluation[0] == self.epoch:
            return self._last_evaluation[1]
        return self.begin_evaluation()()

    def begin_evaluation(self) -> Callable[[], Evaluation | None]:
        """Embed the scored images. The returned function completes `evaluate_model`, and may run in another thread."""
        start_time, epoch = time.monotonic(), self.epoch
        features = self._call_with_out_of_memory_retry(self._embed_scored_images)
        embedding_seconds = time.monotonic() - start_time

        def rank_features() -> Evaluation | None:
            evaluation = None
            if np.isfinite(features).all():
                evaluation = evaluate_features(features, self.device_data.data.retrieval, rerank=self.recipe.rerank)
            self._last_evaluation = epoch, evaluation
            if epoch and evaluation:
                record = self.history[epoch - 1]
                record["scores"] = evaluation["scores"]
                overlaps_training = self.trainer.device.type == "cuda" and epoch < self.recipe.epochs
                record["seconds"] += embedding_seconds if overlaps_training else time.monotonic() - start_time
            return evaluation

        return rank_features

    def measure_inference_cost(self) -> InferenceCost:
        """Return the cost in the training's precision, so that it depends on the architecture and not the weights."""
        embedder = Embedder(self.trainer.inference_network, self.recipe, self.trainer.precision, force_precision=True)
        loader = self.device_data.get_loader(self.device_data.data.scored, self.recipe.input_size)
        images = next(loader.iterate_in_order(min(embedder.batch_size, TIMED_IMAGE_COUNT)))
        return self._call_with_out_of_memory_retry(lambda: measure_inference_cost(embedder, images))

    def is_checkpoint_due(self) -> bool:
        """Whether the next epoch would end more than `CHECKPOINT_INTERVAL_SECONDS` after the last checkpoint."""
        return time.monotonic() - self._saved_at + self.history[-1]["seconds"] > CHECKPOINT_INTERVAL_SECONDS

    def serialize_checkpoint(self) -> bytes:
        return self.capture_snapshot()()

    def capture_snapshot(self) -> Callable[[], bytes]:
        """Copy the state to the CPU. The returned function serialises it, with the scores recorded by then."""
        self._saved_at = time.monotonic()
        state = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.trainer.get_state().items()
        }
        metadata = {"kind": "checkpoint", "history": list(self.history), "scorer": self.scorer_key}
        return lambda: serialize_tensors(state, metadata)

    def _restore_checkpoint(self, checkpoint: bytes) -> None:
        tensors, metadata = deserialize_tensors(checkpoint)
        if metadata.get("kind") != "checkpoint":
            raise CorruptFileError("not a checkpoint")
        expected = self.trainer.get_state()
        if SERIALIZED_STATE_NAME in expected.keys() & tensors.keys():  # Its size is variable.
            expected[SERIALIZED_STATE_NAME] = tensors[SERIALIZED_STATE_NAME]
        require_matching_tensors(tensors, expected, "the checkpoint does not match the model")
        self.trainer.load_state(tensors)
        self.history = metadata["history"]
        if metadata["scorer"] != self.scorer_key:
            for record in self.history:
                record.pop("scores", None)
                record.pop("initial_scores", None)

    def _embed_scored_images(self) -> np.ndarray:
        """Return the features [N, D]. `Embedder` copies the network, so the training state is unchanged."""
        loader = self.device_data.get_loader(self.device_data.data.scored, self.recipe.input_size)
        embedder = Embedder(self.trainer.inference_network, self.recipe, self.trainer.precision)
        return embedder.embed_batches(loader.iterate_in_order(embedder.batch_size), len(loader.pixels))

    def _call_with_out_of_memory_retry[T](self, function: Callable[[], T]) -> T:
        """Return `function()`. If it runs out of GPU memory, free the graphs and resident images, and retry once."""
        with self._disable_tf32_for_float32():
            if self.trainer.step_graphs:
                with suppress(torch.OutOfMemoryError):
                    return function()
                self.trainer.step_graphs.clear()
                self._is_prepared_backbone_frozen = None
                self.device_data.release_memory()
            return function()

    def _disable_tf32_for_float32(self) -> AbstractContextManager[None]:
        is_gpu_float32 = (self.trainer.device.type, self.trainer.precision) == ("cuda", "float32")
        return disable_tf32() if is_gpu_float32 else nullcontext()


@contextmanager
def explain_out_of_memory(session: TrainingSession) -> Iterator[None]:
    """Convert `torch.OutOfMemoryError` to an `InputError` that names a batch size or GPU fraction that fits."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # They hold the failed step's activations.
        raise InputError(
            f"the GPU ran out of memory with batch_size {session.recipe.batch_size}; {_suggest_memory_fix(session)}"
        ) from None


def _suggest_memory_fix(session: TrainingSession) -> str:
    recipe, gpu_fraction = session.recipe, session.device_data.gpu_fraction
    session.trainer.optimizer.zero_grad()
    session.trainer.step_graphs.clear()
    session.device_data.release_memory()
    identity_count = recipe.batch_size // recipe.instances
    while (identity_count := identity_count // 2) >= 2:
        batch_size = identity_count * recipe.instances
        with suppress(torch.OutOfMemoryError):
            max_required_bytes = _measure_step_peak_gpu_bytes(session, batch_size) * recipe.batch_size / batch_size
            advice = f"a step with batch_size {batch_size} fits, which is another recipe"
            if gpu_fraction < 1:
                trial_count = min(int(torch.cuda.mem_get_info()[1] // max_required_bytes), round(1 / gpu_fraction) - 1)
                larger_fraction = int(100 / max(trial_count, 1)) / 100
                advice = f"use --gpus-per-trial {larger_fraction:g}; with {gpu_fraction:g}, {advice}"
            return advice
    return "no smaller batch fits either; lower image_size, or check with nvidia-smi what else uses the GPU"


def _measure_step_peak_gpu_bytes(session: TrainingSession, batch_size: int) -> int:
    recipe = replace(session.recipe, batch_size=batch_size, steps_per_epoch=1, pretrained=False)
    trainer = TrainingSession(recipe, session.device_data, None).trainer
    torch.cuda.reset_peak_memory_stats()
    trainer.train_epoch(1, 0.0)
    return torch.cuda.max_memory_reserved()
