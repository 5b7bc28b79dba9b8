"""The summary of a study in the terminal."""

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from mdfe.cli.console import console, print_message
from mdfe.cli.formatting import format_count
from reports.analysis.ranking import StudyAnalysis
from reports.rendering.advice import format_advice
from reports.rendering.summary_text import (
    describe_named_choices,
    describe_protocol,
    format_headline,
    list_factor_findings,
    list_final_training_sentences,
    list_result_caveats,
)
from reports.rendering.tables import Table, build_pareto_table, build_results_table
from reports.schema import METRICS, TrialState

MAX_PRINTED_ROWS = 15
LOG_WIDTH = 220  # When the output is not a terminal, so that a table row stays on one line.
MIN_WIDTH_FOR_ALL_METRICS = 120


def print_summary(analysis: StudyAnalysis) -> None:
    """Print the headline, the advice, the leading rows and the notes."""
    print_message(f"\n{analysis.study.title}, {describe_protocol(analysis.study)}\n{format_headline(analysis)}")
    for finding in list_factor_findings(analysis):
        print_message(f"  {finding}")
    for result in list_final_training_sentences(analysis.study):
        print_message(result)
    print_message(f"What to do: {format_advice(analysis)}\n")

    is_narrow = console.is_terminal and console.width < MIN_WIDTH_FOR_ALL_METRICS
    metrics = [analysis.study.objective] if is_narrow else METRICS
    seed_columns = ["seeds"] if analysis.study.most_seeds or analysis.has_unequal_seeds else []
    table = build_results_table(analysis, [*metrics, *seed_columns, "difference", "verdict"])
    leading_rows = [row for row in analysis.ranking[:MAX_PRINTED_ROWS] if row.status is not TrialState.PAUSED]
    printed_rows = {analysis.reference, analysis.winner, *leading_rows}
    styles = {
        index: "bold" if summary is analysis.winner else ""
        for index, summary in enumerate(analysis.table_rows)
        if summary in printed_rows
    }
    print_table(table, styles)
    if omitted_count := len(table.rows) - len(styles):
        print_message(f"and {format_count(omitted_count, 'more row')} in the report")
    if (pareto_table := build_pareto_table(analysis)).rows:
        print_message(f"\n{pareto_table.caption}")
        print_table(pareto_table)
    print_message("\n".join(["", *filter(None, [describe_named_choices(analysis)]), *list_result_caveats(analysis)]))


def print_table(table: Table, row_styles: dict[int, str] | None = None) -> None:
    """Print `table` without its caption. `row_styles` selects the rows by index, with a rich style for each."""
    if not console.is_terminal:
        console.width = LOG_WIDTH
    rich_table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    headings = table.merge_groups_into_header("{group}\n{heading}")
    for index, (heading, is_numeric) in enumerate(zip(headings, table.is_numeric, strict=True)):
        rich_table.add_column(
            Text(heading), justify="right" if is_numeric else "left", no_wrap=index > 0, overflow="fold"
        )
    for index, style in (row_styles or dict.fromkeys(range(len(table.rows)), "")).items():
        rich_table.add_row(*map(Text, table.rows[index]), style=style)
    console.print(rich_table)
