"""Write a study's recommended row as a complete recipe for mdfe.train, or as the model that it trained."""

import argparse
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.cli import command_line
from mdfe.errors import InputError

if TYPE_CHECKING:
    from reports.analysis.config_summary import ConfigSummary
    from reports.schema import RowRecord, StudyRecord

_SUFFIX_EXPONENTS = {"K": "e3", "M": "e6", "G": "e9"}


def export_study(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message
    from reports.rendering.json_output import build_recommendation_json
    from reports.rendering.recipe_export import build_exported_recipe, explain_exported_row_selection
    from reports.storage.lookup import StudyLookup
    from search.storage.migrations import try_migrating_workspace

    if arguments.seed is not None and not arguments.model:
        raise InputError("--seed chooses among trained models, so it needs --model")
    limits = {"parameters": arguments.max_parameters, "flops": arguments.max_flops}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    if limits and arguments.row is not None:
        raise InputError(f"--max-{next(iter(limits))} selects a row, so it cannot be combined with --row")
    try_migrating_workspace(arguments.output)
    study = StudyLookup(arguments.output, arguments.storage, arguments.tracking_uri).find_study(arguments.study)
    recipe = build_exported_recipe(study.analysis, study.name, arguments.row, limits)
    summary = next(summary for summary in study.analysis.ranking if summary.row.name == recipe["provenance"]["row"])
    reason = (
        recipe["provenance"]["reason"] if limits else explain_exported_row_selection(study.analysis, summary.row.name)
    )
    print_message(f"{study.name}: {reason}")
    if arguments.model:
        document = _export_model(arguments, study.record, summary)
    else:
        document = _export_recipe(arguments, study.record, summary.row, recipe)
    return document | {"recommendations": [build_recommendation_json(study.analysis)]}, True


def _export_recipe(
    arguments: argparse.Namespace, record: StudyRecord, row: RowRecord, recipe: dict[str, Any]
) -> dict[str, Any]:
    from mdfe.cli.console import print_message
    from reports.rendering.recipe_export import write_recipe
    from search.storage.studied_parts import get_parts_file_used_by_study

    parts = (
        get_parts_file_used_by_study(record, row, arguments.output, arguments.storage) if "parts" in recipe else None
    )
    write_recipe(arguments.to, recipe, parts)
    if parts:
        print_message(f"Wrote the studied parts source to {recipe['parts']}")
    print_message(f"Wrote '{row.name}' to {arguments.to}" + ", selected on the demo" * record.is_demo)
    print_message(
        f"Next: python -m mdfe.train {shlex.quote(str(arguments.to))}" + " --data PATH" * (not record.is_demo)
    )
    return {"file": arguments.to, "provenance": recipe.pop("provenance"), "recipe": recipe}


def _export_model(arguments: argparse.Namespace, record: StudyRecord, summary: ConfigSummary) -> dict[str, Any]:
    from mdfe.cli.console import print_message
    from mdfe.training.checkpoint_store import resolve_store_location
    from reports.schema import PROTOCOL
    from search.execution.model_export import export_model
    from search.storage.result_store import ResultStore

    store = ResultStore(resolve_store_location(arguments.output, arguments.storage))
    model = export_model(record, summary, arguments.seed, store, arguments.model)
    print_message(f"Wrote '{summary.row.name}', seed {model.trial.seed}, to {model.path}")
    split = f"the {record.split} split of {record.scored_dataset}, {PROTOCOL}"
    if model.scores:
        print_message(f"It scored {model.scores[record.objective]:.2f} {record.objective} on {split}.")
    else:
        print_message(f"These weights have not been scored on {split}.")
    if model.scores != model.trial.outcome.scores:
        print_message("They were trained again with --restore; the report's scores are those of the deleted weights.")
    is_held_out = (record.selection or record).split == "validation"
    held_out_note = "; the others were held out for validation, and mdfe.train uses all" * is_held_out
    print_message(f"It saw {record.counts['identities']:,} training identities of {record.dataset}{held_out_note}.")
    if not model.training_set:
        print_message("It does not list its training images. To add them, run the study's command and export again.")
    if model.parts_path:
        parts_option = f"--parts {shlex.quote(str(model.parts_path))}"
        print_message(f"Its parts source is in the same directory. If you trust that, pass {parts_option}")
    return {
        "model": model.path,
        "row": summary.row.name,
        "seed": model.trial.seed,
        **(model.scores or dict.fromkeys(model.trial.outcome.scores)),
        "identities": model.training_set.identities if model.training_set else None,
        "parts": model.parts_path,
    }


def _parse_cost_limit(text: str) -> float:
    """Accept a positive number with an optional decimal suffix, such as 12e6, 12M or 4.1G."""
    try:
        limit = float(text[:-1] + exponent if (exponent := _SUFFIX_EXPONENTS.get(text[-1:].upper())) else text)
    except ValueError:
        limit = math.nan
    if not 1 <= limit < math.inf:
        raise argparse.ArgumentTypeError(f"expected a count such as 12e6, 12M or 4.1G, got '{text}'")
    return limit


def create_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("search.export", __doc__)
    parser.add_argument("study", metavar="STUDY", help="a study's name, or its MLflow experiment's")
    parser.add_argument(
        "--to", type=command_line.parse_path, default=Path("best.yaml"), metavar="FILE", help="the recipe (best.yaml)"
    )
    parser.add_argument("--row", metavar="NAME", help="export this row rather than the recommended one")
    for cost, example in (("parameters", "12M"), ("flops", "4.1G")):
        description = f"export the best row with at most N {cost}, such as {example}"
        parser.add_argument(f"--max-{cost}", type=_parse_cost_limit, metavar="N", help=description)
    parser.add_argument(
        "--model", type=command_line.parse_path, metavar="DIR", help="write the trained model instead of the recipe"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="with --model, which seed's (else the first)")
    command_line.add_workspace_options(parser)
    command_line.add_storage_option(parser)
    return parser


if __name__ == "__main__":
    command_line.run_command(create_parser(), export_study)
