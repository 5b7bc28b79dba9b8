"""Migrating a store and a workspace from format 1, which releases 0.1.0 and 0.2.0 wrote.

Every step is idempotent, each write is atomic, and the format number is written last, so a migration that is killed
is simply repeated. A store that is only read is migrated in memory. The old study records are parsed by
`reports.storage.legacy_records`, since `reports` must read them too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.device.resources import map_in_threads
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.keys import compute_recipe_key, compute_state_keys
from mdfe.io.locking import lock_directory
from mdfe.io.storage import Storage
from mdfe.recipe import Recipe
from mdfe.training.checkpoint_store import resolve_store_location
from reports.schema import RECORD_FORMAT
from reports.storage.legacy_records import MIGRATED_MARKER, read_legacy_studies
from reports.storage.study_records import (
    StudyDirectory,
    list_study_directories,
    list_trials,
    open_workspace_storage,
    serialize_record,
)
from reports.storage.workspace import can_write_database
from search.schedulers.log_entry import extract_scores_by_epoch

if TYPE_CHECKING:
    from search.storage.result_store import ResultStore

_AUDITS = "audits"  # STATE.json: whether a checkpoint of that training derives from the ImageNet weights
_READER_THREAD_COUNT = 8
# Of release 0.1.0:
_OBJECTIVES = ("mAP", "mPSO", "Rank1")
_DEMO_SCORED_KEY = "78821cbf0937696ff140360070e6e299"  # Its demo had fewer validation images.
_DROPPED_LOG_FIELDS = ("number", "votes")


def migrate_workspace(workspace: Path, store: ResultStore | None = None) -> None:
    """Copy the study records from `mlflow.db` and its artifacts into the store. The caller holds the workspace's lock.

    `store` has the results, if they are not in the workspace.
    """
    from search.storage.result_store import ResultStore

    storage = open_workspace_storage(workspace)
    if storage.exists(MIGRATED_MARKER):
        return
    own_store = ResultStore(resolve_store_location(workspace, None))
    if own_store.id:
        own_store.initialize()  # From here on the old releases refuse it, so they cannot add a record.
    store, titles = store or own_store, {study.entry.title for study in list_study_directories(storage)}
    for study in read_legacy_studies(workspace):
        if study.entry.title in titles:
            continue
        directory, state_keys = StudyDirectory(storage, study.entry), study.read_state_keys()
        for trial in list_trials(study.record):
            if result := store.get_result(trial.key):
                with contextlib.suppress(InputError):  # A recipe that is now refused keeps only its final state.
                    state_keys.update(store.find_state_keys(Recipe(**result.recipe), trial.key.partition("-")[0]))
            if trial.outcome.epoch and not directory.has_result(trial.key):
                directory.save_history(trial.key, result.history if result else study.get_history(trial.key))
        directory.save_state_keys(sorted(state_keys))
        if study.experiment:
            directory.save_experiment_link(study.experiment)
        directory.save_record(serialize_record(study.record))
    storage.write_json(MIGRATED_MARKER, {"format": RECORD_FORMAT})


def try_migrating_workspace(workspace: Path, store: ResultStore | None = None) -> None:
    """Acquire the workspace's lock and migrate it. A read-only or locked workspace is not modified."""
    if can_write_database(workspace) and not open_workspace_storage(workspace).exists(MIGRATED_MARKER):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(workspace))
            except InputError:
                return
            migrate_workspace(workspace, store)


def plan_store_migration(storage: Storage) -> dict[str, Any]:
    """Return the new JSON content of each file that changes, by name. None deletes the file."""
    changes: dict[str, Any] = {}
    for log in _read_search_logs(storage, storage.read_json):
        changes |= {path: _upgrade_log_entry(storage, entry) for path, entry in log.items() if not entry.get("until")}
    # 0.1.0 stored non-finite features under the state alone, although they depend on the scorer too.
    for name in storage.list_file_sizes("diverged"):
        divergence = None if "-" in name else storage.read_json(f"diverged/{name}")
        if divergence and divergence["cause"].startswith("the features"):
            changes[f"diverged/{name}"] = None
    return changes


def apply_store_migration(storage: Storage, changes: Mapping[str, Any]) -> None:
    for name, content in changes.items():
        if content is None:
            storage.delete_file(name)
        else:
            storage.write_json(name, content)


def list_legacy_log_keys(study_name: str, train_key: str, scored_key: str) -> set[str]:
    """Return the directories that 0.1.0 may have used for a search: it had one for each objective and scored set.

    They cannot be renamed by the migration, because no file in the store says which study a log belongs to.
    """
    scored_keys = (scored_key, _DEMO_SCORED_KEY)
    return {hash_values(study_name, objective, train_key, key) for objective in _OBJECTIVES for key in scored_keys}


