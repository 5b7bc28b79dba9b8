"""Writing a study's snapshots to the store, under a title that distinguishes it from the workspace's other studies."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.io.storage import Storage
from mdfe.training.checkpoint import History
from reports.schema import StudyRecord, TrialState
from reports.storage.legacy_records import continues_first_release_study
from reports.storage.study_records import (
    StudyDirectory,
    StudyEntry,
    list_study_directories,
    list_trials,
    open_workspace_storage,
    serialize_record,
)
from reports.storage.workspace import assign_workspace_id

_MAX_QUALIFIER_LENGTH = 80


@dataclass(frozen=True)
class StudySnapshot:
    """A study at one moment. Nothing that it refers to is mutated afterwards, so other threads may read it."""

    record: StudyRecord
    histories: Mapping[str, History] = field(default_factory=dict)  # By trial key, of the trials without a result.
    state_keys: Sequence[Sequence[str]] = ()  # Each trial's path.


class RecordWriter:
    """Writes one study to the workspace's store, and to `results` too if that store lies outside the workspace."""

    def __init__(self, workspace: Path, record: StudyRecord, results: Storage | None = None) -> None:
        local_storage = open_workspace_storage(workspace)
        self._storages = {"": local_storage}  # By the workspace ID under which each has the study.
        if results and results != local_storage:
            self._storages[assign_workspace_id(workspace)] = results
        studies = [study for study in list_study_directories(local_storage) if not study.entry.workspace_id]
        previous = _find_previously_stored_study(studies, record)
        self.title = (
            previous.entry.title if previous else _create_unique_study_title([study.entry for study in studies], record)
        )
        self._saved_progress: dict[str, tuple[TrialState, int, bool]] = {}  # By trial key.
        self._saved_trial_count: int | None = None
        # Checkpoints of trials that an edit has replaced are still the study's, and are deleted with it.
        self._state_keys = previous.read_state_keys() if previous else set()

    def create_unsaved_study_directory(self, record: StudyRecord) -> StudyDirectory:
        """Return the study in the workspace's store as if `record` were written."""
        study = StudyDirectory(self._storages[""], StudyEntry.from_record(record, self.title))
        study.record = study.merge_final_trainings_and_table_override(record)
        study.set_entry_recommended_row()
        return study

    def write_snapshot(self, snapshot: StudySnapshot) -> StudyDirectory:
        """Write `snapshot` and return its study. Nothing is written until a trial has started."""
        study, trials = self.create_unsaved_study_directory(snapshot.record), list_trials(snapshot.record)
        if self._saved_trial_count is None and all(trial.outcome.status is TrialState.PLANNED for trial in trials):
            return study
        directories = [
            StudyDirectory(storage, replace(study.entry, workspace_id=workspace_id))
            for workspace_id, storage in self._storages.items()
        ]
        for trial in trials:
            history = snapshot.histories.get(trial.key)
            progress = trial.outcome.status, trial.outcome.epoch, bool(history and "scores" in history[-1])
            if trial.outcome.epoch and self._saved_progress.get(trial.key) != progress:
                for directory in directories:
                    if trial.outcome.status is TrialState.FINISHED and directory.has_result(trial.key):
                        directory.delete_history(trial.key)
                    else:  # The last directory is in the store that has the results.
                        directory.save_history(trial.key, history or directories[-1].get_history(trial.key))
                self._saved_progress[trial.key] = progress
        content, has_new_trials = serialize_record(snapshot.record), self._saved_trial_count != len(trials)
        if has_new_trials:
            self._state_keys.update(*snapshot.state_keys)
        for directory in directories:
            if has_new_trials:
                directory.save_state_keys(self._state_keys)
            directory.save_record(content)
        self._saved_trial_count = len(trials)
        return study


def find_unused_name(name: str, taken_names: Collection[str]) -> str:
    candidates = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken_names)


def _find_previously_stored_study(studies: list[StudyDirectory], record: StudyRecord) -> StudyDirectory | None:
    matching = (study for study in reversed(studies) if study.entry.matches_record(record))
    return next(
        itertools.chain(matching, (study for study in studies if continues_first_release_study(record, study))), None
    )


def _create_unique_study_title(entries: list[StudyEntry], record: StudyRecord) -> str:
    """Return the record's own title; if another study has that, add how the two differ."""
    qualifiers = []
    if other := next((entry for entry in entries if entry.title == record.title), None):
        if record.split != other.split:
            qualifiers.append(f"{record.split} split")
        elif record.data != other.data and record.validation_fraction != DEFAULT_VALIDATION_FRACTION:
            qualifiers.append(f"validation_fraction {record.validation_fraction:g}")
        elif record.data != other.data:
            qualifiers.append(f"data {record.data[:6]}")
        elif other.scored and record.scored != other.scored:
            qualifiers.append(f"scored on {record.scored[:6]}")
        settings = [f"{key}={value}" for key, value in sorted(record.settings.items())]
        qualifiers += settings or ["no --set"] * bool(other.settings)
    qualified_title = f"{record.name} ({record.scored_dataset}, {', '.join(qualifiers)[:_MAX_QUALIFIER_LENGTH]})"
    return find_unused_name(qualified_title if qualifiers else record.title, {entry.title for entry in entries})
