"""The style, types and layout helpers that all figures share."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MATPLOTLIB_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels contain user-defined names, in which $ is literal.
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
BLUE, ORANGE, GREEN, GREY = "#0b6aa8", "#c8501a", "#1b9268", "#808890"
FIGURE_WIDTH_INCHES = 8.0

CurveReader = Callable[[str, str], dict[int, float]]  # (Trial key, metric) → values by epoch.
LegendEntries = list[tuple[Artist, str]]


@dataclass(frozen=True)
class Plot:
    name: str  # The stem of its file names.
    title: str
    caption: str
    figure: Figure


def create_figure(height_inches: float) -> Figure:
    return Figure((FIGURE_WIDTH_INCHES, height_inches), layout="constrained")


def create_panels(count: int, column_count: int, row_height_inches: float, y_label: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels that share their y axis."""
    row_count = math.ceil(count / column_count)
    figure = create_figure(0.55 + row_height_inches * row_count)
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    for axes in grid.flat[count:]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel(y_label)
    return figure, list(grid.flat[:count])


def set_log_x_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def wrap_label(text: str, width: int = 48) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")


def count_label_lines(labels: list[str]) -> int:
    """Return the line count of the tallest label."""
    return max(label.count("\n") + 1 for label in labels)


def add_legend(figure: Figure, entries: LegendEntries, column_count: int) -> None:
    handles, labels = zip(*entries, strict=True)
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False, fontsize=8)
