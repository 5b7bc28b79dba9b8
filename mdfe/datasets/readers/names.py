"""Identities, cameras and splits in the names of files, directories and table cells."""

import re
from collections.abc import Collection
from pathlib import Path

from mdfe.datasets.dataset_config import (
    SPLIT_ROLES,
    format_config_advice,
    format_config_mapping_line,
    read_dataset_config,
)
from mdfe.errors import InputError, format_suggestion

JUNK, MARS_JUNK = "-1", "00-1"
# VeRi's 0123_c007_00012345_0.jpg, Market's 0002_c1s1_000451_03.jpg and Duke's 0001_c2_f0046182.jpg.
_LABELLED_NAME = re.compile(r"(-1|\d+)_c(\d+)(?:s\d+)?[_.]", re.IGNORECASE)
# 0065C1T0002F0016.jpg: identity, camera, tracklet and frame.
_MARS_NAME = re.compile(r"(0*-1|\d+)_?C(\d+)_?T\d+_?F\d+\.", re.IGNORECASE)
# 0012_003_07_0303morning_0015_0.jpg: identity, index, camera, and the day and its time.
MSMT17_NAME = re.compile(r"(\d+)_\d+_(\d+)_\d{4}[a-z]+_\d+_\d", re.IGNORECASE)
_DISTRACTOR = re.compile(r"0+(_c\d+s\d+_|_?c\d+_?t\d+_?f\d+\.)", re.IGNORECASE)
# What spreadsheets, databases and data frames write for an absent value. `NA` may be a name: see `assembly`.
_MISSING = re.compile(
    r"#n/?[adv]( n/a)?|#[^\W\d]/[^\W\d]|#.+[!?]|#(value|ref|name|null|num|div/0|spill|calc|error|wert|bezug|valeur)"
    r"|n/[ad]|[nk]\.a\.?|<na>|(pd|np)\.nan?|\\n|[-+]?(nan|inf)|(?-i:NaT)|-9{2,}(\.0+)?|unk|tbd"
    r"|[(<\[_]*(null|none|nil|blank|empty|missing|undefined|unknown|unlabell?ed|unidentified|unassigned|unreadable|junk"
    r"|noise|no[ _-]?(id|label|plate|read|match|data)|not[ _-]?(available|applicable|set|found))([ _-]id)?[)>\]_]*"
    r"|-?1\.#(ind|qnan)|[-?.\N{EN DASH}\N{EM DASH}]+",
    re.IGNORECASE,
)
_JUNK = re.compile(r"[-\N{MINUS SIGN}]0*1(\.0+)?(e\+?0+)?", re.IGNORECASE)
_CAMERA = re.compile(r"(?:c|cam|camera|cctv)[ _-]?\d+|(?:cam|camera)(?:[a-z]|[ _-].+)|.+[ _-](?:cam|camera)", re.I)
VIDEO_NAME = re.compile(
    r"(video|seq|sequence|clip|scene|recording|session|mot\d\d)([\W_\d].*)?|.+[._](mp4|avi|mov|mkv)", re.IGNORECASE
)
_SPLIT_AFFIX = re.compile(
    r"^(?:images?|imgs?|boundingbox|bbox|list|name)|(?:images?|imgs?|list|set|split|data|labels?)$"
)
_SPLIT_SPELLINGS = {
    "train": ("train", "training"),
    "train and validation": ("trainall", "trainval"),
    "validation": ("val", "valid", "validation", "dev"),
    "query": ("query", "queries", "probe", "probes", "testquery", "querytest", "testprobe"),
    "gallery": ("gallery", "testgallery", "gallerytest"),
    "test": ("test", "testing"),
    "unused": ("gtbbox", "gtquery", "multiquery"),  # Market's images for other protocols.
}


def parse_file_name_labels(file_name: str) -> tuple[str, str] | None:
    """Return the identity and camera in `file_name` (without directories), or None."""
    match = _LABELLED_NAME.match(file_name) or _MARS_NAME.match(file_name) or MSMT17_NAME.match(file_name)
    return (JUNK if match[1].endswith(JUNK) else match[1], match[2]) if match else None


