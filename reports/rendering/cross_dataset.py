"""One table for `--score-on A B`: a study's rows, with a column group per evaluation dataset."""

from collections.abc import Sequence
from dataclasses import replace

from mdfe.cli.console import print_message
from reports.analysis.ranking import StudyAnalysis
from reports.rendering import tables
from reports.rendering.html import PAGE_FILENAME, render_page
from reports.rendering.latex import render_latex
from reports.rendering.summary_text import describe_protocol, describe_selection_split, list_result_caveats
from reports.rendering.terminal import print_table
from reports.schema import METRICS, PROTOCOL

# The table columns whose values depend on the evaluation dataset.
DATASET_COLUMNS = (*METRICS, "Rank5", "difference", "verdict")


def format_cross_dataset_title(analyses: Sequence[StudyAnalysis]) -> str:
    """Return the title for `analyses`, the `--score-on` studies of one source study in column order."""
    study = analyses[0].study
    assert study.selection
    dataset_names = " and ".join(analysis.study.scored_dataset for analysis in analyses)
    return f"{study.selection.study} ({study.dataset}) on {dataset_names}"


def build_cross_dataset_table(
    analyses: Sequence[StudyAnalysis], columns: Sequence[str] = (), *, for_latex: bool = False
) -> tables.Table:
    """Return the rows with their selection scores, followed by `columns` (default: the table options) per dataset."""
    first, study = analyses[0], analyses[0].study
    assert study.selection
    columns = columns or [column for column in study.table_options.columns if column in DATASET_COLUMNS]
    columns = columns or [*dict.fromkeys(["mAP", study.objective, "Rank1"]), "difference", "verdict"]
    base = tables.build_results_table(first, [], for_latex=for_latex)
    row_names = [summary.row.name for summary in first.table_rows]
    header, groups = [base.header[0], study.objective], ["", f"{study.dataset}, {study.selection.split}"]
    rows, is_numeric = [cells[:2] for cells in base.rows], base.is_numeric[:2]
    bold_cells: set[tuple[int, int]] = set()
    for analysis in analyses:
        table = tables.build_results_table(analysis, columns, for_latex=for_latex)
        start = len(table.header) - len(columns)
        # The rows of an open search are sorted by score, so their order differs between datasets.
        row_indices = [row_names.index(summary.row.name) for summary in analysis.table_rows]
        for row_index, cells in zip(row_indices, table.rows, strict=True):
            rows[row_index] += cells[start:]
        bold_cells |= {(row_indices[row], column - start + len(header)) for row, column in table.bold_cells}
        header += table.header[start:]
        is_numeric += table.is_numeric[start:]
        groups += [f"{analysis.study.scored_dataset}, test"] * len(columns)
    return replace(
        base,
        header=header,
        rows=rows,
        is_numeric=is_numeric,
        caption=_format_caption(analyses, columns, for_latex),
        bold_cells=frozenset(bold_cells),
        column_groups=tuple(groups),
        label=study.table_options.label or tables.format_latex_label(format_cross_dataset_title(analyses)),
    )


def _format_caption(analyses: Sequence[StudyAnalysis], columns: Sequence[str], for_latex: bool) -> str:
    # The caption explains intervals and verdicts if any dataset has them.
    analysis = max(analyses, key=lambda candidate: candidate.has_verdicts)
    study, options = analysis.study, analysis.study.table_options
    has_latex_caption = for_latex and options.latex_caption
    sentences = [
        ""
        if has_latex_caption
        else tables.ensure_terminal_punctuation(options.caption or format_cross_dataset_title(analyses)),
        f"Trained on {study.dataset}, and scored on the test split of each dataset, {PROTOCOL}.",
        f"The recommended row was selected on {describe_selection_split(analysis)}.",
        "Demo results, not real data." * study.is_demo,
        tables.describe_result_columns(analysis, columns, for_latex),
        "The intervals are simultaneous within each dataset." * (analysis.has_verdicts and "difference" in columns),
    ]
    return " ".join(filter(None, sentences))


def _list_cross_dataset_notes(analyses: Sequence[StudyAnalysis]) -> list[str]:
    """Return each note once. One that does not apply to all datasets is prefixed with those that it applies to."""
    datasets_by_note: dict[str, list[str]] = {}
    for analysis in analyses:
        for note in list_result_caveats(analysis):
            datasets_by_note.setdefault(note, []).append(analysis.study.scored_dataset)
    return [
        note if len(names) == len(analyses) else f"{', '.join(names)}: {note}"
        for note, names in datasets_by_note.items()
    ]


def _list_recommendation_sentences(analysis: StudyAnalysis) -> list[str]:
    if not analysis.winner:
        return []
    return [f"“{analysis.winner.title}” is recommended. It was selected on {describe_selection_split(analysis)}."]


def print_cross_dataset_table(analyses: Sequence[StudyAnalysis]) -> None:
    first = analyses[0]
    print_message(f"\n{format_cross_dataset_title(analyses)}, {describe_protocol(first.study)}")
    styles = {index: "bold" if summary is first.winner else "" for index, summary in enumerate(first.table_rows)}
    print_table(build_cross_dataset_table(analyses, [first.study.objective, "verdict"]), styles)


def render_cross_dataset_report(analyses: Sequence[StudyAnalysis]) -> dict[str, bytes]:
    """Return the content of each file of the report, by file name. The CSV has a line per row and dataset."""
    table = build_cross_dataset_table(analyses)
    table_files = {
        "table.md": tables.render_markdown(table),
        "table.csv": tables.render_results_csv(*analyses),
        "table.tex": render_latex(build_cross_dataset_table(analyses, for_latex=True)),
    }
    files = {name: text.encode() for name, text in table_files.items()}
    page = render_page(
        "comparison.html",
        files,
        title=format_cross_dataset_title(analyses),
        protocol=describe_protocol(analyses[0].study),
        findings=_list_recommendation_sentences(analyses[0]),
        notes=_list_cross_dataset_notes(analyses),
        table=table,
        table_files=table_files,
        plots=[],
    )
    return files | {PAGE_FILENAME: page}
