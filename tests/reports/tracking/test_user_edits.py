"""What users do in MLflow is kept, and never breaks a command."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from reports.tracking.client import TrackingClient, TrackingError, translate_tracking_errors
from reports.tracking.experiments import list_ui_links
from tests.support.recording import (
    create_final_history,
    find_study,
    list_trial_keys,
    record_final_training,
    record_study,
    replace_trial_keys,
    replace_trial_states,
)
from tests.support.study_records import create_grid_study

pytestmark = pytest.mark.usefixtures("stub_rendering")

DESCRIPTION_TAG = "mlflow.note.content"


def test_descriptions_names_and_tags_stay(tracking):
    record, client = create_grid_study(2, seeds=1), tracking.client
    run = record_study(tracking, replace_trial_states(record, "running", 1))
    run.write_report()
    experiment_id, report_run_id = run.experiment_id, run.get_report_run_id()
    (other_run_id,) = {mlflow_run.info.run_id for mlflow_run in run.list_ranked_runs()} - {report_run_id}
    link = client.get_experiment(experiment_id).tags[DESCRIPTION_TAG]
    client.set_experiment_tag(experiment_id, DESCRIPTION_TAG, f"Mine. {link}")
    user_tags = {DESCRIPTION_TAG: "Odd curve", "mlflow.runName": "my run", "colour": "red"}
    for tag, value in user_tags.items():
        client.set_tag(other_run_id, tag, value)
    client.delete_run(report_run_id)
    run.write_record(record).write_report()
    expected_link = link.replace(report_run_id, run.get_report_run_id())
    assert client.get_experiment(experiment_id).tags[DESCRIPTION_TAG] == f"Mine. {expected_link}" != f"Mine. {link}"
    client.set_experiment_tag(experiment_id, DESCRIPTION_TAG, "Only mine")
    renamed_rows = [replace(row, name=f"{row.name}!") for row in record.rows]
    record_study(tracking, replace(record, rows=renamed_rows, reference=renamed_rows[0].name)).write_report()
    assert client.get_experiment(experiment_id).tags[DESCRIPTION_TAG] == "Only mine"
    assert user_tags.items() <= client.get_run(other_run_id).data.tags.items()


def test_deleted_runs_do_not_change_the_report_and_are_logged_again(tracking, command):
    run = record_study(tracking, record := create_grid_study(2, seeds=1))
    run_ids = [mlflow_run.info.run_id for mlflow_run in run.list_ranked_runs()]
    for run_id in run_ids:
        tracking.client.delete_run(run_id)
    assert "2 rows, complete: True" in Path(command("reports", "made_up")[0]["report"]).read_text()
    assert record_study(tracking, record).list_ranked_keys() == list_trial_keys(record)
    for run_id in run_ids:
        tracking.client.restore_run(run_id)
    assert record_study(tracking, record).list_ranked_keys() == list_trial_keys(record)


def test_the_finished_report_outlives_the_run_that_held_it(tracking):
    first_run = record_study(tracking, record := create_grid_study(2, seeds=1))
    finished_page = first_run.write_report().read_text()
    tracking.client.delete_run(deleted_id := first_run.get_report_run_id())
    record_study(tracking, replace_trial_states(replace_trial_keys(record), "running", 1)).write_report()
    assert first_run.get_report_run_id() != deleted_id
    assert (first_run.download_report() / "index.html").read_text() == finished_page


def test_any_tag_can_be_removed(tracking, command):
    record, client = create_grid_study(1, seeds=1, scored="s"), tracking.client
    run = record_study(tracking, record)
    client.rename_experiment(run.experiment_id, "mine")
    page, run_id = run.write_report(), run.get_report_run_id()
    own_tags = [tag for tag in client.get_experiment(run.experiment_id).tags if tag.startswith("mdfe.")]
    for removed_tags in [*([tag] for tag in own_tags), own_tags, ["mlflow.sharedViewState.ranked"]]:
        for tag in removed_tags:
            client.delete_experiment_tag(run.experiment_id, tag)
        assert list(list_ui_links(tracking)) == ["mine"]
        assert command("reports", "made_up")[0]["report"] == str(page)
        assert record_study(tracking, record).experiment_id == run.experiment_id
        assert client.get_experiment(run.experiment_id).tags.keys() >= set(removed_tags)
    tags = client.get_run(run_id).data.tags
    for tag in (tag for tag in tags if not tag.startswith("mlflow.")):  # All that the UI shows.
        client.delete_tag(run_id, tag)
    record_study(tracking, record)
    assert [mlflow_run.data.tags for mlflow_run in client.search_runs([run.experiment_id])] == [tags]


def test_a_renamed_experiment_keeps_its_study_its_report_and_its_final_trainings(tracking, command):
    run = record_study(tracking, record := create_grid_study(1, seeds=1))
    page = run.write_report()
    tracking.client.rename_experiment(run.experiment_id, "Table 2")
    for _ in range(2):  # Before and after a run has stored the new name.
        for name in ("Table 2", "made_up", "made_up (crops)"):
            assert command("reports", name)[0]["report"] == str(page)
        assert record_final_training(tracking, create_final_history(record)).experiment_name == "Table 2"
        assert record_study(tracking, record).study.name == "Table 2"
    assert record_study(tracking, replace(record, data="other")).write_report() != page


def test_a_deleted_experiment_is_created_again_even_during_a_run(tracking):
    record = create_grid_study(1, seeds=1)
    run = record_study(tracking, replace_trial_states(record, "running", 1))
    page = run.write_report()
    for _ in range(2):
        tracking.client.delete_experiment(deleted_id := run.experiment_id)
        assert find_study().record.name == "made_up"
        assert run.write_record(record).experiment_id != deleted_id
        assert (run.write_report(), run.list_ranked_keys()) == (page, list_trial_keys(record))


def test_a_final_training_is_logged_even_if_experiments_were_deleted_or_renamed(tracking):
    record, client = create_grid_study(1, seeds=1), tracking.client
    client.delete_experiment(record_study(tracking, record).experiment_id)
    final_run = record_final_training(tracking, training := create_final_history(record))
    info = client.get_run(final_run.run_id).info
    assert (final_run.experiment_name, info.run_name) == ("final trainings (crops)", f"final: {record.reference}")
    client.rename_experiment(info.experiment_id, "Models")
    assert record_final_training(tracking, training).run_id == final_run.run_id
    client.rename_experiment(info.experiment_id, final_run.experiment_name)
    client.delete_experiment(info.experiment_id)
    assert client.get_run(record_final_training(tracking, training).run_id).info.lifecycle_stage == "active"
    unknown_row = record_final_training(tracking, create_final_history(replace(record, name="other"), lr=1))
    assert client.get_run(unknown_row.run_id).info.run_name == "final: recipe"


@pytest.mark.parametrize("damage", ["empty", "text", "truncated", "overwritten"])
def test_a_damaged_database_gets_advice_and_does_not_stop_a_report(tracking, command, damage):
    record_study(tracking, record := create_grid_study(1, seeds=1))
    command("search.status")
    path = Path(shutil.copytree("runs", "damaged"), "mlflow.db")
    content = path.read_bytes()
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'params'"
        ((page_number, page_size),) = database.execute(query)
    overwritten = content[: (page_number - 1) * page_size] + b"?" * page_size + content[page_number * page_size :]
    path.write_bytes({"empty": b"", "text": b"text" * 99, "truncated": content[:9000]}.get(damage, overwritten))
    with pytest.raises(TrackingError, match=r"is damaged.*Move mlflow.db\* out"), translate_tracking_errors():
        record_study(TrackingClient(Path("damaged"), None), record)
    document, messages = command("reports", "made_up", "--output=damaged")
    assert (Path(document["report"]).is_file(), "is damaged" in messages) == (True, True)


def test_a_moved_workspace_keeps_its_artifacts(tracking, command):
    record_study(tracking, create_grid_study(2))
    moved_path = Path(shutil.move("runs", "50% moved? #é"))
    assert Path(command("reports", "made_up", "--output", moved_path)[0]["report"]).is_relative_to(moved_path.resolve())
    assert list(Path().iterdir()) == [moved_path]
    assert list(moved_path.glob("mlflow-artifacts/**/report/index.html"))
    assert record_study(TrackingClient(moved_path, None), create_grid_study(3)).experiment_id == "1"
