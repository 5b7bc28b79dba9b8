"""Recording a run: the driver queues immutable snapshots, one thread writes them to the store, and another to MLflow.

A slow or absent tracking server therefore delays neither training nor `search.status`.
"""

import contextlib
import functools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mdfe.cli.console import print_message
from mdfe.errors import InputError
from reports.schema import RemainingWork
from reports.storage.liveness import add_heartbeat
from reports.storage.record_writer import RecordWriter, StudySnapshot
from reports.storage.report_files import Report
from reports.storage.study_records import StudyDirectory, list_trials
from reports.tracking.client import TrackingClient, TrackingError, open_workspace_database, translate_tracking_errors
from reports.tracking.study_logger import StudyLogger, require_write_access
from search.storage.result_store import ResultStore
from search.study.study import Study

SNAPSHOT_INTERVAL_SECONDS = 4.0
SNAPSHOT_SECONDS_PER_TRIAL = 0.02  # A snapshot takes time in proportion to the study, so the interval grows with it.
REPORT_INTERVAL_SECONDS, REPORT_INTERVAL_SNAPSHOTS = 80.0, 10  # The interval between reports is the sum of the two.
HEARTBEAT_TIMEOUT_REPORTS = 4  # Without a write for so many report intervals, readers assume that the run has died.
MAX_REPORT_CPU_FRACTION = 1 / 60  # Drawing figures takes seconds, so the interval is longer on a slow machine.
FINAL_RETRY_SECONDS = 60.0
# The driver's thread releases the GIL at every array operation, and would wait 5 ms to get it back.
SWITCH_INTERVAL_SECONDS = 1e-4


@dataclass(frozen=True)
class _SavedStudyWithReport:
    study: StudyDirectory
    report: Report | None  # The latest intermediate report.


class _LatestItemConsumerThread[Item]:
    """A thread that handles the newest item in its queue and drops older ones. It retries until `handle` succeeds."""

    def __init__(self, handle: Callable[[Item], bool]) -> None:
        self._handle = handle
        self._queue: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._consume_items, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put_item(self, item: Item) -> None:
        self._queue.put(item)

    def stop(self) -> None:
        """Wait for the current item, and drop the others."""
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _consume_items(self) -> None:
        item, timeout = None, None
        while True:
            with contextlib.suppress(queue.Empty):
                item = self._queue.get(timeout=timeout)
                while item is not None and not self._queue.empty():
                    item = self._queue.get()
            if item is None:
                return
            timeout = None if self._handle(item) else SNAPSHOT_INTERVAL_SECONDS


class _StoreWriter:
    def __init__(self, store: ResultStore, workspace: Path) -> None:
        self._store, self._workspace = store, workspace
        self._writers: dict[str, RecordWriter] = {}  # Keyed by study name.
        self._reports: dict[str, Report] = {}
        self._pages: dict[str, Path] = {}

    def save_snapshot(self, snapshot: StudySnapshot, *, with_report: bool) -> _SavedStudyWithReport:
        record = snapshot.record
        if record.name not in self._writers:
            self._writers[record.name] = RecordWriter(self._workspace, record, self._store.files)
        study = self._writers[record.name].write_snapshot(snapshot)
        if with_report and (self.has_report(record.name) or any(trial.outcome.epoch for trial in list_trials(record))):
            report = self._reports[record.name] = Report(study, reuse=True)
            if (page := report.write_to_workspace(self._workspace)) != self._pages.get(record.name):
                self._pages[record.name] = page
                print_message(f"Report so far: {page}")
        return _SavedStudyWithReport(study, self._reports.get(record.name))

    def has_report(self, study_name: str) -> bool:
        return study_name in self._reports


