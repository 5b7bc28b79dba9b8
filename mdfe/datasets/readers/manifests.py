"""Readers for datasets that tables describe: one manifest, or a list per split such as train.csv and query.csv."""

import re
from pathlib import Path

from mdfe.datasets.dataset import Dataset, DatasetLabels, EntriesBySplit, ImageEntry
from mdfe.datasets.dataset_config import CONFIG_FILE_NAME, SPLIT_ROLES, read_dataset_config
from mdfe.datasets.readers.assembly import assemble_dataset
from mdfe.datasets.readers.columns import find_columns_named_for_role, require_declared_columns_exist
from mdfe.datasets.readers.file_listing import LowercaseNames, is_image, list_top_level_images, resolve_path_case
from mdfe.datasets.readers.label_files import MAX_SUBDIRECTORIES, TABLE_SUFFIXES, RawTable, read_text_sample
from mdfe.datasets.readers.names import (
    UnknownSplitError,
    assign_split_roles,
    find_split_word,
    parse_file_name_labels,
    parse_split_name,
    split_words,
)
from mdfe.datasets.readers.tables import merge_table_metadata, parse_table, read_label_table
from mdfe.errors import InputError, prefix_errors

MANIFEST_NAMES = ("manifest.csv", "manifest.parquet")
# The splits whose directories may hold a list's images, if the list's own split has no directory.
PARENT_SPLITS = {"query": ("test",), "gallery": ("test",), "validation": ("train",), "train and validation": ("train",)}
_INTEGER_LABEL = re.compile(r"(\d{1,30})(\.0+)?")


def has_manifest(directory: Path, names: LowercaseNames) -> bool:
    return _find_manifest(directory, names) is not None


def read_manifest_directory(root: Path, names: LowercaseNames) -> Dataset:
    return read_manifest(root, _find_manifest(root, names) or MANIFEST_NAMES[0])


def _find_manifest(root: Path, names: LowercaseNames) -> str | None:
    declared = [name for name, role in read_dataset_config(root).files.items() if role == "manifest"]
    if len(declared) > 1:
        raise InputError(f"{root / CONFIG_FILE_NAME}: files: {' and '.join(declared)} are both the manifest; keep one")
    if declared:
        return resolve_path_case(root, declared[0])
    return next((names[name] for name in MANIFEST_NAMES if name in names), None)


def read_manifest(root: Path, file: str) -> Dataset:
    """Read the table `file` (relative to `root`), which lists all images of the dataset."""
    path = root / file
    table = read_label_table(root, file, list(dict.fromkeys([file.rpartition("/")[0], "", "images"])))
    require_declared_columns_exist(root, [table.header])
    entries_by_name = table.labels.splits
    try:
        roles, notes = ({"": ""}, []) if "" in entries_by_name else assign_split_roles(root, entries_by_name)
    except InputError as error:
        location = f"line {table.first_lines[error.name]}: " if isinstance(error, UnknownSplitError) else ""
        raise InputError(f"{path}: {location}{error}") from None
    labels = DatasetLabels({}, table.describe_source("identity", file), table.describe_source("camera", file), notes)
    for split, role in roles.items():
        labels.splits.setdefault(role, []).extend(entries_by_name[split])
    merge_table_metadata([table], labels)
    return assemble_dataset(root.name if path.stem.lower() == "manifest" else path.stem, "manifest", root, labels)


def has_declared_split_lists(directory: Path) -> bool:
    """Return whether the dataset config gives any file the role of a split."""
    return any(role in SPLIT_ROLES and role != "unused" for role in read_dataset_config(directory).files.values())


def has_split_lists(directory: Path, names: LowercaseNames) -> bool:
    """Return whether to read split lists. With split directories present, the lists must add labels."""
    if not (lists := _find_split_lists(directory, names)):
        return False
    split_directories = [
        name for name in names.values() if "." not in name and parse_split_name(name) and (directory / name).is_dir()
    ]
    if has_declared_split_lists(directory) or (not split_directories and len(lists) > 1):
        return True
    if not (table := _parse_split_list_sample(directory, min(lists))):  # Notes or statistics that only share the name.
        return False
    has_unlabelled_images = any(
        not parse_file_name_labels(name)
        for split in split_directories
        for name in list_top_level_images(directory / split)[:1]
    )
    has_cameras = bool(find_columns_named_for_role(table.header, "camera")) and len(lists) >= len(split_directories)
    list_splits, directory_splits = (set(map(parse_split_name, group)) for group in (lists.values(), split_directories))
    divides_test = {"query", "gallery"} <= list_splits - directory_splits and directory_splits - list_splits <= {"test"}
    return not split_directories or has_unlabelled_images or has_cameras or divides_test


