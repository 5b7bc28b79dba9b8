"""Reading a table's image paths, labels and crops, for datasets and for commands that need no labels."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import Annotations, DatasetLabels, ImageEntry
from mdfe.datasets.dataset_config import format_config_advice, format_config_mapping_line, read_dataset_config
from mdfe.datasets.readers.boxes import apply_crop_boxes, find_box_columns
from mdfe.datasets.readers.columns import (
    ColumnRoles,
    assign_column_roles,
    find_track_column,
    is_header,
    make_missing_identity_column_error,
    parse_boolean_cell,
)
from mdfe.datasets.readers.file_listing import normalize_label, normalize_path, resolve_path_case
from mdfe.datasets.readers.label_files import (
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    RawTable,
    find_label_files,
    read_raw_table,
    read_text_sample,
)
from mdfe.datasets.readers.names import (
    JUNK,
    find_split_word,
    is_junk,
    is_missing_value,
    parse_file_name_labels,
    parse_split_name,
)
from mdfe.datasets.readers.unused_columns import list_unused_columns, reject_ambiguous_unused_columns
from mdfe.errors import InputError, prefix_errors

PATH_SAMPLE_SIZE = 100
SPLIT_INITIALS = {"q": "query", "g": "gallery"}


@dataclass(frozen=True)
class LabelTable:
    labels: DatasetLabels  # Its splits are keyed by name, not yet by role.
    first_lines: dict[str, int]  # The first line number of each split.
    header: list[str]
    columns: dict[str, str]  # The table's own name for each role that it has.

    def describe_source(self, role: str, file_names: str) -> str:
        return f"the column '{self.columns[role]}' of {file_names}" if role in self.columns else "file names"


def parse_table(root: Path, path: Path, text: str | None = None) -> RawTable:
    return read_raw_table(path, functools.partial(is_header, read_dataset_config(root).columns), text)


def read_label_table(
    root: Path, file: str, base_directories: Sequence[str] = ("",), default_split: str = ""
) -> LabelTable:
    """Read `file`, whose paths start at the first of `base_directories` that has them. All are relative to `root`.

    `default_split` is the split of all rows if the table has no split column.
    """
    table, config = parse_table(root, root / file), read_dataset_config(root)
    with prefix_errors(f"{root / file}: "):
        # A protocol such as VRIC's has one query and one gallery image per identity.
        roles = assign_column_roles(
            root, table, allow_unique_identities=parse_split_name(default_split) in ("query", "gallery")
        )
        paths = resolve_image_paths(root, _get_required_cells(roles, "path"), base_directories)
        identities = _resolve_row_identities(root, roles, paths)
        paths, box_indices = apply_crop_boxes(root, roles, paths)
        reject_ambiguous_unused_columns(root, roles)
        cameras = _normalize_label_cells(
            _get_optional_cells(roles, "camera") if not config.cameras else roles.get_values("camera")
        )
        row_splits = resolve_row_splits(root, roles, default_split)
        entries_by_split: dict[str, dict[str, ImageEntry]] = {}
        first_lines: dict[str, int] = {}
        entries = map(ImageEntry, paths, identities, cameras or itertools.repeat(""))
        for row, (entry, splits) in enumerate(zip(entries, row_splits, strict=True)):
            for split in splits:
                if split not in entries_by_split:
                    entries_by_split[split], first_lines[split] = {}, table.line_numbers[row]
                if entries_by_split[split].setdefault(entry.path, entry) is not entry:
                    raise table.make_error(row, f"{entry.path} is listed twice")
    labels = DatasetLabels(
        {split: list(split_entries.values()) for split, split_entries in entries_by_split.items()},
        "",
        label_files=[file],
    )
    labels.identity_kind, labels.annotations = roles.identity_kind, _read_annotations(roles, paths, file)
    if roles.video_indices:
        videos = map("/".join, zip(*(table.columns[index] for index in roles.video_indices), strict=True))
        labels.videos = dict(zip(paths, videos, strict=True))
        labels.videos_from = f"the column {' and '.join(repr(table.header[index]) for index in roles.video_indices)}"
    if box_indices:
        names = ", ".join(table.header[index] for index in box_indices)
        labels.notes.append(f"The images of {file} are cropped to the boxes in {names}.")
    if unassigned_count := row_splits.count(()):
        labels.notes.append(f"Not used: {format_count(unassigned_count, 'row')} of {file}, neither query nor gallery.")
    if unused := list_unused_columns(roles, box_indices):
        labels.unused.append(f"columns of {file}: {', '.join(unused)}")
    columns = {role: table.header[index] for role, index in roles.indices.items() if any(table.columns[index])}
    return LabelTable(labels, first_lines, table.header, columns)


def _read_annotations(roles: ColumnRoles, paths: list[str], file: str) -> Annotations:
    header, annotations = roles.table.header, Annotations()
    for index in roles.attribute_indices:
        values = _normalize_label_cells(roles.table.columns[index])
        annotations.attributes[header[index].lower()] = dict(zip(paths, values, strict=True))
    if (track_index := find_track_column(roles)) is not None:
        annotations.tracks = dict(zip(paths, _get_track_cells(roles, track_index), strict=True))
        annotations.tracks_from = f"the column '{header[track_index]}' of {file}"
    return annotations


def _get_track_cells(roles: ColumnRoles, track_index: int) -> list[str]:
    """Return each row's track, prefixed with its video if the table has videos, or "" for a missing value."""
    tracks = _normalize_label_cells(roles.table.columns[track_index])
    missing = {track for track in set(tracks) if not track or is_missing_value(track) or is_junk(track)}
    rows = zip(*(roles.table.columns[index] for index in roles.video_indices), tracks, strict=True)
    return ["" if row[-1] in missing else "/".join(row) for row in rows]