def is_missing_value(label: str) -> bool:
    return bool(_MISSING.fullmatch(label))


def is_missing_camera(camera: str) -> bool:
    return is_missing_value(camera) or is_junk(camera)


def is_junk(identity: str) -> bool:
    """Identity -1 marks an image that is neither a true nor a false match."""
    return bool(_JUNK.fullmatch(identity))


def is_distractor(file_name: str) -> bool:
    """Return whether the image matches no query. Identity 0000 means that only in Market and MARS names."""
    return bool(_DISTRACTOR.match(file_name))


def split_words(name: str) -> list[str]:
    """Return the lowercase words and numbers of `name`, whatever separates them."""
    return re.findall(r"[^\W_]+", name.lower())


def parse_split_name(name: str) -> str | None:
    """Return the key of `_SPLIT_SPELLINGS` that a directory, list or cell is named after, or None."""
    word = _SPLIT_AFFIX.sub("", "".join(split_words(name)))
    return next((split for split, spellings in _SPLIT_SPELLINGS.items() if word in spellings), None)


def find_split_word(stem: str) -> str:
    """Return `stem` if it names a split, else its only word that does (`Ebay_train` gives `train`), else ""."""
    if parse_split_name(stem):
        return stem
    words = [word for word in split_words(stem) if parse_split_name(word)]
    query_or_gallery_words = [word for word in words if parse_split_name(word) in ("query", "gallery")]
    return (query_or_gallery_words or words)[0] if len(query_or_gallery_words or words) == 1 else ""


def is_camera_name(name: str) -> bool:
    return bool(_CAMERA.fullmatch(name))


class UnknownSplitError(InputError):
    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        advice = f"To keep the name, {_format_split_role_advice(root, name)}"
        super().__init__(f"split '{name}' is not known; {format_suggestion(name, SPLIT_ROLES[:-1])}\n  {advice}")


def assign_split_roles(root: Path, names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return the role of each used split name, and notes on the names that are not used."""
    declared = read_dataset_config(root).splits
    roles = {name: declared.get(name.lower()) or parse_split_name(name) or "" for name in names}
    undeclared = [name for name in names if name.lower() not in declared]

    def make_ambiguity_error(name: str, cause: str) -> InputError:
        return InputError(f"'{name}' {cause}; {_format_split_role_advice(root, name)}")

    first_names: dict[str, str] = {}
    for name in undeclared:
        if not roles[name]:
            raise UnknownSplitError(root, name)
        if roles[name] != "unused" and (other := first_names.setdefault(roles[name], name)).lower() != name.lower():
            raise make_ambiguity_error(name, f"and '{other}' name the same split")
    present_roles, notes = set(roles.values()), []
    test_roles = present_roles & {"query", "gallery", "test"}
    for name in undeclared:
        role = roles[name]
        if role == "train and validation":
            roles[name] = "train"
        elif role in ("train", "validation") and "train and validation" in present_roles:
            roles[name] = "unused"
            notes.append(f"'{name}' is not used, as '{first_names['train and validation']}' is trained on.")
        elif role == "validation":
            if test_roles in (set(), {"query"}, {"gallery"}):
                raise make_ambiguity_error(name, "may be training images, or the test split, or its queries or gallery")
            roles[name] = "unused"
            notes.append(
                f"'{name}' is not used: a search holds out its own validation identities. To train on it, "
                f"{_format_split_role_advice(root, name, 'train')}"
            )
        elif role == "test" and test_roles == {"query", "test"}:
            roles[name] = "gallery"
        elif role == "test" and "gallery" in test_roles:
            raise make_ambiguity_error(name, "is beside a gallery, so its role is ambiguous")
    return {name: role for name, role in roles.items() if role != "unused"}, notes


def _format_split_role_advice(root: Path, name: str, role: str = "") -> str:
    choices = "" if role else f", where ROLE is {', '.join(SPLIT_ROLES[:-1])} or {SPLIT_ROLES[-1]}"
    return format_config_advice(root, format_config_mapping_line(root, "splits", {name: role or "ROLE"})) + choices
