"""The outputs of a comparison between studies: terminal text, JSON entries and a report."""

from typing import Any

from mdfe.cli.console import print_message
from reports.analysis.study_comparison import StudyComparison
from reports.rendering import tables
from reports.rendering.html import PAGE_FILENAME, render_figures, render_page
from reports.rendering.json_output import build_difference_json
from reports.rendering.latex import render_latex
from reports.rendering.summary_text import describe_protocol, format_interval
from reports.rendering.terminal import print_table
from reports.schema import METRICS, MIN_VERDICT_SEEDS, PROTOCOL

COLUMNS = (*METRICS, "seeds", "difference", "verdict", "parameters", "flops")
_VERDICT_PHRASES = {
    "better": "is significantly better than",
    "worse": "is significantly worse than",
    "equal": "equals, to within the tolerance,",
    "unsettled": "is not significantly different from",
}


def list_comparison_findings(comparison: StudyComparison) -> list[str]:
    """Return a sentence for each study other than the control."""
    control, *other_rows = comparison.analysis.table_rows
    objective, findings = comparison.analysis.study.objective, []
    for summary in other_rows:
        assert summary.difference
        difference, delta = summary.difference, f"Δ {summary.difference.mean:+.2f} {objective}"
        if difference.verdict and difference.interval:
            relation, details = _VERDICT_PHRASES[difference.verdict], format_interval(difference.interval)
        elif difference.seed_count < MIN_VERDICT_SEEDS:
            relation, details = "against", f"but a verdict needs {MIN_VERDICT_SEEDS} seeds in both studies"
        else:
            relation, details = "against", "but too few identities were scored for a verdict"
        findings.append(f"“{summary.title}” {relation} “{control.title}”: {delta}, {details}.")
    return findings


def list_comparison_notes(comparison: StudyComparison) -> list[str]:
    studies, records = comparison.studies, [study.analysis.study for study in comparison.studies]
    notes = ["Each study is represented by its recommended row."]
    notes += [
        f"{study.name} has no recommendation, so its leading row so far is used."
        for study in studies
        if not study.analysis.winner
    ]
    if not all(record.selection for record in records):
        notes.append(
            "Selecting a row on these images biases its score upwards, more so in a larger study. For an unbiased "
            "comparison, compare the studies' --score-on results."
        )
    if len({frozenset(trial.seed for trial in study.summary.trials) for study in studies}) > 1:
        notes.append("The rows have different seeds. Equal seeds are paired first, and the others in order.")
    if len({record.data for record in records}) > 1:
        notes.append("The studies were trained on different data.")
    if len({record.objective for record in records}) > 1:
        notes.append(f"The studies have different objectives; they are compared on {records[0].objective}.")
    if records[0].is_demo:
        notes.append("These are demo results, which do not apply to real data.")
    return notes


def print_comparison(comparison: StudyComparison) -> None:
    analysis = comparison.analysis
    print_message(f"\n{analysis.study.title}, {describe_protocol(analysis.study)}")
    print_message("\n".join([*list_comparison_findings(comparison), ""]))
    print_table(tables.build_results_table(analysis, [analysis.study.objective, "seeds", "difference", "verdict"]))
    print_message("\n".join(["", *list_comparison_notes(comparison)]))


def build_study_comparison_json(comparison: StudyComparison) -> list[dict[str, Any]]:
    """Return the entries of `comparisons`: each study's row minus the control's."""
    control = comparison.studies[0]
    return [
        {"study": study.analysis.study.name, "experiment": study.name, "row": study.summary.row.name}
        | {"against": control.name, "against_row": control.summary.row.name}
        | {"objective": control.analysis.study.objective, "protocol": PROTOCOL}
        | build_difference_json(summary.difference)
        for study, summary in zip(comparison.studies, comparison.analysis.table_rows, strict=True)
        if summary.difference
    ]


def render_comparison(comparison: StudyComparison) -> dict[str, bytes]:
    """Return the content of each file of the comparison's report, by file name."""
    from reports.rendering.figures import add_protocol_title, plot_row_differences

    analysis = comparison.analysis
    plots, files = render_figures(add_protocol_title(plot, analysis.study) for plot in plot_row_differences(analysis))
    table = tables.build_results_table(analysis, COLUMNS)
    table_files = {
        "table.md": tables.render_markdown(table),
        "table.csv": tables.render_results_csv(analysis),
        "table.tex": render_latex(tables.build_latex_results_table(analysis)),
    }
    files |= {name: text.encode() for name, text in table_files.items()}
    page = render_page(
        "comparison.html",
        files,
        title=analysis.study.title,
        protocol=describe_protocol(analysis.study),
        findings=list_comparison_findings(comparison),
        notes=list_comparison_notes(comparison),
        table=table,
        table_files=table_files,
        plots=plots,
    )
    return files | {PAGE_FILENAME: page}
