"""Final training: on all training identities, scored on the test split, and resumable from its output directory."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mdfe.cli.console import print_message, track_progress
from mdfe.cli.signals import StopRequest
from mdfe.components.isolated_validation import validate_components_in_subprocess
from mdfe.components.plugins import PartsFile, write_parts_snapshot
from mdfe.datasets.split_data import SplitData
from mdfe.device.detection import detect_hardware
from mdfe.errors import InputError
from mdfe.fingerprint.equivalence import compute_parts_file_key, find_edited_components, get_component_hashes
from mdfe.fingerprint.keys import TrainingFingerprint, compute_data_key, compute_fingerprint, compute_state_keys
from mdfe.inference.evaluation import Evaluation
from mdfe.inference.model_file import save_model
from mdfe.io.atomic_write import write_atomically
from mdfe.io.locking import lock_directory
from mdfe.io.storage import open_storage
from mdfe.io.tensor_file import CorruptFileError
from mdfe.models.leakage import read_pretraining_image_hashes, require_no_leakage
from mdfe.models.network import load_parts_file
from mdfe.models.weights import describe_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import CheckpointType, History, WeightsFile
from mdfe.training.checkpoint_store import CheckpointStore
from mdfe.training.loader import DeviceData
from mdfe.training.loop import EpochLoop, EpochSchedule
from mdfe.training.lr_schedule import get_evaluation_epochs
from mdfe.training.output_directory import DEFAULT_OUTPUT_ROOT, HISTORY_NAME, OutputDirectory
from mdfe.training.session import DivergenceError, TrainingSession

HISTORY_FORMAT = 1


@dataclass(frozen=True)
class FinalTrainingPaths:
    cache_directory: Path
    output_directory: Path | None  # None selects a directory in `DEFAULT_OUTPUT_ROOT`.
    store_location: str  # Of a search's store, whose checkpoints are reused.


class _StoredCheckpoint(NamedTuple):
    epoch: int
    location: str
    read: Callable[[], bytes | None]


class _FinalEpochLoop(EpochLoop[None]):
    """Saves checkpoints in the output directory, and prints the scores."""

    def __init__(self, session: TrainingSession, directory: OutputDirectory) -> None:
        recipe, device_data = session.recipe, session.device_data
        schedule = EpochSchedule(
            target_epoch=recipe.epochs,
            evaluation_epochs=get_evaluation_epochs(recipe) if device_data.data.scored.paths else (),
            checkpoint_types={recipe.epochs: CheckpointType.END},
        )
        super().__init__(session, schedule, device_data.hardware.device)
        self.directory = directory

    def warn(self, message: str) -> None:
        print_message(message)

    def save_checkpoint(self, epoch: int, checkpoint_type: CheckpointType, content: bytes) -> None:
        self.directory.save_checkpoint(self.directory.state_keys[epoch], content)

    def report_epoch(self, history: History, evaluation: Evaluation | None, save_result: None) -> None:
        if initial_scores := history[-1].get("initial_scores"):
            print_message(f"  initial weights: mAP {initial_scores['mAP']:.2f}")
        if evaluation:
            loss, mean_ap = history[-1]["losses"]["loss"], evaluation["scores"]["mAP"]
            print_message(f"  epoch {len(history):>3}: loss {loss:.3f}, mAP {mean_ap:.2f}")


def train_final_model(
    recipe: Recipe,
    data: SplitData,
    paths: FinalTrainingPaths,
    provenance: Mapping[str, Any],
    keep_results: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Train or resume `recipe`. Return the contents of `history.json`, and the model's path as `model`."""
    hardware = detect_hardware(device)
    hardware.require_precision(recipe.precision)
    data.require_enough_identities(recipe)
    planned = compute_fingerprint(recipe, compute_data_key(recipe, data), hardware)
    validate_components_in_subprocess([recipe], data=data)
    load_parts_file(recipe)
    if recipe.backbone_entry.is_traced:
        from mdfe.components.validation import validate_backbones  # Imports timm, which other backbones do not need.

        validate_backbones([recipe])
    provenance = _mark_edits_in_provenance(provenance, recipe, planned)
    pretraining_images = read_pretraining_image_hashes(recipe)
    if isinstance(recipe.pretrained, str):
        # Verifies that `pretraining_images` were read from the file that the fingerprint names.
        WeightsFile(planned.weights, Path(recipe.pretrained)).read_verified_bytes()
        require_no_leakage(recipe, pretraining_images, data)
        if description := describe_initial_weights(Path(recipe.pretrained), recipe):
            print_message(description)
    path = OutputDirectory.find_for_training(
        paths.output_directory, recipe, planned, data.scored_key, keep_results
    ).path
    with lock_directory(path):
        # Another process may have written to the directory before the lock was acquired.
        directory = OutputDirectory.find_for_training(path, recipe, planned, data.scored_key, keep_results)
        device_data = DeviceData(data, hardware, paths.cache_directory)
        for images in (data.train, data.scored):
            if images.paths:
                device_data.get_loader(images, recipe.input_size, track_progress)
        session = _resume_or_start_session(directory, planned, device_data, paths.store_location)
        directory.write_manifest(planned)
        parts_path = None
        if isinstance(recipe.parts_file, PartsFile) and compute_parts_file_key(recipe, planned):
            parts_path = write_parts_snapshot(recipe.parts_file, path, keep_name=True)
        print_message(f"Training on {data.dataset.name} ({hardware.device}, {session.trainer.precision}) into {path}")
        _train_remaining_epochs(session, directory)
        record = {
            "format": HISTORY_FORMAT,
            "key": f"{directory.state_keys[-1]}-{session.scorer_key}",
            "dataset": data.dataset.name,
            "demo": data.dataset.layout == "demo",
            "recipe": recipe.to_dict(),
            "provenance": dict(provenance),
            "components": get_component_hashes(recipe, planned),
            "parts_file": parts_path and parts_path.name,
            **_get_final_scores(session),
            "history": session.history,
        }
        model_path = path.resolve() / "model.safetensors"
        save_model(model_path, session.trainer.inference_network, recipe, data, pretraining_images)
        write_atomically(path / HISTORY_NAME, json.dumps(record, indent=1, default=str).encode())
    return record | {"model": str(model_path)}


