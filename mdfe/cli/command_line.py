"""Options, exit codes and JSON output shared by all commands. It imports no heavy library, so `--help` is fast."""

import argparse
import contextlib
import errno
import gc
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mdfe.cli.signals import install_interrupt_handlers
from mdfe.errors import InputError, redact_credentials
from mdfe.version import __version__

# A command's JSON document, and whether all its work succeeded.
CommandResult = tuple[Any, bool]
TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"
VERSION_TEXT = f"mdfe-search {__version__}"
# Importing torch, Ray and MLflow allocates a million long-lived objects, which the default threshold rescans often.
GC_THRESHOLD = 50_000


class _StoreOnceAction(argparse.Action):
    """Reject conflicting values of a repeated option, of which argparse would keep the last. Concatenate lists."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if vars(namespace).setdefault("_given", {}).setdefault(self.dest, value) != value:
            if not isinstance(value, list):
                parser.error(f"{flag} is given twice, and takes one value")
            value = [*getattr(namespace, self.dest), *value]
        setattr(namespace, self.dest, value)


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_credentials(message))


def create_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = _RedactingParser(prog=f"python -m {command}", description=description, allow_abbrev=False)
    parser.register("action", None, _StoreOnceAction)
    parser.add_argument("--version", action="version", version=VERSION_TEXT)
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout, the rest on stderr")
    return parser


def add_data_option(parser: argparse.ArgumentParser, default_description: str = "generated demo vehicles") -> None:
    parser.add_argument(
        "--data",
        type=parse_path,
        metavar="PATH",
        help=f"a dataset's directory or manifest (default: $MDFE_DATA, else {default_description})",
    )


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a recipe key")


def add_workspace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=parse_path, default=Path("runs"), metavar="DIR", help="the workspace (default: runs/)"
    )
    parser.add_argument(
        "--tracking-uri",
        metavar="URI",
        help=f"an MLflow server (default: ${TRACKING_URI_VARIABLE}, else the workspace's SQLite database)",
    )


def add_storage_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage", metavar="URI", help="the store, if it is not in the workspace")


def parse_path(text: str) -> Path:
    if not text:  # An unset shell variable would otherwise mean the current directory.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def resolve_data_path(argument: str | Path | None) -> Path | None:
    """Return the absolute path of `--data`, else of `$MDFE_DATA`. None selects the demo dataset."""
    if argument is None:
        argument = os.environ.get("MDFE_DATA") or None
    return None if argument is None else Path(argument).expanduser().resolve()


def resolve_tracking_uri(argument: str | None) -> str | None:
    """Return `--tracking-uri`, else `$MLFLOW_TRACKING_URI`. None selects the workspace's database."""
    return argument or os.environ.get(TRACKING_URI_VARIABLE) or None


def describe_error(error: Exception) -> str:
    """Return the message to show, without credentials."""
    message = str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"the disk is full ({error}); free space (python -m search.clean), then run the same command"
    return redact_credentials(message)


def prepare_process() -> None:
    """Set up garbage collection, signal handling and the output encoding. Call this before any work."""
    gc.set_threshold(GC_THRESHOLD)
    install_interrupt_handlers()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def run_command(parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], CommandResult]) -> NoReturn:
    """Exit with 0 on success, 1 if work failed, 2 for invalid input and 130 if interrupted."""
    arguments = parser.parse_args()
    prepare_process()
    try:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            document, succeeded = command(arguments)
    except (InputError, OSError) as error:
        print(f"error: {describe_error(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
    if arguments.json:
        print(json.dumps(document, default=str, allow_nan=False))
    sys.exit(0 if succeeded else 1)
