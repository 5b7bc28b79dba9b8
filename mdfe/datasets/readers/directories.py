"""Readers for datasets without label files: the labels come from directory names or file names."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mdfe.datasets.dataset import Dataset, DatasetLabels, EntriesBySplit, IdentityKind, ImageEntry, is_one_to_one
from mdfe.datasets.dataset_config import format_config_advice, read_dataset_config
from mdfe.datasets.readers.assembly import FILE_NAME_SOURCE, assemble_dataset, get_file_name
from mdfe.datasets.readers.file_listing import (
    LowercaseNames,
    is_image,
    iter_image_directories,
    iter_image_paths,
    list_top_level_images,
    list_visible_entries,
    normalize_label,
)
from mdfe.datasets.readers.name_fields import suggest_name_pattern
from mdfe.datasets.readers.names import (
    VIDEO_NAME,
    assign_split_roles,
    is_camera_name,
    parse_file_name_labels,
    parse_split_name,
)
from mdfe.errors import InputError, prefix_errors

WRAPPER_NAMES = ("images", "image", "imgs", "img", "crops", "data")
DATE_NAME = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(\D.*)?")
TRACK_NAME = re.compile(r"(track|tracklet|trk|tid|obj|object)[ _-]?(id)?[ _-]?\d+", re.IGNORECASE)
IDENTITY_NAME = re.compile(r"([pv]?id|identity|vehicle|car|person)[ _-]?(id)?[ _-]?\d+", re.IGNORECASE)
# By directory scheme: the sources of the identities and of the cameras.
LABEL_SOURCES = {
    "identity": ("directory names", ""),
    "identity/camera": ("directory names", "the subdirectories of each identity"),
    "camera/identity": ("the subdirectories of each camera", "the top-level directories"),
    "video/identity": ("the subdirectories of each video", ""),
    "ignored": (FILE_NAME_SOURCE, FILE_NAME_SOURCE),
}
_MANIFEST_ADVICE = "pass a CSV file with the columns path and identity (manifest.csv is detected automatically)"


def has_split_directories(directory: Path, names: LowercaseNames) -> bool:
    """A single test/ or probe/ is not sufficient: it may be the name of an archive or of an identity."""
    declared = read_dataset_config(directory).splits
    splits = {
        lowercase_name: parse_split_name(name)
        for lowercase_name, name in names.items()
        if lowercase_name in declared or (not name[0].isdecimal() and parse_split_name(name))
        if (directory / name).is_dir() and any(iter_image_paths(directory / name))
    }
    if len(splits) > 1 or "train" in splits.values() or splits.keys() & declared.keys():
        return True
    return bool(splits.keys() & {"query", "gallery", "test"}) and len(list(iter_image_directories(directory))) > 1


def read_split_directories(root: Path, names: LowercaseNames) -> Dataset:
    """Read a directory per split, such as train/, query/ and gallery/. The last two may be inside test/."""
    paths: dict[str, Path] = {}
    for directory in iter_image_directories(root):
        children = list(iter_image_directories(directory)) if parse_split_name(directory.name) == "test" else []
        if len(children) > 1 and all(parse_split_name(child.name) in ("query", "gallery") for child in children):
            paths |= {f"test/{child.name}": child for child in children}
        else:
            paths[directory.name] = directory
    with prefix_errors(f"{root}: "):
        roles, notes = assign_split_roles(root, paths)
    labels = _read_directory_labels(
        root, {paths[name].relative_to(root).as_posix(): role for name, role in roles.items()}
    )
    labels.notes += notes
    return assemble_dataset(root.name, "folders", root, labels)


def read_unsplit_directory(root: Path) -> Dataset:
    """Read images without splits: a directory per identity, optionally with cameras, or labelled file names."""
    return assemble_dataset(root.name, "folders", root, _read_directory_labels(root, {"": ""}))


def read_benchmark_directory_labels(root: Path, names: LowercaseNames, roles: dict[str, str]) -> DatasetLabels:
    """Return the labels of the directories in `roles` (lowercase). Either training or test data may be absent."""
    test_names = [name for name, role in roles.items() if role != "train"]
    required_names = [name for name in roles if name in names or (name in test_names and names.keys() & test_names)]
    return _read_directory_labels(root, {names.get(name, name): roles[name] for name in required_names})


def _read_directory_labels(root: Path, roles: dict[str, str]) -> DatasetLabels:
    """Return the labels from directory and file names. `roles` maps paths relative to `root` to splits."""
    splits: EntriesBySplit = {}
    for name, role in roles.items():
        directory = _skip_wrapper_directory(root / name) if name else root
        splits.setdefault(role, []).extend(_iter_entries_labelled_by_directory(root, directory))
    labels = DatasetLabels({split: _skip_constant_directory_levels(entries) for split, entries in splits.items()}, "")
    config = read_dataset_config(root)
    if config.names and "identity" in config.names.groupindex:  # `assemble_dataset` applies the pattern.
        labels.map_entries(list(splits), lambda entry: ImageEntry(entry.path, ""))
        return labels
    scheme = config.folders or _infer_directory_scheme(root, labels, use_cameras=not config.cameras)
    entries = list(labels.iter_entries(list(splits)))
    if scheme in ("identity", "ignored") and not config.folders:
        _require_labelled_images(root, entries)
    if scheme == "video/identity":
        labels.videos = {entry.path: entry.identity for entry in entries}
        labels.videos_from = "the top-level directories"
        labels.scopes = ("per-video",) if config.folders else ()
    if scheme == "video/identity" or (scheme == "camera/identity" and TRACK_NAME.fullmatch(entries[0].camera)):
        labels.identity_kind = IdentityKind.TRACK
    if scheme == "identity" and not config.folders and all(TRACK_NAME.fullmatch(entry.identity) for entry in entries):
        labels.identity_kind = IdentityKind.GENERIC
        if all(VIDEO_NAME.fullmatch(entry.camera) for entry in entries):
            labels.videos = {entry.path: entry.camera for entry in entries}
            labels.videos_from, labels.identity_kind = "the subdirectories of each track", IdentityKind.TRACK
    if (
        scheme == "identity"
        and not labels.videos
        and (nested_path := next((entry.path for entry in entries if entry.camera), None))
    ):
        labels.unused.append(f"subdirectories of an identity, as in {nested_path}")
    labels.map_entries(list(splits), lambda entry: _apply_directory_scheme(root, entry, scheme))
    labels.identities_from, labels.cameras_from = LABEL_SOURCES[scheme]
    if scheme == "camera/identity":
        labels.notes.append("The top-level directories are cameras, and subdirectories of one name are one identity.")
    return labels


def _require_labelled_images(root: Path, entries: list[ImageEntry]) -> None:
    if entries and not any(entry.identity or parse_file_name_labels(get_file_name(entry)) for entry in entries):
        raise InputError(
            f"{root / entries[0].path} is in no identity directory, and its file name is not like "
            f"0123_c007_00012345_0.jpg; {suggest_name_pattern(root, [entry.path for entry in entries])}. Otherwise, "
            f"move it into one, or {_MANIFEST_ADVICE}"
        )


def _skip_wrapper_directory(directory: Path) -> Path:
    """Return train/images/, or the train/train/ that unzipping creates, if `directory` holds nothing else."""
    children = list(itertools.islice(iter_image_directories(directory), 2))
    is_wrapper = len(children) == 1 and (
        children[0].name.lower() in WRAPPER_NAMES or parse_split_name(children[0].name)
    )
    return children[0] if is_wrapper and not list_top_level_images(directory) else directory


def _iter_entries_labelled_by_directory(root: Path, directory: Path) -> Iterator[ImageEntry]:
    """Yield entries whose identity and camera are the first and second level below `directory`, or empty."""
    prefix = "".join(f"{name}/" for name in directory.relative_to(root).parts)
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            outer = normalize_label(entry.name)
            for path in iter_image_paths(directory / entry.name):
                inner = normalize_label(path.partition("/")[0]) if "/" in path else ""
                yield ImageEntry(f"{prefix}{entry.name}/{path}", outer, inner)
        elif is_image(entry.name):
            yield ImageEntry(prefix + entry.name, "")


def _skip_constant_directory_levels(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Take the inner directory from below the levels that never vary, as in video_1/crops/car/7/."""
    if len({entry.camera for entry in entries}) != 1 or not entries[0].camera or _is_track_name(entries[0].identity):
        return entries
    directories = [entry.path.split("/")[:-1] for entry in entries]
    levels = [set(names) for names in zip(*directories, strict=False)]
    constant_depth = levels.index({entries[0].camera}) if {entries[0].camera} in levels else len(levels)
    depth = next((index for index in range(constant_depth, len(levels)) if len(levels[index]) > 1), None)
    if depth is None or not all(map(_is_track_name, levels[depth])):
        return entries
    return [entry._replace(camera=names[depth]) for entry, names in zip(entries, directories, strict=True)]


