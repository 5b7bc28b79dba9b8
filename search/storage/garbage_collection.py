"""Classifying checkpoints by what deleting them would cost."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum

from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import CheckpointType
from reports.storage.study_records import list_study_directories
from search.storage.result_store import ResultStore
from search.storage.search_log import list_log_keys, list_stored_log_keys, read_log


class CheckpointCategory(Enum):
    FORK = "forks, which speed up schedules not yet tried", True
    PARTIAL = "half-written files", True
    FINAL = "final states, for models, more epochs or new scoring", False
    RESUME = "resume points of unfinished and paused trials", False

    def __init__(self, description: str, is_disposable: bool) -> None:
        self.description, self.is_disposable = description, is_disposable


@dataclass(frozen=True)
class StoredFile:
    size: int
    delete: Callable[[], None]


def classify_checkpoints(store: ResultStore) -> dict[CheckpointCategory, list[StoredFile]]:
    resume_states = store.list_pending_states().union(_list_search_resume_states(store))
    scored_states = {key.partition("-")[0] for key in store.list_result_keys()}
    files: dict[CheckpointCategory, list[StoredFile]] = {category: [] for category in CheckpointCategory}
    for name, size in store.states.list_temporary_files().items():
        delete_file = functools.partial(store.states.delete_temporary_file, name)
        files[CheckpointCategory.PARTIAL].append(StoredFile(size, delete_file))
    for (state, checkpoint_type), size in store.states.list_sizes().items():
        if checkpoint_type == CheckpointType.RESUME or state in resume_states:
            category = CheckpointCategory.RESUME
        elif checkpoint_type == CheckpointType.END or state in scored_states:
            category = CheckpointCategory.FINAL  # Even if a longer trial stored it as a fork.
        else:
            category = CheckpointCategory.FORK
        delete_file = functools.partial(store.states.delete_checkpoint, state, checkpoint_type)
        files[category].append(StoredFile(size, delete_file))
    return files


def _list_search_resume_states(store: ResultStore) -> Iterator[str]:
    """Yield the deepest checkpoint of each trial that an open search has paused or was interrupted in."""
    stored_states = store.states.list_types()
    for log_key in list_stored_log_keys(store):
        has_invalid_recipe = False
        for entry in {entry.final_state_key: entry for entry in read_log(store, log_key)}.values():
            if entry.finished or entry.cause:
                continue
            try:
                recipe = Recipe(**entry.recipe)
            except InputError:  # Its path cannot be computed, for example because it uses a part of another checkout.
                has_invalid_recipe = True
                continue
            path = store.find_state_keys(recipe, entry.final_state_key)
            yield from [state for state in path if state in stored_states][-1:]
        if has_invalid_recipe:
            yield from _list_recorded_states(store, log_key)


def _list_recorded_states(store: ResultStore, log_key: str) -> Iterator[str]:
    """Yield all states of the studies that use the log `log_key`."""
    for study in list_study_directories(store.files):
        if log_key in list_log_keys(study.entry.name, study.entry.data, study.entry.scored):
            yield from study.read_state_keys()