def _mark_edits_in_provenance(
    provenance: Mapping[str, Any], recipe: Recipe, planned: TrainingFingerprint
) -> Mapping[str, Any]:
    """Return the provenance without the row's scores and `winner` if the code or initial weights are not the row's."""
    study_hashes = provenance.get("components")
    if study_hashes and isinstance(study_hashes, dict):
        edited = list(find_edited_components(study_hashes, get_component_hashes(recipe, planned)))
        cause = "changed since the study"
    else:
        edited = [label for label, part in recipe.get_components().items() if part.parts_file and "row" in provenance]
        cause = "cannot be verified, because the export has no hashes; run the study and export again"
    if not edited:
        return provenance
    row = provenance.get("row")
    print_message(f"This is recorded as an edit of '{row}', not as that row: {', '.join(edited)} {cause}.")
    return {key: value for key, value in provenance.items() if key != "scores"} | {"winner": False, "edited": edited}


def _train_remaining_epochs(session: TrainingSession, directory: OutputDirectory) -> None:
    remaining_count = session.recipe.epochs - session.epoch
    with StopRequest() as stop, _FinalEpochLoop(session, directory) as loop:
        for _ in track_progress(range(remaining_count), remaining_count, "Training"):
            loop.run_epoch()
            if stop.is_requested:
                loop.save_and_stop()
                print_message(f"Stopped after epoch {session.epoch}, which is saved.")
                raise KeyboardInterrupt


def _get_final_scores(session: TrainingSession) -> dict[str, Any]:
    data = session.device_data.data
    if not data.scored.paths:
        return dict.fromkeys(("mAP", "mPSO", "Rank1", "Rank5", "Rank10")) | {"unmatched": 0}
    if (evaluation := session.evaluate_model()) is None:
        raise DivergenceError(f"the features were not finite after epoch {session.epoch}")
    return {**evaluation["scores"], "unmatched": evaluation["unmatched"], "copies": data.duplicate_count}


def _resume_or_start_session(
    directory: OutputDirectory, planned: TrainingFingerprint, device_data: DeviceData, store_location: str
) -> TrainingSession:
    recipe, checkpoints = directory.recipe, _find_checkpoints(directory, planned, store_location)
    for epoch, location, read in sorted(checkpoints, key=lambda checkpoint: -checkpoint.epoch):
        try:
            session = TrainingSession(recipe, device_data, None, read() or b"")
        except CorruptFileError:
            print_message(f"The checkpoint of epoch {epoch} in {location} is damaged, so its epochs are trained again.")
        else:
            source = "" if location == str(directory.path) else f", from {location}"
            print_message(f"Resuming after epoch {epoch}{source}.")
            return session
    weights = WeightsFile(planned.weights, resolve_weights_path(recipe)) if recipe.needs_weights_file else None
    return TrainingSession(recipe, device_data, weights)


def _find_checkpoints(
    directory: OutputDirectory, planned: TrainingFingerprint, store_location: str
) -> Iterator[_StoredCheckpoint]:
    """Yield the checkpoints of this training's states: its own, other final trainings', and those of a search."""
    for path in (directory.path, *sorted(DEFAULT_OUTPUT_ROOT.glob("*/"))):
        checkpoint_paths = replace(directory, path=path).list_checkpoints()
        for epoch, state_key in enumerate(directory.state_keys):
            if state_key in checkpoint_paths:
                yield _StoredCheckpoint(epoch, str(path), checkpoint_paths[state_key].read_bytes)
    store = CheckpointStore(open_storage(store_location))
    try:
        checkpoint_types, initial_keys = store.list_types(), {planned.key, store.resolve_alias(planned.key)}
    except OSError as error:
        raise InputError(f"--storage {store_location} cannot be used: {error}") from None
    for initial_key in initial_keys:
        for epoch, state_key in enumerate(compute_state_keys(initial_key, directory.recipe)):
            if state_key in checkpoint_types:
                read = functools.partial(store.read_checkpoint, state_key, checkpoint_types[state_key])
                yield _StoredCheckpoint(epoch, store_location, read)
