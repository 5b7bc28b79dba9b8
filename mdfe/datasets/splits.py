"""Identity-disjoint validation and test splits, and their query and gallery draws."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.datasets.dataset import Dataset, ImageEntry, RetrievalTask
from mdfe.datasets.dataset_config import format_config_advice
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values

MIN_VALIDATION_IDENTITIES = 20
TEST_FRACTION = 0.2
GALLERY_DRAW_COUNT = 10


def make_validation_split(
    dataset: Dataset, fraction: float = DEFAULT_VALIDATION_FRACTION, excluded_paths: Collection[str] = ()
) -> tuple[list[ImageEntry], RetrievalTask]:
    """Return the training entries, and a task on `fraction` of the identities with the test split's protocol.

    A larger `fraction` holds out a superset. Held-out images in `excluded_paths` are neither trained on nor scored.
    """
    identity_count, scorable_identities = (
        len(_group_by_identity(dataset.train)),
        _list_scorable_identities(dataset.train),
    )
    count = min(max(MIN_VALIDATION_IDENTITIES, round(fraction * identity_count)), len(scorable_identities))
    if count == identity_count > MIN_VALIDATION_IDENTITIES:
        raise InputError(
            f"validation_fraction: {fraction:g} holds out all {identity_count} training identities of {dataset.root}; "
            "lower it"
        )
    if count < MIN_VALIDATION_IDENTITIES or count == identity_count:
        raise InputError(
            f"{dataset.root}: validation holds out {MIN_VALIDATION_IDENTITIES} training identities that have two "
            "images (from two cameras, where there are cameras) and trains on the rest, but there are "
            f"{identity_count}, of which {len(scorable_identities)} qualify; add identities, or use `split: test`"
        )
    train, held_out = _split_by_identity(dataset.train, scorable_identities, count, "validation")
    if excluded_paths:
        held_out = [entry for entry in held_out if entry.path not in excluded_paths]
        remaining_identities = set(_list_scorable_identities(held_out))
        held_out = [entry for entry in held_out if entry.identity in remaining_identities]
    task_factories = {"vric": _make_pair_per_identity_task, "vehicleid": make_single_gallery_task}
    make_task = task_factories.get(dataset.layout, make_all_against_all_task)
    return train, make_task([*held_out, *dataset.extra_validation_entries])


def describe_missing_cameras(dataset: Dataset, split: str = "test") -> list[str]:
    """Return the note that accompanies a score on `split` of `dataset`, if the scored images have no cameras."""
    scored = [dataset.train] if split == "validation" else [test.images for test in dataset.tests.values()]
    if all(entries[0].camera for entries in scored if entries):
        return []
    return [
        "The images have no cameras, so a query's neighbouring frames count as matches. Scores are higher than "
        "across cameras, and do not compare with those."
    ]


def make_test_split(root: Path, entries: Sequence[ImageEntry]) -> tuple[list[ImageEntry], RetrievalTask]:
    """Return the training entries and a test task, for a dataset that has no splits."""
    scorable_identities = _list_scorable_identities(entries)
    count = min(max(2, round(TEST_FRACTION * len(_group_by_identity(entries)))), len(scorable_identities))
    if count < 2:
        advice = (
            f"; if the cameras mean nothing, {format_config_advice(root, 'cameras: none')}" if entries[0].camera else ""
        )
        raise InputError(
            f"no test split can be made: it needs two identities with a match on another camera or image{advice}"
        )
    train, held_out = _split_by_identity(entries, scorable_identities, count, "test")
    return train, make_all_against_all_task(held_out)


def make_single_gallery_task(entries: Sequence[ImageEntry]) -> RetrievalTask:
    """VehicleID's protocol: one random image per identity is the gallery, and the rest are queries."""
    groups = list(_group_by_identity(entries).values())
    draws = []
    for seed in range(GALLERY_DRAW_COUNT):
        positions = np.random.default_rng(seed).integers([len(group) for group in groups])
        gallery = np.array([group[position] for group, position in zip(groups, positions, strict=True)])
        draws.append((np.setdiff1d(np.arange(len(entries)), gallery), gallery))
    return RetrievalTask(entries, draws)


def make_all_against_all_task(entries: Sequence[ImageEntry]) -> RetrievalTask:
    """One query per identity and camera (each image, without cameras) against all the images."""
    queries = {(entry.identity, entry.camera or entry.path): index for index, entry in enumerate(entries)}
    return RetrievalTask(entries, [(np.array(list(queries.values())), np.arange(len(entries)))])


def _make_pair_per_identity_task(entries: Sequence[ImageEntry]) -> RetrievalTask:
    """VRIC's protocol: one probe and one gallery image per identity, from different cameras."""
    generator = np.random.default_rng(0)
    query, gallery = [], []
    for group in _group_by_identity(entries).values():
        probe, *others = (entries[index] for index in generator.permutation(group).tolist())
        query.append(probe)
        gallery.append(next(entry for entry in others if not probe.camera or entry.camera != probe.camera))
    return RetrievalTask.from_query_and_gallery(query, gallery)


def group_indices(names: Iterable[str], indices: Iterable[int]) -> dict[str, list[int]]:
    """Return the `indices` of each name, with the names in order of first occurrence."""
    groups: dict[str, list[int]] = {}
    for name, index in zip(names, indices, strict=True):
        groups.setdefault(name, []).append(index)
    return groups


def _group_by_identity(entries: Sequence[ImageEntry]) -> dict[str, list[int]]:
    return group_indices((entry.identity for entry in entries), range(len(entries)))


def _list_scorable_identities(entries: Sequence[ImageEntry]) -> list[str]:
    return [
        identity
        for identity, group in _group_by_identity(entries).items()
        if len({entries[index].camera or entries[index].path for index in group}) > 1
    ]


def _split_by_identity(
    entries: Sequence[ImageEntry], scorable_identities: list[str], count: int, purpose: str
) -> tuple[list[ImageEntry], list[ImageEntry]]:
    # Ordered by a hash of the name, so the selection depends on no seed, file order or library version.
    held_out = set(sorted(scorable_identities, key=lambda identity: hash_values(purpose, identity))[:count])
    remaining = [entry for entry in entries if entry.identity not in held_out]
    return remaining, sorted(entry for entry in entries if entry.identity in held_out)
