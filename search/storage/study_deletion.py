"""Deleting a study, and the checkpoints that no other study uses. It takes no lock, so other studies may be running."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from mdfe.errors import InputError
from mdfe.recipe import Recipe
from reports.storage.legacy_records import read_legacy_studies
from reports.storage.study_records import StoredStudy, StudyDirectory, list_study_directories, open_workspace_storage
from reports.storage.workspace import read_workspace_id
from search.schedulers.log_entry import LogEntry
from search.storage.result_store import ResultStore
from search.storage.search_log import delete_log, list_log_keys, read_all_logs, read_log


class StudyDeletion:
    """The plan for deleting a study. The constructor only reads, and raises InputError if deletion is impossible."""

    def __init__(self, store: ResultStore, workspace: Path, study: StoredStudy) -> None:
        self._store, entry = store, study.entry
        self._copies, others = _partition_own_and_other_records(store, workspace, study)
        self._identity = entry.name, entry.data, entry.settings
        # Studies with one name and one training set share a search log; with equal settings, their pending states too.
        namesakes = [
            other.entry for other in others if (other.entry.name, other.entry.data) == (entry.name, entry.data)
        ]
        self._owns_pending_states = all(other.settings != entry.settings for other in namesakes)
        log_keys = list_log_keys(entry.name, entry.data, entry.scored)
        self._own_log_keys = set() if namesakes else log_keys

        own_states = set().union(*(copy.read_state_keys() for copy in self._copies))
        used_states = store.list_pending_states(excluded_study=self._identity if self._owns_pending_states else None)
        used_states.update(*(other.read_state_keys() for other in others))
        own_states.update(_list_search_log_state_keys(store, (read_log(store, key) for key in self._own_log_keys)))
        # A running search's log is more recent than its record.
        excluded_keys = () if any(other.is_running for other in namesakes) else log_keys
        used_states.update(_list_search_log_state_keys(store, read_all_logs(store, excluded_keys)))
        sizes = {
            checkpoint: size for checkpoint, size in store.states.list_sizes().items() if checkpoint[0] in own_states
        }
        self._unused_checkpoints = [checkpoint for checkpoint in sizes if checkpoint[0] not in used_states]
        self.freed_bytes = sum(sizes[checkpoint] for checkpoint in self._unused_checkpoints)
        self.kept_bytes = sum(sizes.values()) - self.freed_bytes

    def delete_files(self) -> None:
        """Delete the record last, so that an interrupted deletion can be repeated."""
        for state, checkpoint_type in self._unused_checkpoints:
            self._store.states.delete_checkpoint(state, checkpoint_type)
        for log_key in self._own_log_keys:
            delete_log(self._store, log_key)
        if self._owns_pending_states:
            self._store.delete_pending_states(self._identity)
        for study in reversed(self._copies):
            study.delete_files()


def _list_search_log_state_keys(store: ResultStore, logs: Iterable[list[LogEntry]]) -> Iterator[str]:
    for final_state, recipe in {entry.final_state_key: entry.recipe for log in logs for entry in log}.items():
        with contextlib.suppress(InputError):  # The states of a recipe that is invalid here are in its study's record.
            yield from store.find_state_keys(Recipe(**recipe), final_state)


def _partition_own_and_other_records(
    store: ResultStore, workspace: Path, study: StoredStudy
) -> tuple[list[StudyDirectory], list[StudyDirectory]]:
    """Return the records of `study`, in the workspace and in `store`, and those of all other studies there."""
    if read_legacy_studies(workspace):
        raise InputError(f"{workspace} has to be migrated first, but it is read-only or another command is using it")
    if not isinstance(study, StudyDirectory):
        raise InputError(f"{study.name} is only in MLflow; pass the --output or --storage that it used")
    if study.entry.is_running:
        raise InputError(f"{study.name} is running; stop it first")
    local_storage = open_workspace_storage(workspace)
    records: list[tuple[StudyDirectory, str | None]] = [
        (record, record.entry.workspace_id) for record in list_study_directories(local_storage)
    ]
    if store.files != local_storage:
        # There, this workspace's studies have its ID, and those without one belong to the workspace around the store.
        own_id = read_workspace_id(workspace)
        for record in list_study_directories(store.files):
            records.append((record, "" if record.entry.workspace_id == own_id else record.entry.workspace_id or None))
    owner_id = next(owner for record, owner in records if record.entry == study.entry)
    copies = [record for record, owner in records if (record.entry.title, owner) == (study.entry.title, owner_id)]
    return copies, [record for record, _ in records if record not in copies]
