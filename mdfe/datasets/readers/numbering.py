"""The scope in which identity labels are unique: the dataset, a split, a video or a camera."""

import re
from collections.abc import Callable
from pathlib import Path

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import DatasetLabels, IdentityKind, ImageEntry, is_functional_relation, is_one_to_one
from mdfe.datasets.dataset_config import format_config_advice, read_dataset_config
from mdfe.datasets.readers.names import VIDEO_NAME, parse_split_name
from mdfe.errors import InputError

_LAST_NUMBER = re.compile(r"(\d{1,18})(?:\.0+)?$")
MINIMUM_COUNT = 3  # With fewer identities in a group, consecutive numbers from 1 may be coincidence.
_VIEW_WORD = re.compile(r"(?<![a-z])(cam|view|cctv|c\d)", re.IGNORECASE)


def make_identities_globally_unique(root: Path, labels: DatasetLabels) -> None:
    """Make the identities of `labels` unique in the whole dataset, or reject it if their scope is ambiguous."""
    declared = read_dataset_config(root).numbering
    scopes = {*declared, *(scope for scope in labels.scopes if scope == "per-split" or set(declared) <= {"per-split"})}
    if scopes <= {"per-split"} and _has_tracks_numbered_per_video(labels):
        scopes.add("per-video")
        labels.notes.append(
            f"Track numbers restart in each video ({labels.videos_from}), so an identity is one track of one video. "
            f"If one number is one vehicle everywhere, "
            f"{format_config_advice(root, format_numbering_config_line(root, 'global'))}"
        )
    elif scopes <= {"per-split"}:
        _require_globally_unique_identities(root, labels)
    if "per-video" in scopes:
        videos = labels.videos or _infer_videos_from_directories(labels)
        if len(set(videos.values())) < 2:
            raise InputError(
                f"{root}: `numbering: per-video` needs several videos; give a column the role `video`, or `names` a "
                "group of that name"
            )
        _prefix_identities(labels, lambda entry: videos.get(entry.path, ""))
    elif labels.videos_from:
        labels.unused.append(f"videos, from {labels.videos_from}")
    if "per-camera" in scopes:
        if not all(entry.camera for entry in labels.iter_entries(list(labels.splits))):
            raise InputError(f"{root}: `numbering: per-camera` needs a camera for every image")
        _prefix_identities(labels, lambda entry: entry.camera)
        labels.map_entries(list(labels.splits), lambda entry: entry._replace(camera=""))
        labels.notes.append("Each identity has one camera, so the images are scored as having no cameras.")
    if "per-split" in scopes:
        labels.map_entries(labels.split_groups[1], lambda entry: entry._replace(identity=f"test {entry.identity}"))


def format_numbering_config_line(root: Path, scope: str) -> str:
    """Return the `numbering` line that adds `scope` to the declared scopes."""
    scopes = [*read_dataset_config(root).numbering, scope]
    return f"numbering: {scope}" if len(scopes) == 1 else f"numbering: [{', '.join(scopes)}]"


def _prefix_identities(labels: DatasetLabels, get_prefix: Callable[[ImageEntry], str]) -> None:
    labels.map_entries(
        list(labels.splits), lambda entry: entry._replace(identity=f"{get_prefix(entry)}/{entry.identity}")
    )


def _infer_videos_from_directories(labels: DatasetLabels) -> dict[str, str]:
    """Return each image's directory, without the levels that are named after a split or hold a single identity."""
    entries = list(labels.iter_entries(list(labels.splits)))
    directories = [entry.path.rpartition("/")[0] for entry in entries]
    is_per_identity = is_functional_relation(zip(directories, (entry.identity for entry in entries), strict=True))
    videos = {
        directory: "/".join(
            name for name in directory.split("/")[: -1 if is_per_identity else None] if not parse_split_name(name)
        )
        for directory in set(directories)
    }
    return {entry.path: videos[directory] for entry, directory in zip(entries, directories, strict=True)}


def _has_tracks_numbered_per_video(labels: DatasetLabels) -> bool:
    """Return whether track numbers start at 0 or 1 in every video, and nothing suggests several views of a scene."""
    if labels.identity_kind is not IdentityKind.TRACK or not labels.videos or "query" in labels.splits:
        return False
    entries = list(labels.iter_entries(list(labels.splits)))
    pairs = {(entry.identity, labels.videos.get(entry.path, "")) for entry in entries}
    videos = {video for _, video in pairs}
    has_views = entries[0].camera or any(map(_VIEW_WORD.search, videos))
    return (
        not has_views and not is_functional_relation(pairs) and _find_groups_with_restarted_numbering(pairs) == videos
    )


