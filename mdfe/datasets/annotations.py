"""Labels other than identities: the cameras and attributes that a loss may use, and tracks.

Files that hold only such labels are read on demand, so an error in one affects no other use of the dataset.
"""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import Dataset, ImageEntry
from mdfe.datasets.dataset_config import format_config_advice, format_config_mapping_line
from mdfe.datasets.geometry import parse_image_reference
from mdfe.datasets.readers.assembly import get_file_name
from mdfe.datasets.readers.file_listing import is_image, map_lowercase_names, read_text
from mdfe.datasets.readers.label_files import TABLE_SUFFIXES
from mdfe.datasets.readers.names import is_missing_value, parse_file_name_labels
from mdfe.datasets.readers.public import VERI_ATTRIBUTE_FILE, VERI_TRACK_FILE, read_xml_items
from mdfe.datasets.readers.tables import find_track_tables, list_candidate_dataset_roots, read_table_tracks
from mdfe.errors import InputError

# What identifies a track, from its widest scope to its own name, as in (identity, camera, track).
type TrackKey = tuple[str, ...]

MISSING_CODE = -1
VERI_LAYOUTS = ("veri776", "veri776-part")
VERI_ATTRIBUTE_FIELDS = {"colour": "colorID", "type": "typeID"}


@dataclass(frozen=True)
class CategoricalLabels:
    codes: np.ndarray  # int64 [N]: each image's index into `names`, or `MISSING_CODE`.
    names: tuple[str, ...]  # Sorted.

    @classmethod
    def from_values(cls, values: Sequence[str]) -> "CategoricalLabels":
        """An empty string, or a placeholder such as `#N/A`, is a missing value."""
        names = tuple(sorted(value for value in set(values) if value and not is_missing_value(value)))
        codes = {name: code for code, name in enumerate(names)}
        return cls(np.array([codes.get(value, MISSING_CODE) for value in values], np.int64), names)


@dataclass(frozen=True)
class ImageTracks:
    names: list[str]  # One per image.
    source: str  # Completes the sentence "Tracks come from ...".


def encode_cameras(dataset: Dataset, paths: Sequence[str]) -> CategoricalLabels:
    """Return the cameras of the training images at `paths`."""
    cameras_by_path = {entry.path: entry.camera for entry in dataset.train}
    cameras = CategoricalLabels.from_values([cameras_by_path[path] for path in paths])
    if not cameras.names:
        raise InputError(
            f"{dataset.root}: a loss declares `cameras`, but the training images have none; list them in a manifest "
            "with a `camera` column"
        )
    return cameras


def read_training_attributes(dataset: Dataset, paths: Sequence[str]) -> dict[str, CategoricalLabels]:
    """Return the attributes of the training images at `paths`, by attribute name in sorted order."""
    if dataset.layout in VERI_LAYOUTS:
        items = read_xml_items(_find_veri_file(dataset.root, VERI_ATTRIBUTE_FILE, "the colours and types"))
        rows = [items.get(path.rpartition("/")[2], {}) for path in paths]
        values = {name: [row.get(field, "") for row in rows] for name, field in VERI_ATTRIBUTE_FIELDS.items()}
    else:
        columns = dataset.annotations.attributes
        values = {name: [columns[name].get(path, "") for path in paths] for name in sorted(columns)}
    if not values:
        advice = _format_column_advice(dataset, "attribute", "a column per attribute")
        raise InputError(f"{dataset.root}: a loss declares `attributes`, but the dataset has none; {advice}")
    attributes = {name: CategoricalLabels.from_values(column) for name, column in values.items()}
    for name, labels in attributes.items():
        if not labels.names:
            raise InputError(f"{dataset.root}: no training image has a value for the attribute '{name}'")
    return attributes


def read_tracks(dataset: Dataset, entries: Sequence[ImageEntry], optional_paths: Container[str] = ()) -> list[str]:
    """Return the track of each of `entries`. A track has one identity and one camera, and a unique name.

    Only the entries at `optional_paths` may have no track, and then get "".
    """
    if dataset.layout in VERI_LAYOUTS:
        tracks_by_name = _read_veri_tracks(_find_veri_file(dataset.root, VERI_TRACK_FILE, "the tracks"))
        tracks = {
            entry.path: tracks_by_name.get(get_file_name(entry), "")  # A query has the name of its gallery copy.
            for task in dataset.tests.values()
            for entry in task.images
        }
        source = VERI_TRACK_FILE
    else:
        tracks, source = dataset.annotations.tracks, dataset.annotations.tracks_from
    if not source:
        advice = _format_column_advice(dataset, "track", "a `track` column")
        raise InputError(f"{dataset.root}: the dataset has no tracks; {advice}")
    keys = {
        entry.path: (entry.identity, entry.camera, track)
        for entry in itertools.chain(dataset.train, *(task.images for task in dataset.tests.values()))
        if (track := tracks.get(entry.path))
    }
    missing_paths = [entry.path for entry in entries if entry.path not in keys and entry.path not in optional_paths]
    _reject_images_without_track([str(dataset.root / path) for path in missing_paths], source)
    names = _assign_unique_track_names(keys.values())
    return [names[keys[entry.path]] if entry.path in keys else "" for entry in entries]


