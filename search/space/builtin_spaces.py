"""The space files that ship with the package."""

from pathlib import Path

from mdfe.errors import InputError, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has the files inside this package; a checkout has them in its root directory.
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "shipped"
SHIPPED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent / "spaces"


def list_shipped_spaces() -> dict[str, Path]:
    paths = sorted(SHIPPED_DIRECTORY.rglob("*.yaml"))
    return {path.relative_to(SHIPPED_DIRECTORY).with_suffix("").as_posix(): path for path in paths}


def find_spaces(argument: str) -> list[Path]:
    """Return the user's file, else shipped ones, named as `nla`, `spaces/nla.yaml` or `spaces/paper/*.yaml`."""
    path = Path(argument)
    if path.is_file():
        return [path]
    if path.parent != Path() and path.parent.is_dir():  # In the user's own directory, a missing file is an error.
        matches = sorted(path.parent.glob(path.name)) if "*" in path.name else []
    else:
        pattern = argument.removeprefix("./")
        if pattern.startswith("spaces/"):
            pattern = pattern.removeprefix("spaces/").removesuffix(".yaml")
        shipped_spaces = list_shipped_spaces() if pattern.strip("./") else {}
        matches = [shipped_path for name, shipped_path in shipped_spaces.items() if Path(name).match(pattern)]
    if not matches:
        suggestion = format_suggestion(path.stem, list_shipped_spaces())
        raise InputError(f"{argument}: no such space file; of the shipped spaces, {suggestion}")
    return matches