class _MlflowWriter:
    def __init__(self, workspace: Path, tracking: TrackingClient | None) -> None:
        self._workspace, self._tracking = workspace, tracking
        self._loggers: dict[str, StudyLogger] = {}  # These two are by study name.
        self._logged_reports: dict[str, Report] = {}
        self._is_failing = False

    def try_logging_studies(self, saved_studies: Sequence[_SavedStudyWithReport]) -> bool:
        """Return whether MLflow is up to date."""
        return all(self._try_mlflow_write(functools.partial(self._log_study, saved)) for saved in saved_studies)

    def try_logging_report(self, study_name: str, report: Report) -> bool:
        return self._try_mlflow_write(functools.partial(self._loggers[study_name].log_report, report))

    def _try_mlflow_write(self, write: Callable[[], None]) -> bool:
        """Return whether `write` succeeded. Of consecutive errors, only the first is printed."""
        try:
            with translate_tracking_errors():
                write()
        except (TrackingError, InputError) as error:
            self._loggers = {}  # Their caches may differ from what MLflow has.
            if self._tracking and self._tracking.is_embedded:
                self._tracking = None  # Opening it again creates a database that was deleted.
            if not self._is_failing:
                print_message(f"Cannot log to MLflow for now; results are safe in the store. {error}")
            self._is_failing = True
            return False
        if self._is_failing:
            print_message("MLflow is up to date again.")
        self._is_failing = False
        return True

    def _log_study(self, saved: _SavedStudyWithReport) -> None:
        self._tracking = self._tracking or open_workspace_database(self._workspace)
        study, name = saved.study, saved.study.entry.name
        if name not in self._loggers:
            self._loggers[name] = StudyLogger(self._tracking, study)
        self._loggers[name].log_study(study)
        if saved.report and saved.report is not self._logged_reports.get(name):
            self._loggers[name].log_report(saved.report)
            self._logged_reports[name] = saved.report


