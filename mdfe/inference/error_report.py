"""The error report of `mdfe.evaluate --report`: one HTML file with its figures and data embedded."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from mdfe.inference.error_analysis import (
    QueryResult,
    rank_gallery_for_queries,
    select_improved_queries,
    select_worst_queries,
)
from mdfe.inference.error_figures import build_heatmap_rows, build_match_row, encode_contact_sheet, render_camera_chart
from mdfe.inference.evaluation import describe_threshold
from mdfe.inference.model_evaluation import ModelEvaluation
from mdfe.io.atomic_write import write_atomically
from mdfe.io.csv_file import format_csv
from mdfe.version import __version__

WORST_QUERY_COUNT = 10
HEATMAP_QUERY_COUNT = 5
CHANGED_QUERY_COUNT = 5
TOP_MATCH_COUNT = 7
MODEL_NAMES = ("model", "baseline")
MEDIA_TYPES = {"svg": "image/svg+xml", "pdf": "application/pdf", "jpg": "image/jpeg", "csv": "text/csv;charset=utf-8"}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_column_count: int  # The remaining columns are numeric.


@dataclass(frozen=True)
class Panel:
    name: str  # Identifies the panel in the page and in the names of its downloads.
    title: str
    caption: str
    files: dict[str, bytes] = field(default_factory=dict)  # Downloads by suffix. An SVG or JPEG is also displayed.
    table: Table | None = None


@dataclass(frozen=True)
class Section:
    """The part of the report for one test list."""

    title: str
    settings: str
    notes: list[str]
    panels: list[Panel]


def build_section(evaluation: ModelEvaluation, baseline: ModelEvaluation | None = None) -> Section:
    evaluations = [evaluation, baseline] if baseline else [evaluation]
    worst = select_worst_queries(evaluation, WORST_QUERY_COUNT)
    gained = select_improved_queries(evaluation, baseline, CHANGED_QUERY_COUNT) if baseline else []
    lost = select_improved_queries(baseline, evaluation, CHANGED_QUERY_COUNT) if baseline else []
    # A model without errors still gets heatmaps.
    heatmap_queries = worst[:HEATMAP_QUERY_COUNT] or evaluation.scores.matched.nonzero()[0][:1].tolist()
    results = rank_gallery_for_queries(evaluation, [*worst, *heatmap_queries, *gained, *lost], TOP_MATCH_COUNT)

    panels = [_build_score_panel(evaluations), _build_camera_panel(evaluations)]
    panels.append(_build_worst_queries_panel(evaluation, [results[position] for position in worst]))
    if baseline:
        baseline_results = rank_gallery_for_queries(baseline, [*gained, *lost], TOP_MATCH_COUNT)
        for name, positions in (("gained", gained), ("lost", lost)):
            pairs = [(results[position], baseline_results[position]) for position in positions]
            panels.append(_build_ap_change_panel(name, evaluation, baseline, pairs))
    panels += _build_heatmap_panels(evaluation, [results[position] for position in heatmap_queries])

    notes = evaluation.list_notes()
    notes += [f"Baseline: {note}" for note in baseline.list_notes() if note not in notes] if baseline else []
    split = evaluation.split
    if evaluation.settings.track_matching:
        notes.append("A track is shown by its middle image.")
    if (draw_count := len(split.task.items.draws)) > 1:
        notes.append(f"Scores are pooled over {draw_count} gallery draws. The queries shown are from the first.")
    return Section(f"{split.dataset.name} {split.name}", evaluation.describe_settings(), notes, panels)


def write_report(output_directory: Path, sections: Sequence[Section]) -> Path:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mdfe.inference"), autoescape=True)
    environment.filters["data_uri"] = _encode_data_uri
    page = environment.get_template("error_report.html").render(sections=sections, version=__version__)
    path = output_directory / "index.html"
    write_atomically(path, page.encode(errors="replace"))
    return path


def _encode_data_uri(content: bytes, suffix: str) -> str:
    return f"data:{MEDIA_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"


def _build_score_panel(evaluations: Sequence[ModelEvaluation]) -> Panel:
    evaluation = evaluations[0]
    rows = [
        [name, str(scored.model_path), *(f"{value:.2f}" for value in scored.scores.summary().values())]
        for name, scored in zip(MODEL_NAMES, evaluations, strict=False)
    ]
    suffix = " (before re-ranking)" * evaluation.settings.rerank
    thresholds = " ".join(f"{describe_threshold(threshold)}{suffix}." for threshold in evaluation.thresholds)
    return Panel(
        "queries",
        "Scores",
        f"{thresholds} The CSV file has the scores of every query.",
        {"csv": _format_query_csv(evaluations).encode(errors="replace")},
        Table(["", "File", *evaluation.scores.summary()], rows, text_column_count=2),
    )


def _format_query_csv(evaluations: Sequence[ModelEvaluation]) -> str:
    split, queries = evaluations[0].split, evaluations[0].split.list_queries()
    columns: dict[str, list[object]] = {
        "query": [split.task.items.images[item].path for item in queries],
        "identity": [split.get_entry(item).identity for item in queries],
        "camera": [split.get_entry(item).camera for item in queries],
    }
    for prefix, evaluation in zip(("", "baseline_"), evaluations, strict=False):
        scores = evaluation.scores
        columns[f"{prefix}AP"] = [None if math.isnan(ap) else round(ap, 4) for ap in scores.ap.tolist()]
        columns[f"{prefix}first_rank"] = [
            None if math.isnan(rank) else int(rank) for rank in scores.first_rank.tolist()
        ]
    return format_csv([list(columns), *zip(*columns.values(), strict=True)])


def _build_camera_panel(evaluations: Sequence[ModelEvaluation]) -> Panel:
    series = [evaluation.compute_camera_scores() for evaluation in evaluations]
    if not series[0]:
        return Panel("cameras", "Scores per camera", "The dataset has no camera labels.")
    header = ["Camera", "Queries", "mAP", "Rank1"]
    rows = [[row["camera"], f"{row['queries']:,}", f"{row['mAP']:.2f}", f"{row['Rank1']:.2f}"] for row in series[0]]
    if len(series) > 1:
        header += ["Baseline mAP", "Δ mAP"]
        for cells, scores, baseline_scores in zip(rows, *series, strict=True):
            cells += [f"{baseline_scores['mAP']:.2f}", f"{scores['mAP'] - baseline_scores['mAP']:+.2f}"]
    return Panel(
        "cameras",
        "Scores per camera",
        "Each camera's queries against the whole gallery.",
        render_camera_chart(series, MODEL_NAMES[: len(series)], evaluations[0].describe_settings()),
        Table(header, rows, text_column_count=1),
    )


def _format_query_cells(evaluation: ModelEvaluation, number: int, result: QueryResult) -> list[str]:
    entry = evaluation.split.get_entry(result.item)
    return [str(number), evaluation.split.task.items.images[result.item].path, entry.identity, entry.camera]


def _build_worst_queries_panel(evaluation: ModelEvaluation, results: Sequence[QueryResult]) -> Panel:
    if not results:
        return Panel("worst", "Worst queries", "Every query has an AP of 100.")
    cells, rows = [], []
    for number, result in enumerate(results, 1):
        cells.append(build_match_row(evaluation, result, f"query {number}"))
        top_match = evaluation.split.task.items.images[result.top_matches[0].item].path
        scores = [f"{result.ap:.2f}", f"{result.first_true_match.rank:,}"]
        rows.append([*_format_query_cells(evaluation, number, result), top_match, *scores])
    return Panel(
        "worst",
        "Worst queries",
        "The queries with the lowest AP, and their top matches with cosine similarities. True matches have a green "
        "border and false ones a red one. The first true match is appended if it ranks lower.",
        encode_contact_sheet(cells),
        Table(["", "Query", "Identity", "Camera", "Top match", "AP", "First true rank"], rows, text_column_count=5),
    )


def _build_ap_change_panel(
    name: str, evaluation: ModelEvaluation, baseline: ModelEvaluation, pairs: Sequence[tuple[QueryResult, QueryResult]]
) -> Panel:
    """`name` is "gained" or "lost". Each of `pairs` has one query's results from the model and from the baseline."""
    title = f"Queries that {name} most"
    if not pairs:
        return Panel(name, title, f"No query {name} AP against the baseline.")
    cells, rows = [], []
    for number, (result, baseline_result) in enumerate(pairs, 1):
        cells.append(build_match_row(evaluation, result, f"{number}, model"))
        cells.append(build_match_row(baseline, baseline_result, f"{number}, baseline"))
        scores = [f"{result.ap:.2f}", f"{baseline_result.ap:.2f}", f"{result.ap - baseline_result.ap:+.2f}"]
        rows.append([*_format_query_cells(evaluation, number, result), *scores])
    return Panel(
        name,
        title,
        "Each query has two rows: the model's matches, then the baseline's.",
        encode_contact_sheet(cells),
        Table(["", "Query", "Identity", "Camera", "AP", "Baseline AP", "Δ AP"], rows, text_column_count=4),
    )


def _build_heatmap_panels(evaluation: ModelEvaluation, results: Sequence[QueryResult]) -> list[Panel]:
    activation_rows, affinity_rows = build_heatmap_rows(evaluation, results)
    activation_caption = (
        "The worst queries, each with its first false match and its first true match. A map is the sum of squares "
        "over the channels of the last feature map, from its minimum (blue) to its maximum (red)."
    )
    panels = [Panel("activation", "Activation maps", activation_caption, encode_contact_sheet(activation_rows))]
    if affinity_rows:
        affinity_caption = (
            "For each non-local block, the weight of every position in the output at the marked point, which has the "
            "query's highest activation. Each map is scaled from its minimum (blue) to its maximum (red)."
        )
        panels.append(Panel("affinity", "Affinity maps", affinity_caption, encode_contact_sheet(affinity_rows)))
    return panels
