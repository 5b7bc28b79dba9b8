"""Logging a study to its experiment: a run for each trial, the ranked view, the record's copy and the report."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from mlflow.exceptions import MlflowException

from mdfe.errors import InputError
from mdfe.training.checkpoint import History
from reports.schema import RowRecord, TrialRecord, TrialState
from reports.storage.legacy_records import can_reuse_unowned_experiment
from reports.storage.record_writer import find_unused_name
from reports.storage.report_files import Report
from reports.storage.study_records import StoredStudy, StudyDirectory, StudyEntry, list_trials, serialize_record
from reports.storage.workspace import add_workspace_id_to_title, assign_workspace_id
from reports.tracking import runs as run_tags
from reports.tracking.client import TrackingClient, format_redacted_error, translate_tracking_errors
from reports.tracking.experiments import (
    STUDY_TAG,
    TrackedExperiment,
    create_experiment,
    find_linked_experiment,
    format_entry_tags,
    list_experiments,
)
from reports.tracking.record_copy import RecordCopy, write_record_copy
from reports.tracking.runs import ExperimentRunStore
from reports.tracking.views import RANKED_VIEW_TAG, build_ranked_view

# During a run, the statistics behind the verdict tags take at most this fraction of the time.
MAX_ANALYSIS_TIME_FRACTION = 0.02
_NO_VERDICT_TAGS = {run_tags.VERDICT_TAG: "", run_tags.WINNER_TAG: ""}
_DELETED_ERROR_CODES = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")


class StudyLogger:
    """Logs one study to MLflow idempotently, sending only changes. After an error, create a new logger."""

    def __init__(self, tracking: TrackingClient, study: StudyDirectory) -> None:
        self._tracking = tracking
        self._workspace_id = "" if tracking.is_embedded else assign_workspace_id(tracking.workspace)
        self._verdict_tags: dict[str, dict[str, str]] = {}  # By trial key.
        self._verdict_inputs: object = None
        self._next_analysis_at = 0.0
        self._open_experiment(study)

    def _open_experiment(self, study: StudyDirectory) -> None:
        entry = replace(study.entry, workspace_id=self._workspace_id)
        try:
            self.experiment = _find_or_create_experiment(self._tracking, study, entry)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            # Another workspace has just taken the name.
            self.experiment = _find_or_create_experiment(self._tracking, study, entry)
        self._runs = ExperimentRunStore(self._tracking, self.experiment.id)
        self._copied_record = b""

    def log_study(self, study: StudyDirectory) -> None:
        try:
            self._log_study(study)
        except MlflowException as error:
            if error.error_code not in _DELETED_ERROR_CODES:
                raise
            self._open_experiment(study)  # The experiment or a run was deleted since the last call.
            self._log_study(study)

    def _log_study(self, study: StudyDirectory) -> None:
        record = study.record
        trials: dict[str, tuple[RowRecord, TrialRecord]] = {}
        for row in record.rows:
            for trial in row.trials:
                if trial.outcome.status is not TrialState.PLANNED:
                    trials.setdefault(trial.key, (row, trial))
        self._mark_superseded_runs_not_current(trials.keys())
        if not trials and not self._copied_record:  # A study that has not begun replaces nothing.
            self._runs.flush()
            return
        self._recompute_verdict_tags_if_due(study)
        tags = {"dataset": record.scored_dataset, "split": record.split, "data": record.data[:8]}
        for row, trial in trials.values():
            self._log_trial(row, trial, tags | {run_tags.CURRENT_TAG: "true"}, study.get_history)
        self._runs.flush()
        self.experiment.reload()
        if (content := serialize_record(record)) != self._copied_record:
            write_record_copy(self.experiment, content)
            self._copied_record = content
        entry_tags = format_entry_tags(replace(study.entry, workspace_id=self._workspace_id))
        self.experiment.set_tags(entry_tags | {RANKED_VIEW_TAG: build_ranked_view(record)})
        study.save_experiment_link(self.experiment.link)

    def _mark_superseded_runs_not_current(self, keys: Collection[str]) -> None:
        """Stop the runs that a killed driver left running, and take those of earlier trials out of the ranking."""
        for run in self._runs:
            if run.is_final or (run.key in keys and self._runs.get_run(run.key) is run):
                continue
            if run.key and run.state == "RUNNING":
                self._runs.set_tags(run, {run_tags.STATUS_TAG: run_tags.INTERRUPTED_STATUS})
                self._runs.set_state(run, run_tags.INTERRUPTED_STATUS)
            if keys and run.tags.get(run_tags.CURRENT_TAG) == "true":
                self._runs.set_tags(run, {run_tags.CURRENT_TAG: "false"} | _NO_VERDICT_TAGS)

    def _recompute_verdict_tags_if_due(self, study: StoredStudy) -> None:
        """The statistics are slow for a large study, and change only when a trial has ended."""
        record, ended_states = study.record, (TrialState.FINISHED, TrialState.DIVERGED, TrialState.FAILED)
        ended_trials = [(trial.key, trial.outcome.status) for trial in list_trials(record)]
        inputs = (
            [trial for trial in ended_trials if trial[1] in ended_states],
            [row.name for row in record.rows if any(trial.outcome.status in ended_states for trial in row.trials)],
            (record.complete, record.objective, record.reference, record.tolerance, record.most_seeds),
            record.selection,
        )
        is_throttled = record.under_way is not None and time.monotonic() < self._next_analysis_at
        if inputs == self._verdict_inputs or is_throttled:
            return
        started_at, analysis = time.thread_time(), study.analysis
        self._next_analysis_at = time.monotonic() + (time.thread_time() - started_at) / MAX_ANALYSIS_TIME_FRACTION
        self._verdict_tags, self._verdict_inputs = {}, inputs
        # Rows may share a trial. The last row's tags stay: the winner's, else those of the higher rank.
        for summary in filter(None, [*reversed(analysis.ranking), analysis.winner]):
            verdict = summary.difference.verdict if summary.difference else None
            tags = {
                run_tags.VERDICT_TAG: "reference" if summary is analysis.reference else verdict or "",
                run_tags.WINNER_TAG: "true" if summary is analysis.winner else "",
            }
            self._verdict_tags |= {trial.key: tags for trial in summary.trials}

    def _log_trial(
        self, row: RowRecord, trial: TrialRecord, study_tags: dict[str, str], get_history: Callable[[str], History]
    ) -> None:
        outcome, run, name = trial.outcome, self._runs.get_run(trial.key), f"{row.name}, seed {trial.seed}"
        tags = study_tags | self._verdict_tags.get(trial.key, _NO_VERDICT_TAGS)
        tags |= {run_tags.STATUS_TAG: outcome.status.value, run_tags.ROW_TAG: row.name, run_tags.KEY_TAG: trial.key}
        tags |= {
            "code": trial.code,
            "cause": outcome.cause,
            run_tags.CONFIRMATION_TAG: "true" if trial.confirms else "",
        }
        tags |= run_tags.format_bundle_tags(row)
        if run and (old_row_name := run.tags.get(run_tags.ROW_TAG)) != row.name:
            self._runs.rename_run(run, f"{old_row_name}, seed {trial.seed}", name)
        if run and run.has_ended_as(outcome.status, outcome.epoch):
            self._runs.set_tags(run, tags)
            return
        # The store may already have a later history than this record's.
        history = get_history(trial.key)[: outcome.epoch]
        if history and outcome.status is TrialState.FINISHED:  # MLflow ranks by these, and must agree with the report.
            history[-1] = history[-1] | {"scores": outcome.scores}
        recipe = row.recipe | {"seed": trial.seed, "precision": trial.precision}
        self._runs.log_run(trial.key, name, recipe, tags, history, outcome.scores if not history else {})

    def log_report(self, report: Report) -> None:
        if directory := self.experiment.open_report_artifacts():
            report.write_to_directory(directory)


def require_write_access(tracking: TrackingClient, study: StudyDirectory) -> None:
    """Create the study's experiment, and raise InputError unless it accepts every type of write."""
    try:
        StudyLogger(tracking, study).experiment.check_write_access()
    except InputError:
        raise
    except Exception as error:  # Each artifact repository raises the exceptions of its own client library.
        raise InputError(
            f"{tracking.describe_location()} cannot be written to, so nothing was trained: {type(error).__name__}: "
            f"{format_redacted_error(error)}. Use another server, or none: the workspace has its own database"
        ) from None


