"""Listing directories and reading text files, for all layouts."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mdfe.errors import InputError

type LowercaseNames = dict[str, str]  # The names in a directory, keyed by their lowercase form.

_OUTPUT_DIRECTORY_NAME = re.compile(r"runs|mlruns|mlflow-artifacts|demo-[0-9a-f]{8}")
_WORKSPACE_DIRECTORIES = ("cache", "store", "reports", "logs", "final")


def exclude_command_outputs(entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    """Remove what this project's commands write from the `entries` of one directory.

    A workspace is detected by its contents, and is not skipped entirely, because it may also be the dataset's root.
    """
    names = {entry.name for entry in entries}
    output_names = set(filter(_OUTPUT_DIRECTORY_NAME.fullmatch, names))
    if "mlflow.db" in names:
        output_names.update(_WORKSPACE_DIRECTORIES)
    if "matches.csv" in names:
        output_names.update(name for name in names if name.startswith("matches"))
    if "index.html" in names:  # A report, which has each figure in two formats.
        output_names.update(name.removesuffix(".pdf") + ".png" for name in names if name.endswith(".pdf"))
    return [entry for entry in entries if entry.name not in output_names] if output_names else entries


IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # Not decoded, but listed so that they are refused by name rather than dropped.
    *(".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".tga", ".exr", ".dng"),
)
MAX_TEXT_BYTES = 500_000_000
MAX_DEPTH = 16


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries in name order, without hidden files, archiver metadata and command outputs."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [
                entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"
            ]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from None
    return sorted(exclude_command_outputs(visible_entries), key=lambda entry: entry.name)


def map_lowercase_names(directory: Path) -> LowercaseNames:
    """Return the names in `directory`, keyed by their lowercase form."""
    return {entry.name.lower(): entry.name for entry in reversed(list_visible_entries(directory))}


def resolve_path_case(root: Path, lower_path: str) -> str:
    """Return the spelling on disk of a path under `root` that is given in lower case. Absent names stay as given."""
    names: list[str] = []
    for name in lower_path.split("/"):
        directory = root.joinpath(*names)
        names.append(map_lowercase_names(directory).get(name, name) if directory.is_dir() else name)
    return "/".join(names)


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_visible_entries(directory) if entry.is_dir()]


def iter_image_directories(directory: Path) -> Iterator[Path]:
    """Yield the subdirectories that hold an image at any depth."""
    return (child for child in list_subdirectories(directory) if any(iter_image_paths(child)))


def list_top_level_images(directory: Path) -> list[str]:
    return [entry.name for entry in list_visible_entries(directory) if is_image(entry.name) and not entry.is_dir()]


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def iter_image_paths(directory: Path, depth: int = 0) -> Iterator[str]:
    """Yield the paths of the images at any depth, relative to `directory`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{directory}: directories are nested deeper than the limit of {MAX_DEPTH}")
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            yield from (f"{entry.name}/{path}" for path in iter_image_paths(directory / entry.name, depth + 1))
        elif is_image(entry.name):
            yield entry.name


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 (in Excel, as CSV UTF-8)") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def normalize_path(text: str) -> str:
    return posixpath.normpath(text.strip().replace("\\", "/"))


def normalize_label(text: str) -> str:
    """Collapse whitespace and compose accents (NFC), which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
