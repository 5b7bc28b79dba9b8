"""List the workspace's studies, with their state, cost, disk use and recommended row."""

import argparse
from typing import Any

from mdfe.cli import command_line


def list_studies(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message
    from reports.storage.lookup import StudyLookup
    from search.storage.migrations import try_migrating_workspace

    try_migrating_workspace(arguments.output)
    studies = StudyLookup(arguments.output, arguments.storage, arguments.tracking_uri).list_studies()
    checkpoint_sizes = _read_checkpoint_sizes(arguments)
    entries = []
    for study in studies:
        entry = study.build_listing_entry()
        state_keys = study.read_state_keys()
        is_size_known = checkpoint_sizes is not None and bool(state_keys)
        entries.append(
            {
                "study": entry.name,
                "experiment": study.alias or study.name,
                "state": entry.state,
                "trials": entry.trial_count,
                "gpu_hours": entry.gpu_hours,
                "disk_bytes": sum(size for state, size in checkpoint_sizes or () if state in state_keys)
                if is_size_known
                else None,
                "recommended": entry.recommended_row,
            }
        )
    if entries:
        _print_table(entries)
    else:
        print_message(f"{arguments.output} holds no study; run one, or pass the --output that it used.")
    return {"studies": entries}, True


def _read_checkpoint_sizes(arguments: argparse.Namespace) -> list[tuple[str, int]] | None:
    """Return each checkpoint's state key and size; None if the results are in a store that was not named."""
    from mdfe.io.storage import open_storage
    from mdfe.training.checkpoint_store import CheckpointStore, resolve_store_location

    # Not through `ResultStore`, which imports the trial's types, and with them pydantic and Optuna.
    storage = open_storage(resolve_store_location(arguments.output, arguments.storage))
    if not storage.exists("format.json"):
        return None
    return [(state, size) for (state, _), size in CheckpointStore(storage).list_sizes().items()]


def _print_table(entries: list[dict[str, Any]]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    from mdfe.cli.console import console, print_message
    from mdfe.cli.formatting import format_size

    numeric_columns = (Column(header, justify="right", no_wrap=True) for header in ("Trials", "GPU-hours", "Disk"))
    table = Table(
        Column("Study", overflow="fold"),
        Column("State", no_wrap=True),
        *numeric_columns,
        Column("Recommended", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for entry in entries:
        size = "?" if entry["disk_bytes"] is None else format_size(entry["disk_bytes"])
        cells = entry["experiment"], entry["state"], f"{entry['trials']:,}", f"{entry['gpu_hours']:,.2f}", size
        table.add_row(*map(Text, (*cells, entry["recommended"] or "")))
    console.print(table)
    if any(entry["disk_bytes"] is None for entry in entries):
        print_message("For the sizes that are not known, pass the --storage that holds the checkpoints.")
    elif len(entries) > 1:
        print_message("Hours and sizes include what a study shares with others.")


if __name__ == "__main__":
    parser = command_line.create_parser("search.list", __doc__)
    command_line.add_workspace_options(parser)
    command_line.add_storage_option(parser)
    command_line.run_command(parser, list_studies)
