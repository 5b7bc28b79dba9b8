"""`mdfe-dataset.yaml`, which resolves what a layout leaves ambiguous. It is stored with the data."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mdfe.datasets.decoding import PixelRange
from mdfe.errors import InputError, format_suggestion, prefix_errors

CONFIG_FILE_NAME = "mdfe-dataset.yaml"
SPLIT_ROLES = ("train", "query", "gallery", "test", "unused")
FILE_ROLES = ("manifest", *SPLIT_ROLES)
FLAG_ROLES = ("is_train", "is_test", "is_query", "is_gallery", "is_junk")
BOX_ROLES = ("left", "top", "right", "bottom", "width", "height", "center_x", "center_y", "xywh", "xyxy")
COLUMN_ROLES = ("path", "identity", "camera", "video", "split", "track", "attribute", *FLAG_ROLES, *BOX_ROLES, "unused")
NAME_GROUPS = ("identity", "camera", "video", "split")
SCOPES = ("global", "per-video", "per-camera", "per-split")
DIRECTORY_SCHEMES = ("identity", "identity/camera", "camera/identity", "video/identity", "ignored")


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """One field per key of the file. Mapping keys are in lower case."""

    folders: str = ""
    cameras: str = ""
    boxes: str = ""
    missing: str = ""
    numbering: tuple[str, ...] = ()
    pixel_range: PixelRange | None = None
    names: re.Pattern[str] | None = None  # `names: unused` is a pattern without groups.
    splits: dict[str, str] = field(default_factory=dict)  # Roles, by the name of a directory, list or cell.
    columns: dict[str, str] = field(default_factory=dict)  # Roles, by column name or 1-based column number.
    files: dict[str, str] = field(default_factory=dict)  # Roles, by path or glob relative to the dataset's root.


def format_config_advice(root: Path, line: str) -> str:
    """Return the end of an error message that tells the user to add `line` to the dataset config."""
    key = line.partition(":")[0]
    replacement = f", replacing its `{key}` line" if getattr(read_dataset_config(root), key, None) else ""
    return f"write the line `{line}` into {root / CONFIG_FILE_NAME}{replacement}"


def format_config_mapping_line(root: Path, key: str, roles: Mapping[str, str]) -> str:
    """Return the YAML line for the mapping `key`, with `roles` added to the entries that the file already has."""
    replaced = {name.lower() for name in roles}
    merged = {name: role for name, role in getattr(read_dataset_config(root), key).items() if name not in replaced} | {
        **roles
    }
    entries = (
        f"{name if re.fullmatch(r'\w[\w./-]*', name) else json.dumps(name, ensure_ascii=False)}: {role}"
        for name, role in merged.items()
    )
    return f"{key}: {{{', '.join(entries)}}}"


def read_dataset_config(root: Path) -> DatasetConfig:
    if not (root / CONFIG_FILE_NAME).exists():
        return DatasetConfig()
    from mdfe.io.yaml_file import read_yaml  # Slow to import, and few datasets need it.

    values = read_yaml(root / CONFIG_FILE_NAME)
    fields: dict[str, Any] = {}
    with prefix_errors(f"{root / CONFIG_FILE_NAME}: "):
        for raw_key, value in values.items():
            with prefix_errors("key: "):
                key = _parse_choice(tuple(_PARSERS), raw_key)
            if key in fields:
                raise InputError(f"duplicate key '{raw_key}'; keep one")
            with prefix_errors(f"{key}: "):
                fields[key] = _PARSERS[key](value)
    return DatasetConfig(**fields)


def _parse_choice(choices: tuple[str, ...], value: object) -> str:
    if (text := str(value).lower()) not in choices:
        raise InputError(f"'{value}' is not known; {format_suggestion(text, choices)}")
    return text


def _parse_role_mapping(choices: tuple[str, ...], example: str, value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError(f"expected names and roles, as in `{example}`")
    roles: dict[str, str] = {}
    for name, role in value.items():
        if str(name).lower() in roles:
            raise InputError(f"duplicate name '{name}'; keep one")
        with prefix_errors(f"{name}: "):
            roles[str(name).lower()] = _parse_choice(choices, role)
    return roles


def _parse_file_roles(value: object) -> dict[str, str]:
    roles = _parse_role_mapping(FILE_ROLES, "files: {labels.csv: manifest}", value)
    return {name.replace("\\", "/").removeprefix("./"): role for name, role in roles.items()}


def _parse_numbering_scopes(value: object) -> tuple[str, ...]:
    scopes = tuple(_parse_choice(SCOPES, item) for item in (value if isinstance(value, list) else [value]))
    if "global" in scopes and {"per-video", "per-camera"} & set(scopes):
        raise InputError("'global' excludes 'per-video' and 'per-camera'; keep one")
    return scopes


def _parse_name_pattern(value: object) -> re.Pattern[str]:
    expected = r"expected `unused` or a regular expression in single quotes, as in '(?P<identity>\d+)_(?P<camera>\d+)'"
    if not isinstance(value, str):
        raise InputError(expected)
    if value.lower() == "unused":
        return re.compile("")
    try:
        pattern = re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"invalid regular expression: {error}") from None
    if not pattern.groupindex:
        raise InputError(f"'{value}' has no named group; {expected}")
    for group in pattern.groupindex:
        if group not in NAME_GROUPS:
            raise InputError(f"the group '{group}' is not known; {format_suggestion(group, NAME_GROUPS)}")
    return pattern


# By key. Each parser returns the value of the `DatasetConfig` field of the same name, or raises InputError.
_PARSERS: dict[str, Callable[[object], Any]] = {
    "folders": partial(_parse_choice, DIRECTORY_SCHEMES),
    "cameras": partial(_parse_choice, ("none",)),
    "boxes": partial(_parse_choice, ("crop", "unused")),
    "missing": partial(_parse_choice, ("unused",)),
    "numbering": _parse_numbering_scopes,
    "pixel_range": PixelRange.parse,
    "names": _parse_name_pattern,
    "splits": partial(_parse_role_mapping, SPLIT_ROLES, "splits: {val: unused}"),
    "columns": partial(_parse_role_mapping, COLUMN_ROLES, "columns: {plate: identity}"),
    "files": _parse_file_roles,
}