def _read_search_logs(storage: Storage, read_json: Callable[[str], Any]) -> Iterator[dict[str, dict[str, Any]]]:
    """Yield each log's entries by path, in their order."""
    for log_key in storage.list_subdirectories("searches"):
        names = sorted(name for name in storage.list_file_sizes(f"searches/{log_key}") if name.endswith(".json"))
        paths = [f"searches/{log_key}/{name}" for name in names]
        entries = map_in_threads(read_json, paths, _READER_THREAD_COUNT)
        yield {path: entry for path, entry in zip(paths, entries, strict=True) if entry}


def _upgrade_log_entry(storage: Storage, entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of 0.1.0 is a whole trial, which the budget counted in full. It has neither scores nor a cause."""
    entry = {name: value for name, value in entry.items() if name not in _DROPPED_LOG_FIELDS}
    entry |= {"until": entry["recipe"]["epochs"], "is_charged_in_full": True}
    if entry["ended"] and not entry.get("scores"):
        result = None if entry["pruned"] else storage.read_json(f"results/{entry['key']}.json")
        entry["scores"] = extract_scores_by_epoch(result["history"] if result else entry["pruned"])
        if not entry["pruned"] and entry["ended"] < entry["until"]:
            entry["cause"] = f"it diverged in epoch {entry['ended']}"
    return entry


@dataclass(frozen=True)
class _PossiblyRandomInitTraining:
    recipe: Recipe
    final_state: str
    is_likely: bool  # Its search varied both keys. This decides if there is no checkpoint to verify.


class InitialWeightsAudit:
    """Finds what an open search of 0.1.0 trained from random weights under the key of ImageNet's.

    That release fetched weights only for a few rows, so a search over `pretrained` and `backbone` could lack some.
    """

    def __init__(self, store: ResultStore) -> None:
        self._store = store

    def is_untrusted(self, recipe_key: str, fingerprint_key: str) -> bool:
        """Whether the results and checkpoints under `fingerprint_key` must not be used."""
        for suspect in self._suspect_trainings_by_recipe.get(recipe_key, ()):
            if compute_state_keys(fingerprint_key, suspect.recipe)[-1] == suspect.final_state:
                is_derived = self._read_pretrained_audit_result(suspect)
                if suspect.is_likely if is_derived is None else not is_derived:
                    return True
        return False

    def verify_checkpoints(self, is_derived_from_pretrained: Callable[[Recipe, bytes], bool]) -> None:
        """Compare each suspect that has a checkpoint with the ImageNet weights, once."""
        store, suspects = (
            self._store,
            [suspect for group in self._suspect_trainings_by_recipe.values() for suspect in group],
        )
        suspects = [suspect for suspect in suspects if self._read_pretrained_audit_result(suspect) is None]
        checkpoint_types = store.states.list_types() if suspects else {}
        for suspect in suspects:
            path = store.find_state_keys(suspect.recipe, suspect.final_state)
            state = next((state for state in path if state in checkpoint_types), None)
            if state and (checkpoint := store.states.read_checkpoint(state, checkpoint_types[state])):
                is_derived = is_derived_from_pretrained(suspect.recipe, checkpoint)
                store.write_json(f"{_AUDITS}/{suspect.final_state}.json", is_derived)

    @functools.cached_property
    def _suspect_trainings_by_recipe(self) -> dict[str, list[_PossiblyRandomInitTraining]]:
        """By the key of their recipe. A log's first entry is the reference, which always had its weights."""
        suspects: dict[str, list[_PossiblyRandomInitTraining]] = {}
        for log in _read_search_logs(self._store.files, self._store.read_json):
            entries = [entry for entry in log.values() if entry.get("is_charged_in_full")]
            pairs = [(entry["recipe"]["pretrained"], entry["recipe"]["backbone"]) for entry in entries]
            varies_both = all(len(set(values)) > 1 for values in zip(*pairs, strict=True))
            for entry, pair in zip(entries, pairs, strict=True):
                if entry["start"] is not None and pair[0] is True and pair != pairs[0]:
                    recipe = Recipe(**entry["recipe"])
                    suspect = _PossiblyRandomInitTraining(recipe, entry["key"].partition("-")[0], varies_both)
                    suspects.setdefault(compute_recipe_key(recipe), []).append(suspect)
        return suspects

    def _read_pretrained_audit_result(self, suspect: _PossiblyRandomInitTraining) -> bool | None:
        return self._store.read_json(f"{_AUDITS}/{suspect.final_state}.json")
