"""Exporting a finished trial's model from the store."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdfe.components.plugins import write_parts_snapshot
from mdfe.datasets.training_hashes import TrainingImageHashes
from mdfe.errors import InputError
from mdfe.fingerprint.keys import compute_recipe_key
from mdfe.inference.model_file import parse_stored_recipe, read_model_unchecked, write_model
from mdfe.io.tensor_file import deserialize_tensors
from mdfe.recipe import Recipe
from reports.analysis.config_summary import ConfigSummary
from reports.schema import StudyRecord, TrialRecord, TrialState
from search.storage.result_store import ResultStore, TrainingSet
from search.storage.studied_parts import resolve_export_recipe_and_parts_file
from search.study.trial import ResultKey, TrialResult

_NETWORK_PREFIX = "network."


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    trial: TrialRecord
    training_set: TrainingSet | None  # None if the store does not have it.
    scores: dict[str, float] | None  # Of these weights. None if they were restored and not scored on the study's split.
    parts_path: Path | None  # The parts source that trained it. None if it uses none, or if that was not recorded.


def export_model(
    study: StudyRecord, summary: ConfigSummary, seed: int | None, store: ResultStore, output_directory: Path
) -> ExportedModel:
    trial = _select_finished_trial_by_seed(summary, seed)
    key = ResultKey(trial.key)
    if (result := store.get_result(key)) is None:
        raise InputError(f"{store.location} does not hold {study.name}; pass the --output or --storage that it used")
    state_dict, metadata = deserialize_tensors(_read_checkpoint(store, key.state_key, study, summary.row.name))
    tensors = {
        name.removeprefix(_NETWORK_PREFIX): tensor
        for name, tensor in state_dict.items()
        if name.startswith(_NETWORK_PREFIX)
    }
    # `pretrained_on` is not part of the key, so the stored result may have an earlier value.
    recipe = parse_stored_recipe(result.recipe | {"pretrained_on": summary.row.export.get("pretrained_on", "")})
    recipe, parts = resolve_export_recipe_and_parts_file(recipe, study, trial, store)
    path = output_directory.resolve() / "model.safetensors"
    if path.exists():
        existing = read_model_unchecked(path)
        if existing.recipe != recipe or not all(
            tensor.equal(tensors[name]) for name, tensor in existing.tensors.items()
        ):
            raise InputError(f"{output_directory} holds another model; pass another directory")
    elif any(output_directory.glob("checkpoint-*")):
        raise InputError(f"{output_directory} holds a training; pass another directory")
    training_set = store.get_training_set(study.data)
    images, pixel_range = (training_set.images, training_set.pixel_range) if training_set else (None, None)
    inherited_images = _get_pretraining_image_hashes(store, recipe, key.state_key)
    probe_vectors = store.get_probe_vectors(key.state_key, metadata["history"])
    parts_path = write_parts_snapshot(parts, output_directory, keep_name=True) if parts else None
    write_model(path, tensors, recipe, study.dataset, images, inherited_images, probe_vectors, pixel_range)
    return ExportedModel(path, trial, training_set, _get_checkpoint_scores(metadata, result, trial), parts_path)


def _read_checkpoint(store: ResultStore, state: str, study: StudyRecord, row_name: str) -> bytes:
    checkpoint_type = store.states.list_types().get(state)
    is_intact = checkpoint_type and store.states.is_intact(state, checkpoint_type)
    if checkpoint_type and is_intact and (checkpoint := store.states.read_checkpoint(state, checkpoint_type)):
        return checkpoint
    settings = [f"--set={key}={value}" for key, value in study.settings.items()]
    options = shlex.join([*["--data", "PATH"] * (not study.is_demo), *settings, "--restore", row_name])
    raise InputError(
        f"the model of '{row_name}' {'is damaged' if checkpoint_type else 'was deleted'}; this trains it again: "
        f"python -m search.run SPACE {options}"
    )


def _get_pretraining_image_hashes(store: ResultStore, recipe: Recipe, state: str) -> TrainingImageHashes | None:
    """Return the training image hashes of the initial weights in the fingerprint of `state`, not of today's file."""
    if isinstance(recipe.pretrained, bool) or not (state_keys := store.find_state_keys(recipe, state)):
        return None
    fingerprint = store.get_fingerprint(compute_recipe_key(recipe), state_keys[0])
    return store.get_inherited_images(fingerprint.weights) if fingerprint else None


def _get_checkpoint_scores(
    metadata: Mapping[str, Any], result: TrialResult, trial: TrialRecord
) -> dict[str, float] | None:
    """After `--restore`, the checkpoint is of a later training than the result, and on a GPU its weights differ."""
    if not result.history or metadata["history"][-1]["time"] == result.history[-1]["time"]:
        return trial.outcome.scores
    return metadata["history"][-1].get("scores") if metadata["scorer"] == ResultKey(trial.key).scorer_key else None


def _select_finished_trial_by_seed(summary: ConfigSummary, seed: int | None) -> TrialRecord:
    """By default select the first seed that counts for the row: its best seed would bias the score upwards."""
    trials = (*summary.trials, *summary.row.trials)
    trials_by_seed = {trial.seed: trial for trial in trials if trial.outcome.status is TrialState.FINISHED}
    if not trials_by_seed:
        raise InputError(f"no trial of '{summary.row.name}' has finished, so it has no model")
    if seed is not None and seed not in trials_by_seed:
        raise InputError(f"--seed {seed}: '{summary.row.name}' has finished on {', '.join(map(str, trials_by_seed))}")
    return trials_by_seed[next(iter(trials_by_seed)) if seed is None else seed]
