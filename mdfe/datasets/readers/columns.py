"""The role of each table column, from `mdfe-dataset.yaml` and from the known spellings."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mdfe.datasets.dataset import IdentityKind, is_functional_relation
from mdfe.datasets.dataset_config import (
    CONFIG_FILE_NAME,
    format_config_advice,
    format_config_mapping_line,
    read_dataset_config,
)
from mdfe.datasets.readers.file_listing import is_image
from mdfe.datasets.readers.label_files import RawTable
from mdfe.datasets.readers.names import is_missing_value, parse_split_name, split_words
from mdfe.errors import InputError, format_suggestion

_TRACK_NAMES = "objectid objid trackid track trackletid"
# Each role's spellings, without case and punctuation. An earlier group takes precedence.
SPELLINGS = {
    "path": ("path", "filepath imagepath imgpath impath relpath", "file filename fname imagefile imagename imgname",
             "image img name"),
    "identity": ("identity", "identityid vehicleid vid vehicle carid personid pid reid reidid globalid",
                 f"id label class classid target {_TRACK_NAMES}"),
    "camera": ("camera", "cameraid camid cam cid cameraname camname"),
    "split": ("split", "subset partition splitname"),
}  # fmt: skip
TRACK_SPELLINGS = ("track", "trackid", "trackname", "tracknumber", "tracklet", "trackletid")
FLAG_SPELLINGS = {
    "is_query": "isquery query isprobe probe",
    "is_gallery": "isgallery gallery",
    "is_train": "istrain train istraining istrainingimage",
    "is_test": "istest test",
    "is_junk": "isjunk junk",
}
# These name the split only where they hold one.
AMBIGUOUS_SPLIT_NAMES = ("set", "phase", "mode", "stage", "usage", "type", "role", "part", "dataset", "fold")
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai", "verdadero", "vero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"), False),
}

# Matched against the words of a column name, joined by spaces.
_TRACK_WORDS = re.compile(r"\b(track|tracking|tracklet|tracker|trk|tid|obj|object|instance|local)")
GLOBAL_IDENTITY_WORDS = re.compile(
    r"\b(identity|re ?id|pid|vid|(global|true|correct(ed)?|merged|new|real) .*\b(id|label))\b"
)
_VIDEO_WORDS = re.compile(r"\b(video|seq(uence)?|clip|scene|scenario|recording|session|flight|trip)(id|name)?\b")
_TRACKER_RUN_WORDS = re.compile(r"\b(source|src|run|date|day|batch|stream|folder|dir)\b")
MEASUREMENT_WORDS = re.compile(r"\b(frames?|time|timestamp|date|fps|conf|confidence|score|width|height|len|length)\b")
# Attributes of the vehicle, which are equal in all its images, and of a single image.
VEHICLE_ATTRIBUTE_WORDS = re.compile(r"\b(colou?r|make|brand|model|type|category|class|year|plate|vin)(id|name)?\b")
IMAGE_ATTRIBUTE_WORDS = re.compile(
    r"\b(weather|light|illumination|night|daytime|season|month|hour|pose|orientation|direction|heading|angle|yaw|side"
    r"|lane|speed|occlu|truncat|visib|blur|quality|difficult|resolution|size|area|format|annotat|label+er|review|author"
    r"|status|note|comment|remark|descri|caption|tags?\b|is\b|has\b)"
)
_VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".ts", ".webm")


@dataclass
class ColumnRoles:
    table: RawTable
    indices: dict[str, int] = field(default_factory=dict)  # By role, except for `video` and `attribute`.
    video_indices: list[int] = field(default_factory=list)  # Together they identify the video.
    attribute_indices: list[int] = field(default_factory=list)
    free_indices: list[int] = field(default_factory=list)  # Columns without a role, and not declared `unused`.
    identity_kind: IdentityKind = IdentityKind.EXPLICIT
    row_number_index: int | None = None  # A column with an identity's name, and a different value in each row.

    def assign(self, role: str, index: int) -> None:
        self.free_indices.remove(index)
        if role == "video":
            self.video_indices.append(index)
        elif role == "attribute":
            self.attribute_indices.append(index)
        elif role != "unused" and (other := self.indices.setdefault(role, index)) != index:
            raise InputError(
                f"`columns` gives both '{self.table.header[other]}' and '{self.table.header[index]}' the role {role}"
            )

    def get_values(self, role: str) -> list[str]:
        """Return the cells of the column that has `role`, or an empty list."""
        return self.table.columns[self.indices[role]] if role in self.indices else []


def normalize_column_name(name: str) -> str:
    return "".join(split_words(name))


def normalize_column_words(name: str) -> str:
    """Return the lowercase words of `name`: `trackId` and `track_id` both become `track id`."""
    return " ".join(split_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def parse_boolean_cell(cell: str) -> bool | None:
    """Return None if `cell` is not a boolean. A missing value is false."""
    return False if not cell or is_missing_value(cell) else BOOLEANS.get(cell.lower())


def find_columns_named_for_role(header: Sequence[str], role: str, indices: Iterable[int] | None = None) -> list[int]:
    """Return the indices of the best spellings of `role`, among `indices` (default: all)."""
    names = {
        index: normalize_column_name(header[index]) for index in (range(len(header)) if indices is None else indices)
    }
    matches = ([index for index, name in names.items() if name in group.split()] for group in SPELLINGS[role])
    return next(filter(None, matches), [])


def is_header(declared_roles: dict[str, str], cells: list[str]) -> bool:
    roles = {declared_roles.get(cell.lower()) for cell in cells if not cell.isdecimal()}
    return all(role in roles or find_columns_named_for_role(cells, role) for role in ("path", "identity"))


def assign_column_roles(root: Path, table: RawTable, *, allow_unique_identities: bool = False) -> ColumnRoles:
    """Apply the declared roles, then the known spellings. Box columns are left to `boxes`, unless declared."""
    config, header = read_dataset_config(root), table.header
    roles = ColumnRoles(table, free_indices=list(range(len(header))))
    for index, name in enumerate(header):
        if role := config.columns.get(name.lower()) or config.columns.get(str(index + 1)):
            roles.assign(role, index)
    _assign_path_column(root, roles)
    if "identity" not in roles.indices:
        _assign_identity_column(root, roles, allow_unique_identities)
    for role in ("camera", "split"):
        _assign_role_to_sole_candidate(root, roles, role, find_columns_named_for_role(header, role, roles.free_indices))
    split_candidates = [index for index in roles.free_indices if header[index].lower() in AMBIGUOUS_SPLIT_NAMES]
    _assign_role_to_sole_candidate(
        root, roles, "split", [index for index in split_candidates if parse_split_name(table.columns[index][0])]
    )
    for role, spellings in FLAG_SPELLINGS.items():
        if role not in ("is_train", "is_test") or roles.indices.keys().isdisjoint(("split", "is_train", "is_test")):
            named_indices = [
                index for index in roles.free_indices if normalize_column_name(header[index]) in spellings.split()
            ]
            _assign_role_to_sole_candidate(
                root, roles, role, [index for index in named_indices if is_boolean_column(set(table.columns[index]))]
            )
    roles.identity_kind = (
        IdentityKind.TRACK if _has_attributes_differing_by_camera(roles) else _classify_identity_column(roles)
    )
    if not roles.video_indices:
        for index in [index for index in roles.free_indices if _is_video_column(roles, index)]:
            roles.assign("video", index)
    return roles


def _assign_role_to_sole_candidate(root: Path, roles: ColumnRoles, role: str, candidates: list[int]) -> None:
    if role in roles.indices or not candidates:
        return
    if len(candidates) > 1:
        first, second = (roles.table.header[index] for index in candidates[:2])
        if first.lower() == second.lower():
            raise InputError(f"the column '{first}' appears twice")
        line = format_config_mapping_line(root, "columns", {first: role, second: "unused"})
        raise InputError(
            f"the columns '{first}' and '{second}' could both be the {role}; if it is '{first}', "
            f"{format_config_advice(root, line)}"
        )
    roles.assign(role, candidates[0])


def _assign_path_column(root: Path, roles: ColumnRoles) -> None:
    header, free_indices = roles.table.header, roles.free_indices
    image_indices = [index for index in free_indices if is_image(roles.table.columns[index][0])]
    named_indices = find_columns_named_for_role(header, "path", free_indices)
    if len({header[index].lower() for index in named_indices}) == len(
        named_indices
    ):  # Otherwise a repeated name is reported.
        named_indices = find_columns_named_for_role(header, "path", image_indices) or image_indices or named_indices
    _assign_role_to_sole_candidate(root, roles, "path", named_indices)
    if "path" not in roles.indices:
        line = format_config_mapping_line(root, "columns", {"NAME": "path"})
        raise InputError(
            f"none of the columns {', '.join(header)} holds image paths; to name one, "
            f"{format_config_advice(root, line)}"
        )


def _assign_identity_column(root: Path, roles: ColumnRoles, allow_unique_identities: bool) -> None:
    table = roles.table
    if not table.has_header:
        if roles.indices["path"] == 0 and 1 in roles.free_indices and not is_image(table.columns[1][0]):
            roles.assign("identity", 1)
        return
    candidates = find_columns_named_for_role(table.header, "identity", roles.free_indices)
    aliases = [index for index in candidates if normalize_column_name(table.header[index]) != "identity"]
    unique = [index for index in aliases if len(set(table.columns[index])) == len(table.line_numbers) > 2]
    if unique and (len(unique) < len(candidates) or not allow_unique_identities):
        roles.row_number_index = unique[0]
        candidates = [index for index in candidates if index not in unique]
    _assign_role_to_sole_candidate(root, roles, "identity", candidates)


def _classify_identity_column(roles: ColumnRoles) -> IdentityKind:
    if "identity" not in roles.indices:
        return IdentityKind.GENERIC
    header = roles.table.header
    words = normalize_column_words(header[roles.indices["identity"]])
    if GLOBAL_IDENTITY_WORDS.search(words):
        return IdentityKind.EXPLICIT
    # A tracker's `id` comes with a frame number.
    if _TRACK_WORDS.search(words) or (
        words == "id" and any(normalize_column_words(name).startswith("frame") for name in header)
    ):
        return IdentityKind.TRACK
    is_explicit = words.replace(" ", "") in SPELLINGS["identity"][1].split()
    return IdentityKind.EXPLICIT if is_explicit else IdentityKind.GENERIC


def _has_attributes_differing_by_camera(roles: ColumnRoles) -> bool:
    """Return whether most identities have another colour, plate or the like in each camera, as local numbers do."""
    identities, cameras = roles.get_values("identity"), roles.get_values("camera")
    for index in roles.free_indices + roles.attribute_indices if identities and cameras else ():
        if VEHICLE_ATTRIBUTE_WORDS.search(normalize_column_words(roles.table.header[index])):
            rows = {row for row in zip(identities, cameras, roles.table.columns[index], strict=True) if row[2]}
            if (
                has_several_values_per_identity({(identity, value) for identity, _, value in rows})
                and is_functional_relation((row[:2], row[2]) for row in rows)
                and not is_functional_relation(row[1:] for row in rows)
            ):
                return True
    return False


def has_several_values_per_identity(pairs: set[tuple[str, str]]) -> bool:
    """Return whether the identities in `pairs` have more than 1.5 values on average."""
    return len(pairs) > 1.5 * len({identity for identity, _ in pairs})


def is_attribute_name(words: str) -> bool:
    """Return whether a column with the name `words` is known to describe the image or the vehicle."""
    return any(pattern.search(words) for pattern in (MEASUREMENT_WORDS, VEHICLE_ATTRIBUTE_WORDS, IMAGE_ATTRIBUTE_WORDS))


def _is_video_column(roles: ColumnRoles, index: int) -> bool:
    words, values = normalize_column_words(roles.table.header[index]), roles.table.columns[index]
    is_named = _VIDEO_WORDS.search(words) and not MEASUREMENT_WORDS.search(words)
    is_tracker_run = roles.identity_kind is IdentityKind.TRACK and _TRACKER_RUN_WORDS.search(words)
    if not (is_named or is_tracker_run or values[0].lower().endswith(_VIDEO_SUFFIXES)):
        return False
    return len(set(values)) <= len(values) / 2


def is_boolean_column(values: Collection[str]) -> bool:
    return any(values) and all(parse_boolean_cell(value) is not None for value in values)


def find_track_column(roles: ColumnRoles) -> int | None:
    """Return the index of the declared track column, or of the only one with a track's name. It may be the identity."""
    if "track" in roles.indices:
        return roles.indices["track"]
    identity_indices = [roles.indices["identity"]] if "identity" in roles.indices else []
    for indices in (roles.free_indices, identity_indices):
        if matches := [
            index for index in indices if normalize_column_name(roles.table.header[index]) in TRACK_SPELLINGS
        ]:
            return matches[0] if len(matches) == 1 else None
    return None


