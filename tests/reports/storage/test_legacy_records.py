"""Records of releases 0.1.0 and 0.2.0 in MLflow, in cases that the fixture workspaces do not have."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mdfe.errors import InputError
from reports.schema import RowSelection
from search.storage.migrations import migrate_workspace
from tests.support.recording import (
    find_study,
    list_trial_keys,
    record_study,
    replace_trial_states,
    write_legacy_experiment,
)
from tests.support.study_records import create_grid_study, create_row, create_study

pytestmark = pytest.mark.usefixtures("stub_rendering")


def test_a_study_of_the_first_release_is_continued_only_by_the_same_study(tracking):
    record = create_grid_study(2, seeds=1, scored="s")
    old_id = write_legacy_experiment(tracking, record, "0.1.0")
    page = tracking.workspace / "reports/made_up-crops/index.html"
    page.parent.mkdir(parents=True)
    page.write_text("the release's")
    migrate_workspace(tracking.workspace)
    shorter = replace(record, rows=[replace(row, recipe=row.recipe | {"epochs": 3}) for row in record.rows])
    for other in (replace(shorter, settings={"epochs": "3"}), replace(record, split="test")):
        assert record_study(tracking, other).experiment_id != old_id
    assert record_study(tracking, replace_trial_states(record, "running", 1)).write_report() != page
    run = record_study(tracking, record)
    assert (run.experiment_id, len(tracking.client.search_runs([old_id])), run.write_report()) == (old_id, 2, page)
    assert run.list_ranked_keys() == list_trial_keys(record)
    assert [path.read_text() for path in page.parent.glob("earlier/*/*")] == ["the release's"]


@pytest.mark.parametrize(
    ("is_reference_pretrained", "expected_failed_rows"),
    [(True, {"True mobilenet_v2"}), (False, {"True mobilenet_v2", "True resnet50"})],
)
def test_trials_that_may_have_lacked_their_weights_are_not_ranked(
    tracking, is_reference_pretrained, expected_failed_rows
):
    random = np.random.default_rng(0)
    rows = [
        create_row(
            f"{pretrained} {backbone}", 70, random, 1, pretrained=pretrained, backbone=backbone, attention="none"
        )
        for pretrained in (is_reference_pretrained, not is_reference_pretrained)
        for backbone in ("resnet50", "mobilenet_v2")
    ]
    write_legacy_experiment(tracking, record := create_study(rows, design="optimize", scored="s"), "0.1.0")
    ranking = find_study().analysis.ranking
    assert {summary.row.name for summary in ranking if summary.status == "failed"} == expected_failed_rows
    assert "run the study again" in ranking[-1].trials[0].outcome.cause
    migrate_workspace(tracking.workspace)
    record_study(tracking, record)
    assert {summary.status for summary in find_study().analysis.ranking} == {"finished"}


@pytest.mark.parametrize("has_source_study", [False, True])
def test_a_scored_table_follows_the_recommendation_of_its_source_study(tracking, has_source_study):
    random = np.random.default_rng(0)
    rows = [create_row("base", 70, random, 3, spread=1), create_row("noise", 71, random, 3, spread=1)]
    selection = RowSelection(split="validation", dataset="crops", row="noise", scores={"base": 70, "noise": 70.3})
    if has_source_study:
        write_legacy_experiment(tracking, create_study(rows, scored="s"), "0.2.0")
    scored = create_study(rows, name="made_up on vans", dataset="vans", split="test", scored="t", selection=selection)
    write_legacy_experiment(tracking, scored, "0.2.0")
    study = find_study("made_up on vans")
    assert (study.record.dataset, study.record.scored_dataset, study.record.selection.study) == (
        "crops",
        "vans",
        "made_up",
    )
    assert study.analysis.winner.row.name == ("base" if has_source_study else "noise")
    assert ("selected the highest mean" in study.analysis.recommendation.reason) != has_source_study


def test_a_record_is_found_without_the_tags_that_point_to_it(tracking):
    experiment_id = write_legacy_experiment(tracking, record := create_grid_study(1, seeds=1, scored="s"), "0.2.0")
    for tag in ("mdfe.slot", "mdfe.holder", "mdfe.study", "mdfe.written"):
        tracking.client.delete_experiment_tag(experiment_id, tag)
    assert list_trial_keys(find_study().record) == list_trial_keys(record)


def test_a_damaged_database_stops_the_migration_with_advice(tracking):
    write_legacy_experiment(tracking, create_grid_study(1, seeds=1), "0.2.0")
    Path(shutil.copytree("runs", "damaged"), "mlflow.db").write_text("text" * 99)
    with pytest.raises(InputError, match=r"is damaged.*Move mlflow.db\* out"):
        migrate_workspace(Path("damaged"))