class StudyRecorder:
    """Records studies in the store and in MLflow from background threads. Call it only from the driver's thread."""

    def __init__(
        self, store: ResultStore, studies: Iterable[Study], workspace: Path, tracking: TrackingClient | None
    ) -> None:
        """Without `tracking`, the workspace's own database is opened when it is first needed."""
        self._studies, self._workspace, self._tracking = list(studies), workspace, tracking
        self._store_writer, self._mlflow_writer = _StoreWriter(store, workspace), _MlflowWriter(workspace, tracking)
        self._store_consumer = _LatestItemConsumerThread(self._try_saving_snapshots)
        self._mlflow_consumer = _LatestItemConsumerThread(self._mlflow_writer.try_logging_studies)
        self._snapshot_at, self._snapshot_change_count = -math.inf, -1
        self._reported_at = self._next_report_at = time.monotonic()
        self._is_store_failing = False
        self._saved_studies: dict[str, _SavedStudyWithReport] = {}  # By name, after `finish`.
        self.is_mlflow_current = False

    def check_write_access(self) -> None:
        """Raise InputError if the tracking server would reject a study."""
        for study in self._studies:
            if self._tracking and study.trials:
                record = study.create_record()
                require_write_access(
                    self._tracking, RecordWriter(self._workspace, record).create_unsaved_study_directory(record)
                )

    def start(self, remaining_work: RemainingWork) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        self._reported_at = time.monotonic()
        self._store_consumer.start()
        self._mlflow_consumer.start()
        self.update(-1, remaining_work)

    def update(self, change_count: int, remaining_work: RemainingWork | None) -> None:
        """Queue snapshots if they are due. Call this also while nothing changes: each one renews the heartbeat."""
        elapsed_seconds = time.monotonic() - self._snapshot_at
        if elapsed_seconds < SNAPSHOT_INTERVAL_SECONDS:
            return
        snapshot_seconds, report_seconds = _compute_snapshot_and_report_intervals(
            sum(len(study.trials) for study in self._studies)
        )
        if elapsed_seconds > (report_seconds if change_count == self._snapshot_change_count else snapshot_seconds):
            timeout_seconds = HEARTBEAT_TIMEOUT_REPORTS * report_seconds
            heartbeat = remaining_work and add_heartbeat(remaining_work, timeout_seconds)
            self._store_consumer.put_item(self._take_snapshots(heartbeat))
            self._snapshot_at, self._snapshot_change_count = time.monotonic(), change_count

    def finish(self, *, is_interrupted: bool = False) -> None:
        """Stop the threads and record the final state. Unless `is_interrupted`, retry for `FINAL_RETRY_SECONDS`."""
        self._store_consumer.stop()
        # An error here must not hide the one that interrupted the run.
        with contextlib.suppress(OSError) if is_interrupted else contextlib.nullcontext():
            for snapshot in self._take_snapshots(None):
                # No final report follows an interrupt, so a page that says "running" is rewritten here.
                with_report = is_interrupted and self._store_writer.has_report(snapshot.record.name)
                saved = self._store_writer.save_snapshot(snapshot, with_report=with_report)
                self._saved_studies[snapshot.record.name] = saved if with_report else replace(saved, report=None)
        self._mlflow_consumer.stop()
        can_retry = not is_interrupted and self._tracking is not None and not self._tracking.is_embedded
        deadline = time.monotonic() + FINAL_RETRY_SECONDS * can_retry
        while not (is_logged := self._mlflow_writer.try_logging_studies(list(self._saved_studies.values()))):
            if time.monotonic() >= deadline:
                break
            time.sleep(SNAPSHOT_INTERVAL_SECONDS)
        self.is_mlflow_current = is_logged

    def get_study(self, name: str) -> StudyDirectory:
        """Return the study as `finish` recorded it."""
        return self._saved_studies[name].study

    def write_final_report(self, name: str) -> Path:
        """Write the study's report to the workspace and to MLflow, and return the page's path."""
        saved = self._saved_studies[name]
        report = Report(saved.study, reuse=True)
        page = report.write_to_workspace(self._workspace)
        self.is_mlflow_current = self.is_mlflow_current and self._mlflow_writer.try_logging_report(name, report)
        return page

    def _take_snapshots(self, heartbeat: RemainingWork | None) -> list[StudySnapshot]:
        snapshots = []
        for study in self._studies:
            if trials := list(study.trials):
                record = study.create_record()
                snapshot = StudySnapshot(
                    record if record.complete else replace(record, under_way=heartbeat),
                    {trial.key: trial.history for trial in trials if trial.history},
                    [trial.state_keys for trial in trials],
                )
                snapshots.append(snapshot)
        return snapshots

    def _try_saving_snapshots(self, snapshots: Sequence[StudySnapshot]) -> bool:
        """Return whether `snapshots` were saved. Runs in the store's thread."""
        _, report_seconds = _compute_snapshot_and_report_intervals(
            sum(len(snapshot.state_keys) for snapshot in snapshots)
        )
        with_report = time.monotonic() - self._reported_at > report_seconds and time.monotonic() > self._next_report_at
        started_cpu_time = time.thread_time()
        try:
            saved_studies = [self._store_writer.save_snapshot(item, with_report=with_report) for item in snapshots]
        except (OSError, InputError) as error:
            if not self._is_store_failing:
                print_message(f"Cannot write the study record for now: {error}")
            self._is_store_failing = True
            return False
        self._is_store_failing = False
        if with_report:
            self._reported_at, cpu_seconds = time.monotonic(), time.thread_time() - started_cpu_time
            # A page shows its run as stopped once its heartbeat has expired, so it must be rewritten before that.
            self._next_report_at = self._reported_at + min(cpu_seconds / MAX_REPORT_CPU_FRACTION, 2 * report_seconds)
        self._mlflow_consumer.put_item(saved_studies)
        return True


def _compute_snapshot_and_report_intervals(trial_count: int) -> tuple[float, float]:
    """Return the seconds between snapshots and between reports."""
    snapshot_seconds = SNAPSHOT_INTERVAL_SECONDS + trial_count * SNAPSHOT_SECONDS_PER_TRIAL
    return snapshot_seconds, REPORT_INTERVAL_SECONDS + REPORT_INTERVAL_SNAPSHOTS * snapshot_seconds
