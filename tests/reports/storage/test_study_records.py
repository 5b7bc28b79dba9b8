"""The store alone holds a study's record, and no study overwrites another."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mdfe.errors import InputError, redact_credentials
from mdfe.io.storage import LocalStorage
from reports.storage.report_files import Report
from tests.support.recording import find_study, list_trial_keys, replace_trial_keys, replace_trial_states, save_study
from tests.support.study_records import SPECIAL_CHARACTER_NAMES, create_grid_study

pytestmark = pytest.mark.usefixtures("stub_rendering")


def write_report(study):
    return Report(study).write_to_workspace(Path("runs"))


def test_reading_returns_the_record_and_its_curves():
    save_study(record := create_grid_study(4))
    study = find_study()
    assert [row.trials for row in study.record.rows] == [row.trials for row in record.rows]
    key = record.rows[0].trials[0].key
    assert (list(study.get_curve(key, "loss")), list(study.get_curve(key, "mAP"))) == (list(range(1, 11)), [5, 10])


def test_other_data_split_or_settings_get_their_own_title_and_report():
    first = create_grid_study(1, seeds=1, scored="5c04ed0")
    records = {
        "made_up (crops)": first,
        "made_up (crops, test split)": replace(first, split="test", data="all", scored="t"),
        "made_up (crops, data ed17ed)": replace(first, data="ed17ed0"),
        "made_up (crops, scored on 07he40)": replace(first, scored="07he400"),
        "made_up (crops, lr=0.1)": replace(first, settings={"lr": "0.1"}),
    }
    pages = {}
    for title, record in [*records.items(), *reversed(records.items())]:
        study = save_study(record)
        assert study.name == title == find_study().name
        assert pages.setdefault(title, page := write_report(study)) == page
    assert len(set(pages.values())) == 5
    assert pages["made_up (crops)"] == Path("runs/reports/made_up-crops/index.html")
    save_study(records["made_up (crops, lr=0.1)"])
    assert find_study("made_up (crops)").record.settings == {}


def test_a_bare_name_means_real_data_and_never_one_of_two_datasets():
    save_study(record := create_grid_study(1, seeds=1))
    save_study(replace(record, dataset="demo", layout="demo", data="d", population="d"))
    assert [find_study(name).name for name in ("made_up", "a/made_up.yaml")] == ["made_up (crops)"] * 2
    assert find_study("made_up (demo)").record.is_demo
    assert save_study(replace(record, dataset="moved")).name == "made_up (crops)"
    save_study(replace(record, data="other", population="other"))
    with pytest.raises(InputError, match=r"several datasets.*'made_up \(crops, data other\)'"):
        find_study()


def test_a_study_that_has_not_begun_replaces_nothing():
    written_at = save_study(record := create_grid_study(2, seeds=1)).entry.written_at
    save_study(replace_trial_states(replace_trial_keys(record), "planned", 0))
    study = find_study()
    assert (list_trial_keys(study.record), study.entry.written_at) == (list_trial_keys(record), written_at)


@pytest.mark.parametrize("name", SPECIAL_CHARACTER_NAMES)
def test_a_study_name_stays_text_in_paths(name):
    for study_name in ("other", name):
        save_study(create_grid_study(1, seeds=1, name=study_name))
    assert find_study(name).record.name == name
    assert write_report(find_study(name)).resolve().parents[1] == Path("runs/reports").resolve()


def test_a_store_outside_the_workspace_has_the_record_of_each_workspace():
    shared = LocalStorage(Path("shared").resolve())
    records = {"first": create_grid_study(2, seeds=1), "second": replace_trial_keys(create_grid_study(1, seeds=1))}
    save_study(records["first"], "first", shared)
    study = find_study(workspace="laptop", storage="shared")
    assert list_trial_keys(study.record) == list_trial_keys(records["first"])
    assert list(study.get_curve(list_trial_keys(study.record)[0], "mAP")) == [5, 10]
    save_study(records["second"], "second", shared)
    for workspace, record in records.items():
        for storage in (None, "shared"):
            assert list_trial_keys(find_study(workspace=workspace, storage=storage).record) == list_trial_keys(record)
    with pytest.raises(InputError, match=r"other workspaces.*'(made_up \(crops, workspace \w+\))'") as raised:
        find_study(workspace="laptop", storage="shared")
    study = find_study(str(raised.value).rsplit("'", 2)[1], "laptop", "shared")
    assert list_trial_keys(study.record) == list_trial_keys(records["second"])


def test_a_missing_study_is_named_and_creates_nothing(command):
    save_study(create_grid_study(1))
    assert "did you mean 'made_up'" in command("search.export", "madeup", code=2)[1]
    assert "holds no study" in command("reports", "made_up", "--output", "elsewhere", code=2)[1]
    assert "holds no study" in command("search.status", "--output", "elsewhere", code=2)[1]
    assert not Path("elsewhere").exists()


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 2', "run the study 'made_up' again"), ('{"format": 99}', "upgrade")]
)
def test_a_damaged_or_newer_record_is_refused(content, message):
    save_study(record := create_grid_study(1))
    next(Path("runs/store/studies").glob("*/record.json")).write_text(content)
    with pytest.raises(InputError, match=message):
        find_study().analysis  # noqa: B018
    save_study(record)
    shutil.move("runs", "moved")
    assert find_study(workspace="moved").record.complete


@pytest.mark.parametrize(
    "uri", ["http://me:s3cr@t@host/x", "s3://id:s3cr/t@bucket", "postgresql://host/db?password=s3cr"]
)
def test_credentials_are_redacted(uri):
    assert "s3cr" not in redact_credentials(f"cannot reach {uri} now")
