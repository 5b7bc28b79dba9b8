"""The ranking, factor effects, headline and seed allocation that follow from a study record."""

import itertools
import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from reports.analysis.ranking import analyze_study
from reports.rendering import json_output, summary_text
from reports.rendering.advice import format_advice
from reports.schema import ParameterRange, StudyRecord, TrialState
from tests.support.study_records import (
    create_conditional_study,
    create_nla_study,
    create_row,
    create_study,
    create_two_objective_search,
)


@pytest.fixture
def random():
    return np.random.default_rng(1)


def truncate_seeds(row, count):
    return replace(row, trials=row.trials[:count])


@pytest.mark.parametrize(
    ("gain", "seeds", "spread", "tolerance", "expected_headline", "expected_advice"),
    [
        (5, 3, 0.3, 1, "“b” is best with", "Use “b”."),
        (-5, 3, 0.3, 1, "The reference, “a”, is best", "Keep the reference."),
        (3, 3, 2.5, 1, "No row is significantly better than the reference", "`--seeds auto`"),
        (0, 3, 0.01, 1, "Every row equals the reference, to within 1 mAP", "Keep the reference."),
        (0, 3, 0.01, 0.1, "No row is significantly better", "the 100 identities scored are the limit"),
        (5, 2, 0.3, 1, "a verdict needs 3 seeds and this study has 2", "For a verdict"),
    ],
)
def test_headline_and_advice_state_the_uncertainty(gain, seeds, spread, tolerance, expected_headline, expected_advice):
    random = np.random.default_rng(3)
    rows = [create_row("a", 70, random, seeds, spread=spread), create_row("b", 70 + gain, random, seeds, spread=spread)]
    analysis = analyze_study(create_study(rows, tolerance=tolerance))
    assert expected_headline in summary_text.format_headline(analysis)
    assert expected_advice in format_advice(analysis)


@pytest.mark.parametrize(
    ("changes", "training_identity_count", "expected_advice"),
    [
        ({}, 567, "set `validation_fraction: 0.3` in the space"),
        ({}, 400, "set `validation_fraction: 0.4` in the space"),
        ({"validation_fraction": 0.4}, 150, "set `validation_fraction: 0.5` in the space"),
        ({"validation_fraction": 0.5}, 100, "would leave too few identities to train on"),
        ({"split": "test"}, 567, "The test split is fixed"),
    ],
)
def test_advice_to_score_more_identities_gives_a_larger_fraction(changes, training_identity_count, expected_advice):
    random = np.random.default_rng(3)
    rows = [create_row(name, 70, random, spread=0.01) for name in "ab"]
    study = create_study(rows, tolerance=0.1, **changes)
    study = replace(study, counts=study.counts | {"identities": training_identity_count})
    assert expected_advice in format_advice(analyze_study(study))


@pytest.mark.parametrize("status", [TrialState.DIVERGED, TrialState.FAILED, TrialState.PAUSED, TrialState.PLANNED])
def test_row_with_an_unfinished_seed_is_not_ranked_first(random, status):
    analysis = analyze_study(create_study([create_row("a", 70, random), create_row("b", 90, random, status=status)]))
    assert analysis.best.row.name == "a"
    assert summary_text.format_verdict(analysis, analysis.ranking[1]) == f"1 of 3 {status.name.lower()}"
    assert (
        (analysis.winner is None)
        == (status is TrialState.FAILED)
        == ("no recommendation" in summary_text.format_headline(analysis))
    )


def test_unfinished_reference_gives_a_ranking_without_verdicts(random):
    analysis = analyze_study(
        create_study(
            [
                create_row("a", 70, random, status=TrialState.DIVERGED),
                create_row("b", 60, random),
                create_row("c", 65, random),
            ]
        )
    )
    assert [summary.row.name for summary in analysis.best_candidates] == ["c"]
    assert json_output.build_comparisons_json(analysis) == []
    assert "the reference did not finish" in summary_text.format_headline(analysis)


@pytest.mark.parametrize("confirms", [False, True])
def test_open_search_without_comparisons_has_no_best_row(random, confirms):
    rows = [
        create_row("reference", 70, random, confirms=confirms),
        *[create_row("unconfirmed", 75, random, 1)] * confirms,
    ]
    analysis = analyze_study(create_study(rows, design="optimize"))
    assert analysis.best is None
    assert "No row was compared with the reference" in summary_text.format_headline(analysis)


def test_ranking_uses_shared_seeds(random):
    high_row, low_row = create_row("a", 75, random, 6, spread=0.01), create_row("a", 60, random, 6, spread=0.01)
    reference = replace(high_row, trials=high_row.trials[:3] + low_row.trials[3:])
    analysis = analyze_study(create_study([reference, create_row("b", 73, random, spread=0.01)]))
    assert analysis.best is analysis.reference
    assert analysis.ranking[1].difference.mean == pytest.approx(-2, abs=0.4)