def find_identity_candidates(roles: ColumnRoles, minimum_count: int = 2) -> list[int]:
    """Return the free columns with at least `minimum_count` distinct values that repeat, those with most first."""
    table = roles.table
    counts = {
        index: len(set(table.columns[index]))
        for index in roles.free_indices
        if not MEASUREMENT_WORDS.search(normalize_column_words(table.header[index]))
    }
    repeating = [index for index, count in counts.items() if minimum_count <= count <= len(table.line_numbers) / 2]
    return sorted(repeating, key=lambda index: -counts[index])


def make_missing_identity_column_error(root: Path, roles: ColumnRoles) -> InputError:
    """Return the error for a table that has no identity column."""
    header = roles.table.header
    cause = f"none of the columns {', '.join(header)} is known to be the identity"
    if roles.row_number_index is not None:
        cause = f"the column '{header[roles.row_number_index]}' is unique per row, so it is not the identity"
    if candidates := find_identity_candidates(roles):
        line = format_config_mapping_line(root, "columns", {header[candidates[0]]: "identity"})
        return InputError(f"{cause}; if the identity is '{header[candidates[0]]}', {format_config_advice(root, line)}")
    line = "names: '(?P<identity>[^/]+)/[^/]+$'"
    return InputError(
        f"{cause}; add the column `identity`, or, if each image's directory is its identity, "
        f"{format_config_advice(root, line)}"
    )


def require_declared_columns_exist(root: Path, headers: Sequence[Sequence[str]]) -> None:
    """Reject a name in `columns` that none of the dataset's tables has."""
    names = [name.lower() for header in headers for name in header]
    numbers = [str(number + 1) for number in range(max(map(len, headers)))]
    for name, role in read_dataset_config(root).columns.items():
        if role != "unused" and name not in names + numbers:
            raise InputError(
                f"{root / CONFIG_FILE_NAME}: columns: there is no column '{name}'; {format_suggestion(name, names)}"
            )
