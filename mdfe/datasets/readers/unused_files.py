"""Label files that no reader used: each is reported, and rejected if it could change the dataset."""

import functools
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from mdfe.datasets.dataset import Dataset, ImageEntry, is_functional_relation, is_one_to_one
from mdfe.datasets.dataset_config import (
    SPLIT_ROLES,
    format_config_advice,
    format_config_mapping_line,
    read_dataset_config,
)
from mdfe.datasets.geometry import CROP_MARKER, parse_image_reference
from mdfe.datasets.readers.boxes import apply_crop_boxes
from mdfe.datasets.readers.columns import ColumnRoles, assign_column_roles, find_identity_candidates
from mdfe.datasets.readers.file_listing import is_image, normalize_path
from mdfe.datasets.readers.label_files import (
    BINARY_SUFFIXES,
    LABEL_WORDS,
    LIST_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    RawTable,
    find_label_files,
    read_text_sample,
)
from mdfe.datasets.readers.names import find_split_word, is_junk, is_missing_value, parse_split_name
from mdfe.datasets.readers.tables import parse_table, resolve_row_splits
from mdfe.datasets.readers.unused_columns import reject_ambiguous_unused_columns
from mdfe.errors import InputError

type RowMatches = dict[
    int, tuple[ImageEntry, set[str]]
]  # By row index: the dataset's entry, and the splits that have it.

MINIMUM_MENTIONS = 5
MAX_CANDIDATES = 8  # A path may repeat across splits and test lists. With more candidates it is ambiguous.
_TOKEN = re.compile(r"[\w.+@~-]+")
_ROLE_WORD = re.compile(r"(?<![a-z])(p?id|identity|label|camera|cam|split|plate)(?![a-z])", re.IGNORECASE)


def _normalize_file_name(path: str) -> str:
    """Return the last token of the file name, in lower case. Tokenized text splits names at spaces."""
    return parse_image_reference(path)[0].rpartition("/")[2].rpartition(" ")[2].lower()