def find_image_tracks(paths: Sequence[Path], sources: Sequence[Path]) -> ImageTracks:
    """Return the track of each of `paths` (absolute), which were listed from the files and directories `sources`.

    A table or VeRi's track file at or above a source takes precedence over the directory structure.
    """
    results: list[tuple[dict[Path, TrackKey], str]] = []
    image_files = set()
    for source in sources:
        if source.is_dir():
            prefix = f"{source.resolve()}/"
            images = [path for path in paths if str(path).startswith(prefix)]
            results.append(
                _find_tracks_in_label_files(images, source.resolve()) or _infer_tracks_from_directories(images)
            )
        elif (file := source.parent.resolve() / source.name).suffix.lower() in TABLE_SUFFIXES:
            results.append((read_table_tracks(file.parent, file), f"the track column of {file}"))
        else:
            image_files.add(str(file))
    images_by_directory: dict[Path, list[Path]] = {}
    for path in paths:
        if parse_image_reference(str(path))[0] in image_files:
            images_by_directory.setdefault(path.parent, []).append(path)
    for directory, images in images_by_directory.items():
        single_tracks = {path: path.parts for path in images}, "single images, each as a track of its own"
        results.append(_find_tracks_in_label_files(images, directory) or single_tracks)
    keys = {path: key for source_keys, _ in results for path, key in source_keys.items()}
    description = " and ".join(dict.fromkeys(description for _, description in results))
    _reject_images_without_track([str(path) for path in paths if path not in keys], description)
    names = _assign_unique_track_names(keys[path] for path in paths)
    return ImageTracks([names[keys[path]] for path in paths], description)


def _find_tracks_in_label_files(images: Sequence[Path], directory: Path) -> tuple[dict[Path, TrackKey], str] | None:
    """Return the tracks that the nearest files in or above `directory` give to `images`, and the source text."""
    for root in list_candidate_dataset_roots([directory]):
        keys: dict[Path, TrackKey] = {}
        used_tables = []
        for table_path in find_track_tables(root):
            table_keys = read_table_tracks(root, table_path)
            if matches := {path: table_keys[path] for path in images if path in table_keys}:
                keys |= matches
                used_tables.append(str(table_path))
        if keys:
            return keys, f"the track column of {', '.join(used_tables)}"
        if (track_file := root / VERI_TRACK_FILE).is_file():
            tracks = _read_veri_tracks(track_file)
            keys = {path: (str(root), tracks[path.name]) for path in images if path.name in tracks}
            if keys:
                return keys, str(track_file)
    return None


def _infer_tracks_from_directories(paths: Sequence[Path]) -> tuple[dict[Path, TrackKey], str]:
    """Return one track key per directory, and the source text. Raise InputError if its file-name labels differ."""
    first_labels: dict[Path, tuple[tuple[str, str], str]] = {}
    for path in paths:
        if labels := parse_file_name_labels(path.name):
            expected_labels, first_name = first_labels.setdefault(path.parent, (labels, path.name))
            if labels != expected_labels:
                raise InputError(
                    f"{path.parent} is not one track: {first_name} and {path.name} differ in identity or camera; use "
                    f"a directory per track, a table with the columns `path` and `track`, or VeRi's {VERI_TRACK_FILE}"
                )
    return {path: path.parent.parts for path in paths}, "the directory of each image"


def _assign_unique_track_names(keys: Iterable[TrackKey]) -> dict[TrackKey, str]:
    """Name each track by as many of the last fields of its key as are needed to make all names different."""
    distinct_keys = set(keys)
    names: dict[TrackKey, str] = {}
    for length in range(1, max(map(len, distinct_keys), default=0) + 1):
        names = {key: "/".join(filter(None, key[-length:])) for key in distinct_keys}
        if len(set(names.values())) == len(names):
            break
    return names


def _reject_images_without_track(paths_without_track: Sequence[str], source: str) -> None:
    if paths_without_track:
        amount = format_count(len(paths_without_track), "image has", "images have")
        raise InputError(f"{amount} no track in {source}, such as {paths_without_track[0]}")


def _read_veri_tracks(path: Path) -> Mapping[str, str]:
    """Return the track of each image, by file name. Each line has a track's name and then its images."""
    tracks: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.split()):
            continue
        track, *file_names = cells
        if is_image(track) or not all(map(is_image, file_names)):
            raise InputError(f"{path}: line {line_number}: expected `TRACK IMAGE IMAGE ...`, not `{line[:80]}`")
        for file_name in file_names:
            if tracks.setdefault(file_name, track) != track:
                raise InputError(f"{path}: line {line_number}: {file_name} is also in the track {tracks[file_name]}")
    return tracks


def _find_veri_file(root: Path, name: str, content: str) -> Path:
    if name not in (names := map_lowercase_names(root)):
        raise InputError(f"{root / name} is missing; it ships with VeRi-776, and lists {content}")
    return root / names[name]


def _format_column_advice(dataset: Dataset, role: str, columns: str) -> str:
    advice = format_config_advice(dataset.root, format_config_mapping_line(dataset.root, "columns", {"NAME": role}))
    if dataset.layout in ("manifest", "lists"):
        return f"to use the column NAME, {advice}"
    return f"list the images in a manifest with {columns}" + f", and {advice}" * (role == "attribute")