def _infer_directory_scheme(root: Path, labels: DatasetLabels, *, use_cameras: bool) -> str:
    """Return one of `DIRECTORY_SCHEMES`, or raise InputError if the directory names are ambiguous."""
    entries = list(labels.iter_entries(list(labels.splits)))
    if not all(entry.identity for entry in entries):
        return "ignored" if any(parse_file_name_labels(get_file_name(entry)) for entry in entries) else "identity"
    if all(parse_file_name_labels(get_file_name(entry)) for entry in entries):
        return _infer_scheme_from_file_names(root, labels, use_cameras=use_cameras)
    pairs = {(entry.identity, entry.camera) for entry in entries if entry.camera}
    outer, inner = {entry.identity for entry in entries}, {name for _, name in pairs}
    is_nested = all(entry.camera for entry in entries)
    if is_nested and all(map(is_camera_name, outer)) and len(pairs) > len(inner) > len(outer):
        return "camera/identity"
    if is_nested and all(map(is_camera_name, inner)) and len(outer) > len(inner):
        return "identity/camera"
    if is_nested and all(map(VIDEO_NAME.fullmatch, outer)) and all(map(_is_track_name, inner)):
        return "video/identity"
    # Identities are many, with few subdirectories each. Cameras, days and sites are few, and share their identities.
    if pairs and (
        len(pairs) > len(outer) ** 2
        or (len(inner) > 2 * len(outer) and len(pairs) > 1.5 * len(inner))
        or all((is_nested and is_camera_name(name)) or DATE_NAME.fullmatch(name) for name in outer)
        or all(map(is_camera_name, inner))
    ):
        example = next(entry.path for entry in entries if entry.camera)
        raise InputError(
            f"{root}: it is ambiguous which directory of {example} is the identity; the top-level directories may be "
            f"cameras. If so, {format_config_advice(root, 'folders: camera/identity')}; if they are the identities, "
            "`folders: identity`, or `folders: identity/camera` with cameras inside; if they are videos, each with its "
            "own track numbers, `folders: video/identity`. For any other layout, write a manifest.csv"
        )
    if all(map(VIDEO_NAME.fullmatch, outer)) or (is_nested and _is_inner_level_identity(outer, inner, len(pairs))):
        paths = [entry.path for entry in entries]
        advice = (
            f"If their subdirectories are the identities, {format_config_advice(root, 'folders: video/identity')}"
            if is_nested
            else f"To read the file names, {suggest_name_pattern(root, paths, with_video=True)}"
        )
        raise InputError(
            f"{root}: the top-level directories, as in {paths[0]}, may be videos or categories rather than identities. "
            f"{advice}; if the top-level directories are the identities, `folders: identity`, or "
            "`folders: identity/camera` with cameras inside"
        )
    return "identity"


