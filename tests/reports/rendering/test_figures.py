"""The plotted data, read from the axes of the figures."""

from dataclasses import replace

import numpy as np
import pytest

from reports.analysis.ranking import analyze_study
from reports.rendering.figures import generate_plots
from reports.rendering.summary_text import list_result_caveats
from reports.schema import ParameterRange, SurrogatePrediction
from tests.support.commands import write_file
from tests.support.driver import plan_run
from tests.support.study_records import (
    create_confirmed_search,
    create_row,
    create_study,
    create_two_objective_search,
    create_unequal_seeds_study,
    replace_flops,
)


def find_plot(analysis, name):
    return next(plot for plot in generate_plots(analysis, lambda key, metric: {1: 1.0}) if plot.name == name)


def list_plotted_points_with_marker(axes, marker):
    return [tuple(point) for line in axes.lines if line.get_marker() == marker for point in line.get_xydata().tolist()]


@pytest.mark.parametrize(
    ("vary", "expected_ticks"),
    [
        ("attention: [nla, Gate, none]", {"nla", "Gate", "none"}),
        ("attention: [nla, Gate], r: [4, 16], attention.ratio: [2, 8]", {"nla", "Gate"}),
        ("identity_loss: [softmax, circle, arcface]", {"softmax", "circle", "arcface"}),
    ],
)
def test_component_with_its_own_file_or_options_has_a_point_at_its_tick(vary, expected_ticks):
    write_file(
        "parts.py", "from torch import nn\nclass Gate(nn.Identity):\n    def __init__(self, channels, *, ratio=4): ..."
    )
    space = write_file("space.yaml", f"parts: parts.py\nbase: {{epochs: 1}}\nvary: {{{vary}}}")
    analysis = analyze_study(plan_run(space, curve=lambda recipe, epoch: 50).run_jobs().study.create_record())
    (axes,) = [axes for axes in find_plot(analysis, "effects").figure.axes if axes.get_xlabel() == vary.split(":")[0]]
    assert {tick.get_text() for tick in axes.get_xticklabels()} == expected_ticks
    assert {x for x, _ in list_plotted_points_with_marker(axes, "o")} == set(axes.get_xticks())


def test_value_outside_all_sweeps_has_no_tick():
    random = np.random.default_rng(0)
    rows = [create_row(f"{r}", 70, random, r=r, lr=lr) for r, lr in ((2, 1e-3), (4, 1e-3), (8, 1e-4))]
    (axes,) = find_plot(analyze_study(create_study(rows, design="rows")), "effects").figure.axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["2", "4"]


def test_pareto_front_uses_flops_and_ignores_latency():
    random, rows = np.random.default_rng(0), []
    for name, mean, flops, seconds in (("plain", 70, 1e9, 0.9), ("blocks", 72, 2e9, 0.1), ("dominated", 71, 3e9, 0.01)):
        row = replace_flops(create_row(name, mean, random), flops)
        trials = [replace(trial, outcome=replace(trial.outcome, image_seconds=seconds)) for trial in row.trials]
        rows.append(replace(row, trials=trials))
    (axes,) = find_plot(analyze_study(create_study(rows)), "cost").figure.axes
    assert (axes.get_xlabel(), list(axes.lines[1].get_xdata())) == ("GFLOPs per image", [1, 2])


def test_front_and_forest_plot_use_shared_seeds():
    analysis = analyze_study(create_unequal_seeds_study())
    (axes,) = find_plot(analysis, "cost").figure.axes
    assert [score for _, score in list_plotted_points_with_marker(axes, "o")] == pytest.approx([0, -1, 0], abs=0.01)
    assert "shared seeds" in axes.get_ylabel()
    assert "shared seeds" in find_plot(analysis, "differences").figure.axes[0].get_xlabel()


@pytest.mark.parametrize("name", ["effects", "search"])
def test_recommendation_is_plotted_at_its_confirmed_mean(name):
    analysis = analyze_study(create_confirmed_search())
    assert min(analysis.search_scores, key=lambda entry: entry[1])[0] is analysis.winner
    figure = find_plot(analysis, name).figure
    ((_, recommended_score),), ((_, finalist_score),) = (
        list_plotted_points_with_marker(figure.axes[0], marker) for marker in "*D"
    )
    assert finalist_score < recommended_score == analysis.winner.compute_mean("mAP")
    legend = " ".join(text.get_text() for text in figure.legends[0].get_texts())
    assert "search seed" in legend
    assert "recommended" in legend


def test_learning_curves_of_a_confirmed_search_use_confirmation_seeds():
    legend = find_plot(analyze_study(create_confirmed_search()), "curves").figure.legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["finalist", "reference"]


@pytest.mark.parametrize("choices", [{"optimizer": ["sgd", "adam"]}, {}], ids=["0.3.0", "0.2.0"])
def test_untried_choice_is_marked_and_has_no_prediction(choices):
    random = np.random.default_rng(0)
    rows = [create_row(str(lr), 70, random, 1, lr=lr, optimizer="adam") for lr in (1e-4, 1e-3)]
    expected = {
        "optimizer": [SurrogatePrediction("sgd", 35, 30, 40), SurrogatePrediction("adam", 70, 69, 71)],
        "beta (optimizer=sgd)": [SurrogatePrediction(value, 35, 30, 40) for value in (0.1, 0.9)],
    }
    axes = {"beta (optimizer=sgd)": ParameterRange(low=0.1, high=0.9, continuous=True)}
    analysis = analyze_study(create_study(rows, design="optimize", expected=expected, choices=choices, axes=axes))
    (panel,) = find_plot(analysis, "expected").figure.axes
    assert (list_plotted_points_with_marker(panel, "o"), len(panel.patches)) == ([(1, 70)], 1)
    assert [(text.get_position()[0], text.get_text()) for text in panel.texts] == [(0, "never tried")]
    assert "Never tried, so the study has no evidence on them: optimizer: sgd." in list_result_caveats(analysis)


def test_two_objective_front_is_plotted_on_the_search_seed_with_its_protocol():
    figure = find_plot(analyze_study(create_two_objective_search()), "cost").figure
    (axes,) = figure.axes
    assert (axes.get_ylabel(), list(axes.lines[1].get_xdata())) == ("mAP (search seed)", [1, 2, 8])
    assert figure.get_suptitle() == "validation split, image-to-image"
