"""docs/commands.md agrees with the argument parsers, and covers every command."""

from search.__main__ import COMMANDS
from tests.support.command_reference import REFERENCE_PATH, render_reference
from tests.support.commands import ROOT


def test_command_reference_is_current():
    assert REFERENCE_PATH.read_text("utf-8") == render_reference(), "run python -m tests.support.command_reference"


def test_every_command_is_listed():
    paths = (path for package in ("mdfe", "reports", "search") for path in (ROOT / package).rglob("*.py"))
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in paths
        if "command_line.run_command(" in path.read_text("utf-8")
    }
    assert modules == set(COMMANDS)