class UnusedLabelFileChecker:
    """Compares unused files with the labels that were read. Its indexes are built only if a file needs them."""

    def __init__(self, dataset: Dataset, *, is_table_argument: bool) -> None:
        self.dataset, self.root = dataset, dataset.root
        self.is_table_argument = (
            is_table_argument  # `--data` names a table, so other tables of identities are alternatives to it.
        )
        self.tables: set[str] = set()  # The checked files that could serve as a manifest or list.

    @functools.cached_property
    def stems(self) -> set[str]:
        return {
            _normalize_file_name(entry.path).rpartition(".")[0]
            for entries in self.dataset.splits.values()
            for entry in entries
        }

    @functools.cached_property
    def identity_tokens(self) -> list[set[str]]:
        """The tokens of each identity's label."""
        identities = {
            entry.identity.removeprefix("test ") for entries in self.dataset.splits.values() for entry in entries
        }
        return [set(_TOKEN.findall(identity.lower())) for identity in identities]

    def is_image_sidecar(self, file: str) -> bool:
        """Return whether `file` is named after an image, as a.xml or a.jpg.json is after a.jpg."""
        stem = _normalize_file_name(file).rpartition(".")[0]
        stem = stem.rpartition(".")[0] if is_image(stem) else stem
        may_be_image = "/" in file or _has_digit(stem)  # For most datasets, this avoids building `stems`.
        return (
            may_be_image and not self.is_table_argument and stem in self.stems and (self.root / file).stat().st_size > 0
        )

    def find_conflict(self, file: str) -> str | None:
        """Return how `file` could change the dataset, or None."""
        path = self.root / file
        try:
            text, is_complete = read_text_sample(path)
        except InputError as error:
            return str(error)
        if path.suffix.lower() in LIST_SUFFIXES or not path.suffix:
            try:
                table = parse_table(self.root, path, text)
            except InputError:
                pass  # Not a table of images. It is searched for their names instead.
            else:
                return self._find_conflict_in_table(file, table, is_complete)
        is_source = path.suffix.lower() in (*SPREADSHEET_SUFFIXES, ".xls") and any(
            Path(used).stem.lower() == path.stem.lower() for used in self.dataset.label_files
        )
        return None if self.is_table_argument or is_source else self._find_conflict_in_text(path, text)

    def _find_conflict_in_text(self, path: Path, text: str) -> str | None:
        tokens = _TOKEN.findall(text.lower())
        distinct = set(tokens)
        stems = {token.rpartition(".")[0] for token in distinct if is_image(token)}
        # Without a suffix, a short token could be any number or word.
        stems |= {token for token in distinct if len(token) > 4 and _has_digit(token)}
        mention_count = len(stems and stems & self.stems)
        if mention_count and mention_count >= min(MINIMUM_MENTIONS, len(tokens) / 4):
            return "lists the dataset's images in a format that is not read"
        has_label_name = LABEL_WORDS.search(path.stem.lower())
        if path.suffix.lower() in BINARY_SUFFIXES:
            return "is named like a label file, in a format that is not read" if has_label_name else None
        mentioned = [words for words in self.identity_tokens if words and words <= distinct]
        identity_tokens, splits = set().union(*mentioned), set(filter(parse_split_name, distinct))
        names_splits = splits or find_split_word(path.stem)
        if len(mentioned) > 1 and names_splits and len(identity_tokens | splits) >= 0.75 * len(distinct):
            return "assigns identities to splits"
        lines = text.strip().splitlines()
        if len(mentioned) >= max(2, len(self.identity_tokens) / 2) and len(_ROLE_WORD.findall(lines[0])) > 1:
            return "maps identities to other labels"
        is_numeric = sum(bool(re.fullmatch(r"-?[\d.]+", token)) for token in tokens) >= 0.9 * len(tokens)
        is_identity_list = len(tokens) == len(distinct) == len(mentioned) == len(self.identity_tokens)
        if has_label_name and is_numeric and len(lines) >= MINIMUM_MENTIONS and not is_identity_list:
            return "holds numeric labels without file names"
        return None

    def _find_conflict_in_table(self, file: str, table: RawTable, is_complete: bool) -> str | None:
        word = find_split_word(Path(file).stem)
        try:
            roles = assign_column_roles(
                self.root, table, allow_unique_identities=parse_split_name(word) in ("query", "gallery")
            )
            if "identity" in roles.indices and self.is_table_argument:
                return None
            if "identity" in roles.indices or find_identity_candidates(roles, MINIMUM_MENTIONS):
                self.tables.add(file)
            row_splits = resolve_row_splits(self.root, roles, word)
            matches = self._match_rows_to_entries(roles, row_splits)
            if len(matches) < len(row_splits) / 2:
                is_unused_split = parse_split_name(word) in ("validation", "train and validation", "unused")
                has_labels = word or roles.indices.keys() - {"path"}
                is_relevant = "/" not in file and has_labels and not is_unused_split and not self.is_table_argument
                return "lists images that are not in the dataset" if is_relevant else None
            paths = [
                matches[row][0].path if row in matches else path for row, path in enumerate(roles.get_values("path"))
            ]
            if apply_crop_boxes(self.root, roles, [parse_image_reference(path)[0] for path in paths])[1]:
                return "has bounding boxes"
            reject_ambiguous_unused_columns(self.root, roles)
        except InputError as error:
            return f"has labels that cannot be compared: {re.split(r'; |\. ', str(error))[0]}"
        return self._find_label_conflict(roles, matches) or self._find_split_conflict(
            roles, row_splits, matches, is_complete
        )

    def _match_rows_to_entries(self, roles: ColumnRoles, row_splits: Sequence[tuple[str, ...]]) -> RowMatches:
        """Return, by row index, the dataset's entry whose path ends as the row's does, and the splits that have it."""
        paths = [normalize_path(cell) for cell in roles.get_values("path")]
        file_names = {path.rpartition("/")[2] for path in paths}
        by_suffix: dict[str, list[tuple[ImageEntry, str]]] = {}
        for split, entries in self.dataset.splits.items():
            role = "test" if split.isdecimal() else split.partition(" ")[0]  # Public datasets have several test lists.
            for entry in entries:
                if entry.path.rpartition("/")[2].partition(CROP_MARKER)[0] in file_names:
                    for suffix in _list_path_suffixes(parse_image_reference(entry.path)[0]):
                        by_suffix.setdefault(suffix, []).append((entry, role))
        matches = {}
        for row, path in enumerate(paths):
            candidates = next(filter(None, map(by_suffix.get, _list_path_suffixes(path))), [])
            if 1 < len(candidates) <= MAX_CANDIDATES:
                listed = {parse_split_name(name) for name in row_splits[row]}
                candidates = [
                    candidate
                    for candidate in candidates
                    if any(_is_compatible_split(name, {candidate[1]}) for name in listed)
                ] or candidates
            if 0 < len(candidates) <= MAX_CANDIDATES and len({entry.identity for entry, _ in candidates}) == 1:
                matches[row] = candidates[0][0], {role for _, role in candidates}
        return matches

    def _find_label_conflict(self, roles: ColumnRoles, matches: RowMatches) -> str | None:
        header = roles.table.header
        for role in ("identity", "camera") if not read_dataset_config(self.root).cameras else ("identity",):
            values = roles.get_values(role)
            for is_trained in (True, False) if values else ():
                pairs = {
                    (values[row], getattr(entry, role))
                    for row, (entry, splits) in matches.items()
                    if is_trained == bool(splits & {"", "train"})
                }
                if role == "identity" and any(is_junk(value) or is_missing_value(value) for value, _ in pairs):
                    return f"marks images as junk or unlabelled in the column '{header[roles.indices[role]]}'"
                if not is_one_to_one(pairs) and (role == "identity" or len({value for value, _ in pairs}) > 1):
                    return f"gives another {role} in the column '{header[roles.indices[role]]}'"
        if "is_junk" in roles.indices and len(set(roles.get_values("is_junk"))) > 1:
            return "marks images as junk"
        if roles.video_indices and not read_dataset_config(self.root).numbering:
            videos = list(zip(*(roles.table.columns[index] for index in roles.video_indices), strict=True))
            views = (((entry.identity, entry.camera), videos[row]) for row, (entry, _) in matches.items())
            if not is_functional_relation(views):
                return f"puts one identity into several videos in the column '{header[roles.video_indices[0]]}'"
        identity_count = len({entry.identity for entry, _ in matches.values()})
        if "identity" not in roles.indices and (finer_indices := find_identity_candidates(roles, 2 * identity_count)):
            return f"may give the identity in the column '{header[finer_indices[0]]}'"
        return None

    def _find_split_conflict(
        self,
        roles: ColumnRoles,
        row_splits: Sequence[tuple[str, ...]],
        matches: RowMatches,
        is_complete: bool,
    ) -> str | None:
        declared = read_dataset_config(self.root).splits
        split_roles = {
            name: declared.get(name) or parse_split_name(name) for names in set(row_splits) for name in names if name
        }
        for row, (entry, splits) in matches.items():
            if any(name and not _is_compatible_split(split_roles[name], splits) for name in row_splits[row]):
                return f"puts {entry.path} into the split '{row_splits[row][0]}'"
        if is_complete and not self.is_table_argument and (split_roles or len(roles.table.header) == 1):
            # A list of a split, or of nothing but paths, selects the images that it names.
            listed_splits = {split for _, splits in matches.values() for split in splits}
            size = sum(len(entries) for split, entries in self.dataset.splits.items() if split in listed_splits)
            if (count := sum(len(splits) for _, splits in matches.values())) < size:
                return f"selects {count:,} of {size:,} images"
        return None


