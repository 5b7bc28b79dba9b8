"""Open searches' logs, with a file for each entry, so that decisions and costs outlast any restart."""

import re
from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

from mdfe.device.resources import map_in_threads
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from search.schedulers.log_entry import LogEntry
from search.storage.migrations import list_legacy_log_keys
from search.storage.result_store import READER_THREAD_COUNT, ResultStore

_SEARCHES = "searches"
_ENTRY_FILENAME = re.compile(r"[0-9]+\.json")
_FIELD_NAMES = {field.name for field in fields(LogEntry)}


class SearchLog:
    """The log of one study on one set of training images, whatever its code, objective or scored images were."""

    def __init__(self, store: ResultStore, study_name: str, train_key: str, scored_key: str) -> None:
        self._store, self._key = store, hash_values(study_name, train_key)
        legacy_keys = list_legacy_log_keys(study_name, train_key, scored_key)
        self._keys = [*sorted(legacy_keys.intersection(list_stored_log_keys(store))), self._key]
        self._paths: dict[LogEntry, str] = {}
        for key in self._keys:
            self._paths |= _read_entries(store, key)
        self.entries = list(self._paths)
        indices = (int(name.partition(".")[0]) for name in _list_entry_filenames(store, self._key))
        self._next_index = max(indices, default=-1) + 1

    def save_entries(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            if entry in self._paths:
                self._store.write_json(self._paths[entry], vars(entry))
            else:
                self._paths[entry] = self._append_entry(entry)

    def _append_entry(self, entry: LogEntry) -> str:
        """Create the file with the next free index, and return its path. Another driver may be appending too."""
        while True:
            path = f"{_SEARCHES}/{self._key}/{self._next_index:06d}.json"
            self._next_index += 1
            if self._store.create_json(path, vars(entry)):
                return path


def read_log(store: ResultStore, log_key: str) -> list[LogEntry]:
    return list(_read_entries(store, log_key))


def read_all_logs(store: ResultStore, excluded_keys: Collection[str] = ()) -> list[list[LogEntry]]:
    return [read_log(store, key) for key in list_stored_log_keys(store) if key not in excluded_keys]


def list_stored_log_keys(store: ResultStore) -> list[str]:
    return store.files.list_subdirectories(_SEARCHES)


def list_log_keys(study_name: str, train_key: str, scored_key: str) -> set[str]:
    """Return the keys under which the study may have a log."""
    return {hash_values(study_name, train_key), *list_legacy_log_keys(study_name, train_key, scored_key)}


def delete_log(store: ResultStore, log_key: str) -> None:
    store.files.delete_directory(f"{_SEARCHES}/{log_key}")


def _list_entry_filenames(store: ResultStore, log_key: str) -> list[str]:
    return sorted(filter(_ENTRY_FILENAME.fullmatch, store.files.list_file_sizes(f"{_SEARCHES}/{log_key}")))


def _read_entries(store: ResultStore, log_key: str) -> dict[LogEntry, str]:
    """Return each entry with its path."""
    paths = [f"{_SEARCHES}/{log_key}/{name}" for name in _list_entry_filenames(store, log_key)]
    documents = map_in_threads(store.read_json, paths, READER_THREAD_COUNT)
    return {_parse_entry(values, store, path): path for path, values in zip(paths, documents, strict=True) if values}


def _parse_entry(values: dict[str, Any], store: ResultStore, path: str) -> LogEntry:
    """An unknown field may change what the entry means, and saving the entry again would drop it."""
    if unknown_names := sorted(values.keys() - _FIELD_NAMES):
        raise InputError(
            f"{path} in {store.location} has the unknown field '{unknown_names[0]}'; if a later version wrote it, "
            "upgrade mdfe-search"
        )
    return LogEntry(**values)