def merge_table_metadata(tables: Iterable[LabelTable], target: DatasetLabels) -> None:
    """Merge the notes, file names, annotations, videos and identity kind of `tables` into `target`."""
    for source in (table.labels for table in tables):
        target.notes += source.notes
        target.unused += source.unused
        target.label_files += source.label_files
        target.annotations.merge(source.annotations)
        target.videos |= source.videos
        target.videos_from = target.videos_from or source.videos_from
        target.identity_kind = max(target.identity_kind, source.identity_kind)


def _get_required_cells(roles: ColumnRoles, role: str) -> list[str]:
    cells = roles.get_values(role)
    if "" in cells:
        raise roles.table.make_error(cells.index(""), f"the {role} is empty")
    return cells


def _get_optional_cells(roles: ColumnRoles, role: str) -> list[str]:
    """Return the cells of the column with `role`, or [] if all are empty. Raise InputError if only some are."""
    return _get_required_cells(roles, role) if any(roles.get_values(role)) else []


def _normalize_label_cells(cells: list[str]) -> list[str]:
    cleaned = {cell: normalize_label(cell) for cell in set(cells)}
    # Where tables from pandas were joined, one integer is both 7 and 7.0.
    cleaned |= {cell: cell[:-2] for cell in cleaned if cell.endswith(".0") and cell[:-2] in cleaned}
    return list(map(cleaned.__getitem__, cells))


def resolve_image_paths(root: Path, cells: list[str], base_directories: Sequence[str]) -> list[str]:
    paths = list(map(normalize_path, cells))
    for base in base_directories if len(base_directories) > 1 else ():
        if any((root / base / path).is_file() for path in paths[:PATH_SAMPLE_SIZE]):
            break
    else:
        base = base_directories[0]
    return [path if path.startswith("/") else normalize_path(f"{base}/{path}") for path in paths] if base else paths


def _resolve_row_identities(root: Path, roles: ColumnRoles, paths: list[str]) -> list[str]:
    config, table = read_dataset_config(root), roles.table
    if config.names and "identity" in config.names.groupindex:
        identities = [""] * len(paths)  # `assemble_dataset` applies the pattern.
    elif "identity" in roles.indices:
        identities = _normalize_label_cells(roles.get_values("identity"))
        if "" in identities and not config.missing:
            suggested_fix = f"fill it in, or, to exclude such images, {format_config_advice(root, 'missing: unused')}"
            raise table.make_error(identities.index(""), f"the identity is empty; {suggested_fix}")
    else:
        labels = [parse_file_name_labels(path.rpartition("/")[2]) for path in paths]
        if not any(labels):
            raise make_missing_identity_column_error(root, roles)
        if None in labels:
            row = labels.index(None)
            raise table.make_error(
                row, f"{paths[row]} has no identity; add the header `path,identity`, and that column"
            )
        identities = [label[0] for label in labels if label]
    if "is_junk" in roles.indices:
        junk_flags = _parse_boolean_column(roles, "is_junk")
        return [JUNK if flag else identity for identity, flag in zip(identities, junk_flags, strict=True)]
    return identities


