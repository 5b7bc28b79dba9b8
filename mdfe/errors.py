"""Exception types, and helpers for their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid user input. Commands print the message without a traceback and exit with 2."""


class CudaContextError(RuntimeError):
    """An optimisation left CUDA unusable. Training can continue in a new process that sets `variable` to 0."""

    def __init__(self, variable: str, reason: str) -> None:
        super().__init__(variable, reason)
        self.variable, self.reason = variable, reason

    def __str__(self) -> str:
        return f"CUDA is unusable after {self.reason}; continuing in a new process with {self.variable}=0"


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return "did you mean ...?" with the choice closest to `word`, or list all `choices` if none is close."""
    choices = list(choices)
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(choices)}"


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, such as a file or key name, to the message of an `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None


def redact_credentials(text: str) -> str:
    """Mask the credentials of every URI in `text` before it is printed or stored."""
    text = re.sub(r"://\S*@", "://***@", text)
    # If its scheme is mistyped or omitted, a URI still has a colon before its @.
    text = re.sub(r"""(?<![^\s'"(/=])[^\s'"(/=:]*(?::|%3A)(?!//\*\*\*@)\S*(?:@|%40)""", "***@", text)
    return re.sub(r"(?i)([?&][\w-]*(?:password|pwd|secret|token|key)[\w-]*=)[^&\s]+", r"\1***", text)
