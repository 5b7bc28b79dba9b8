"""The one copy of a study's record that MLflow keeps, for commands on a machine without the store."""

import functools
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mdfe.errors import InputError
from mdfe.training.checkpoint import History
from reports.schema import StudyRecord
from reports.storage import legacy_records
from reports.storage.study_records import StoredStudy, StudyEntry, parse_record, rebuild_history_from_metrics
from reports.tracking.client import TrackingClient, translate_tracking_errors
from reports.tracking.experiments import STUDY_TAG, TrackedExperiment, list_experiments
from reports.tracking.runs import ExperimentRunStore

_DIRECTORY, _FILENAME = "study", "record.json"
# An upload is not atomic, so a reader may get part of the file.
READ_ATTEMPT_COUNT, READ_RETRY_SECONDS = 3, 1.0


class RecordCopy(StoredStudy):
    """A study in MLflow. Its histories are rebuilt from the runs' metrics."""

    def __init__(self, experiment: TrackedExperiment, other_studies: Sequence[StoredStudy] = ()) -> None:
        super().__init__(experiment.parse_study_entry_from_tags(), experiment.link)
        self._experiment, self._other_studies = experiment, other_studies
        path = legacy_records.get_legacy_record_path(experiment.tags) or f"{_DIRECTORY}/{_FILENAME}"
        self._directory, _, self._filename = path.rpartition("/")

    def exists(self) -> bool:
        return self._filename in self._experiment.open_artifacts(self._directory).list_files()

    def _read_record(self) -> StudyRecord:
        with translate_tracking_errors():
            document = self._read_document()
        if document is None:
            raise InputError(
                f"MLflow's copy of the record of {self.name} is missing or damaged; pass the --output or --storage "
                "that the study used, or run it again"
            )
        if self._directory == _DIRECTORY:
            return parse_record(document, self.name)
        return legacy_records.upgrade_legacy_record(document, self.entry.written_at, self._other_studies)

    def _read_document(self) -> dict[str, Any] | None:
        for _ in range(READ_ATTEMPT_COUNT if self.exists() else 0):
            try:
                return json.loads(self._experiment.open_artifacts(self._directory).read_file(self._filename))
            except ValueError:
                time.sleep(READ_RETRY_SECONDS)
        return None

    def build_listing_entry(self) -> StudyEntry:
        """Return the entry computed from the record, because the experiment's tags only identify the study."""
        entry = StudyEntry.from_record(self.record, self.entry.title)
        self.entry = replace(entry, workspace_id=self.entry.workspace_id, written_at=self.entry.written_at)
        self.set_entry_recommended_row()
        return self.entry

    def get_history(self, trial_key: str) -> History:
        with translate_tracking_errors():
            return rebuild_history_from_metrics(self._runs.fetch_metric_points(trial_key))

    def get_curve(self, trial_key: str, metric: str) -> dict[int, float]:
        """Return `metric` by epoch in one request; `get_history` needs one request per metric."""
        with translate_tracking_errors():
            points = self._runs.fetch_metric_points(trial_key, [metric])
        return {point.epoch: point.value for point in sorted(points, key=lambda point: (point.epoch, point.timestamp))}

    @functools.cached_property
    def _runs(self) -> ExperimentRunStore:
        return ExperimentRunStore(self._experiment.tracking, self._experiment.id)


def write_record_copy(experiment: TrackedExperiment, content: bytes) -> None:
    experiment.open_artifacts(_DIRECTORY).write_files({_FILENAME: content})
    experiment.delete_tag(legacy_records.SLOT_TAG)


def list_record_copies(tracking: TrackingClient) -> list[RecordCopy]:
    copies: list[RecordCopy] = []
    for experiment in list_experiments(tracking):
        if experiment.has_study and STUDY_TAG in experiment.tags:
            copies.append(RecordCopy(experiment, copies))
    return copies