def _is_track_name(name: str) -> bool:
    return bool(name.isdecimal() or TRACK_NAME.fullmatch(name) or IDENTITY_NAME.fullmatch(name))


def _is_inner_level_identity(outer: set[str], inner: set[str], pair_count: int) -> bool:
    """Return whether the `inner` directories, rather than the `outer` ones, may be the identities."""
    if pair_count == len(outer) or all(map(IDENTITY_NAME.fullmatch, outer)) or not all(map(_is_track_name, inner)):
        return False
    is_renumbered = pair_count > len(inner)
    is_category = not any(character.isdecimal() for name in outer for character in name)
    return is_renumbered or is_category or all(map(IDENTITY_NAME.fullmatch, inner))


def _infer_scheme_from_file_names(root: Path, labels: DatasetLabels, *, use_cameras: bool) -> str:
    """Compare the top-level directories with the identities and cameras that all file names have."""
    groups = [
        {
            (entry.identity, *name_labels)
            for entry in labels.iter_entries(splits)
            if (name_labels := parse_file_name_labels(get_file_name(entry)))
        }
        for splits in labels.split_groups
    ]
    if all(is_one_to_one({(directory, identity) for directory, identity, _ in group}) for group in groups):
        cameras = {camera for group in groups for _, _, camera in group}
        return "ignored" if use_cameras and len(cameras) > 1 else "identity"
    if all(is_one_to_one({(directory, camera) for directory, _, camera in group}) for group in groups):
        return "ignored"
    raise InputError(
        f"{root}: the directories do not agree with the identities in the file names (the 0123 of 0123_c007_...). If "
        f"the file names are correct, {format_config_advice(root, 'folders: ignored')}; if the directories are, "
        "`folders: identity`"
    )


def _apply_directory_scheme(root: Path, entry: ImageEntry, scheme: str) -> ImageEntry:
    """Return the final labels of an `entry` from `_iter_entries_labelled_by_directory`."""
    path, outer, inner = entry
    if scheme == "ignored":
        if name_labels := parse_file_name_labels(get_file_name(entry)):
            return ImageEntry(path, *name_labels)
        raise InputError(
            f"{root / path}: expected a name like 0123_c007_00012345_0.jpg; rename it, or write a manifest.csv"
        )
    if not outer:
        raise InputError(
            f"{root / path} is in no identity directory, and its name is not like 0123_c007_00012345_0.jpg; move it "
            f"into one, or {_MANIFEST_ADVICE}"
        )
    if scheme == "identity":
        return ImageEntry(path, outer) if inner else entry
    if not inner:
        raise InputError(f"{root / path} is not two directories deep, as `folders: {scheme}` requires")
    if scheme == "video/identity":
        return ImageEntry(path, inner)
    return entry if scheme == "identity/camera" else ImageEntry(path, inner, outer)
