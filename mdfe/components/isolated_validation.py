"""Validating a parts file in a child process, so that its patches and global state do not reach the driver."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from mdfe.components.dependencies import LOCAL_MODULE_ADVICE, is_installed_module
from mdfe.datasets.split_data import SplitData
from mdfe.errors import InputError
from mdfe.fingerprint.symbol_table import PACKAGE, PARTS_MODULE_PREFIX, ROOT
from mdfe.recipe import Recipe


def validate_components_in_subprocess(
    recipes: Iterable[Recipe], working_directory: Path | None = None, data: SplitData | None = None
) -> None:
    """Run `validate_components`. A child process is started only if a recipe uses a parts file."""
    recipes = list(recipes)
    if not any(part.parts_file for recipe in recipes for part in recipe.selected_parts.values()):
        if any(recipe.backbone_entry.is_traced for recipe in recipes):
            from mdfe.components.validation import validate_components

            validate_components(recipes)
        return
    needs_data = any(recipe.metadata_inputs or recipe.has_plugin_sampler for recipe in recipes)
    import_path = os.pathsep.join([str(ROOT), *(str(Path(entry).resolve()) for entry in sys.path)])
    with tempfile.TemporaryDirectory(prefix="mdfe-check-") as directory:
        result_path = Path(directory, "result")
        process = subprocess.run(
            [sys.executable, "-m", __name__, str(result_path)],
            input=pickle.dumps((recipes, data if needs_data else None)),
            stdout=sys.__stderr__,  # A part's prints must not mix with --json.
            cwd=working_directory,
            env=os.environ | {"PYTHONPATH": import_path},
            start_new_session=True,  # Ctrl-C reaches this process alone, which then kills the child.
        )
        if not result_path.exists():
            raise InputError(f"parts: the validation process ended with exit code {process.returncode}")
        if message := result_path.read_text("utf-8"):
            raise InputError(message)


@contextlib.contextmanager
def restore_environment() -> Iterator[None]:
    """Restore `os.environ` on exit, so that workers do not inherit variables that a parts file sets in the driver."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _find_calling_parts_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame outside the standard library, if it belongs to a parts file."""
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame if frame and frame.f_globals.get("__name__", "").startswith(PARTS_MODULE_PREFIX) else None


def _validate_and_get_first_error(recipes: list[Recipe], data: SplitData | None) -> str:
    """Return the first error message, or "". An audit hook detects local code loaded by `import_module` or `exec`."""
    from mdfe.components.validation import validate_components

    errors = []

    def record_local_module_load(event: str, arguments: tuple[Any, ...]) -> None:
        is_code = event == "open" and str(arguments[0]).endswith((".py", ".pyc"))
        if is_code and (frame := _find_calling_parts_frame(sys._getframe(1))):
            path = Path(arguments[0]).absolute()
            if not (is_installed_module(path) or path.is_relative_to(ROOT / PACKAGE)):
                errors.append(
                    f"parts: {frame.f_code.co_filename}, line {frame.f_lineno}: it loads the local module "
                    f"{path.name.partition('.')[0]}, which is not fingerprinted; {LOCAL_MODULE_ADVICE}"
                )

    sys.addaudithook(record_local_module_load)
    try:
        validate_components(recipes, data)
    except InputError as error:
        errors.append(str(error))
    except Exception as error:  # Outside the user's code, which may have patched what failed.
        errors.append(f"parts: building the network failed after the parts file ran: {type(error).__name__}: {error}")
    return errors[0] if errors else ""


if __name__ == "__main__":
    first_error = _validate_and_get_first_error(*pickle.load(sys.stdin.buffer))
    Path(sys.argv[1]).write_text(first_error, "utf-8", "backslashreplace")
