"""Free the space that checkpoints take, or delete a study. Results are never removed."""

import argparse
import contextlib
from typing import TYPE_CHECKING, Any

from mdfe.cli import command_line
from mdfe.errors import InputError

if TYPE_CHECKING:
    from reports.storage.study_records import StoredStudy
    from search.storage.result_store import ResultStore


def delete_checkpoints_or_study(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.training.checkpoint_store import resolve_store_location
    from search.storage.result_store import ResultStore

    store = ResultStore(resolve_store_location(arguments.output, arguments.storage))
    if store.id is None:
        raise InputError(f"there is no store at {store.location}; pass the --output or --storage that the study used")
    if arguments.study is None:
        return _delete_checkpoints(arguments, store), True
    if arguments.all:
        raise InputError("--study deletes all checkpoints that only that study uses, so it takes no --all")
    return _delete_study(arguments, store), True


def _delete_study(arguments: argparse.Namespace, store: ResultStore) -> dict[str, Any]:
    from mdfe.cli.console import print_message
    from mdfe.cli.formatting import format_size
    from reports.storage.lookup import StudyLookup
    from search.storage.migrations import try_migrating_workspace
    from search.storage.optuna_journal import update_journal
    from search.storage.study_deletion import StudyDeletion

    try_migrating_workspace(arguments.output, store)
    study = StudyLookup(arguments.output, arguments.storage, arguments.tracking_uri).find_unambiguous_study(
        arguments.study
    )
    deletion = StudyDeletion(store, arguments.output, study)
    if not arguments.dry_run:
        _delete_experiment(arguments, study)
        deletion.delete_files()
        update_journal(arguments.output)
    freed_size, kept_size = format_size(deletion.freed_bytes), format_size(deletion.kept_bytes)
    print_message(f"{'Would delete' if arguments.dry_run else 'Deleted'} {study.name} and {freed_size} of checkpoints.")
    print_message(f"{kept_size} that other studies use too stay, as do its scores and its report directory.")
    return {"study": study.entry.name, "freed_bytes": deletion.freed_bytes, "kept_bytes": deletion.kept_bytes}


def _delete_experiment(arguments: argparse.Namespace, study: StoredStudy) -> None:
    """Soft-delete the study's MLflow experiment, which the UI can restore."""
    from mdfe.cli.console import print_message
    from reports.storage.workspace import can_write_database, hash_tracking_uri

    server = hash_tracking_uri(command_line.resolve_tracking_uri(arguments.tracking_uri), arguments.output)
    if study.experiment and study.experiment.server != server:
        print_message(f"The experiment '{study.experiment.name}' stays: it is in another MLflow than this command's.")
    elif study.experiment and (server or can_write_database(arguments.output)):
        from reports.tracking.client import TrackingClient, translate_tracking_errors
        from reports.tracking.experiments import find_linked_experiment

        tracking = TrackingClient(arguments.output, arguments.tracking_uri)
        with translate_tracking_errors():
            if experiment := find_linked_experiment(tracking, study):
                tracking.client.delete_experiment(experiment.id)


def _delete_checkpoints(arguments: argparse.Namespace, store: ResultStore) -> dict[str, int]:
    from mdfe.cli.console import print_message
    from mdfe.cli.formatting import format_size
    from mdfe.io.locking import get_cache_directory, lock_directory
    from search.storage.garbage_collection import classify_checkpoints

    sizes = {"freed_bytes": 0, "kept_bytes": 0}
    with contextlib.nullcontext() if arguments.dry_run else lock_directory(arguments.output):
        for category, files in classify_checkpoints(store).items():
            is_freed, byte_count = arguments.all or category.is_disposable, sum(file.size for file in files)
            action = "kept" if not is_freed else "would be freed" if arguments.dry_run else "freed"
            print_message(f"{format_size(byte_count):>9}  {len(files):>5} {category.description}: {action}")
            sizes["freed_bytes" if is_freed else "kept_bytes"] += byte_count
            for file in files if is_freed and not arguments.dry_run else ():
                file.delete()
    image_directory = get_cache_directory(arguments.output) / "images"
    cache_bytes = sum(path.stat().st_size for path in image_directory.glob("*"))
    print_message(f"{format_size(cache_bytes):>9}  of decoded images in {image_directory}: safe to delete")
    if sizes["kept_bytes"]:
        print_message("--all frees the rest too; more epochs or new scoring then mean training again.")
    return sizes


if __name__ == "__main__":
    parser = command_line.create_parser("search.clean", __doc__)
    parser.add_argument("--study", metavar="NAME", help="delete this study, and the checkpoints that no other uses")
    parser.add_argument("--dry-run", action="store_true", help="only show")
    parser.add_argument("--all", action="store_true", help="also free final states and resume points")
    command_line.add_workspace_options(parser)
    command_line.add_storage_option(parser)
    command_line.run_command(parser, delete_checkpoints_or_study)
