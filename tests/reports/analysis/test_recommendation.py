"""The rule that selects the recommended row."""

import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from reports.analysis.ranking import analyze_study
from reports.rendering import json_output, summary_text
from reports.rendering.advice import format_advice
from reports.rendering.recipe_export import build_exported_recipe, explain_exported_row_selection
from reports.schema import RowSelection
from tests.support.study_records import (
    compute_expected_recommendation,
    create_row,
    create_row_with_worse_late_seeds,
    create_study,
    generate_study,
    replace_flops,
)


def test_recommendation_matches_an_independent_rule_on_random_studies():
    rule_counts = Counter()
    for seed in range(300):
        analysis = analyze_study(study := generate_study(seed))
        verdicts = {entry["row"]: entry["verdict"] for entry in json_output.build_comparisons_json(analysis)}
        rule, expected = compute_expected_recommendation(study, verdicts)
        assert json_output.build_recommendation_json(analysis)["row"] == expected, seed
        rule_counts[rule] += 1
    assert len(rule_counts) == 5
    assert min(rule_counts.values()) >= 20


def test_insignificant_leader_is_not_exported_but_its_option_is_printed():
    random = np.random.default_rng(0)
    analysis = analyze_study(
        create_study([create_row("base", 70, random, spread=1), create_row("it's noise", 71, random, spread=1)])
    )
    assert (analysis.best.row.name, analysis.best.difference.verdict) == ("it's noise", "equal")
    provenance = build_exported_recipe(analysis, "experiment")["provenance"]
    assert (provenance["row"], provenance["winner"]) == ("base", True)
    assert not build_exported_recipe(analysis, "experiment", "it's noise")["provenance"]["winner"]
    reason_line, option_line = explain_exported_row_selection(analysis, "base").splitlines()
    assert provenance["reason"] in reason_line
    assert format_advice(analysis).startswith(f"Keep the reference. {provenance['reason']}")
    assert shlex.split(option_line)[-2:] == ["--row", "it's noise"]
    assert "--row" not in explain_exported_row_selection(analysis, "it's noise")


@pytest.mark.parametrize(("flops", "expected"), [(800, "small"), (801, "base"), (0, "base")])
def test_equal_row_must_save_20_percent_of_flops(flops, expected):
    random = np.random.default_rng(0)
    rows = [
        replace_flops(create_row(name, 70, random, spread=0.01), cost)
        for name, cost in (("base", 1000), ("small", flops))
    ]
    analysis = analyze_study(create_study(rows))
    assert (analysis.table_rows[1].difference.verdict, analysis.winner.row.name) == ("equal", expected)


@pytest.mark.parametrize(
    ("seed_count", "status", "expected"),
    [(2, "finished", "too few seeds"), (3, "diverged", "reference did not finish")],
)
def test_without_intervals_the_highest_mean_is_recommended_with_the_cause(seed_count, status, expected):
    random = np.random.default_rng(0)
    rows = [
        create_row("base", 70, random, seed_count, status),
        create_row("b", 72, random, seed_count),
        create_row("c", 71, random, seed_count),
    ]
    analysis = analyze_study(create_study(rows))
    assert format_advice(analysis).startswith("Use “b”.")
    assert expected in analysis.recommendation.reason


def test_highest_mean_is_not_recommended_if_worse_on_shared_seeds():
    rows = [create_row_with_worse_late_seeds(*values) for values in (("base", 75, 6), ("stopped", 77, 3), ("b", 80, 6))]
    analysis = analyze_study(create_study(rows))
    assert [summary.row.name for summary in analysis.list_rows_with_verdict("better")] == ["b", "stopped"]
    assert (analysis.winner.row.name, analysis.find_row_with_highest_mean(analysis.compared_rows).row.name) == (
        "b",
        "stopped",
    )
    assert summary_text.format_headline(analysis).startswith("“b” is best")
    assert "not beaten on shared seeds" in analysis.recommendation.reason


def test_test_split_scores_do_not_change_the_recommendation():
    random = np.random.default_rng(0)
    selection = RowSelection(split="validation", dataset="crops", row="base", scores={}, reason="The reason.")
    analysis = analyze_study(
        create_study([create_row("base", 70, random), create_row("b", 80, random)], split="test", selection=selection)
    )
    assert analysis.winner is analysis.reference
    assert analysis.recommendation.reason.endswith("validation split of crops. The reason.")
    assert "--row" not in explain_exported_row_selection(analysis, "base")


def test_row_that_breaks_a_constraint_is_never_recommended():
    changed_count = 0
    for seed in range(100):
        study, limit = generate_study(seed), (500, 800, 1000)[seed % 3]
        analysis = analyze_study(replace(study, constraints={"flops": limit}))
        assert analysis.winner is None or analysis.winner.get_cost("flops") <= limit, seed
        unconstrained_winner = analyze_study(study).winner
        if unconstrained_winner and unconstrained_winner.get_cost("flops") > limit:
            changed_count += 1
            assert (analysis.winner is None) == (not analysis.feasible_rows), seed
            assert f"at most {limit:,} FLOPs" in format_advice(analysis), seed
            assert any(note.startswith("Not recommended") for note in summary_text.list_result_caveats(analysis)), seed
        elif unconstrained_winner:
            assert analysis.winner.row.name == unconstrained_winner.row.name, seed
    assert changed_count >= 20
