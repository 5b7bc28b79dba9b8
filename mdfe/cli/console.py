"""Console messages and progress bars."""

import os
from collections.abc import Iterable

from rich import progress
from rich.console import Console

from mdfe.errors import redact_credentials

# Markup is disabled because messages contain user text. Lines are not wrapped, so paths and commands can be copied.
console = Console(markup=False, highlight=False, emoji=False)


def can_redraw() -> bool:
    """Return whether a live display can replace its previous frame.

    A notebook appends every frame, although its kernel sets FORCE_COLOR and gives `!` commands a pseudo-terminal.
    """
    is_notebook = console.is_jupyter or "JPY_PARENT_PID" in os.environ
    return console.is_interactive and console.file.isatty() and not is_notebook


def print_message(text: str) -> None:
    console.print(redact_credentials(text), soft_wrap=True)


def track_progress[T](items: Iterable[T], total: int, label: str) -> Iterable[T]:
    return progress.track(items, label, total, console=console, transient=True, disable=not can_redraw())
