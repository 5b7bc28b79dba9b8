"""Show how far studies have got, their time left and their ranking so far, also while they run."""

import argparse
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from mdfe.cli import command_line

if TYPE_CHECKING:
    from reports.storage.study_records import StoredStudy


def show_status(arguments: argparse.Namespace) -> command_line.CommandResult:
    from reports.rendering.json_output import build_recommendation_json
    from reports.storage.lookup import StudyLookup
    from search.storage.migrations import try_migrating_workspace

    try_migrating_workspace(arguments.output)
    lookup = StudyLookup(arguments.output, arguments.storage, arguments.tracking_uri)
    studies = list(map(lookup.find_study, arguments.study)) or lookup.list_last_run_studies()
    recommendations = [build_recommendation_json(study.analysis) for study in studies]
    return {"studies": list(map(_print_status_and_build_json, studies)), "recommendations": recommendations}, True


def _print_status_and_build_json(study: StoredStudy) -> dict[str, Any]:
    """Return the study's entry of `--json`."""
    from mdfe.cli.console import print_message
    from mdfe.cli.formatting import format_duration
    from reports.rendering.terminal import print_summary

    record, analysis, age_seconds = study.record, study.analysis, max(0, time.time() - study.entry.written_at)
    trial_counts = Counter(trial.outcome.status for trial in analysis.trials)
    epoch_count, remaining_work = sum(trial.own_epochs for trial in analysis.trials), record.under_way
    state = study.entry.state
    print_summary(analysis)
    counts = ", ".join(f"{count} {trial_state.display_name}" for trial_state, count in trial_counts.items())
    age = format_duration(age_seconds)
    print_message(f"{study.name} was {state} {age} ago. Trials: {counts}. Epochs trained: {epoch_count:,}.")
    return {
        "study": record.name,
        "experiment": study.name,
        "state": state,
        "age_seconds": age_seconds,
        "trials": trial_counts,
        "epochs": epoch_count,
        "epochs_left": remaining_work and remaining_work.epochs_left,
        "seconds_left": remaining_work and remaining_work.seconds_left,
        "ranking": [
            {"row": summary.row.name, "score": summary.compute_mean(record.objective)} for summary in analysis.ranking
        ],
    }


if __name__ == "__main__":
    parser = command_line.create_parser("search.status", __doc__)
    parser.add_argument("study", nargs="*", metavar="STUDY", help="else those of the last run")
    command_line.add_workspace_options(parser)
    command_line.add_storage_option(parser)
    command_line.run_command(parser, show_status)
