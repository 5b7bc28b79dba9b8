"""Generate docs/commands.md from the commands' argument parsers: `python -m tests.support.command_reference`."""

import argparse
import re
import runpy
import warnings
from unittest import mock

from search.__main__ import COMMANDS
from tests.support.commands import ROOT

REFERENCE_PATH = ROOT / "docs" / "commands.md"
COMMON_FLAGS = {"--help", "--version", "--json"}
INTRODUCTION = """# Commands

<!-- Generated from the argument parsers by `python -m tests.support.command_reference`. Do not edit. -->

`python -m search` lists the commands. Each takes `--help`, `--version` and `--json`, which prints one JSON document on
stdout and all other output on stderr. The exit code is 0 on success, 1 if some of the work failed, 2 for invalid input
and 130 after an interrupt.
"""


def capture_parser(module: str) -> argparse.ArgumentParser:
    """Run `module` as a script, and return the parser that it passes to `run_command`."""
    with mock.patch("mdfe.cli.command_line.run_command") as run_command, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(module, run_name="__main__")
    return run_command.call_args.args[0]


def escape_cell(text: str) -> str:
    """Escape Markdown outside code spans, and the column separator everywhere."""
    pieces = re.split("(`[^`]*`)", " ".join(text.split()))
    pieces[::2] = [re.sub(r"[\\*_<>\[\]$]", r"\\\g<0>", piece) for piece in pieces[::2]]
    return "".join(pieces).replace("|", r"\|")


def format_command(parser: argparse.ArgumentParser) -> str:
    formatter = argparse.HelpFormatter(parser.prog, color=False)
    rows = [
        (f"`{formatter._format_action_invocation(action)}`", formatter._expand_help(action) if action.help else "")
        for action in parser._actions
        if COMMON_FLAGS.isdisjoint(action.option_strings) and action.help != argparse.SUPPRESS
    ]
    required_arguments = [
        " ".join([*action.option_strings[:1], formatter._format_args(action, action.dest)])
        for action in parser._actions
        if action.required or not action.option_strings
    ]
    lines = [
        f"## {parser.prog.removeprefix('python -m ')}",
        "",
        " ".join(parser.description.split()),
        "",
        f"```text\n{' '.join([parser.prog, *required_arguments, '[OPTIONS]'])}\n```",
    ]
    if rows:
        lines += ["", "| Argument | Meaning |", "|---|---|"]
        lines += [f"| {escape_cell(argument)} | {escape_cell(meaning)} |" for argument, meaning in rows]
    return "\n".join(lines) + "\n"


def render_reference() -> str:
    return "\n".join([INTRODUCTION, *(format_command(capture_parser(module)) for module in COMMANDS)])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
