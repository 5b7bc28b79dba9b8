"""Inferring the identities of a retrieval's images from their dataset, file names or directories."""

import re
from collections.abc import Sequence
from pathlib import Path

from mdfe.datasets.dataset import Dataset, ImageEntry
from mdfe.datasets.loading import detect_reader
from mdfe.datasets.readers.file_listing import normalize_label
from mdfe.datasets.readers.names import is_camera_name, is_distractor, is_junk, parse_file_name_labels, parse_split_name
from mdfe.datasets.readers.tables import list_candidate_dataset_roots
from mdfe.errors import InputError

Labels = dict[Path, ImageEntry]

_MONTH, _DAY, _YEAR = r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])", r"(19|20)\d\d"
_DATE_OR_TIME_PATTERN = re.compile(
    rf"(?<!\d)({_YEAR}{_MONTH}{_DAY}(\d{{4}}|\d{{6}})?|{_YEAR}[-_. ]{_MONTH})(?!\d)"
    r"|(?<!\d)(\d\d?(?P<separator>[-_. ])\d\d?(?P=separator)\d\d(\d\d)?|\d\d?[:h]\d\d)(?!\d)"
    r"|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t?ember|ober)?(?![a-z])"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day",
    re.IGNORECASE,
)
# Whole words that name a split, a recording or a generic collection.
_NON_IDENTITY_PATTERN = re.compile(
    r"(?<![a-z])(train|val|test|query|gallery|split|fold|cam(era)?s?|video|clip|seq(uence)?|scene|session|site|view"
    r"|day|night|week|batch|part|images|imgs|photos|pictures|frames|crops|misc|others?|unknown|unsorted|junk)(?![a-z])",
    re.IGNORECASE,
)


def infer_identity_labels(
    queries: Sequence[Path],
    gallery: Sequence[Path],
    gallery_directory: Path,
    source: str,
    track_count: int | None = None,
) -> tuple[Labels, str]:
    """Return the labels of the images that have any, and a description of their origin.

    `source` is the value of `--identities`. `track_count` is the number of tracks in `gallery`, if it has tracks.
    """
    if source == "none":
        return {}, "not used"
    if source == "folders":
        return _read_directory_labels(queries, gallery, gallery_directory), "directory names"
    dataset_error = ""
    try:
        dataset, labels = _read_dataset_labels(gallery, gallery_directory)
    except InputError as error:  # Retrieval works without labels.
        dataset, labels, dataset_error = None, {}, f"; the dataset that contains the gallery was not used: {error}"
    if dataset and dataset.layout != "folders":
        return labels, f"the dataset at {dataset.root}"
    if all(map(_parse_entry_from_file_name, gallery)):
        entries = {path: entry for path in (*queries, *gallery) if (entry := _parse_entry_from_file_name(path))}
        return {path: entry for path, entry in entries.items() if not is_junk(entry.identity)}, "file names"
    if labels.keys().isdisjoint(queries):
        labels = _read_directory_labels(queries, gallery, gallery_directory)
    identities = sorted({entry.identity for entry in labels.values()})
    if name := next(filter(_is_non_identity_name, identities), None):
        return {}, f"unknown: '{name}' does not look like an identity (if it is one, pass --identities folders)"
    if len({labels[path].identity for path in gallery if path in labels}) == track_count:
        return {}, "unknown: each directory is one track (if each is also one identity, pass --identities folders)"
    if len(identities) < 2:
        return {}, f"unknown{dataset_error}"
    return labels, f"directory names (if they are not identities, pass --identities none){dataset_error}"


def _read_dataset_labels(gallery: Sequence[Path], gallery_directory: Path) -> tuple[Dataset | None, Labels]:
    for directory in list_candidate_dataset_roots([gallery_directory]):
        if directory.is_dir() and (read_dataset := detect_reader(directory)):
            dataset = read_dataset()
            entries = [*dataset.train, *(entry for test in dataset.tests.values() for entry in test.images)]
            labels = {dataset.root / entry.path: entry for entry in entries}
            if not labels.keys().isdisjoint(gallery):
                return dataset, labels
    return None, {}


def _is_non_identity_name(name: str) -> bool:
    is_split_or_camera = parse_split_name(name) or is_camera_name(name)
    return bool(is_split_or_camera or _DATE_OR_TIME_PATTERN.search(name) or _NON_IDENTITY_PATTERN.search(name))


def _parse_entry_from_file_name(path: Path) -> ImageEntry | None:
    """Return the labels in a file name such as `0123_c007_00012345_0.jpg`. Each distractor is its own identity."""
    labels = parse_file_name_labels(path.name)
    if not labels or _DATE_OR_TIME_PATTERN.search(labels[0]):
        return None
    return ImageEntry(str(path), str(path) if is_distractor(path.name) else labels[0], labels[1])


def _read_directory_labels(queries: Sequence[Path], gallery: Sequence[Path], gallery_directory: Path) -> Labels:
    """A query outside the gallery is labelled if its directory has the name of one of the gallery's subdirectories."""
    gallery_labels = {
        path: normalize_label(path.relative_to(gallery_directory).parts[0])
        for path in (*gallery, *queries)
        if path.is_relative_to(gallery_directory) and path.parent != gallery_directory
    }
    identities = set(gallery_labels.values())
    # Training identities are distinct from test identities, even if both are numbered from 0.
    test_queries = [path for path in queries if parse_split_name(path.parent.parent.name) != "train"]
    query_labels = {path: name for path in test_queries if (name := normalize_label(path.parent.name)) in identities}
    labels = query_labels | gallery_labels
    return {path: ImageEntry(str(path), name) for path, name in labels.items() if not is_junk(name)}
