"""Record a final training beside the study that it came from, and log it and its model to MLflow."""

import argparse
import json
from pathlib import Path

from mdfe.cli import command_line
from mdfe.errors import InputError


def record_finished_training(arguments: argparse.Namespace) -> command_line.CommandResult:
    paths = [arguments.directory / "history.json", arguments.directory / "model.safetensors"]
    if missing_paths := [path for path in paths if not path.is_file()]:
        raise InputError(f"{missing_paths[0]} is missing; pass the output directory of a finished mdfe.train")

    from mdfe.cli.console import print_message
    from mdfe.recipe import Recipe
    from reports.schema import FinalTraining
    from reports.storage.lookup import StudyLookup
    from reports.storage.report_files import Report
    from reports.storage.study_records import StudyDirectory
    from reports.tracking.client import TrackingClient, translate_tracking_errors
    from reports.tracking.final_runs import (
        belongs_to_study_experiment,
        format_edits,
        get_final_scores,
        log_final_training,
    )
    from reports.tracking.study_logger import copy_report_to_experiment
    from search.storage.migrations import try_migrating_workspace

    try:
        training = json.loads(paths[0].read_bytes())
        recipe, has_study, provenance = (
            Recipe(**training["recipe"]),
            belongs_to_study_experiment(training),
            training["provenance"],
        )
    except ValueError, KeyError, TypeError:
        raise InputError(f"{paths[0]} was not written by this version of mdfe.train") from None
    if parts_name := training.get("parts_file"):
        paths += filter(Path.is_file, [arguments.directory / Path(parts_name).name])
    workspace, study = arguments.output, None
    try_migrating_workspace(workspace)
    if has_study:
        lookup = StudyLookup(workspace, None, arguments.tracking_uri)
        study = lookup.find_study_by_provenance(
            provenance.get("study"), provenance.get("data"), provenance["experiment"]
        )
    # A recipe from a study that is in no database here probably means a wrong --output.
    tracking = TrackingClient(workspace, arguments.tracking_uri, create=bool(study) or not has_study)
    with translate_tracking_errors():
        run = log_final_training(tracking, study, training, recipe.get_effective_values(), paths)
    if run.edits:
        print_message(
            f"The recipe is not that of '{run.row_name}', so it is recorded as edited ({format_edits(run.edits)})."
        )
    elif has_study and run.row_name is None:
        print_message("The row that the recipe was exported from is not in this workspace, so edits are not detected.")
    print_message(
        f"Recorded in the experiment '{run.experiment_name}' of {tracking.describe_location()} as run {run.run_id}."
    )
    if isinstance(study, StudyDirectory) and (scores := get_final_scores(training)):
        final_training = FinalTraining(
            row=run.row_name,
            dataset=training["dataset"],
            seed=recipe.seed,
            scores=scores,
            edits=format_edits(run.edits),
        )
        study.save_final_training(training["key"], final_training)
        if not study.entry.is_running:  # A running driver adds it to its next report.
            report = Report(study, reuse=True)
            print_message(f"Report: {report.write_to_workspace(tracking.workspace)}")
            copy_report_to_experiment(tracking, study, report)
    edits = {key: {"from": old, "to": new} for key, (old, new) in run.edits.items()}
    return {"experiment": run.experiment_name, "run_id": run.run_id, "edited": edits if run.row_name else None}, True


if __name__ == "__main__":
    parser = command_line.create_parser("search.record", __doc__)
    parser.add_argument("directory", type=command_line.parse_path, metavar="DIR", help="mdfe.train's output directory")
    command_line.add_workspace_options(parser)
    command_line.run_command(parser, record_finished_training)
