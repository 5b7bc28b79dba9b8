"""Several workspaces on one tracking server, and servers that cannot be written to."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import RestException
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from mdfe.errors import InputError
from reports.storage.lookup import StudyLookup
from reports.tracking.client import TrackingClient
from tests.support.commands import write_file
from tests.support.recording import (
    find_study,
    list_trial_keys,
    record_study,
    replace_trial_keys,
    write_legacy_experiment,
)
from tests.support.study_records import create_grid_study


@pytest.fixture
def open_shared_tracking_client(tracking):
    """Each workspace uses the database of `tracking` as its server."""
    return lambda name: TrackingClient(Path(name), tracking.uri)


@pytest.fixture
def read_recorded_trial_keys(tracking):
    return lambda workspace, name="made_up": list_trial_keys(find_study(name, workspace, None, tracking.uri).record)


def test_each_workspace_writes_and_reads_its_own_study(tracking, open_shared_tracking_client, read_recorded_trial_keys):
    records = {"first": create_grid_study(2, seeds=1), "second": replace_trial_keys(create_grid_study(1, seeds=1))}
    runs = {
        workspace: record_study(open_shared_tracking_client(workspace), record) for workspace, record in records.items()
    }
    assert runs["first"].experiment_id != runs["second"].experiment_id
    for workspace, record in records.items():
        name, experiment_id = runs[workspace].study.name, runs[workspace].experiment_id
        tracking.client.delete_experiment_tag(experiment_id, "mdfe.workspace")
        assert [study.name for study in StudyLookup(Path(workspace), None, tracking.uri).list_last_run_studies()] == [
            name
        ]
        assert record_study(open_shared_tracking_client(workspace), record).experiment_id == experiment_id
        for reader in (*records, "laptop"):
            assert (
                read_recorded_trial_keys(workspace) == read_recorded_trial_keys(reader, name) == list_trial_keys(record)
            )
    with pytest.raises(InputError, match=r"other workspaces.*'made_up \(crops, workspace \w+\)'"):
        read_recorded_trial_keys("laptop")


def test_another_machine_reports_from_the_copy_of_the_record(
    tracking, open_shared_tracking_client, command, stub_rendering
):
    run = record_study(open_shared_tracking_client("first"), record := create_grid_study(2, seeds=1))
    document, _ = command("reports", "made_up", "--output=laptop", f"--tracking-uri={tracking.uri}")
    assert Path(document["report"]).read_text() == (run.download_report() / "index.html").read_text()
    copy, key = find_study("made_up", "laptop", None, tracking.uri), list_trial_keys(record)[0]
    assert copy.get_curve(key, "loss") == run.study.get_curve(key, "loss")
    assert [epoch["losses"] for epoch in copy.get_history(key)] == [
        epoch["losses"] for epoch in run.study.get_history(key)
    ]
    (copy_path,) = Path("first/mlflow-artifacts").rglob("*.json")
    copy_path.unlink()
    messages = command("search.export", "made_up", "--output=laptop", f"--tracking-uri={tracking.uri}", code=2)[1]
    assert "copy of the record of made_up (crops) is missing" in messages
    record_study(open_shared_tracking_client("first"), record)
    assert copy_path.exists()


def test_only_a_workspace_that_has_recorded_nothing_reads_another_by_the_study_name(
    open_shared_tracking_client, read_recorded_trial_keys
):
    record_study(open_shared_tracking_client("first"), record := create_grid_study(1, seeds=1))
    record_study(open_shared_tracking_client("second"), replace(record, name="unrelated"))
    assert read_recorded_trial_keys("laptop") == list_trial_keys(record)
    with pytest.raises(InputError, match=r"other workspaces.*'made_up \(crops\)'"):
        read_recorded_trial_keys("second")


def test_a_moved_workspace_keeps_its_experiment_and_a_copy_gets_another(
    open_shared_tracking_client, read_recorded_trial_keys
):
    record = create_grid_study(1, seeds=1)
    experiment_id = record_study(open_shared_tracking_client("first"), record).experiment_id
    Path("first").rename("moved")
    assert record_study(open_shared_tracking_client("moved"), record).experiment_id == experiment_id
    shutil.copytree("moved", "copy")
    assert record_study(open_shared_tracking_client("copy"), replace_trial_keys(record)).experiment_id != experiment_id
    assert (
        read_recorded_trial_keys("moved")
        == read_recorded_trial_keys("laptop", "made_up (crops)")
        == list_trial_keys(record)
    )


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_experiment_is_taken_over_only_by_a_study_with_its_trials(
    tracking, open_shared_tracking_client, read_recorded_trial_keys, release
):
    record = create_grid_study(2, seeds=1, scored="s")
    experiment_id = write_legacy_experiment(tracking, record, release)
    assert (
        record_study(open_shared_tracking_client("second"), create_grid_study(1, seeds=1, scored="s")).experiment_id
        != experiment_id
    )
    assert read_recorded_trial_keys("first", "made_up (crops)") == list_trial_keys(record)
    run = record_study(open_shared_tracking_client("first"), record)
    assert run.experiment_id == experiment_id
    run.write_record(replace_trial_keys(record))
    assert read_recorded_trial_keys("laptop", "made_up (crops)") == list_trial_keys(replace_trial_keys(record))


class TrainingStarted(Exception):
    pass


@pytest.mark.parametrize("method", ["create_experiment", "create_run", "log_batch", "log_artifact", None])
def test_a_server_that_rejects_a_write_is_found_before_training(tracking, command, monkeypatch, method):
    def start_training(*_):
        raise TrainingStarted

    def reject_request(*_, **__):
        raise RestException({"error_code": "PERMISSION_DENIED", "message": "the server's reason"})

    monkeypatch.setattr("search.execution.runner._train_trials", start_training)
    arguments = (
        "search.run",
        write_file("a.yaml", "base: {epochs: 1}"),
        "--output=other",
        f"--tracking-uri={tracking.uri}",
    )
    if method:
        monkeypatch.setattr(
            LocalArtifactRepository if method == "log_artifact" else MlflowClient, method, reject_request
        )
        assert "the server's reason" in command(*arguments, code=2)[1].partition("cannot be written to")[2]
    else:
        with pytest.raises(TrainingStarted):
            command(*arguments)
    experiment_ids = [experiment.experiment_id for experiment in tracking.client.search_experiments()]
    assert tracking.client.search_runs(experiment_ids) == []
