"""The reader of record format 1, which releases 0.1.0 and 0.2.0 kept in the artifacts of one MLflow run.

`search.storage.migrations` copies these records into the store. A workspace that is read-only or not yet migrated is
read in place, and so is a server's. Nothing here writes, or imports MLflow.
"""

import functools
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mdfe.errors import InputError
from mdfe.io.storage import LocalStorage
from mdfe.training.checkpoint import History
from reports.schema import RECORD_FORMAT, RowRecord, StudyRecord, TrialOutcome, TrialState
from reports.storage.study_records import (
    STUDIES_DIRECTORY,
    ExperimentLink,
    StoredStudy,
    StudyEntry,
    diff_recipes,
    list_study_directories,
    list_trials,
    open_workspace_storage,
    parse_record,
    rebuild_history_from_metrics,
)
from reports.storage.workspace import ARTIFACTS_DIRECTORY, DAMAGED_DATABASE_ADVICE, DATABASE_FILENAME, is_read_only

MIGRATED_MARKER = f"{STUDIES_DIRECTORY}/format.json"  # Written once the store has all of the workspace's records.
SLOT_TAG = "mdfe.slot"  # Names the current one of two files. Only an experiment in format 1 has it.
HEARTBEAT_TIMEOUT_SECONDS = 900  # These releases wrote no expiry time.
_HOLDER_TAG, _TITLE_TAG, _WRITTEN_TAG = "mdfe.holder", "mdfe.first_name", "mdfe.written"
_RANDOM_WEIGHTS_CAUSE = "release 0.1.0 may have trained it from random weights, not ImageNet's; run the study again"
_HIGHEST_MEAN_REASON = "Release 0.2.0 selected the highest mean; run the command again for the current rule."
_RUNS_QUERY = """
    SELECT value, run_uuid FROM (SELECT * FROM tags UNION SELECT * FROM params) JOIN runs USING (run_uuid)
    WHERE key = 'key' AND experiment_id = ? ORDER BY lifecycle_stage DESC
"""  # An active run follows a deleted one with the same key.


class LegacyStudy(StoredStudy):
    """A study in a workspace's `mlflow.db`."""

    def __init__(self, workspace: Path, record: StudyRecord, entry: StudyEntry, link: ExperimentLink) -> None:
        super().__init__(entry, link)
        self._workspace, self._record, self._experiment_id = workspace, record, link.key.partition(":")[0]

    def _read_record(self) -> StudyRecord:
        return self._record

    def get_history(self, trial_key: str) -> History:
        query = "SELECT key, step, value, timestamp FROM metrics WHERE run_uuid = ? AND NOT is_nan"
        return rebuild_history_from_metrics(_query_database(self._workspace, query, self._run_ids.get(trial_key)))

    def read_state_keys(self) -> set[str]:
        """Return only the final state keys, since the record has no others. The migration adds the rest."""
        return {trial.key.partition("-")[0] for trial in list_trials(self.record)}

    @functools.cached_property
    def _run_ids(self) -> dict[str, str]:
        return dict(_query_database(self._workspace, _RUNS_QUERY, self._experiment_id))


def list_workspace_studies(workspace: Path) -> list[StoredStudy]:
    """Return the workspace's studies, including those that a migration has not yet copied into its store."""
    directories = list_study_directories(open_workspace_storage(workspace))
    studies: dict[str, StoredStudy] = {study.entry.title: study for study in read_legacy_studies(workspace)}
    studies |= {study.entry.title: study for study in directories if not study.entry.workspace_id}
    return sorted(studies.values(), key=lambda study: study.entry.written_at)


def read_legacy_studies(workspace: Path) -> list[StoredStudy]:
    """Return the studies that only `mlflow.db` has; none once the workspace is migrated."""
    if not (workspace / DATABASE_FILENAME).is_file() or open_workspace_storage(workspace).exists(MIGRATED_MARKER):
        return []
    studies: list[StoredStudy] = []
    for experiment_id, name, location, created_at, updated_at in _query_database(
        workspace,
        "SELECT experiment_id, name, artifact_location, creation_time, last_update_time FROM experiments "
        "WHERE lifecycle_stage = 'active' ORDER BY experiment_id",
    ):
        query = "SELECT key, value FROM experiment_tags WHERE experiment_id = ?"
        tags = dict(_query_database(workspace, query, experiment_id))
        # MLflow stores absolute paths, and the workspace may have been moved.
        document = _read_legacy_record_json(workspace / ARTIFACTS_DIRECTORY / location.rpartition("/")[2], tags)
        tags = document.get("tags", {}) | tags if document else {}
        if not document or tags.get("mdfe.workspace", "embedded") != "embedded":
            continue
        written_at = float(tags.get(_WRITTEN_TAG) or (updated_at or 0) / 1000)
        record = upgrade_legacy_record(document, written_at, studies)
        entry = replace(StudyEntry.from_record(record, tags.get(_TITLE_TAG, name)), written_at=written_at)
        study = LegacyStudy(workspace, record, entry, ExperimentLink("", f"{experiment_id}:{created_at}", name))
        study.set_entry_recommended_row()
        studies.append(study)
    return studies


def get_legacy_record_path(tags: Mapping[str, str]) -> str | None:
    """Return the path of a format 1 record in its experiment's artifacts; None for an experiment in a later format."""
    if SLOT_TAG in tags and _HOLDER_TAG in tags:
        return f"{tags[_HOLDER_TAG]}/artifacts/study/{tags[SLOT_TAG]}/study.json"
    return None


