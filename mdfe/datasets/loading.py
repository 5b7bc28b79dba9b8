"""Finding a dataset's root, detecting its layout and calling the reader for it."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mdfe.datasets.dataset import Dataset
from mdfe.datasets.dataset_config import CONFIG_FILE_NAME, read_dataset_config
from mdfe.datasets.demo import build_demo_annotations, list_demo_validation_entries, write_demo_dataset
from mdfe.datasets.readers import directories, manifests, public
from mdfe.datasets.readers.file_listing import (
    LowercaseNames,
    iter_image_directories,
    iter_image_paths,
    list_subdirectories,
    list_top_level_images,
    map_lowercase_names,
)
from mdfe.datasets.readers.label_files import reject_misnamed_dataset_config
from mdfe.datasets.readers.names import parse_file_name_labels
from mdfe.datasets.readers.unused_files import check_unused_label_files, find_image_tables, format_label_table_advice
from mdfe.errors import InputError


class LayoutReader(NamedTuple):
    """Both functions take a directory and the names in it."""

    detect: Callable[[Path, LowercaseNames], bool]
    read: Callable[[Path, LowercaseNames], Dataset]


# By layout. The first reader that detects its layout is used, so a layout precedes the more general ones.
READERS = {
    "manifest": LayoutReader(manifests.has_manifest, manifests.read_manifest_directory),
    "cityflow": LayoutReader(public.is_cityflow, public.read_cityflow),
    "veri776": LayoutReader(public.is_veri776, public.read_veri776),
    "vric": LayoutReader(public.is_vric, public.read_vric),
    "veriwild": LayoutReader(public.is_veriwild, public.read_veriwild),
    "vehicleid": LayoutReader(public.is_vehicleid, public.read_vehicleid),
    "market": LayoutReader(public.is_market, public.read_market),
    "msmt17": LayoutReader(public.is_msmt17, public.read_msmt17),
    "lists": LayoutReader(manifests.has_split_lists, manifests.read_split_lists),
    "folders": LayoutReader(directories.has_split_directories, directories.read_split_directories),
}
MAX_ROOT_DEPTH = 2  # Levels below `--data` that are searched for the dataset's root.
MAX_ROOT_CANDIDATES = 50  # A level with more directories holds identities, not unpacked archives.
ARCHIVE_NAME = re.compile(r".*\.(zip|rar|tar|t?gz|t?bz2?|t?xz|t?zst|7z|lz4|lzma)(\.\d+)?", re.IGNORECASE)
# zip, gzip, bzip2, xz, Zstandard, 7z, RAR and tar.
ARCHIVE_SIGNATURE = re.compile(
    rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]", re.DOTALL
)
UNSUPPORTED_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def open_dataset(path: Path | None, cache: Path) -> Dataset:
    """Read the dataset at `path`. If `path` is None, generate the demo dataset in `cache` and read that."""
    if path is not None:
        return read_dataset(path)
    manifest = write_demo_dataset(cache)
    dataset = manifests.read_manifest(manifest.parent, manifest.name)
    return replace(
        dataset,
        name="demo",
        layout="demo",
        extra_validation_entries=list_demo_validation_entries(),
        annotations=build_demo_annotations([entry for entries in dataset.splits.values() for entry in entries]),
    )


def read_dataset(path: Path) -> Dataset:
    """Read a manifest file, a dataset's directory, or a directory that the dataset was unpacked into."""
    if not path.exists():
        raise InputError(f"--data {path}: no such file or directory")
    if path.is_file():
        _reject_spreadsheet_or_archive(path)
        reject_misnamed_dataset_config(path.parent)
        dataset = manifests.read_manifest(path.parent, path.name)
    else:
        dataset = _find_and_read_dataset(path)
    dataset = replace(dataset, unused=[*check_unused_label_files(dataset, path), *dataset.unused])
    return replace(dataset, name="own demo") if dataset.name == "demo" else dataset  # The name "demo" is reserved.


def _reject_spreadsheet_or_archive(path: Path) -> None:
    if path.suffix.lower() in UNSUPPORTED_SPREADSHEET_SUFFIXES:
        raise InputError(f"--data {path}: spreadsheets are not read; save it as CSV UTF-8")
    try:
        with path.open("rb") as file:
            header = file.read(512)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if ARCHIVE_NAME.fullmatch(path.name) or ARCHIVE_SIGNATURE.match(header):
        raise InputError(f"--data {path}: unpack the archive, and pass its directory")


def detect_reader(directory: Path) -> Callable[[], Dataset] | None:
    """Return a function that reads `directory`, or None if no reader in `READERS` detects its layout."""
    reject_misnamed_dataset_config(directory)
    file_roles = read_dataset_config(directory).files
    names = {key: name for key, name in map_lowercase_names(directory).items() if file_roles.get(key) != "unused"}
    readers = [READERS["lists"]] if manifests.has_declared_split_lists(directory) else READERS.values()
    return next(
        (functools.partial(reader.read, directory, names) for reader in readers if reader.detect(directory, names)),
        None,
    )


def _find_and_read_dataset(path: Path) -> Dataset:
    root, read = _find_dataset_root(path)
    try:
        for ancestor in root.parents[: len(root.parts) - len(path.parts)]:
            if (config_path := ancestor / CONFIG_FILE_NAME).exists():
                raise InputError(f"{config_path} would have no effect there; move it into the dataset's root, {root}")
        return read()
    except InputError as error:
        # If directory and file names give no labels, an unused table probably does.
        uses_no_table = getattr(read, "func", None) in (directories.read_unsplit_directory, READERS["folders"].read)
        if uses_no_table and (advice := format_label_table_advice(path, find_image_tables(path))):
            raise InputError(
                f"{path} has a table of images that is not used. {advice}\n  Without it: {error}"
            ) from None
        raise


def _find_dataset_root(path: Path) -> tuple[Path, Callable[[], Dataset]]:
    """Search `path` breadth first. Return the root and the function that reads it."""
    candidates = [path]
    for _ in range(MAX_ROOT_DEPTH + 1):
        readers = {directory: reader for directory in candidates if (reader := detect_reader(directory))}
        if len(readers) > 1:
            raise InputError(f"--data {path} holds several datasets; pass one of {', '.join(map(str, readers))}")
        if readers:
            return readers.popitem()
        children = itertools.chain.from_iterable(map(list_subdirectories, candidates))
        candidates = list(itertools.islice(children, MAX_ROOT_CANDIDATES + 1))
        if len(candidates) > MAX_ROOT_CANDIDATES:
            break
    if image_directory := _find_sole_image_subdirectory(path):
        return _find_dataset_root(image_directory)
    if not any(iter_image_paths(path)):
        if archive := next(filter(ARCHIVE_NAME.fullmatch, map_lowercase_names(path).values()), None):
            raise InputError(f"--data {path} holds no images, but the archive {archive}; unpack it")
        raise InputError(f"--data {path}: found no VeRi-776 or other public dataset, no manifest.csv and no images")
    return path, functools.partial(directories.read_unsplit_directory, path)


def _find_sole_image_subdirectory(path: Path) -> Path | None:
    """Return the only image directory in `path`. If it has subdirectories, unlabelled siblings are allowed."""
    children = list(itertools.islice(iter_image_directories(path), 2))
    if len(children) != 1:
        return None
    images = list_top_level_images(path)
    is_wrapper = not images or (list_subdirectories(children[0]) and not any(map(parse_file_name_labels, images)))
    return children[0] if is_wrapper else None