def _require_globally_unique_identities(root: Path, labels: DatasetLabels) -> None:
    """Reject labels that occur in several videos or cameras, if they may be track numbers that restart in each."""
    is_track = labels.identity_kind is IdentityKind.TRACK
    # Explicit queries are matched across cameras, which presupposes global numbers.
    has_queries = any(split.startswith("query") for split in labels.splits)
    for splits in () if has_queries else labels.split_groups:
        by_camera = {(entry.identity, entry.camera) for entry in labels.iter_entries(splits)}
        if is_numbered_per_group(by_camera):
            raise _make_ambiguous_numbering_error(root, labels, by_camera, "camera", labels.cameras_from)
    if not is_track and not labels.videos and not _has_video_directories(labels):
        return
    videos = labels.videos or _infer_videos_from_directories(labels)
    for splits in labels.split_groups:
        entries = list(labels.iter_entries(splits))
        by_video = {(entry.identity, videos.get(entry.path, "")) for entry in entries}
        by_camera = {(entry.identity, entry.camera) for entry in entries}
        is_video_camera = is_one_to_one({(entry.camera, videos.get(entry.path, "")) for entry in entries})
        is_restarted = len(_find_groups_with_restarted_numbering(by_video)) >= max(
            2, len({video for _, video in by_video}) / 2
        )
        may_restart = is_restarted or labels.identity_kind is not IdentityKind.EXPLICIT
        if not is_video_camera and may_restart and not is_functional_relation(by_video):
            raise _make_ambiguous_numbering_error(
                root, labels, by_video, "video", labels.videos_from or "their directories"
            )
        if is_track and not has_queries and not is_functional_relation(by_camera):
            raise _make_ambiguous_numbering_error(root, labels, by_camera, "camera", labels.cameras_from)


def _has_video_directories(labels: DatasetLabels) -> bool:
    """Return whether the first image is under a directory that is named as a video, and holds several identities."""
    entries = next(iter(labels.splits.values()), [])
    names = entries[0].path.split("/")[:-1] if entries else []
    depth = next((index + 1 for index, name in enumerate(names) if VIDEO_NAME.fullmatch(name)), 0)
    prefix = "/".join(names[:depth]) + "/"
    return depth > 0 and len({entry.identity for entry in entries if entry.path.startswith(prefix)}) > 1


def is_numbered_per_group(pairs: set[tuple[str, str]]) -> bool:
    """Return whether each group numbers its identities from 0 or 1 with few gaps, up to different maxima.

    `pairs` are identities and their groups. Global numbers would have gaps, or reach a similar maximum in each group.
    """
    numbers: dict[str, list[int]] = {}
    for identity, group in pairs:
        if not (match := _LAST_NUMBER.search(identity)):
            return False
        numbers.setdefault(group, []).append(int(match[1]))
    maxima = set(map(max, numbers.values()))
    return (
        len(maxima) >= min(3, max(2, len(numbers)))
        and MINIMUM_COUNT <= min(maxima) <= 0.9 * max(maxima)
        and all(min(group) <= 1 and len(group) >= 0.75 * max(group) for group in numbers.values())
        and not is_functional_relation(pairs)
    )


def _find_groups_with_restarted_numbering(pairs: set[tuple[str, str]]) -> set[str]:
    """Return the groups that have an identity numbered 0 or 1. `pairs` are identities and their groups."""
    return {group for identity, group in pairs if (match := _LAST_NUMBER.search(identity)) and int(match[1]) <= 1}


def _make_ambiguous_numbering_error(
    root: Path, labels: DatasetLabels, pairs: set[tuple[str, str]], unit: str, source: str
) -> InputError:
    groups: dict[str, list[str]] = {}
    for identity, group in sorted(pairs):
        groups.setdefault(identity, []).append(group)
    shared = {identity: names for identity, names in groups.items() if len(names) > 1}
    identity, (first, second, *_) = next(iter(shared.items()))
    return InputError(
        f"{root}: {format_count(len(shared), 'identity', 'identities')} from {labels.identities_from} "
        f"{'occurs' if len(shared) == 1 else 'occur'} in several {unit}s (from {source}), such as '{identity}' in "
        f"'{first}' and '{second}'. If the numbers restart in each {unit}, "
        f"{format_config_advice(root, format_numbering_config_line(root, f'per-{unit}'))}; if one number is one "
        f"vehicle everywhere, `{format_numbering_config_line(root, 'global')}`"
    )