def test_boundary_optimum_requires_significance(random):
    rows = [
        create_row("low", 60, random, r=2),
        create_row("near", 70, random, r=4),
        create_row("top", 70.3, random, r=8),
    ]
    axes = {"r": ParameterRange(low=2, high=8)}
    analysis = analyze_study(create_study(rows, axes=axes))
    assert analysis.best.row.name == "top"
    assert summary_text.list_result_caveats(analysis) == ["May be the best: “top” and “near”."]
    assert "bound" not in format_advice(analysis)
    assert "The best r is at the upper bound" in format_advice(
        analyze_study(create_study([rows[0], rows[2]], axes=axes))
    )
    assert (
        analyze_study(
            create_study([truncate_seeds(rows[0], 1), truncate_seeds(rows[2], 1)], axes=axes)
        ).find_boundary_optima()
        == []
    )


def test_main_effects_of_the_nla_grid():
    analysis = analyze_study(create_nla_study(lambda placement, r: 3 + 2 * (placement == "five")))
    actual = {
        (entry["key"], entry["value"], entry["against"]): entry for entry in json_output.build_effects_json(analysis)
    }
    assert {case: entry["verdict"] for case, entry in actual.items()} == {
        ("attention", "nla", "none"): "better",
        ("placement", "one", "three"): "equal",
        ("placement", "five", "three"): "better",
        ("r", 4, 8): "equal",
        ("r", 16, 8): "equal",
    }
    means = {summary.row.name: summary.compute_mean("mAP") for summary in analysis.ranking}
    expected_mean = np.mean([means[f"placement=five, r={r}"] - means[f"placement=three, r={r}"] for r in (4, 8, 16)])
    assert actual["placement", "five", "three"]["difference"] == pytest.approx(expected_mean, abs=1e-3)
    conclusions = [line.split(":")[0] for line in summary_text.list_factor_findings(analysis)]
    assert conclusions == ["attention has an effect", "placement has an effect", "r makes no difference"]


def test_interactions_are_reported():
    analysis = analyze_study(create_nla_study(lambda placement, r: 5 * (placement == "five" and r == 4)))
    assert {factor.key: factor.interacts_with for factor in analysis.factors} == {
        "attention": [],
        "placement": ["r"],
        "r": ["placement"],
    }
    assert "r interacts with placement" in summary_text.list_factor_findings(analysis)[-1]


def test_diverged_row_is_excluded_from_effects_with_its_pair(random):
    study = create_nla_study(lambda placement, r: 9 * (placement == "five"))
    study.rows[-1] = replace(study.rows[-1], trials=create_row("", 0, random, status=TrialState.DIVERGED).trials)
    (r,) = [factor for factor in analyze_study(study).factors if factor.key == "r"]
    assert [(effect.value, effect.pair_count, effect.difference.is_significant) for effect in r.effects] == [
        (4, 3, False),
        (16, 2, False),
    ]


def test_off_grid_reference_is_not_the_baseline(random):
    cells = [(3.5e-4, 8), *itertools.product((1e-4, 1e-3), (4, 8))]
    analysis = analyze_study(create_study([create_row(f"{lr}, {r}", 70, random, lr=lr, r=r) for lr, r in cells]))
    actual = {
        factor.key: (factor.baseline, [(e.value, e.pair_count) for e in factor.effects]) for factor in analysis.factors
    }
    assert actual == {"lr": (1e-4, [(3.5e-4, 1), (1e-3, 2)]), "r": (8, [(4, 2)])}


def test_record_without_optional_fields_gives_the_same_analysis():
    study = create_nla_study(lambda placement, r: r / 4)
    document = json.loads(json.dumps(asdict(study)))
    for field in ("tolerance", "most_seeds", "table"):
        del document[field]
    for row in document["rows"]:
        del row["place"]
    legacy_analysis = analyze_study(TypeAdapter(StudyRecord).validate_python(document))
    assert json_output.build_effects_json(legacy_analysis) == json_output.build_effects_json(analyze_study(study)) != []


def test_json_has_null_intervals_with_too_few_seeds():
    analysis = analyze_study(create_nla_study(lambda placement, r: 3, seeds=2))
    entries = json.loads(
        json.dumps(
            json_output.build_comparisons_json(analysis) + json_output.build_effects_json(analysis), allow_nan=False
        )
    )
    assert [(entry["low"], entry["high"], entry["verdict"]) for entry in entries] == [(None, None, None)] * 14
    assert entries[0]["difference"] == pytest.approx(3, abs=1)


def simulate_adaptive_seeds(rows, **changes):
    """Return the final study of `seeds: auto` and its seed counts. `rows` have every seed that it can request."""
    seeds = {row.name: 3 for row in rows}
    while True:
        study = create_study([truncate_seeds(row, seeds[row.name]) for row in rows], most_seeds=10, **changes)
        if not (selected_names := analyze_study(study).list_rows_for_next_seed(10)):
            return study, seeds
        settled_names = {
            summary.row.name for summary in analyze_study(study).list_rows_with_verdict("better", "worse", "equal")
        }
        assert not settled_names.intersection(selected_names)
        seeds |= {name: seeds[name] + 1 for name in selected_names}