def upgrade_legacy_record(
    document: dict[str, Any], written_at: float, other_studies: Iterable[StoredStudy]
) -> StudyRecord:
    """Return a record of format 1 in the current format. `other_studies` may have the source of a `--score-on`."""
    if (selection := document.get("selection")) and not document.get("evaluation_dataset"):
        name = document["name"].removesuffix(f" on {document['dataset']}")
        document = document | {"dataset": selection["dataset"], "evaluation_dataset": document["dataset"]}
        document["selection"] = selection | {"study": name}
    record = parse_record(document | {"format": RECORD_FORMAT}, document["name"])
    if record.under_way and not record.under_way.expires_at:
        record = replace(record, under_way=replace(record.under_way, expires_at=written_at + HEARTBEAT_TIMEOUT_SECONDS))
    return _replace_selection_with_recommendation(_fail_trials_with_unknown_weights(record), other_studies)


def continues_first_release_study(record: StudyRecord, stored: StoredStudy) -> bool:
    """Whether `record` continues a study of 0.1.0, which recorded neither the scored images nor `--set`.

    A `--set` would show in the reference's recipe.
    """
    entry = stored.entry
    if entry.scored or not record.scored or (entry.name, entry.data) != (record.name, record.data):
        return False
    recipe_edits = diff_recipes(_get_reference_recipe(stored.record), _get_reference_recipe(record))
    return stored.record.split == record.split and not recipe_edits


def can_reuse_unowned_experiment(record: StudyRecord, stored: StoredStudy) -> bool:
    """Whether to log `record` to a server's experiment that has no workspace ID: it must lose none of its trials."""
    if not (stored.entry.matches_record(record) or continues_first_release_study(record, stored)):
        return False
    keys, stored_keys = ({trial.key for trial in list_trials(study)} for study in (record, stored.record))
    return stored_keys == keys if stored.record.complete else stored_keys <= keys


def _read_legacy_record_json(artifacts_directory: Path, tags: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the record that `tags` name; if they were removed in the UI, the newest that any run has."""
    if not artifacts_directory.is_dir():
        return None
    artifacts = LocalStorage(artifacts_directory)
    if (path := get_legacy_record_path(tags)) and (document := artifacts.read_json(path)):
        return document
    paths = artifacts_directory.glob("*/artifacts/study/?/study.json")
    documents = filter(None, (artifacts.read_json(str(path.relative_to(artifacts_directory))) for path in paths))
    return max(
        documents,
        key=lambda document: (float(document.get("tags", {}).get(_WRITTEN_TAG, 0)), document["complete"]),
        default=None,
    )


def _query_database(workspace: Path, query: str, *parameters: object) -> list[Any]:
    path = workspace / DATABASE_FILENAME
    try:
        # SQLite must roll a killed writer's journal back before it reads, which it can do only in a writable copy.
        needs_copy = is_read_only(workspace) and len(list(workspace.glob(f"{DATABASE_FILENAME}*"))) > 1
        with closing(sqlite3.connect(_copy_database(workspace)[1] if needs_copy else path, timeout=60)) as database:
            return database.execute(query, parameters).fetchall()
    except sqlite3.Error as error:
        raise InputError(f"{path} is damaged ({error}). {DAMAGED_DATABASE_ADVICE}") from None


@functools.cache
def _copy_database(workspace: Path) -> tuple[tempfile.TemporaryDirectory[str], Path]:
    """Return a directory, which the cache keeps until the process exits, and the database's path in it."""
    directory = tempfile.TemporaryDirectory()
    for path in workspace.glob(f"{DATABASE_FILENAME}*"):
        shutil.copyfile(path, Path(directory.name, path.name))
    return directory, Path(directory.name, DATABASE_FILENAME)


def _fail_trials_with_unknown_weights(record: StudyRecord) -> StudyRecord:
    """An open search of 0.1.0 fetched ImageNet weights for only some pairs of `pretrained` and `backbone`.

    The reference's pair is the only one that is certain to have had them.
    """

    def is_varied(key: str) -> bool:
        return any(key in row.settings or row.recipe[key] != record.rows[0].recipe[key] for row in record.rows)

    if record.scored or record.design != "optimize" or not (is_varied("pretrained") and is_varied("backbone")):
        return record
    reference = _get_reference_recipe(record)

    def fail_row_if_weights_unknown(row: RowRecord) -> RowRecord:
        had_weights = reference["pretrained"] is True and row.recipe["backbone"] == reference["backbone"]
        if had_weights or row.recipe["pretrained"] is not True:
            return row
        outcome = TrialOutcome(status=TrialState.FAILED, cause=_RANDOM_WEIGHTS_CAUSE)
        return replace(row, trials=[replace(trial, outcome=outcome, own_epochs=0) for trial in row.trials])

    return replace(record, rows=list(map(fail_row_if_weights_unknown, record.rows)))


def _replace_selection_with_recommendation(record: StudyRecord, other_studies: Iterable[StoredStudy]) -> StudyRecord:
    """`--score-on` of 0.2.0 selected the highest mean. Use the recommendation of the study that it scored instead."""
    if not (selection := record.selection) or selection.reason:
        return record
    selection = replace(selection, reason=_HIGHEST_MEAN_REASON)
    for study in other_studies:
        if (study.entry.name, study.entry.data) == (selection.study, record.data):
            analysis = study.analysis
            if analysis.winner and {summary.row.name for summary in analysis.compared_rows} == selection.scores.keys():
                selection = replace(selection, row=analysis.winner.row.name, reason=analysis.recommendation.reason)
    return replace(record, selection=selection)


def _get_reference_recipe(record: StudyRecord) -> dict[str, Any]:
    return next((row.recipe for row in record.rows if row.name == record.reference), {})