def read_split_lists(root: Path, names: LowercaseNames) -> Dataset:
    tables = {
        file: read_label_table(root, file, _list_base_directories(root, names, file, split), split)
        for file, split in _find_split_lists(root, names).items()
    }
    require_declared_columns_exist(root, [table.header for table in tables.values()])
    # One file may hold several splits: test.csv may have a column that marks the queries.
    file_splits = [(file, split) for file, table in tables.items() for split in table.labels.splits]
    with prefix_errors(f"{root}: "):
        roles, notes = assign_split_roles(root, dict.fromkeys(split for _, split in file_splits))
    used_splits = [(roles[split], file, split) for file, split in file_splits if split in roles]
    test_files = {"camera" in tables[file].columns: file for role, file, _ in used_splits if role != "train"}
    if len(test_files) > 1:
        raise InputError(
            f"{root / test_files[False]} has no cameras, while {test_files[True]} has; give both or neither"
        )
    splits: EntriesBySplit = {}
    identity_spellings: dict[int, str] = {}
    camera_spellings: dict[int, str] = {}
    for role, file, split in sorted(used_splits, key=lambda used_split: used_split[0] != "train"):
        # Sorted as a directory listing of the same images would be.
        entries = sorted(tables[file].labels.splits[split], key=lambda entry: entry.path.split("/"))
        identities = _unify_integer_label_spellings({entry.identity for entry in entries}, identity_spellings)
        cameras = _unify_integer_label_spellings({entry.camera for entry in entries}, camera_spellings)
        splits.setdefault(role, []).extend(
            ImageEntry(entry.path, identities[entry.identity], cameras[entry.camera]) for entry in entries
        )
    widest_table = max(tables.values(), key=lambda table: len(table.columns))
    file_names = ", ".join(dict.fromkeys(file for _, file, _ in used_splits))
    identities_from, cameras_from = (widest_table.describe_source(role, file_names) for role in ("identity", "camera"))
    labels = DatasetLabels(splits, identities_from, cameras_from, notes)
    merge_table_metadata(tables.values(), labels)
    return assemble_dataset(root.name, "lists", root, labels)


def _unify_integer_label_spellings(labels: set[str], first_spellings: dict[int, str]) -> dict[str, str]:
    """Map each integer label to its spelling in `first_spellings`, and add the new ones to it.

    A spreadsheet turns one list's 007 into 7 or 7.0.
    """
    numbers = {label: int(match[1]) for label in labels if (match := _INTEGER_LABEL.fullmatch(label))}
    if len(set(numbers.values())) < len(numbers):  # This list distinguishes 007 from 7, so its labels are text.
        numbers = {}
    return {label: first_spellings.setdefault(numbers[label], label) if label in numbers else label for label in labels}


def _find_split_lists(directory: Path, names: LowercaseNames) -> dict[str, str]:
    """Return each list's split name, by file. Among lists of one stem, the first in `TABLE_SUFFIXES` is used."""
    config = read_dataset_config(directory)
    names_by_stem = {
        stem: name
        for suffix in reversed(TABLE_SUFFIXES)
        for lowercase_name, name in names.items()
        if (stem := lowercase_name.removesuffix(suffix)) != lowercase_name and lowercase_name not in config.files
    }
    detected = {
        name: Path(name).stem for stem, name in names_by_stem.items() if parse_split_name(stem) or stem in config.splits
    }
    declared = {
        resolve_path_case(directory, name): role for name, role in config.files.items() if role in SPLIT_ROLES[:-1]
    }
    if not detected and not declared:
        detected = _find_split_lists_with_shared_affix(directory, names_by_stem)
    detected = {name: split for name, split in detected.items() if parse_split_name(split) not in declared.values()}
    return dict(sorted((detected | declared).items()))


def _find_split_lists_with_shared_affix(directory: Path, names_by_stem: dict[str, str]) -> dict[str, str]:
    """Return the only set of tables whose names differ just in the split, such as Ebay_train.txt and Ebay_test.txt."""
    lists_by_affix: dict[tuple[str, ...], dict[str, str]] = {}
    for stem, name in names_by_stem.items():
        if split := find_split_word(stem):
            affix = tuple(word for word in split_words(stem) if not parse_split_name(word))
            lists_by_affix.setdefault(affix, {})[name] = split
    candidates = [
        lists
        for lists in lists_by_affix.values()
        if len(lists) > 1 and all(_parse_split_list_sample(directory, name) for name in lists)
    ]
    return candidates[0] if len(candidates) == 1 else {}


def _parse_split_list_sample(directory: Path, file: str) -> RawTable | None:
    """Return None if `file` is not a table of images and identities."""
    try:
        table = parse_table(directory, directory / file, read_text_sample(directory / file)[0])
    except InputError:
        return None
    declared_roles = read_dataset_config(directory).columns.values()
    has_identities = find_columns_named_for_role(table.header, "identity") or "identity" in declared_roles
    return table if has_identities or not table.has_header else None


def _list_base_directories(root: Path, names: LowercaseNames, file: str, split_name: str) -> list[str]:
    """Return the directories that the paths in the list `file` may be relative to, in order of preference."""
    split = parse_split_name(split_name)
    directories = [name for name in names.values() if not name[0].isdecimal() and not is_image(name)]
    directories.sort(key=lambda name: not parse_split_name(name))  # train/ precedes mask_train_v2/.
    splits = {
        name: parse_split_name(find_split_word(name))
        for name in directories[:MAX_SUBDIRECTORIES]
        if (root / name).is_dir()
    }
    same_split = [name for name in splits if split and splits[name] == split]
    parent_split = [name for name in splits if splits[name] in PARENT_SPLITS.get(split or "", ())]
    no_split = [name for name in splits if not splits[name]]
    bases = ["", file.rpartition("/")[0], *same_split, "images", "..", *parent_split]
    return list(dict.fromkeys(bases + (no_split if len(no_split) == 1 else [])))
