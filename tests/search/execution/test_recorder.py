"""The recorder's threads, on a real store and a real MLflow database."""

import threading

import pytest

from reports.schema import RemainingWork, TrialOutcome
from reports.storage.legacy_records import list_workspace_studies
from reports.tracking.client import TrackingError
from reports.tracking.study_logger import StudyLogger
from search.execution import recorder as recorder_module
from tests.support.commands import list_mlflow_runs, wait_until, write_file
from tests.support.driver import plan_run

REMAINING_WORK = RemainingWork(epochs_left=9, seconds_left=None)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    monkeypatch.setattr(recorder_module, "SNAPSHOT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(recorder_module, "SNAPSHOT_SECONDS_PER_TRIAL", 0)
    return plan_run(write_file("space.yaml", "base: {epochs: 3}"), curve=lambda recipe, epoch: 50)


@pytest.fixture
def recorder(run, tracking):
    return recorder_module.StudyRecorder(run.controller.store, [run.study], tracking.workspace, tracking)


def test_a_blocked_or_failing_mlflow_delays_neither_the_driver_nor_the_store(run, recorder, tracking, monkeypatch):
    def block_and_fail_once(logger, study):
        is_entered.set()
        is_released.wait()
        monkeypatch.setattr(StudyLogger, "log_study", log_study)
        raise TrackingError("unavailable")

    is_entered, is_released, log_study = threading.Event(), threading.Event(), StudyLogger.log_study
    monkeypatch.setattr(StudyLogger, "log_study", block_and_fail_once)
    recorder.start(REMAINING_WORK)
    assert is_entered.wait(60)
    run.run_jobs()
    wait_until(lambda: recorder.update(1, REMAINING_WORK) or list_workspace_studies(tracking.workspace), 60)
    assert (list_workspace_studies(tracking.workspace)[0].entry.is_complete, list_mlflow_runs()) == (True, [])
    is_released.set()
    assert [mlflow_run.info.status for mlflow_run in wait_until(list_mlflow_runs, 60)] == ["FINISHED"]
    recorder.finish()
    assert recorder.is_mlflow_current


def test_an_interrupt_rewrites_the_page_even_if_no_trial_has_finished(run, recorder, tracking, monkeypatch):
    monkeypatch.setattr("reports.rendering.figures.generate_plots", lambda analysis, get_curve: [])
    monkeypatch.setattr(recorder_module, "REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(recorder_module, "REPORT_INTERVAL_SNAPSHOTS", 0)
    run.trials[0].outcome = TrialOutcome(status="running", epoch=1)
    recorder.start(REMAINING_WORK)
    page = wait_until(lambda: next(tracking.workspace.glob("reports/*/index.html"), None), 60)
    assert all(text in page.read_text() for text in ("Remaining in this run", "refresh"))
    run.trials[0].outcome = TrialOutcome()
    recorder.finish(is_interrupted=True)
    assert [text for text in ("Remaining in this run", "refresh", "running<") if text in page.read_text()] == []
    assert "to resume it" in page.read_text()
    assert list_workspace_studies(tracking.workspace)[0].entry.state == "stopped"
    assert [mlflow_run.info.status for mlflow_run in list_mlflow_runs()] == ["KILLED"]
