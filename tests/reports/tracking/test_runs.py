"""What runs hold: while they train, once they have a verdict, and for a final training."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from mdfe.errors import InputError
from reports.analysis.ranking import analyze_study
from reports.storage.record_writer import RecordWriter, StudySnapshot
from reports.tracking.client import TrackingClient
from reports.tracking.study_logger import StudyLogger
from tests.support.commands import list_mlflow_runs
from tests.support.recording import (
    RecordedRun,
    create_final_history,
    find_study,
    list_trial_keys,
    record_final_training,
    record_study,
    replace_trial_keys,
    replace_trial_states,
)
from tests.support.study_records import (
    SPECIAL_CHARACTER_NAMES,
    create_conditional_study,
    create_confirmed_search,
    create_grid_study,
    create_history,
    create_row,
    create_study,
)


def list_logged_epochs(tracking, mlflow_run, metric):
    return sorted(point.step for point in tracking.client.get_metric_history(mlflow_run.info.run_id, metric))


def test_logging_again_adds_nothing_even_if_the_runs_span_several_pages(tracking, monkeypatch):
    record_study(tracking, record := create_grid_study(4))
    search_runs = tracking.client.search_runs
    monkeypatch.setattr(
        tracking.client, "search_runs", lambda *args, **kw: search_runs(*args, **kw | {"max_results": 5})
    )
    record_study(tracking, record)
    assert [list_logged_epochs(tracking, run, "loss") for run in list_mlflow_runs()] == [list(range(1, 11))] * 12


def test_a_run_goes_from_running_to_interrupted_to_finished(tracking):
    record = create_grid_study(1, seeds=1)
    for status, epoch, state in (("running", 4, "RUNNING"), ("planned", 0, "KILLED"), ("finished", 10, "FINISHED")):
        record_study(tracking, record if status == "finished" else replace_trial_states(record, status, epoch))
        (mlflow_run,) = list_mlflow_runs()
        assert mlflow_run.info.status == state
    assert list_logged_epochs(tracking, mlflow_run, "loss") == list(range(1, 11))


@pytest.mark.parametrize("seed", range(3))
def test_curves_grow_through_pauses_setbacks_and_restarts_with_each_point_once(tracking, seed):
    random, record = np.random.default_rng(seed), create_grid_study(1, seeds=1)
    run, max_epoch = RecordedRun(tracking, record), 0
    for _ in range(8):
        status, epoch = random.choice(["running", "pruned"]).item(), int(random.integers(1, min(max_epoch + 4, 10)))
        run = run if random.random() < 0.7 else RecordedRun(tracking, record)
        (mlflow_run,) = run.write_record(replace_trial_states(record, status, epoch)).list_ranked_runs()
        max_epoch, expected_state = max(max_epoch, epoch), "RUNNING" if status == "running" else "KILLED"
        assert (mlflow_run.info.status, mlflow_run.data.tags["status"]) == (expected_state, status)
        assert list_logged_epochs(tracking, mlflow_run, "loss") == list(range(1, max_epoch + 1))
    run.write_record(record)
    for metric, epochs in (("loss", list(range(1, 11))), ("mAP", [5, 10])):
        assert list_logged_epochs(tracking, mlflow_run, metric) == epochs


def test_an_epoch_that_is_scored_after_it_was_logged_gets_its_scores(tracking):
    record = replace_trial_states(create_grid_study(1, seeds=1), "running", 5)
    (key,), writer = list_trial_keys(record), RecordWriter(tracking.workspace, record)
    logger, history = StudyLogger(tracking, writer.create_unsaved_study_directory(record)), create_history(key)[:5]
    unscored_history = [{name: value for name, value in epoch.items() if name != "scores"} for epoch in history]
    for current_history, expected_epochs in ((unscored_history, []), (history, [5])):
        logger.log_study(writer.write_snapshot(StudySnapshot(record, {key: current_history})))
        assert list_logged_epochs(tracking, list_mlflow_runs()[0], "mAP") == expected_epochs


def test_the_bulk_writer_leaves_the_same_rows_as_the_client(tracking):
    def dump_tables(client):
        """Run IDs and experiments' artifact locations differ, so rows are identified by the trial's key."""
        record = create_grid_study(2, seeds=2)
        run = record_study(client, replace_trial_states(record, "running", 3))
        run.write_record(replace_trial_states(record, "pruned", 5)).write_record(
            replace_trial_states(record, "running", 7)
        )
        run.write_record(replace(record, reference="a", rows=[replace(record.rows[0], name="a"), record.rows[1]]))
        run.write_record(replace_trial_keys(record))
        with closing(sqlite3.connect(client.uri.removeprefix("sqlite:///"))) as database:
            tables = {
                table: repr(database.execute(f"SELECT * FROM {table}").fetchall())
                for table in ("runs", "params", "tags", "metrics", "latest_metrics")
            }
            names = database.execute("SELECT run_uuid, value FROM tags WHERE key = 'key'").fetchall()
            names += database.execute("SELECT artifact_location, 'root' FROM experiments").fetchall()
        for old, new in names:
            tables = {table: rows.replace(old, new) for table, rows in tables.items()}
        return {table: sorted(rows[2:-2].split("), (")) for table, rows in tables.items()}

    server = TrackingClient(Path(shutil.copytree("runs", "server")), None)
    expected = dump_tables(TrackingClient(Path("other"), server.uri))
    assert dump_tables(tracking) == expected
    assert len(expected["runs"]) == 8


def test_an_update_takes_one_request_for_each_growing_curve_and_no_statistics(tracking, monkeypatch):
    def create_record(epoch):
        last_row = replace_trial_states(record, "running", epoch).rows[-1]
        return replace(record, rows=[*record.rows[:-1], last_row], complete=False)

    record, server = create_grid_study(8, seeds=1), TrackingClient(Path("other"), tracking.uri)
    server.client = Mock(wraps=server.client)
    run = record_study(server, create_record(1))
    monkeypatch.setattr("reports.analysis.ranking.analyze_study", None)
    server.client.reset_mock()
    run.write_record(create_record(2))
    assert server.client.log_batch.call_count == 1
    assert len(server.client.method_calls) <= 4


def test_runs_have_their_verdict_and_only_a_finished_study_has_a_winner(tracking):
    random = np.random.default_rng(0)
    record = create_study([create_row(name, mean, random) for name, mean in (("base", 70), ("up", 80), ("down", 60))])
    run = record_study(tracking, replace(record, complete=False))
    assert not any("winner" in mlflow_run.data.tags for mlflow_run in run.list_ranked_runs())
    run_data = [mlflow_run.data for mlflow_run in run.write_record(record).list_ranked_runs()]
    assert [(data.tags["row"], data.tags["verdict"], data.tags.get("winner")) for data in run_data[::3]] == [
        ("up", "better", "true"),
        ("base", "reference", None),
        ("down", "worse", None),
    ]
    expected_mean = analyze_study(record).best.compute_mean("mAP")
    assert np.mean([data.metrics["mAP"] for data in run_data[:3]]) == pytest.approx(expected_mean)


def test_the_ranking_holds_only_the_study_as_last_logged(tracking):
    first_run = record_study(tracking, record := create_grid_study(2, seeds=1))
    for version in (replace_trial_keys(record), create_grid_study(1, seeds=1), record):
        assert record_study(tracking, version).experiment_id == first_run.experiment_id
        assert first_run.list_ranked_keys() == list_trial_keys(version)
        assert len(tracking.client.search_runs([first_run.experiment_id], "tags.winner = 'true'")) == 1
    record_study(tracking, replace_trial_states(replace_trial_keys(record), "planned", 0))
    assert first_run.list_ranked_keys() == list_trial_keys(record)


def test_study_names_stay_text_and_other_settings_get_another_experiment(tracking):
    records = [create_grid_study(1, seeds=1, name=name) for name in SPECIAL_CHARACTER_NAMES]
    records.append(replace(records[0], settings={"lr": "0.1"}))
    experiment_ids = [record_study(tracking, record).experiment_id for record in records * 2]
    assert (len(set(experiment_ids)), experiment_ids[: len(records)]) == (len(records), experiment_ids[len(records) :])
    assert find_study(records[1].name, "laptop", tracking_uri=tracking.uri).record.name == records[1].name


def test_run_names_fit_mlflow_and_keep_their_seed(tracking):
    record = create_grid_study(1, seeds=2)
    for character in "ab":  # The second iteration renames the runs.
        row_name = character * 300
        run = record_study(tracking, replace(record, reference=row_name, rows=[replace(record.rows[0], name=row_name)]))
        names = sorted(mlflow_run.info.run_name for mlflow_run in run.list_ranked_runs())
        assert [(len(name), name[0], name[-6:]) for name in names] == [
            (250, character, f"seed {seed}") for seed in (0, 1)
        ]


def test_a_final_score_is_beside_its_study_in_columns_of_its_own(tracking):
    record_study(tracking, record := create_grid_study(1, seeds=1))
    first, second = (record_final_training(tracking, create_final_history(record)) for _ in range(2))
    _, final_run = record_study(tracking, record).list_ranked_runs()
    assert first.run_id == second.run_id == final_run.info.run_id
    assert (final_run.info.run_name, final_run.data.metrics["test_mAP"]) == (f"final: {record.rows[0].name}", 61)
    assert not {"mAP", "edited"} & {*final_run.data.metrics, *final_run.data.tags}


def test_a_final_training_of_the_first_release_gets_those_columns_but_is_not_ranked(tracking):
    run = record_study(tracking, record := create_grid_study(1, seeds=1))
    old_id = tracking.client.create_run(run.experiment_id, tags={"key": "final-f0", "status": "finished"}).info.run_id
    for metric, value in (("mAP", 61), ("epoch", 10)):
        tracking.client.log_metric(old_id, metric, value, step=10)
    assert record_final_training(tracking, create_final_history(record)).run_id == old_id
    assert (tracking.client.get_run(old_id).data.metrics["test_mAP"], len(run.list_ranked_runs())) == (61, 1)


@pytest.mark.parametrize("has_scores", [False, True])
def test_an_edited_recipe_is_recorded_as_edited(tracking, command, stub_rendering, has_scores):
    record_study(tracking, record := create_grid_study(1, seeds=1))
    training = create_final_history(record, lr=0.5, margin=0.123)  # The margin has no effect on this loss.
    for epoch in [] if has_scores else training["history"]:
        epoch.pop("scores", None)
    Path("history.json").write_text(json.dumps(training))
    Path("model.safetensors").touch()
    document, _ = command("search.record", ".")
    run = tracking.client.get_run(document["run_id"])
    assert document["edited"] == {"lr": {"from": 0.0001, "to": 0.5}}
    assert (run.info.run_name, run.data.tags["edited"]) == ("final: edited (lr: 0.0001 to 0.5)", "lr: 0.0001 to 0.5")
    # The report's directory is attached to the experiment's newest run, which may be this one.
    file_names = {item.path for item in tracking.client.list_artifacts(run.info.run_id) if item.path != "report"}
    assert (run.info.status, file_names) == ("FINISHED", {"history.json", "model.safetensors"})
    record_study(tracking, record)  # The next run keeps it.
    final_trainings = [(item.scores["mAP"], item.edits) for item in find_study().record.final_trainings]
    assert final_trainings == [(61, "lr: 0.0001 to 0.5")] * has_scores


def test_the_environment_variable_is_used_and_an_unused_database_is_named(tracking, monkeypatch, capsys):
    shutil.copy("runs/mlflow.db", "shared.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{Path('shared.db').resolve()}")
    shared = TrackingClient(Path("runs"), None)
    assert shared.describe_location() == f"{uri} (from MLFLOW_TRACKING_URI), not {tracking.describe_location()}"
    record_study(shared, create_grid_study(1, seeds=1))
    assert (len(list_mlflow_runs()), len(list_mlflow_runs(uri="sqlite:///runs/mlflow.db"))) == (1, 0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://me:s3cret@nowhere")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI cannot be used") as raised:
        TrackingClient(Path("runs"), None)
    assert "s3cret" not in str(raised.value) + capsys.readouterr().out


def test_confirmation_trials_and_bundle_choices_are_tagged(tracking):
    search_runs = record_study(tracking, create_confirmed_search()).list_ranked_runs()
    is_tagged = {(int(run.data.params["seed"]) >= 1000, run.data.tags.get("confirmation")) for run in search_runs}
    assert is_tagged == {(False, None), (True, "true")}
    grid_runs = record_study(tracking, replace(create_conditional_study(), name="grid")).list_ranked_runs()
    bundle_tags = {(run.data.params["image_size"], run.data.tags["bundle.size"]) for run in grid_runs}
    assert bundle_tags == {("128", "small"), ("256", "large")}
