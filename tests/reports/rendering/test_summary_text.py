"""Sentences, tables and captions agree with the numbers beside them."""

import csv
import re
from dataclasses import replace

import numpy as np
import pytest

from reports.analysis.ranking import analyze_study
from reports.rendering import summary_text, tables
from reports.rendering.terminal import print_summary
from reports.schema import FinalTraining, parse_table_options
from tests.support.study_records import (
    create_confirmed_search,
    create_nla_study,
    create_row,
    create_study,
    create_unequal_seeds_study,
    replace_outcomes,
)


@pytest.mark.parametrize("gain", [-5, -0.5, 0.5, 5])
def test_headline_interval_equals_the_table_interval(gain):
    random = np.random.default_rng(0)
    analysis = analyze_study(create_study([create_row("base", 70, random), create_row("b", 70 + gain, random)]))
    table_cell = tables.build_results_table(analysis, ["difference"]).rows[1][1]
    assert re.findall(r"[+-]\d+\.\d\d", summary_text.format_headline(analysis)) == re.findall(
        r"[+-]\d+\.\d\d", table_cell
    )


def test_unequal_seeds_label_every_difference_as_shared(capsys):
    analysis = analyze_study(create_unequal_seeds_study())
    reference, other = analysis.table_rows
    assert other.compute_mean("mAP") > reference.compute_mean("mAP")
    assert other.difference.mean < 0
    print_summary(analysis)
    assert re.search(r"Seeds +Δ mAP \(shared seeds\)", capsys.readouterr().out)
    assert "Δ mAP (shared seeds)" in tables.build_latex_results_table(analysis).header
    assert "over the shared seeds" in summary_text.format_headline(analysis)
    assert "scores highest" not in summary_text.format_headline(analysis)
    assert "Δ mAP" in tables.build_latex_results_table(analyze_study(create_nla_study(lambda placement, r: 1))).header


@pytest.mark.parametrize("split", ["validation", "test"])
def test_custom_caption_keeps_the_split(split):
    analysis = analyze_study(
        create_nla_study(lambda placement, r: 1, split=split, table=parse_table_options("", "Our blocks", ""))
    )
    for table in (tables.build_latex_results_table(analysis), tables.build_effects_table(analysis)):
        assert table.caption.startswith(f"Our blocks. Scores are on the {split} split of crops, image-to-image.")


def test_open_search_has_separate_columns_for_search_and_confirmation_seeds():
    analysis = analyze_study(create_confirmed_search())
    table = tables.build_results_table(analysis, ["mAP"])
    assert table.header == ["Configuration", "mAP (search seed)", "mAP"]
    assert all(search_score for _, search_score, _ in table.rows)
    means = {name: float(score.split()[0]) for name, _, score in table.rows if score}
    assert means.keys() == {"reference", "finalist"}
    assert [(table.rows[index][0], column) for index, column in table.bold_cells] == [(max(means, key=means.get), 2)]
    assert "over 3 confirmation seeds" in table.caption
    lines = csv.DictReader(tables.render_results_csv(analysis).splitlines())
    assert {line["configuration"] for line in lines if line["confirming_seeds"] == "True"} == means.keys()


def test_latency_is_shown_only_on_request():
    analysis = analyze_study(create_nla_study(lambda placement, r: 1))
    assert "ms/image" not in tables.build_results_table(analysis).header
    assert "shared the device" in tables.build_results_table(analysis, ["time"]).caption


def test_mean_without_a_diverged_seed_is_in_parentheses():
    random = np.random.default_rng(0)
    rows = [
        create_row("base", 70, random),
        create_row("b", 72, random),
        create_row("unstable", 90, random, status="diverged"),
    ]
    table = tables.build_results_table(analyze_study(replace(create_study(rows), design="rows")), ["mAP"])
    assert [score.startswith("(") for _, score in table.rows] == [False, False, True]
    assert table.bold_cells == {(1, 1)}
    assert "in parentheses" in table.caption


def test_note_names_the_rows_that_training_made_worse():
    random = np.random.default_rng(0)
    rows = [
        replace_outcomes(create_row(name, mean, random), initial_scores={"mAP": 50})
        for name, mean in (("improved", 70), ("degraded", 30))
    ]
    analysis = analyze_study(create_study([*rows, create_row("not scored initially", 20, random)]))
    (note,) = summary_text.list_result_caveats(analysis)
    final_mean = analysis.table_rows[1].compute_mean("mAP")
    assert f"worse than its initial weights in “degraded” (from 50.00 to {final_mean:.2f} mAP)." in note
    assert summary_text.list_result_caveats(analyze_study(create_study(rows[:1]))) == []


def test_terminal_labels_the_protocol_and_shows_final_test_scores(capsys):
    training = FinalTraining(row="base", dataset="crops", seed=7, scores={"mAP": 81.234}, edits="lr: 1 to 2")
    study = create_study([create_row("base", 70, np.random.default_rng(0))], final_trainings=[training])
    print_summary(analyze_study(study))
    output = capsys.readouterr().out
    assert "made_up (crops), validation split, image-to-image" in output
    assert "“base”, edited (lr: 1 to 2), seed 7: 81.23 mAP on the test split of crops, image-to-image" in output