def copy_report_to_experiment(tracking: TrackingClient, study: StoredStudy, report: Report) -> None:
    """Upload `report` to the study's experiment, unless that is deleted or on another tracking server."""
    with translate_tracking_errors():
        experiment = find_linked_experiment(tracking, study)
        if experiment and (directory := experiment.open_report_artifacts()):
            report.write_to_directory(directory)


def _find_or_create_experiment(tracking: TrackingClient, study: StoredStudy, entry: StudyEntry) -> TrackedExperiment:
    """Prefer the experiment that the store links to, then one with the study's tags, then one without an owner."""
    experiments = list_experiments(tracking)
    candidates = [(item, item.parse_study_entry_from_tags()) for item in experiments if item.is_active]
    linked_key = study.experiment.key if study.experiment and study.experiment.server == tracking.server_hash else None
    for experiment, tagged in candidates:
        if experiment.link.key == linked_key and tagged.workspace_id in ("", entry.workspace_id):
            return experiment
    candidates = [(item, tagged) for item, tagged in candidates if STUDY_TAG in item.tags and tagged.name == entry.name]
    for experiment, tagged in sorted(candidates, key=lambda candidate: -candidate[1].written_at):
        if tagged.workspace_id == entry.workspace_id and tagged.matches_record(study.record):
            return experiment
    for experiment, tagged in candidates:
        if entry.workspace_id and not tagged.workspace_id:
            copy = RecordCopy(experiment)
            if copy.exists() and can_reuse_unowned_experiment(study.record, copy):
                return experiment
    name = entry.title
    namesake = next(
        (item for item in experiments if name in (item.name, item.parse_study_entry_from_tags().title)), None
    )
    if namesake and entry.workspace_id and namesake.parse_study_entry_from_tags().workspace_id != entry.workspace_id:
        name = add_workspace_id_to_title(name, entry.workspace_id)
    name = find_unused_name(name, {experiment.name for experiment in experiments})
    return create_experiment(tracking, name, format_entry_tags(entry))
