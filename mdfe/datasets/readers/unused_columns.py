"""Table columns without a role: each is reported, and rejected if its name or values suggest a role."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from mdfe.datasets.dataset import IdentityKind, is_functional_relation, is_one_to_one
from mdfe.datasets.dataset_config import (
    BOX_ROLES,
    format_config_advice,
    format_config_mapping_line,
    read_dataset_config,
)
from mdfe.datasets.readers.columns import (
    AMBIGUOUS_SPLIT_NAMES,
    GLOBAL_IDENTITY_WORDS,
    SPELLINGS,
    ColumnRoles,
    find_columns_named_for_role,
    find_identity_candidates,
    find_track_column,
    has_several_values_per_identity,
    is_attribute_name,
    is_boolean_column,
    normalize_column_name,
    normalize_column_words,
    parse_boolean_cell,
)
from mdfe.datasets.readers.file_listing import is_image
from mdfe.datasets.readers.names import is_camera_name, is_missing_value, parse_file_name_labels, parse_split_name
from mdfe.datasets.readers.numbering import is_numbered_per_group
from mdfe.errors import InputError

# Matched against the words of a column name, joined by spaces.
_IDENTITY_WORDS = re.compile(
    r"\b(plate|licen[cs]e|registration|vin|individual|instance|track(ing|let|er)?|cluster"
    r"|(vehicle|veh|car|person|object|obj|item|product|subject) ?(id|no|nr|num|number|label))\b"
)
_CAMERA_WORDS = re.compile(r"\b(cam|kamera|cctv|sensor|channel|device|view\b|viewid|station|site|location|gate)")
_SPLIT_WORDS = re.compile(
    r"\b(split|subset|partition|fold|hold ?out|(is)?(train(ing)?|test|e?val|query|probe|gallery)\b)"
)
# A fraction, a date or a time of day.
_MEASURED_VALUE = re.compile(r"-?\d*[.,]\d*[1-9]\d*|\d{4}[-/]\d\d[-/]\d\d.*|\d\d?([./]\d\d?[./]|:)\d\d.*")
MINIMUM_IDENTITY_COUNT = 10  # A column of unknown name with fewer distinct values is a category.
_CATEGORY_NAMES = ("label", "class", "classid", "target")
_JUNK_WORDS = re.compile(r"\b(is)?(junk|ignored?|excluded?|distractor|discard(ed)?|skip|keep|valid|included?)\b")


def reject_ambiguous_unused_columns(root: Path, roles: ColumnRoles) -> None:
    """Raise InputError if a column without a role could change identities, cameras, splits or crops."""
    header, config = roles.table.header, read_dataset_config(root)
    declared_roles = ["camera"] * bool(config.cameras) + ["video"] * ("global" in config.numbering)
    possible = {
        header[index] or str(index + 1): role
        for index in roles.free_indices
        if (role := _guess_unused_column_role(roles, index)) and role not in declared_roles
    }
    if not possible:
        return
    name, role = next(iter(possible.items()))
    replaced = {header[roles.indices[role]]: "unused"} if role in roles.indices else {}
    use_line = format_config_mapping_line(root, "columns", {name: role} | replaced)
    ignore_line = format_config_mapping_line(root, "columns", dict.fromkeys(possible, "unused"))
    others = f" (nor {', '.join(map(repr, list(possible)[1:]))})" if len(possible) > 1 else ""
    alternative = " (or video, if identity numbers restart in each)" if role == "camera" else ""
    raise InputError(
        f"{'' if roles.table.has_header else 'no header, and '}the column '{name}' is not used{others}, but could "
        f"have the role {role}{alternative}. To use it, {format_config_advice(root, use_line)}; to ignore it, "
        f"`{ignore_line}`"
    )


def _guess_unused_column_role(roles: ColumnRoles, index: int) -> str | None:
    values, words = roles.table.columns[index], normalize_column_words(roles.table.header[index])
    distinct = set(values)
    if len(distinct) < 2 and (roles.table.has_header or distinct == {""}):
        return None
    if role := _guess_split_column_role(roles, words, values, distinct):
        return role
    if not roles.table.has_header:
        return "identity" if "identity" not in roles.indices else "camera" if "camera" not in roles.indices else "video"
    if _JUNK_WORDS.search(words) and is_boolean_column(distinct):
        return "is_junk" if not re.search("keep|valid|include", words) else "split"
    if is_image(values[0]):
        return "path" if "crop" in words else None
    if len(distinct) == len(values):
        return None
    if _is_possible_camera_column(roles, words, values, distinct):
        return "camera"
    if _is_possible_identity_column(roles, index, words):
        return "identity"
    if _is_query_gallery_flag_column(roles, values):
        return _choose_query_or_gallery_flag_role(roles, values)
    if is_attribute_name(words) or not roles.get_values("identity"):
        return None
    return _guess_role_from_identity_grouping(roles, words, values, distinct)


def _guess_role_from_identity_grouping(
    roles: ColumnRoles, words: str, values: list[str], distinct: Collection[str]
) -> str | None:
    """Return the role that a column of unknown name could have, from how its values group the identities."""
    identities, cameras = roles.get_values("identity"), roles.get_values("camera")
    pairs = set(zip(identities, values, strict=True))
    is_track = roles.identity_kind is IdentityKind.TRACK
    if not _get_split_cells(roles) and _groups_identities_like_splits(words, pairs):
        return "split"
    if is_functional_relation(pairs):  # It may join the tracks of one vehicle.
        is_local = is_track or (len(set(cameras)) > 1 and is_functional_relation(zip(identities, cameras, strict=True)))
        merges_identities = max(MINIMUM_IDENTITY_COUNT, len(pairs) / 20) <= len(distinct) <= len(pairs) / 1.5
        return "identity" if is_local and merges_identities else None
    if "" in distinct or any(map(_MEASURED_VALUE.fullmatch, distinct)):
        return None
    if is_boolean_column(distinct) and (
        words.endswith("ed") or not all(map(str.isdecimal, distinct))
    ):  # As in `verified`.
        return None
    # Each identity has several groups of several images, and each group several identities.
    subdivides = has_several_values_per_identity(pairs) and len(pairs) <= 0.75 * len(values)
    if not roles.video_indices and ((is_track and subdivides) or is_numbered_per_group(pairs)):
        return "video"
    return "camera" if subdivides and 3 * len(distinct) <= len(pairs) and not _has_cameras(roles) else None


def _groups_identities_like_splits(words: str, pairs: set[tuple[str, str]]) -> bool:
    """Return whether the values group the identities as train, query and gallery, or as train and test, would."""
    groups: dict[str, set[str]] = {}
    for identity, value in pairs:
        groups.setdefault(value, set()).add(identity)
    if len(groups) == 2:
        return words in AMBIGUOUS_SPLIT_NAMES and words != "dataset" and is_functional_relation(pairs)
    return len(groups) == 3 and any(
        first.isdisjoint(third) and second <= third and len(second) > max(1, len(third) / 2)
        for first, second, third in itertools.permutations(groups.values())
    )


def _get_split_cells(roles: ColumnRoles) -> list[str]:
    return roles.get_values("split") or roles.get_values("is_train") or roles.get_values("is_test")


def _has_cameras(roles: ColumnRoles) -> bool:
    first_name = roles.get_values("path")[0].rpartition("/")[2]
    return len(set(roles.get_values("camera"))) > 1 or bool(parse_file_name_labels(first_name))


def _choose_query_or_gallery_flag_role(roles: ColumnRoles, values: list[str]) -> str:
    """Return the role of a column that divides the test split. The queries are the smaller part."""
    if not is_boolean_column(set(values)):
        return "is_query" if "" in values else "split"
    counts = Counter(zip(roles.get_values("split"), values, strict=True))
    balance = sum(
        count if parse_boolean_cell(value) else -count
        for (split, value), count in counts.items()
        if parse_split_name(split) != "train"
    )
    return "is_gallery" if balance > 0 else "is_query"


def _is_query_gallery_flag_column(roles: ColumnRoles, values: list[str]) -> bool:
    """Return whether a column is constant in training, and has the same two values in most test identities."""
    splits, identities = roles.get_values("split"), roles.get_values("identity")
    split_roles = {name: parse_split_name(name) for name in set(splits)}
    if not identities or "is_query" in roles.indices or set(split_roles.values()) & {"query", "gallery", None}:
        return False
    rows = set(zip(splits, identities, values, strict=False))
    training_values = {value for split, _, value in rows if split_roles[split] == "train"}
    pairs = {(identity, value) for split, identity, value in rows if split_roles[split] != "train"}
    has_two_values = len({value for _, value in pairs}) == 2
    return len(training_values) == 1 and has_two_values and has_several_values_per_identity(pairs)


def _guess_split_column_role(
    roles: ColumnRoles, words: str, values: list[str], distinct: Collection[str]
) -> str | None:
    if len(distinct) > 20:
        return None
    splits = {parse_split_name(value) for value in distinct if value and not is_missing_value(value)}
    holds_splits = None not in splits and (len(splits) > 1 or "query" in splits)
    split_cells = _get_split_cells(roles)
    # `train` is also a vehicle type.
    has_split_value = (
        not split_cells and len(distinct) <= 4 and splits & {"train", "test", "query"} and not is_attribute_name(words)
    )
    if not holds_splits and not has_split_value and not _SPLIT_WORDS.search(words):
        return None
    if split_cells and is_functional_relation(zip(split_cells, values, strict=True)):
        return None
    if split_cells and "query" in splits:
        return "is_query"
    if is_boolean_column(distinct):
        flags = (
            ("query|probe", "is_query"),
            ("gallery", "is_gallery"),
            ("train", "is_train"),
            ("test|hold", "is_test"),
        )
        return next((role for pattern, role in flags if re.search(pattern, words)), "split")
    return "split" if holds_splits or not split_cells else None


def _is_possible_camera_column(roles: ColumnRoles, words: str, values: list[str], distinct: Collection[str]) -> bool:
    cameras, identities = roles.get_values("camera"), roles.get_values("identity")
    if len(set(cameras)) > 1:
        is_spelled = bool(find_columns_named_for_role([words], "camera"))
        return is_spelled and not is_one_to_one(set(zip(cameras, values, strict=True)))
    if re.search(r"\bcam(era)?(\b|id)", words) or all(map(is_camera_name, distinct)):
        return True
    if not _CAMERA_WORDS.search(words) or _has_cameras(roles):
        return False
    return (
        roles.identity_kind is IdentityKind.TRACK
        or not identities
        or not is_functional_relation(zip(identities, values, strict=True))
    )


def _is_possible_identity_column(roles: ColumnRoles, index: int, words: str) -> bool:
    identities, values = roles.get_values("identity"), roles.table.columns[index]
    is_spelled = words != "vehicle" and normalize_column_name(words) in SPELLINGS["identity"][1].split()
    is_global = is_spelled or bool(GLOBAL_IDENTITY_WORDS.search(words))
    if not is_global and roles.identity_kind is IdentityKind.EXPLICIT:
        return False
    if not identities:
        return is_global or bool(_IDENTITY_WORDS.search(words))
    pairs = set(zip(identities, values, strict=True))
    if is_one_to_one(pairs):
        return False
    if is_global or _IDENTITY_WORDS.search(words):
        return True
    # `label` and `class` may be categories, which another column subdivides.
    is_category = normalize_column_name(roles.table.header[roles.indices["identity"]]) in _CATEGORY_NAMES
    subdivides = is_category and is_functional_relation((value, identity) for identity, value in pairs)
    return subdivides and index in find_identity_candidates(roles, 2 * len(set(identities)))


def list_unused_columns(roles: ColumnRoles, box_indices: Collection[int]) -> list[str]:
    used = {index for role, index in roles.indices.items() if role not in BOX_ROLES} | set(box_indices)
    used.update(roles.video_indices, roles.attribute_indices)
    table = roles.table
    return [
        name or str(index + 1)
        for index, name in enumerate(table.header)
        if index not in used and index != find_track_column(roles) and any(table.columns[index])
    ]
