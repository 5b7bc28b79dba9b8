"""`optuna.log`: a workspace's studies as an Optuna journal. It is derived from the study records and never read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mdfe.cli.console import print_message
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.io.atomic_write import write_atomically
from reports.storage.legacy_records import list_workspace_studies
from reports.storage.study_records import StoredStudy, list_trials

JOURNAL_NAME = "optuna.log"
_HASH_NAME = ".optuna.log.hash"  # Of what the journal was built from, with its size.


def update_journal(workspace: Path) -> None:
    """Rebuild the journal unless it is current."""
    path, hash_path = workspace / JOURNAL_NAME, workspace / _HASH_NAME
    studies = _assign_optuna_study_names(list(filter(_has_readable_record, list_workspace_studies(workspace))))
    if not studies and not path.exists():
        return
    studies_hash = hash_values([(name, _list_journal_hash_inputs(study)) for name, study in studies.items()])
    if not (path.exists() and hash_path.exists() and hash_path.read_text() == f"{studies_hash} {path.stat().st_size}"):
        write_atomically(path, content := _serialize_studies_as_journal(studies), durable=False)
        write_atomically(hash_path, f"{studies_hash} {len(content)}".encode(), durable=False)


def _has_readable_record(study: StoredStudy) -> bool:
    """One study's damaged record must not fail the run of another."""
    try:
        return bool(study.record)
    except InputError as error:
        print_message(f"{JOURNAL_NAME} omits {study.name}: {error}")
        return False


def _assign_optuna_study_names(studies: Sequence[StoredStudy]) -> dict[str, StoredStudy]:
    """As in commands, a bare name means the study of that name that ran last. The others have their unique titles."""
    latest = {study.entry.name: study for study in sorted(studies, key=lambda study: study.entry.written_at)}
    titles = {study.entry.title for study in studies}
    return {
        study.entry.name
        if latest[study.entry.name] is study and study.entry.name not in titles
        else study.entry.title: study
        for study in sorted(studies, key=lambda study: study.entry.title)
    }


def _list_journal_hash_inputs(study: StoredStudy) -> list[Any]:
    record = study.record
    trials = [(trial.key, trial.outcome.status.value, trial.outcome.epoch) for trial in list_trials(record)]
    return [record.objective, record.cost_objective, [row.name for row in record.rows], trials]


def _serialize_studies_as_journal(studies_by_name: dict[str, StoredStudy]) -> bytes:
    # Optuna is slow to import, and a run that changes nothing does not need it.
    from optuna.storages.journal import BaseJournalBackend, JournalStorage

    from search.schedulers.bayesian.optuna_study import export_study

    operations: list[dict[str, Any]] = []

    class MemoryBackend(BaseJournalBackend):
        """The file backend would lock and fsync for each trial, and could be left with half of a study."""

        def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
            return operations[log_number_from:]

        def append_logs(self, logs: list[dict[str, Any]]) -> None:
            operations.extend(json.loads(json.dumps(logs)))

    storage = JournalStorage(MemoryBackend())
    for name, study in studies_by_name.items():
        export_study(study.record, study.get_history, storage, name)
    return "".join(json.dumps(operation, separators=(",", ":")) + "\n" for operation in operations).encode()
