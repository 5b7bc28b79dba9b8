"""List the shipped spaces, or copy one to edit."""

import argparse
import shlex
from pathlib import Path

from mdfe.cli import command_line
from mdfe.errors import InputError
from search.space.builtin_spaces import find_spaces, list_shipped_spaces


def list_or_copy_spaces(arguments: argparse.Namespace) -> command_line.CommandResult:
    if arguments.name is None:
        questions = {
            name: path.read_text("utf-8").splitlines()[0].lstrip("# ") for name, path in list_shipped_spaces().items()
        }
        for name, question in questions.items():
            print(f"{name:15}{question}")
        return questions, True
    source, *others = find_spaces(arguments.name)
    if others:
        raise InputError(f"{arguments.name} names several spaces; copy one at a time")
    target = arguments.to or Path(source.name)
    if target.exists():
        raise InputError(f"{target} exists; pass another --to")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source.read_bytes())
    print(f"Edit {target}, then: python -m search.run {shlex.quote(str(target))}")
    return {"file": target}, True


if __name__ == "__main__":
    options = command_line.create_parser("search.spaces", __doc__)
    options.add_argument("name", nargs="?", metavar="NAME", help="the space to copy")
    options.add_argument("--to", type=command_line.parse_path, metavar="FILE", help="where to copy it (NAME.yaml)")
    command_line.run_command(options, list_or_copy_spaces)
