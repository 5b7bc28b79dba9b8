"""The figures of an open search: its progress, where its trials paused, and the surrogate's predictions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from reports.analysis.config_summary import ConfigSummary
from reports.analysis.ranking import StudyAnalysis
from reports.rendering.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    CurveReader,
    LegendEntries,
    Plot,
    add_legend,
    create_figure,
    create_panels,
    set_log_x_scale,
    wrap_label,
)
from reports.rendering.summary_text import format_search_score_label
from reports.schema import SurrogatePrediction, TrialState, format_value

MAX_DRAWN_TRIALS = 200  # Those with the most epochs.
MAX_PLOTTED_PARAMETERS = 12
CONFIRMED_CAPTION = " A dotted line joins a confirmed row's search score to its confirmed mean, which alone is ranked."


def plot_search_progress_and_predictions(analysis: StudyAnalysis, get_curve: CurveReader) -> Iterator[Plot]:
    if analysis.study.design == "optimize" and analysis.search_scores:
        yield _plot_progress(analysis, get_curve)
    if predictions := _select_predictions_of_tried_values(analysis):
        yield _plot_surrogate_predictions(analysis, predictions)


def draw_confirmed_means(axes: Axes, analysis: StudyAnalysis, positions: Mapping[ConfigSummary, float]) -> None:
    """Mark the confirmed rows' means at their x `positions`, each joined to its score on the search seed."""
    for summary, search_score in analysis.search_scores if analysis.has_confirmation else ():
        if summary in analysis.compared_rows and summary in positions:
            x, mean = positions[summary], summary.compute_mean(analysis.study.objective) or 0
            axes.vlines(x, search_score, mean, color=GREEN, linestyles=":", linewidth=1)
            axes.add_line(_create_mean_marker(summary is analysis.winner, [x], [mean]))
    axes.autoscale_view()


def list_confirmed_legend_entries(analysis: StudyAnalysis) -> LegendEntries:
    if not analysis.has_confirmation:
        return []
    labels = {False: "confirmed mean"} | ({True: "confirmed mean, recommended"} if analysis.winner else {})
    return [(_create_mean_marker(is_recommended, [], []), label) for is_recommended, label in labels.items()]


def _create_mean_marker(is_recommended: bool, x: list[float], y: list[float]) -> Line2D:
    marker, size = ("*", 12) if is_recommended else ("D", 5)
    return Line2D(x, y, color=GREEN, marker=marker, markersize=size, linestyle="", zorder=3)


def _plot_progress(analysis: StudyAnalysis, get_curve: CurveReader) -> Plot:
    figure = create_figure(3.2)
    score_axes, curve_axes = figure.subplots(1, 2)
    _draw_final_scores(score_axes, analysis)
    drawn_count = _draw_trial_curves(curve_axes, analysis, get_curve)
    colours = {"finished on the search seed": BLUE, TrialState.PAUSED.display_name: GREY, "highest so far": ORANGE}
    entries: LegendEntries = [(Line2D([], [], color=colour), label) for label, colour in colours.items()]
    add_legend(figure, entries + list_confirmed_legend_entries(analysis), 3)
    caption = "Left, final scores against cumulative epochs." + CONFIRMED_CAPTION * analysis.has_confirmation
    caption += " Right, each trial's learning curve up to the epoch at which it paused or finished."
    caption += f" The {drawn_count} longest are drawn." * (drawn_count == MAX_DRAWN_TRIALS)
    return Plot("search", "Progress of the Bayesian optimisation", caption, figure)


def _draw_final_scores(axes: Axes, analysis: StudyAnalysis) -> None:
    study = analysis.study
    trials = [(row.name, trial) for row in study.rows for trial in row.trials if not trial.confirms]
    cumulative_epochs = np.cumsum([trial.own_epochs for _, trial in trials]).tolist()
    # Release 0.1 recorded no progress, and ran its trials sequentially.
    progress = study.progress or list(zip(cumulative_epochs, (name for name, _ in trials), strict=True))
    scores_by_name = {summary.row.name: score for summary, score in analysis.search_scores}
    epochs, scores = zip(*((x, scores_by_name[name]) for x, name in progress if name in scores_by_name), strict=True)
    running_max = np.maximum.accumulate(scores)
    axes.plot(epochs, scores, "o", color=BLUE, markersize=4)
    last_epoch = max(epochs[-1], cumulative_epochs[-1])
    axes.step([*epochs, last_epoch], [*running_max, running_max[-1]], where="post", color=ORANGE)
    axes.set(xlabel="cumulative epochs", ylabel=f"final {study.objective}")
    epochs_by_name = {name: x for x, name in progress}
    positions = {row: epochs_by_name[row.row.name] for row in analysis.compared_rows if row.row.name in epochs_by_name}
    draw_confirmed_means(axes, analysis, positions)


