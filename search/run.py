"""Run studies as one plan, train only what is not stored, and report. Running it again resumes."""

import argparse
import dataclasses

from mdfe.cli import command_line


def run_search(arguments: argparse.Namespace) -> command_line.CommandResult:
    from search.execution.entry_point import run_or_plan_studies
    from search.execution.request import RunOptions

    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(RunOptions)}
    return run_or_plan_studies(RunOptions(**values))


def _parse_seeds(text: str) -> int | str:
    if text.lower() != "auto" and not text.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is neither a count nor auto")
    return "auto" if text.isalpha() else int(text)


def create_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("search.run", __doc__)
    parser.add_argument("space", nargs="+", metavar="SPACE", help="a space file, or a shipped space's name")
    command_line.add_data_option(parser)
    command_line.add_workspace_options(parser)
    command_line.add_set_option(parser)
    parser.add_argument(
        "--seeds", type=_parse_seeds, metavar="N", help="seeds per row, or auto; in an open search, confirmation seeds"
    )
    parser.add_argument(
        "--keep-results", action="store_true", help="declare that your edit of the code changes no weight"
    )
    parser.add_argument(
        "--score-on",
        type=command_line.parse_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="also score the table on the test split of each of these datasets, or on `demo`",
    )
    parser.add_argument(
        "--restore", nargs="?", const="", metavar="ROW", help="retrain models that search.clean deleted"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would be trained, and its cost")
    parser.add_argument("--address", metavar="ADDR", help="a Ray cluster: HOST:PORT or auto (default: $RAY_ADDRESS)")
    parser.add_argument(
        "--storage", metavar="URI", help="the store's directory or s3:// URI (default: in the workspace)"
    )
    parser.add_argument("--gpus-per-trial", type=float, metavar="X", help="1, a fraction such as 0.5, or 0 for the CPU")
    parser.add_argument("--max-concurrent", type=int, metavar="N", help="concurrent trials (default: all free slots)")
    return parser


if __name__ == "__main__":
    command_line.run_command(create_parser(), run_search)