def _is_compatible_split(listed: str | None, actual: set[str]) -> bool:
    aliases = {"test": {"query", "gallery"}, "validation": {"train"}, "train and validation": {"train"}}
    return listed in actual or bool(aliases.get(listed or "", set()) & actual)


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _list_path_suffixes(path: str) -> list[str]:
    """Return every trailing subpath: `a/b.jpg` gives `a/b.jpg` and `b.jpg`."""
    names = path.split("/")
    return ["/".join(names[index:]) for index in range(len(names))]


# Files that ship with a public dataset, and add nothing to what its reader uses. By layout, as globs.
_VERI_FILES = ("name_*.txt", "*_label.xml", "*_track*.txt", "*_index*.txt", "list_*.txt", "camera_*.txt", "tool/*")
DISTRIBUTED_FILES = {
    "veri776": _VERI_FILES,
    "cityflow": _VERI_FILES,
    "market": ("gt_query/*",),
    "vehicleid": ("attribute/*", "train_test_split/test_list_*.txt"),
    "veriwild": ("train_test_split/vehicle_info.txt", "train_test_split/train_list*", "train_test_split/test_*000*"),
}
MAX_NAMED_FILES = 12


def check_unused_label_files(dataset: Dataset, data_path: Path) -> list[str]:
    """Return a report line for the unused label files under `data_path` (`--data`), or reject the dataset."""
    root, is_table_argument = dataset.root, data_path.is_file()
    paths = [*find_label_files(root, 0)] if is_table_argument else [*find_label_files(root)]
    if not is_table_argument and data_path != root:
        paths += find_label_files(data_path)
    files = [
        file
        for file in dict.fromkeys(_get_relative_path(path, root) for path in paths)
        if file not in dataset.label_files
    ]
    checker = UnusedLabelFileChecker(dataset, is_table_argument=is_table_argument)
    # A whole benchmark's protocol is fixed, so no other file can change it.
    if not dataset.whole_benchmark and (conflicts := _find_conflicts(checker, files)):
        raise _make_conflict_error(checker, conflicts, root if is_table_argument else data_path)
    suffix = " and more" if len(files) > MAX_NAMED_FILES else ""
    return [f"files: {', '.join(files[:MAX_NAMED_FILES])}{suffix}"] if files else []


