"""Write studies' reports again from their records, and compare the studies that were scored on the same images."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.cli import command_line

if TYPE_CHECKING:
    from reports.analysis.ranking import StudyAnalysis
    from reports.storage.report_files import Report
    from reports.storage.study_records import StoredStudy


def regenerate_reports_and_comparisons(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message
    from reports.rendering.json_output import build_recommendation_json
    from reports.rendering.terminal import print_summary
    from reports.storage.lookup import StudyLookup
    from reports.storage.report_files import Report

    table_changes, workspace = _parse_table_option_flags(arguments), arguments.output.resolve()
    lookup = StudyLookup(arguments.output, arguments.storage, arguments.tracking_uri)
    studies, pages = {name: lookup.find_study(name) for name in arguments.study}, {}
    for name, study in studies.items():
        if table_changes:
            study.save_table_override(study.record.merge_table_override(table_changes))
        print_summary(study.analysis)
        report = Report(study)
        pages[name] = str(report.write_to_workspace(workspace))
        print_message(f"Report: {pages[name]}")
        _copy_report_to_mlflow(arguments, study, report)
    return {
        "report": pages[arguments.study[0]],
        "reports": pages,
        "recommendations": [build_recommendation_json(study.analysis) for study in studies.values()],
        **_write_comparisons({study.name: study.analysis for study in studies.values()}, workspace),
    }, True


def _parse_table_option_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the table options that the command line sets, including those that it sets to an empty value."""
    from mdfe.errors import prefix_errors
    from reports.schema import parse_table_options

    texts = {name: getattr(arguments, name) for name in ("columns", "caption", "latex_caption", "label")}
    with prefix_errors("--"):
        options = asdict(parse_table_options(**{name: text or "" for name, text in texts.items()}))
    return {name: options[name] for name, text in texts.items() if text is not None}


def _write_comparisons(analyses: dict[str, StudyAnalysis], workspace: Path) -> dict[str, Any]:
    """Print and write the comparisons between the studies, and return their JSON fields."""
    from mdfe.cli.console import print_message
    from reports.analysis.study_comparison import compare_studies
    from reports.rendering.comparison import build_study_comparison_json, print_comparison, render_comparison
    from reports.storage.report_files import write_comparison_report

    comparisons, exclusion_reasons = compare_studies(analyses) if len(analyses) > 1 else ([], {})
    entries = []
    for comparison in comparisons:
        print_comparison(comparison)
        page = write_comparison_report(
            workspace, [study.name for study in comparison.studies], render_comparison(comparison)
        )
        print_message(f"Comparison: {page}")
        entries += [entry | {"report": str(page)} for entry in build_study_comparison_json(comparison)]
    for name, reason in exclusion_reasons.items():
        print_message(f"\n{name} is not compared: {reason}.")
    return {"comparisons": entries, "not_compared": exclusion_reasons}


def _copy_report_to_mlflow(arguments: argparse.Namespace, study: StoredStudy, report: Report) -> None:
    """Upload `report` to the study's experiment. An error is only printed, because the local report is complete."""
    from mdfe.cli.console import print_message
    from mdfe.errors import InputError
    from reports.storage.workspace import can_write_database, hash_tracking_uri

    server = hash_tracking_uri(command_line.resolve_tracking_uri(arguments.tracking_uri), arguments.output)
    if (
        not study.experiment
        or study.experiment.server != server
        or not (server or can_write_database(arguments.output))
    ):
        return
    from reports.tracking.client import TrackingClient, TrackingError
    from reports.tracking.study_logger import copy_report_to_experiment

    try:
        copy_report_to_experiment(TrackingClient(arguments.output, arguments.tracking_uri), study, report)
    except (TrackingError, InputError) as error:
        print_message(f"MLflow's copy of the report was not updated: {error}")


if __name__ == "__main__":
    parser = command_line.create_parser("reports", __doc__)
    parser.add_argument(
        "study",
        nargs="+",
        metavar="STUDY",
        help="a study's name, or its MLflow experiment's; several are compared with the first",
    )
    parser.add_argument("--columns", metavar="A,B", help="of table.tex and table.md, such as mAP,Rank1")
    parser.add_argument("--caption", metavar="TEXT", help="the first sentence of the tables' captions")
    parser.add_argument("--latex-caption", metavar="TEX", help="the same in raw LaTeX, for math and citations")
    parser.add_argument("--label", metavar="NAME", help="the table's label in LaTeX")
    command_line.add_workspace_options(parser)
    command_line.add_storage_option(parser)
    command_line.run_command(parser, regenerate_reports_and_comparisons)