def _draw_trial_curves(axes: Axes, analysis: StudyAnalysis, get_curve: CurveReader) -> int:
    """Return the number of trials drawn."""
    trials = [trial for trial in analysis.trials if trial.outcome.epoch and not trial.confirms]
    trials = sorted(trials, key=lambda trial: trial.outcome.epoch)[-MAX_DRAWN_TRIALS:]
    for colour, is_finished in ((GREY, False), (BLUE, True)):
        keys = [trial.key for trial in trials if (trial.outcome.status is TrialState.FINISHED) == is_finished]
        lines = [list(points.items()) for key in keys if (points := get_curve(key, analysis.study.objective))]
        axes.add_collection(LineCollection(lines, color=colour, linewidth=0.8, alpha=0.7))
        axes.plot([line[-1][0] for line in lines], [line[-1][1] for line in lines], ".", color=colour)
    axes.set(xlabel="epoch", ylabel=format_search_score_label(analysis))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return len(trials)


def _select_predictions_of_tried_values(analysis: StudyAnalysis) -> dict[str, list[SurrogatePrediction]]:
    """Drop untried choices and keys that no trial had: the prediction there is only the surrogate's prior."""
    return {
        key: supported_points
        for key, points in analysis.study.expected.items()
        if key in analysis.tried_levels
        and (
            supported_points := [
                x for x in points if format_value(x.value) not in analysis.untried_choices.get(key, ())
            ]
        )
    }


def _plot_surrogate_predictions(analysis: StudyAnalysis, predictions: dict[str, list[SurrogatePrediction]]) -> Plot:
    study = analysis.study
    score_ranges = {key: np.ptp([point.middle for point in points]) for key, points in predictions.items()}
    keys = sorted(score_ranges, key=lambda key: -score_ranges[key])[:MAX_PLOTTED_PARAMETERS]
    column_count = 2 if len(keys) == 4 else min(len(keys), 4 if len(keys) > 6 else 3)
    figure, panels = create_panels(len(keys), column_count, 2, study.objective)
    for axes, key in zip(panels, keys, strict=True):
        _draw_predictions(axes, analysis, key, predictions[key])
    entries = [(Line2D([], [], color=BLUE), "prediction"), (Patch(color=BLUE, alpha=0.2), "90% credible interval")]
    add_legend(figure, entries, 2)
    caption = (
        "The final score that the surrogate predicts, with the other keys at the best recipe's values. It is an "
        "estimate, not a verdict. The effects of keys that were mostly varied together are confounded."
    )
    return Plot("expected", "Surrogate prediction", caption, figure)


def _draw_predictions(axes: Axes, analysis: StudyAnalysis, key: str, points: list[SurrogatePrediction]) -> None:
    middle, low, high = np.array([(point.middle, point.low, point.high) for point in points]).T
    values = [point.value for point in points]
    axes.set_xlabel(key)
    if (axis := analysis.study.axes.get(key)) and axis.continuous:
        axes.fill_between(values, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(values, middle, color=BLUE)
        if axis.log:
            set_log_x_scale(axes)
        ticks = [values[0], values[len(values) // 2], values[-1]]
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    else:
        untried_values = analysis.untried_choices.get(key, [])
        predicted_values = [format_value(point.value) for point in analysis.study.expected[key]]
        labels = list(dict.fromkeys(predicted_values + untried_values))
        positions = [labels.index(format_value(value)) for value in values]
        axes.bar(positions, high - low, 0.4, low, color=BLUE, alpha=0.2)
        axes.plot(positions, middle, "o", color=BLUE, markersize=4)
        for value in untried_values:
            style: dict[str, Any] = {"rotation": 90, "ha": "center", "va": "center", "color": GREY}
            axes.text(labels.index(value), 0.5, "never tried", transform=axes.get_xaxis_transform(), **style)
        axes.set_xticks(range(len(labels)), [wrap_label(label, 10) for label in labels])
        axes.set_xlim(-0.5, len(labels) - 0.5)
        axes.use_sticky_edges = False