def _parse_boolean_column(roles: ColumnRoles, role: str) -> list[bool]:
    """Return an empty list if no column has `role`. A cell may also be a split name, such as `query` for is_query."""
    cells, flags = roles.get_values(role), {}
    for cell in dict.fromkeys(cells):
        flag, split = parse_boolean_cell(cell), SPLIT_INITIALS.get(cell.lower()) or parse_split_name(cell)
        if flag is None and not split:
            name = roles.table.header[roles.indices[role]]
            raise roles.table.make_error(cells.index(cell), f"'{cell}' in the column '{name}' is not true or false")
        flags[cell] = flag or f"is_{split}" == role
    return list(map(flags.__getitem__, cells))


def resolve_row_splits(root: Path, roles: ColumnRoles, default_split: str) -> list[tuple[str, ...]]:
    """Return the names of the splits that each row belongs to. `("",)` means that the table has no splits."""
    row_count = len(roles.table.line_numbers)
    if cells := _get_optional_cells(roles, "split"):
        lowered = {cell: cell.lower() for cell in set(cells)}
        names = list(map(lowered.__getitem__, cells))
    elif flags := _parse_boolean_column(roles, "is_train") or [
        not flag for flag in _parse_boolean_column(roles, "is_test")
    ]:
        names = ["train" if flag else "test" for flag in flags]
    else:
        names = [default_split] * row_count
    is_query, is_gallery = (
        _parse_boolean_column(roles, role) or [False] * row_count for role in ("is_query", "is_gallery")
    )
    if not any(is_query) and not any(is_gallery):
        singletons = {name: (name,) for name in set(names)}
        return list(map(singletons.__getitem__, names))
    return _split_rows_into_query_and_gallery(root, roles, names, is_query, is_gallery)


def _split_rows_into_query_and_gallery(
    root: Path, roles: ColumnRoles, names: list[str], is_query: list[bool], is_gallery: list[bool]
) -> list[tuple[str, ...]]:
    """Divide the splits that have flagged rows into query and gallery."""
    table, declared = roles.table, read_dataset_config(root).splits
    split_roles = {name: declared.get(name.lower()) or parse_split_name(name) for name in set(names)}
    flagged = {name for name, query, gallery in zip(names, is_query, is_gallery, strict=True) if query or gallery}
    flagged -= {name for name in flagged if declared.get(name.lower()) in ("train", "unused")}
    if any(split_roles[name] == "test" for name in flagged):  # With a test split, validation stays unused.
        flagged -= {name for name in flagged if split_roles[name] == "validation"}
    has_both_flags = "is_query" in roles.indices and "is_gallery" in roles.indices
    if not has_both_flags and "" in flagged:
        _require_only_test_identities(root, roles, is_query if any(is_query) else is_gallery)
    result: list[tuple[str, ...]] = []
    for row, (name, query, gallery) in enumerate(zip(names, is_query, is_gallery, strict=True)):
        role = split_roles[name]
        if name in flagged and role in ("train", "train and validation") and (query or gallery):
            raise table.make_error(row, f"the split is '{name}', but the row is flagged as a query or gallery image")
        if name not in flagged or role in ("train", "train and validation"):
            result.append((name,))
            continue
        if not has_both_flags:
            query, gallery = (query, not query) if "is_query" in roles.indices else (not gallery, gallery)
        test_splits = ("query",) * query + ("gallery",) * gallery
        if role in ("query", "gallery") and role not in test_splits:
            raise table.make_error(row, f"the split is '{name}', but is_query and is_gallery contradict it")
        result.append(test_splits or (() if name else ("train",)))
    return result


def _require_only_test_identities(root: Path, roles: ColumnRoles, flags: list[bool]) -> None:
    """With one flag and no split column, an unflagged row is a test image only if its identity has a flagged one."""
    identities = roles.get_values("identity")
    test_identities = set(itertools.compress(identities, flags))
    if not identities or any(
        identity not in test_identities and not is_missing_value(identity) for identity in set(identities)
    ):
        name = roles.table.header[roles.indices.get("is_query", roles.indices.get("is_gallery", 0))]
        line = format_config_mapping_line(root, "columns", {name: "unused"})
        raise InputError(
            f"rows where '{name}' is false may be training or test images; add the column `split` with the values "
            f"train and test, or, to ignore '{name}', {format_config_advice(root, line)}"
        )