def _get_relative_path(path: Path, directory: Path) -> str:
    return Path(os.path.relpath(path, directory)).as_posix()


def _find_conflicts(checker: UnusedLabelFileChecker, files: list[str]) -> dict[str, str]:
    """Return how each file could change the dataset. Files that annotate single images are grouped under a glob."""
    ignored = [name for name, role in read_dataset_config(checker.root).files.items() if role == "unused"]
    ignored += DISTRIBUTED_FILES.get(checker.dataset.layout.removesuffix("-part"), ())
    conflicts: dict[str, str] = {}
    for file in files:
        if any(file.lower() == glob or fnmatchcase(file.lower(), glob) for glob in ignored):
            continue
        if checker.is_image_sidecar(file):
            conflicts.setdefault(f"*{Path(file).suffix}", f"(such as {file}) annotates single images")
        elif len(conflicts) < MAX_NAMED_FILES and (cause := checker.find_conflict(file)):
            conflicts[file] = cause
    return conflicts


def _make_conflict_error(
    checker: UnusedLabelFileChecker, conflicts: dict[str, str], data_directory: Path
) -> InputError:
    root = checker.root
    tables = [file for file in conflicts if file in checker.tables]
    if tables and find_split_word(Path(tables[0]).stem):  # The lists of the other splits may agree, and are needed too.
        tables += [file for file in sorted(checker.tables - set(tables)) if find_split_word(Path(file).stem)]
    paths = [Path(os.path.normpath(root / file)) for file in tables]
    use_advice = format_label_table_advice(
        data_directory if any(file.startswith("../") for file in tables) else root, paths
    )
    causes = "".join(f"\n  {file} {cause}" for file, cause in conflicts.items())
    ignore_line = format_config_mapping_line(root, "files", dict.fromkeys(conflicts, "unused"))
    return InputError(
        f"{root}: identities come from {checker.dataset.identities_from}. These files are not used, but could change "
        f"identities, cameras, splits or crops:{causes}\n  "
        f"{use_advice or 'To use them, put the labels into manifest.csv'}.\n  To ignore the files, "
        f"{format_config_advice(root, ignore_line)}"
    )


def format_label_table_advice(directory: Path, paths: Sequence[Path]) -> str:
    """Return the suggested fix that makes the tables at `paths` the labels of the dataset in `directory`, if any."""
    if not paths:
        return ""
    names = [_get_relative_path(path, directory) for path in paths]
    roles = {name: parse_split_name(find_split_word(Path(name).stem)) for name in names}
    lists = {name: role for name, role in roles.items() if role and role in SPLIT_ROLES}
    files = lists if len(lists) > 1 else {names[0]: "manifest"}
    line = format_config_mapping_line(directory, "files", files)
    return f"To read the labels from {', '.join(files)}, {format_config_advice(directory, line)}"


def find_image_tables(directory: Path) -> list[Path]:
    """Return the tables under `directory` that list images and at least one more column."""
    paths = [path for path in find_label_files(directory, 2) if path.suffix.lower() in LIST_SUFFIXES]
    tables = []
    for path in paths[:MAX_NAMED_FILES]:
        try:
            table = parse_table(directory, path, read_text_sample(path)[0])
        except InputError:
            continue
        if len(table.header) > 1:
            tables.append(path)
    return tables
