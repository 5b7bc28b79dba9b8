"""Fields of file names: the declared `names` pattern, and fields that are not used but may be labels."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mdfe.datasets.dataset import DatasetLabels, EntriesBySplit, IdentityKind, ImageEntry, is_functional_relation
from mdfe.datasets.dataset_config import format_config_advice, read_dataset_config
from mdfe.datasets.geometry import parse_image_reference
from mdfe.datasets.readers.file_listing import normalize_label
from mdfe.datasets.readers.names import assign_split_roles, parse_file_name_labels
from mdfe.errors import InputError, prefix_errors

PATTERN_SOURCE = "the `names` pattern"
SAMPLED_IDENTITIES, SAMPLED_IMAGES_PER_IDENTITY = 40, 500
MINIMUM_TRACKS_PER_DIRECTORY = 5
# Group 1 is the field's prefix, such as `cam`, and group 2 its value.
_CAMERA_FIELD = re.compile(
    r"(?<![a-z])((?:[ck]amera|cam|cctv|channel|ch|c)[ _-]?(?=\d)|(?:camera|cam)(?:[ _-]|(?=[a-z](?![a-z]))))"
    r"(\d+(?![a-e\d])|[a-z]+)",
    re.IGNORECASE,
)
_VIDEO_FIELD = re.compile(r"(?<![a-z])((?:video|sequence|seq|clip|scene)[ _-]?)(\d+)", re.IGNORECASE)
_IDENTITY_FIELD = re.compile(
    r"(?<![a-z])((?:[pv]?id|identity|vehicle|car|person|object|obj)[ _-]?)(\d+)", re.IGNORECASE
)
_TRACK_FIELD = re.compile(r"(?<![a-z])((?:track|tracklet|trk|tid)[ _-]?)(\d+)", re.IGNORECASE)
_SPLIT_FIELD = re.compile(r"(?<![a-z])(train|test|query|probe|gallery)(?![a-z])", re.IGNORECASE)
_DATE = re.compile(r"20\d\d[-_.][01]\d[-_.][0-3]\d")
_DELIMITERS = re.compile(r"([\W_]+)")


def apply_name_pattern(root: Path, labels: DatasetLabels) -> None:
    """Overwrite `labels` with the groups of the `names` pattern. With a slash, it is matched against the whole path."""
    pattern = read_dataset_config(root).names
    if not pattern or not pattern.groupindex:
        return
    entries_by_name: EntriesBySplit = {}
    for split, entries in labels.splits.items():
        for entry in entries:
            path = parse_image_reference(entry.path)[0]
            text = path if "/" in pattern.pattern else path.rpartition("/")[2]
            match = pattern.search(text)
            groups = {name: normalize_label(value) for name, value in match.groupdict("").items()} if match else {}
            if not match or not all(value for name, value in groups.items() if name != "split"):
                raise InputError(f"{root}: '{text}' does not match `names: '{pattern.pattern}'`")
            labelled_entry = ImageEntry(
                entry.path, groups.get("identity", entry.identity), groups.get("camera", entry.camera)
            )
            entries_by_name.setdefault(groups.get("split", "").lower() or split, []).append(labelled_entry)
            if "video" in groups:
                labels.videos[entry.path], labels.videos_from = groups["video"], PATTERN_SOURCE
    labels.splits = entries_by_name
    if "split" in pattern.groupindex:
        if "" in entries_by_name:
            raise InputError(f"{root}: `names` finds no split in {entries_by_name[''][0].path}")
        with prefix_errors(f"{root}: "):
            roles, notes = assign_split_roles(root, entries_by_name)
        labels.splits, labels.notes = {}, labels.notes + notes
        for name, role in roles.items():
            labels.splits.setdefault(role, []).extend(entries_by_name[name])
    if "identity" in pattern.groupindex:
        labels.identities_from, labels.identity_kind = PATTERN_SOURCE, IdentityKind.GENERIC
    if "camera" in pattern.groupindex:
        labels.cameras_from = PATTERN_SOURCE


def suggest_name_pattern(root: Path, paths: Sequence[str], *, with_video: bool = False) -> str:
    """Return the suggested fix for unknown file names: the repeating field with most values is the identity."""
    rows = [_split_file_name_fields(path) for path in paths]
    rows = [row for row in rows if len(row) == len(rows[0])]
    counts = {index: len(set(values)) for index, values in enumerate(zip(*rows, strict=True))}
    repeating = sorted((index for index, count in counts.items() if 1 < count <= len(rows) / 2), key=counts.__getitem__)
    if len(rows[0]) < 2 or not repeating:
        advice = format_config_advice(root, "names: 'PATTERN'")
        return f"if the names hold the labels, {advice}, with a group (?P<identity>...)"
    groups = {repeating[0]: "identity"} if with_video else {repeating[0]: "camera"} | {repeating[-1]: "identity"}
    pattern = _build_file_name_pattern(paths[0], groups)
    line = _format_names_config_line(f"(?P<video>[^/]+)/{pattern}[^/]*$" if with_video else f"^{pattern}")
    meaning = " and ".join(f"'{rows[0][index]}' is the {role}" for index, role in groups.items())
    return f"if {meaning} in {paths[0].rpartition('/')[2]}, {format_config_advice(root, line)}"


def check_unused_name_fields(
    root: Path, labels: DatasetLabels, *, from_directories: bool, reject_ambiguous: bool
) -> None:
    """Report the fields that `labels` does not use. With `reject_ambiguous`, reject those that could change them."""
    config, groups = read_dataset_config(root), _sample_paths_per_identity(labels)
    if not groups:
        return
    example = groups[0][0].rpartition("/")[2]
    if config.names and config.names.groupindex:
        labels.unused.append(f"file-name fields outside the groups of `names`, as in {example}")
        return
    if parse_file_name_labels(example) and "file names" in (labels.identities_from, labels.cameras_from):
        labels.unused.append(f"file-name fields other than the identity and camera, as in {example}")
        return
    labels.unused.append(f"file-name fields, as in {example}")
    if not reject_ambiguous or config.names:
        return
    names = [[path.rpartition("/")[2] for path in group] for group in groups]
    needs_cameras = not config.cameras and not any(entries[0].camera for entries in labels.splits.values())
    if needs_cameras:
        _reject_unused_prefixed_name_field(root, names, _CAMERA_FIELD, "camera")
    if needs_cameras and not from_directories:
        _reject_unused_prefixed_name_field(
            root, [[path.rpartition("/")[0] for path in group] for group in groups], _CAMERA_FIELD, "camera", "[^/]*/"
        )
    needs_videos = not labels.videos and set(config.numbering).isdisjoint(("global", "per-camera"))
    if needs_videos and labels.identity_kind is not IdentityKind.EXPLICIT:
        _reject_unused_prefixed_name_field(root, names, _VIDEO_FIELD, "video")
    _reject_split_words_in_file_names(root, labels)
    unassigned_roles = {"camera"} if needs_cameras else set()
    if needs_videos and labels.identity_kind is IdentityKind.TRACK and "per-video" not in config.numbering:
        unassigned_roles.add("video")
    if from_directories and not config.folders:
        unassigned_roles.add("identity")
        for field_pattern in (_IDENTITY_FIELD, _TRACK_FIELD):
            _reject_unused_prefixed_name_field(root, names, field_pattern, "identity")
    _reject_unused_positional_name_fields(root, groups, unassigned_roles)


def _sample_paths_per_identity(labels: DatasetLabels) -> list[list[str]]:
    """Return the file paths of the first few identities of the largest split."""
    groups: dict[str, list[str]] = {}
    for entry in max(labels.splits.values(), key=len, default=[]):
        if entry.identity in groups or len(groups) < SAMPLED_IDENTITIES:
            groups.setdefault(entry.identity, []).append(entry.path)
    # Every n-th path of a large identity would hide the repetition of neighbouring names.
    return [
        [parse_image_reference(path)[0] for path in group[:SAMPLED_IMAGES_PER_IDENTITY]] for group in groups.values()
    ]


def _field_subdivides_identities(value_groups: list[list[str]]) -> bool:
    """Return whether, in at least half of the identities, the values form several groups of several images."""
    return sum(1 < len(set(values)) < len(values) for values in value_groups) >= len(value_groups) / 2


def _reject_unused_prefixed_name_field(
    root: Path, groups: list[list[str]], field_pattern: re.Pattern[str], role: str, suffix: str = ""
) -> None:
    matches = [[match for name in group if (match := field_pattern.search(name))] for group in groups]
    if sum(map(len, matches)) < 0.9 * sum(map(len, groups)):
        return
    values = [[match[2] for match in group] for group in matches]
    if not (
        _field_subdivides_identities(values) if role == "identity" else any(len(set(group)) > 1 for group in values)
    ):
        return
    # Track numbers that are unique in the dataset merely subdivide each identity.
    if field_pattern is _TRACK_FIELD and is_functional_relation(
        (value, index) for index, group in enumerate(values) for value in group
    ):
        return
    match = next(itertools.chain(*matches))
    value_pattern = r"\d+" if match[2].isdecimal() else "[A-Za-z]+"
    pattern = f"(?<![A-Za-z]){re.escape(match[1])}(?P<{role}>{value_pattern}){suffix}"
    if role == "identity":
        pattern = f"(?P<video>[^/]+)/[^/]*?{pattern}[^/]*$"
    raise _make_unused_name_field_error(root, match[0], match.string, role, pattern)


def _reject_split_words_in_file_names(root: Path, labels: DatasetLabels) -> None:
    if "query" in labels.splits or not (entries := labels.splits.get("") or labels.splits.get("test")):
        return
    # An odd stride avoids aliasing with an even number of images per identity.
    names = [entry.path.rpartition("/")[2] for entry in entries[:: len(entries) // 2000 * 2 + 1]]
    matches = [match for name in names if (match := _SPLIT_FIELD.search(name))]
    counts = Counter(match[1].lower() for match in matches)
    if len(counts) > 1 or (counts.keys() & {"query", "probe"} and 1 < len(matches) < len(names)):
        raise _make_unused_name_field_error(
            root, matches[0][1], matches[0].string, "split", f"(?i)(?P<split>{'|'.join(counts)})|$"
        )


def _reject_unused_positional_name_fields(root: Path, groups: list[list[str]], unassigned_roles: set[str]) -> None:
    """Reject a field that subdivides the identities as one of `unassigned_roles` would. `groups` is by identity."""
    names = [dict.fromkeys(path.rpartition("/")[2] for path in group) for group in groups]
    rows = [list(map(_split_file_name_fields, group)) for group in names]
    example, field_count = next(iter(names[0])), len(rows[0][0])
    if _DATE.search(example) or any(len(row) != field_count for group in rows for row in group):
        return
    allows_categories = not any(re.search(r"\d", group[0].rpartition("/")[0]) for group in groups)
    fields = [[[row[index] for row in group] for group in rows] for index in range(field_count)]
    has_identity = any(
        all(len(set(values)) == 1 for values in field) and len({values[0] for values in field}) == len(groups)
        for field in fields
    )
    # The last field is usually a counter, as in front_1.jpg.
    for index, field in enumerate(fields if has_identity else fields[:-1]):
        pairs = {(value, group_index) for group_index, values in enumerate(field) for value in values}
        if not _field_subdivides_identities(field):
            continue
        is_number, is_shared = all(value.isdecimal() for value, _ in pairs), not is_functional_relation(pairs)
        is_short_number = is_number and all(len(value) <= 5 for value, _ in pairs)
        is_track = is_short_number and len(pairs) >= MINIMUM_TRACKS_PER_DIRECTORY * len(groups)
        if (
            "identity" in unassigned_roles
            and not has_identity
            and (is_track or (is_number and allows_categories and not is_shared))
        ):
            pattern = f"(?P<video>[^/]+)/{_build_file_name_pattern(example, {index: 'identity'})}[^/]*$"
            raise _make_unused_name_field_error(root, field[0][0], example, "identity", pattern)
        for role, is_plausible in (("video", is_shared), ("camera", is_shared and is_short_number)):
            if role in unassigned_roles and is_plausible:
                raise _make_unused_name_field_error(
                    root, field[0][0], example, role, f"^{_build_file_name_pattern(example, {index: role})}"
                )


def _split_file_name_fields(path: str) -> list[str]:
    return _DELIMITERS.split(path.rpartition("/")[2].rpartition(".")[0])[::2]


def _build_file_name_pattern(path: str, roles: dict[int, str]) -> str:
    """Return a pattern for the start of names like that of `path`, with a group for each field index in `roles`."""
    tokens = _DELIMITERS.split(path.rpartition("/")[2].rpartition(".")[0])[: 2 * max(roles) + 1]
    pattern = ""
    for index, token in enumerate(tokens):
        value_pattern = r"\d+" if token.isdecimal() else r"[^\W_]*"
        if index % 2:
            pattern += re.escape(token)
        else:
            pattern += f"(?P<{roles[index // 2]}>{value_pattern})" if index // 2 in roles else value_pattern
    return pattern


def _format_names_config_line(pattern: str) -> str:
    return f"names: '{pattern.replace("'", "''")}'"


def _make_unused_name_field_error(root: Path, field: str, name: str, role: str, pattern: str) -> InputError:
    return InputError(
        f"{root}: the field '{field}' of '{name}' is not used, but could be the {role}. To use it, "
        f"{format_config_advice(root, _format_names_config_line(pattern))}; to ignore it, `names: unused`"
    )