DATASET_LEVELS = 3  # A directory and its ancestors, in which a dataset's root is searched.


def list_candidate_dataset_roots(directories: Iterable[Path]) -> list[Path]:
    """Return the directories that may be the root of a dataset containing one of `directories`, nearest first."""
    roots = (root for directory in directories for root in [directory, *directory.parents][:DATASET_LEVELS])
    return list(dict.fromkeys(roots))


def expand_frames_to_crops(paths: Sequence[Path], directories: Iterable[Path]) -> list[Path]:
    """Replace each of `paths` (absolute) by its crops, if a table in or above `directories` gives it boxes."""
    crops: dict[Path, dict[Path, None]] = {}
    for root in list_candidate_dataset_roots(directories):
        for table_path in _find_image_tables(root, lambda roles: bool(find_box_columns(roles))):
            roles, files = _read_table_paths(root, table_path)
            if not {root / file for file in files}.isdisjoint(paths):
                with prefix_errors(f"{table_path}: "):
                    references, box_indices = apply_crop_boxes(root, roles, files)
                for file, reference in zip(files, references, strict=True) if box_indices else ():
                    crops.setdefault(root / file, {})[root / reference] = None
    return [crop for path in paths for crop in crops.get(path, [path])]


def list_table_images(table_path: Path) -> list[Path]:
    """Return the images, or crops, that the table at `table_path` lists."""
    roles, files = _read_table_paths(table_path.parent, table_path)
    with prefix_errors(f"{table_path}: "):
        references = apply_crop_boxes(table_path.parent, roles, files)[0]
    return [table_path.parent / reference for reference in dict.fromkeys(references)]


def find_track_tables(root: Path) -> Iterator[Path]:
    return _find_image_tables(root, lambda roles: find_track_column(roles) is not None)


def read_table_tracks(root: Path, table_path: Path) -> dict[Path, tuple[str, ...]]:
    """Return the table, identity, camera and track of each image or crop that has a track, by its absolute path."""
    roles, files = _read_table_paths(root, table_path)
    with prefix_errors(f"{table_path}: "):
        if (track_index := find_track_column(roles)) is None:
            line = format_config_mapping_line(root, "columns", {"NAME": "track"})
            raise InputError(
                f"none of the columns {', '.join(roles.table.header)} is known to be the track; to name one, "
                f"{format_config_advice(root, line)}"
            )
        references = apply_crop_boxes(root, roles, files)[0]
    identities, cameras = (
        _normalize_label_cells(roles.get_values(role)) or [""] * len(files) for role in ("identity", "camera")
    )
    rows = zip(references, identities, cameras, _get_track_cells(roles, track_index), strict=True)
    return {root / reference: (str(table_path), *labels) for reference, *labels in rows if labels[-1]}


def _read_table_paths(root: Path, table_path: Path) -> tuple[ColumnRoles, list[str]]:
    table = parse_table(root, table_path)
    with prefix_errors(f"{table_path}: "):
        roles = assign_column_roles(root, table)
    base_directories = ["", str(table_path.parent.relative_to(root)), table_path.stem, "images"]
    return roles, resolve_image_paths(root, roles.get_values("path"), base_directories)


def _find_image_tables(root: Path, predicate: Callable[[ColumnRoles], bool]) -> Iterator[Path]:
    """Yield the tables in `root`, or declared in its config, for whose columns `predicate` is true."""
    declared = read_dataset_config(root).files
    paths = [*find_label_files(root, 0), *(root / resolve_path_case(root, name) for name in declared if "/" in name)]
    for path in paths:
        role, suffix = declared.get(path.relative_to(root).as_posix().lower()), path.suffix.lower()
        is_label_file = role or path.stem.lower() == "manifest" or find_split_word(path.stem)
        # A Parquet file cannot be sampled, so an unrelated one is not opened.
        if suffix not in TABLE_SUFFIXES or role == "unused" or (suffix in PARQUET_SUFFIXES and not is_label_file):
            continue
        try:
            roles = assign_column_roles(root, parse_table(root, path, read_text_sample(path)[0]))
        except InputError:  # Not a table of images.
            continue
        if predicate(roles):
            yield path
