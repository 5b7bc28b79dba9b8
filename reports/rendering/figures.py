"""The report's figures. Each `plot_*` function yields a figure only if the study has the data for it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reports.analysis.confidence_intervals import Difference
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
    count_label_lines,
    create_figure,
    create_panels,
    set_log_x_scale,
    wrap_label,
)
from reports.rendering.search_figures import (
    CONFIRMED_CAPTION,
    draw_confirmed_means,
    list_confirmed_legend_entries,
    plot_search_progress_and_predictions,
)
from reports.rendering.summary_text import describe_protocol, format_difference_label, format_search_score_label
from reports.schema import StudyRecord, TrialState, format_value

MAX_FOREST_ROWS = 25
MAX_ANNOTATED_ROWS = 8
MAX_PLOTTED_KEYS = 9
MAX_HEAT_MAP_LEVELS = 20
CURVE_COLOURS = (BLUE, ORANGE, GREEN, "#a858a0", "#b89400")
# Markers differ as well as colours, for greyscale print.
_VERDICT_STYLES = {
    "better": (BLUE, "^"),
    "worse": (ORANGE, "v"),
    "equal": (GREEN, "s"),
    "unsettled": (GREY, "o"),
    "no verdict": (GREY, "x"),
}
_COST_AXES = {"flops": (1e9, "GFLOPs per image"), "parameters": (1e6, "parameters (millions)")}  # (Unit, label).

LabelledDifferences = list[tuple[str, Difference]]


def generate_plots(analysis: StudyAnalysis, get_curve: CurveReader) -> Iterator[Plot]:
    for plot in itertools.chain(
        plot_row_differences(analysis),
        _plot_factor_effects(analysis),
        _plot_scores_by_parameter(analysis),
        _plot_heat_map(analysis),
        _plot_pareto_front(analysis),
        plot_search_progress_and_predictions(analysis, get_curve),
        _plot_learning_curves(analysis, get_curve),
    ):
        yield add_protocol_title(plot, analysis.study)


def add_protocol_title(plot: Plot, study: StudyRecord) -> Plot:
    """Name the split and the protocol in the figure itself, which is also used without the page."""
    label = "demo data, " * study.is_demo + describe_protocol(study)
    plot.figure.suptitle(label, x=0.995, ha="right", color=GREY, fontsize=8)
    return plot


def plot_row_differences(analysis: StudyAnalysis) -> Iterator[Plot]:
    ranked_rows = [summary for summary in analysis.ranking if summary.difference]
    top_rows = set(ranked_rows[:MAX_FOREST_ROWS])
    if entries := [(row.title, row.difference) for row in analysis.table_rows if row in top_rows and row.difference]:
        figure = _draw_forest_plot(analysis, entries, f"{format_difference_label(analysis)} against the reference")
        caption = _format_forest_caption(entries, len(ranked_rows), "best")
        yield Plot("differences", "Differences from the reference", caption, figure)


def _plot_factor_effects(analysis: StudyAnalysis) -> Iterator[Plot]:
    effects = [
        (f"{factor.key}: {format_value(effect.value)} against {format_value(factor.baseline)}", effect.difference)
        for factor in analysis.factors
        if factor.is_averaged
        for effect in factor.effects
    ]
    if entries := effects[:MAX_FOREST_ROWS]:
        x_label = f"{format_difference_label(analysis)}, averaged over the other factors"
        caption = _format_forest_caption(entries, len(effects), "first")
        yield Plot("factors", "Main effects", caption, _draw_forest_plot(analysis, entries, x_label))


def _format_forest_caption(entries: LabelledDifferences, total_count: int, order: str) -> str:
    caption = "There are too few seeds or identities for confidence intervals."
    if any(difference.verdict for _, difference in entries):
        caption = "Bars are simultaneous 95% confidence intervals."
    return caption + f" The {order} {len(entries)} of {total_count} are shown." * (total_count > len(entries))


def _draw_forest_plot(analysis: StudyAnalysis, entries: LabelledDifferences, x_label: str) -> Figure:
    labels, tolerance = [wrap_label(label) for label, _ in entries], analysis.study.tolerance
    figure = create_figure(1.15 + len(entries) * (0.1 + 0.14 * count_label_lines(labels)))
    axes = figure.subplots()
    tolerance_band = axes.axvspan(-tolerance, tolerance, color=GREY, alpha=0.13, linewidth=0)
    axes.axvline(0, color="black", linewidth=0.8)
    verdicts = [difference.verdict or "no verdict" for _, difference in entries]
    for index, (_, difference) in enumerate(entries):
        colour, marker = _VERDICT_STYLES[verdicts[index]]
        axes.errorbar(difference.mean, index, xerr=difference.margin, fmt=marker, color=colour, capsize=3, markersize=5)
    axes.set_yticks(range(len(entries)), labels)
    axes.set(ylim=(len(entries) - 0.5, -0.5), xlabel=x_label)
    legend: LegendEntries = [
        (Line2D([], [], color=colour, marker=marker, markersize=5), verdict)
        for verdict, (colour, marker) in _VERDICT_STYLES.items()
        if verdict in verdicts
    ]
    add_legend(figure, [*legend, (tolerance_band, f"tolerance, ±{tolerance:g}")], 6)
    return figure


def _format_unequal_seeds_caveat(analysis: StudyAnalysis) -> str:
    return " Each mean is over the row's own seeds, which differ; compare rows by Δ." * analysis.has_unequal_seeds


def _collect_varied_key_levels(analysis: StudyAnalysis) -> dict[str, list[Any]]:
    """Return the distinct values of each key that has several among the finished rows."""
    finished_rows = {summary.row.name: summary for summary, _ in analysis.search_scores}
    levels: dict[str, dict[Any, None]] = {}
    for row in analysis.study.rows:
        for key, value in finished_rows[row.name].levels.items() if row.name in finished_rows else ():
            levels.setdefault(key, {})[value] = None
    return {
        key: list(values) if any(isinstance(value, str) for value in values) else sorted(values)
        for key, values in levels.items()
        if len(values) > 1
    }


def _plot_scores_by_parameter(analysis: StudyAnalysis) -> Iterator[Plot]:
    levels = _collect_varied_key_levels(analysis)
    all_sweeps = ((key, groups) for key in levels if (groups := analysis.list_single_key_score_sweeps(key)))
    if not (sweeps := dict(itertools.islice(all_sweeps, MAX_PLOTTED_KEYS))):
        return
    column_count = 2 if len(sweeps) == 4 else min(3, len(sweeps))
    figure, panels = create_panels(len(sweeps), column_count, 2.3, analysis.study.objective)
    for axes, (key, groups) in zip(panels, sweeps.items(), strict=True):
        _draw_parameter_score_panel(axes, analysis, key, levels[key], groups)
    point_label = "a row" + " on the search seed" * analysis.has_confirmation
    entries: LegendEntries = [(Line2D([], [], color=BLUE, marker="o", markersize=4, ls=""), point_label)]
    caption = "Each point is a finished row. "
    if analysis.study.design == "optimize":
        caption += "The other parameters also differ between points, so trends are confounded."
    else:
        entries.append((Line2D([], [], color=BLUE, linewidth=1), "rows that differ only in this key"))
        caption += "A line joins rows that differ only in that key." + _format_unequal_seeds_caveat(analysis)
    add_legend(figure, entries + list_confirmed_legend_entries(analysis), 3)
    yield Plot("effects", "Scores by parameter", caption + CONFIRMED_CAPTION * analysis.has_confirmation, figure)


def _draw_parameter_score_panel(
    axes: Axes, analysis: StudyAnalysis, key: str, levels: list[Any], groups: list[list[tuple[Any, float]]]
) -> None:
    plotted_values = {value for group in groups for value, _ in group}
    axis, levels = analysis.study.axes.get(key), [level for level in levels if level in plotted_values]
    has_numeric_scale = axis and (axis.continuous or len(levels) > MAX_HEAT_MAP_LEVELS)
    positions = {level: level if has_numeric_scale else index for index, level in enumerate(levels)}
    lines = [sorted((positions[value], score) for value, score in group) for group in groups]
    if analysis.study.design != "optimize":
        axes.add_collection(LineCollection(lines, color=BLUE, alpha=0.5, linewidth=1))
    axes.plot(*zip(*itertools.chain(*lines), strict=True), "o", color=BLUE, alpha=0.6, markersize=4)
    values = {summary: summary.levels.get(key) for summary in analysis.compared_rows}
    draw_confirmed_means(axes, analysis, {row: positions[value] for row, value in values.items() if value in positions})
    axes.set_xlabel(key)
    if not has_numeric_scale:
        _set_level_ticks(axes, levels, max_characters=26, step=math.ceil(len(levels) / 10))
        axes.set_xlim(-0.5, len(levels) - 0.5)
    elif axis and axis.log and min(levels) > 0:
        set_log_x_scale(axes)
        ticks = np.geomspace(axis.low, axis.high, 3)
        axes.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])


def _set_level_ticks(axes: Axes, levels: list[Any], max_characters: int, step: int = 1) -> None:
    """Label every `step`th level on the x axis. The labels are rotated if their total length exceeds the maximum."""
    labels = [wrap_label(format_value(level), 16) for level in levels[::step]]
    style: dict[str, Any] = {"rotation": 35, "ha": "right"} if sum(map(len, labels)) > max_characters else {}
    axes.set_xticks(range(0, len(levels), step), labels, **style)


def _plot_heat_map(analysis: StudyAnalysis) -> Iterator[Plot]:
    """Plot the pair of discrete keys with the most filled cells."""
    levels = {
        key: values
        for key, values in _collect_varied_key_levels(analysis).items()
        if len(values) <= MAX_HEAT_MAP_LEVELS and not ((axis := analysis.study.axes.get(key)) and axis.continuous)
    }
    tables: dict[tuple[str, str], dict[tuple[Any, Any], list[float]]] = {}
    for keys, (summary, score) in itertools.product(itertools.combinations(levels, 2), analysis.search_scores):
        if keys[0] in (settings := summary.levels) and keys[1] in settings:
            tables.setdefault(keys, {}).setdefault((settings[keys[0]], settings[keys[1]]), []).append(score)
    # A one-at-a-time design fills only one row and one column, which shows no interaction.
    tables = {keys: cells for keys, cells in tables.items() if len(cells) >= sum(len(levels[key]) for key in keys)}
    if not tables:
        return
    (y_key, x_key), cells = max(tables.items(), key=lambda item: len(item[1]))
    means = np.array([[np.mean(cells.get((y, x), np.nan)) for x in levels[x_key]] for y in levels[y_key]])
    figure = create_figure(1.2 + 0.3 * len(means))
    axes, score_label = figure.subplots(), format_search_score_label(analysis)
    figure.colorbar(axes.imshow(means, cmap="Blues", aspect="auto"), label=score_label)
    dark_threshold = np.nanmin(means) + 0.6 * (np.nanmax(means) - np.nanmin(means))
    for (y, x), mean in np.ndenumerate(means):
        if not np.isnan(mean):
            colour = "white" if mean > dark_threshold else "black"
            axes.text(x, y, f"{mean:.1f}", ha="center", va="center", color=colour, fontsize=8, in_layout=False)
    _set_level_ticks(axes, levels[x_key], max_characters=80)
    axes.set_yticks(range(len(levels[y_key])), [wrap_label(format_value(level), 30) for level in levels[y_key]])
    axes.set(xlabel=x_key, ylabel=y_key)
    caption = f"Mean {score_label}. The colour scale spans only the observed range, however small that is."
    caption += _format_unequal_seeds_caveat(analysis) * (not analysis.has_confirmation)
    yield Plot("heat-map", f"{y_key} against {x_key}", caption, figure)


def _plot_pareto_front(analysis: StudyAnalysis) -> Iterator[Plot]:
    cost, front = analysis.pareto_cost, analysis.pareto_front
    cost_unit, cost_label = _COST_AXES[cost]
    points = {row: (row.get_cost(cost) / cost_unit, score) for row, score in analysis.pareto_scores.items()}
    if len({x for x, _ in points.values()}) < 2:
        return
    figure = create_figure(3.2)
    axes = figure.subplots()
    numbers = {row: number for number, row in enumerate(front[:MAX_ANNOTATED_ROWS], 1)}
    axes.plot(*zip(*points.values(), strict=True), "o", color=GREY, markersize=4)
    axes.plot(*zip(*(points[row] for row in front), strict=True), "o-", color=BLUE, markersize=5, ds="steps-post")
    for row, number in numbers.items():
        axes.annotate(str(number), points[row], (4, 4), textcoords="offset points", fontsize=8)
    entries: LegendEntries = [
        (Line2D([], [], color=BLUE, marker="o"), "Pareto front"),
        (Line2D([], [], color=GREY, marker="o", linestyle=""), "dominated rows"),
    ]
    score_label = format_difference_label(analysis) if analysis.compares_by_difference else analysis.study.objective
    if analysis.pareto_uses_search_seed:
        score_label = format_search_score_label(analysis)
        draw_confirmed_means(axes, analysis, {row: x for row, (x, _) in points.items()})
        entries += list_confirmed_legend_entries(analysis)
    axes.set(xlabel=cost_label, ylabel=score_label)
    add_legend(figure, entries, 4)
    names = "; ".join(f"{number} “{row.title}”" for row, number in numbers.items())
    caption = f"The front ignores the uncertainty of the scores. On it: {names}."
    yield Plot("cost", "Score against cost", caption + CONFIRMED_CAPTION * analysis.pareto_uses_search_seed, figure)


def _plot_learning_curves(analysis: StudyAnalysis, get_curve: CurveReader) -> Iterator[Plot]:
    # After confirmation only confirmed rows are drawn. The search seed's curves are in the search's progress figure.
    candidates = [summary for summary in analysis.ranking if summary.finished_outcomes and summary.is_ranked]
    summaries = [summary for summary in candidates if summary is not analysis.reference][: len(CURVE_COLOURS)]
    summaries += [summary for summary in candidates if summary is analysis.reference]
    if not summaries:
        return
    labels = [wrap_label(summary.title, 60) for summary in summaries]
    figure = create_figure(2.9 + 0.16 * math.ceil(len(summaries) / 2) * count_label_lines(labels))
    panels = figure.subplots(1, 2)
    for axes, metric in zip(panels, ("loss", analysis.study.objective), strict=True):
        for index, summary in enumerate(summaries):
            keys = [trial.key for trial in summary.trials if trial.outcome.status is TrialState.FINISHED]
            curves = [get_curve(key, metric) for key in keys]
            epochs = sorted(set(curves[0]).intersection(*curves))
            means = [np.mean([curve[epoch] for curve in curves]) for epoch in epochs]
            colour, line_style = ("black", "--") if summary is analysis.reference else (CURVE_COLOURS[index], "-")
            axes.plot(epochs, means, color=colour, ls=line_style, linewidth=1.2, marker="." if len(epochs) < 5 else "")
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    add_legend(figure, list(zip(panels[0].lines, labels, strict=True)), 2)
    yield Plot("curves", "Learning curves", "Means over seeds of the leading rows and, dashed, the reference.", figure)