@pytest.mark.parametrize("design", ["rows", "optimize"])
def test_seeds_are_added_only_to_the_reference_and_unsettled_rows(random, design):
    gains = {"reference": 0, "plain": 12, "close": 2.2}
    rows = [
        create_row(name, 70 + gain, random, 10, confirms=design == "optimize", spread=1) for name, gain in gains.items()
    ]
    final_study, seeds = simulate_adaptive_seeds(rows, design=design)
    assert seeds["reference"] == seeds["close"] > seeds["plain"] == 3
    assert [summary.row.name for summary in analyze_study(final_study).list_rows_with_verdict("better")] == [
        "plain",
        "close",
    ]
    truncated_study = replace(final_study, rows=[truncate_seeds(row, 3) for row in final_study.rows])
    assert "The budget ended" in format_advice(analyze_study(truncated_study))
    assert analyze_study(truncated_study).list_rows_for_next_seed(None) == []


def test_no_seed_is_added_if_identities_limit_the_precision(random):
    final_study, seeds = simulate_adaptive_seeds(
        [create_row(name, 70, random, 10, spread=0.01) for name in "ab"], tolerance=0.1
    )
    assert seeds == {"a": 3, "b": 3}
    assert analyze_study(final_study).list_rows_with_verdict("unsettled")


@pytest.mark.parametrize("seed", range(8))
def test_adaptive_seeds_stop_at_max_seeds_and_the_reference_has_the_most(seed):
    random = np.random.default_rng(seed)
    _, seeds = simulate_adaptive_seeds(
        create_nla_study(lambda placement, r: random.normal(), seeds=11, spread=random.uniform(0.2, 1.5)).rows
    )
    assert 10 >= seeds["attention=none"] == max(seeds.values())


def test_sweeps_group_rows_that_differ_in_one_key(random):
    full = {"attention": "nla", "erasing": 0.5}
    rows = [
        create_row("reference", 70, random, **full),
        create_row("without attention", 70, random, **full | {"attention": "none"}),
        create_row("without erasing", 90, random, **full | {"erasing": 0}),
    ]
    (group,) = analyze_study(create_study(rows)).list_single_key_score_sweeps("attention")
    assert dict(group) == pytest.approx({"nla": 70, "none": 70}, abs=1)


def test_published_scores_require_the_veri776_test_split(random):
    rows = [replace(create_row("a", 70, random), published={"mAP": 80.33})]
    metrics_by_case = {
        (layout, split): analyze_study(create_study(rows, layout=layout, split=split)).published_metrics
        for layout, split in itertools.product(("veri776", "demo"), ("test", "validation"))
    }
    assert {case: metrics for case, metrics in metrics_by_case.items() if metrics} == {("veri776", "test"): ["mAP"]}


def test_bundles_and_conditional_keys_have_their_own_effects():
    study = create_conditional_study()
    analysis = analyze_study(replace(study, reference="size=large, optimizer=adam, lr=0.001"))
    effects = json_output.build_effects_json(analysis)
    actual = {(entry["key"], entry["value"], entry["against"]): entry["difference"] for entry in effects}
    expected = {
        ("size", "small", "large"): -3,
        ("optimizer", "sgd", "adam"): 6,
        ("lr (optimizer=adam)", 1e-4, 1e-3): -2,
        ("lr (optimizer=sgd)", 1e-2, 1e-3): 6,
    }
    assert actual == pytest.approx(expected, abs=0.4)
    assert [sorted(dict(group)) for group in analysis.list_single_key_score_sweeps("size")] == [["large", "small"]] * 4
    assert [sorted(dict(group)) for group in analysis.list_single_key_score_sweeps("lr (optimizer=sgd)")] == [
        [1e-3, 1e-2]
    ] * 2


def test_two_objective_front_includes_unconfirmed_rows():
    study = create_two_objective_search()
    front = json_output.build_pareto_front_json(analyze_study(study))
    assert [(entry["row"], entry["flops"]) for entry in front] == [("small", 1e9), ("medium", 2e9), ("large", 8e9)]
    constrained_front = analyze_study(replace(study, constraints={"flops": 5e9})).pareto_front
    assert [summary.row.name for summary in constrained_front] == ["small", "medium"]
    assert json_output.build_pareto_front_json(analyze_study(replace(study, cost_objective=None))) == []


def test_reference_without_a_bundle_choice_is_not_paired_with_rows_that_have_one(random):
    study = create_conditional_study()
    reference = replace(create_row("reference", 40, random, optimizer="adam", lr=3e-4), conditions={"lr": "optimizer"})
    analysis = analyze_study(replace(study, rows=[reference, *study.rows], reference="reference"))
    actual = {entry["key"]: entry["difference"] for entry in json_output.build_effects_json(analysis)}
    expected = {"size": 3, "optimizer": 6, "lr (optimizer=adam)": 2, "lr (optimizer=sgd)": 6}
    assert actual == pytest.approx(expected, abs=0.4)
