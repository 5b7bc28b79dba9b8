"""Turning a reader's labels into a dataset: the rules and checks that apply to every layout."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import Dataset, DatasetLabels, EntriesBySplit, ImageEntry, RetrievalTask, identify_benchmark
from mdfe.datasets.dataset_config import format_config_advice, read_dataset_config
from mdfe.datasets.readers.name_fields import apply_name_pattern, check_unused_name_fields
from mdfe.datasets.readers.names import (
    JUNK,
    MARS_JUNK,
    is_distractor,
    is_junk,
    is_missing_camera,
    is_missing_value,
    parse_file_name_labels,
)
from mdfe.datasets.readers.numbering import format_numbering_config_line, make_identities_globally_unique
from mdfe.datasets.splits import make_all_against_all_task, make_test_split
from mdfe.errors import InputError, prefix_errors

MINIMUM_NUMBER_COUNT = 10
# Excel saves a number of 12 or more digits with 6 significant digits.
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)")


def reject_or_drop_missing_identities(root: Path, labels: DatasetLabels) -> None:
    """Reject images without an identity, or remove them from `labels` if `missing: unused` is declared."""
    splits = list(labels.splits)
    image_counts = Counter(entry.identity for entry in labels.iter_entries(splits))
    if rounded := next(filter(_ROUNDED_NUMBER.fullmatch, image_counts), None):
        raise InputError(
            f"{root}: the identity '{rounded}' is a number that a spreadsheet has rounded, which merges vehicles; "
            "import the column as text, and save the file again"
        )
    missing = {identity for identity in image_counts if not identity or is_missing_value(identity)}
    # R writes NA, which is also a name. It counts as missing among numbers, if they are many or rarer.
    others = {identity: count for identity, count in image_counts.items() if identity != "NA"}
    if (
        "NA" in image_counts
        and (len(others) >= MINIMUM_NUMBER_COUNT or image_counts["NA"] > max(others.values(), default=0))
        and all(map(str.isdecimal, others))
    ):
        missing.add("NA")
    if not missing:
        return
    amount = format_count(sum(image_counts[identity] for identity in missing), "image")
    if not read_dataset_config(root).missing:
        example = next(entry for entry in labels.iter_entries(splits) if entry.identity in missing)
        raise InputError(
            f"{root}: the identity of {amount} is a missing value, such as '{example.identity}' for {example.path}; "
            f"label them, or, to exclude them, {format_config_advice(root, 'missing: unused')}"
        )
    known_splits = {
        split: [entry for entry in entries if entry.identity not in missing] for split, entries in labels.splits.items()
    }
    labels.splits = {split: entries for split, entries in known_splits.items() if entries}
    labels.notes.append(f"Not used: {amount} without an identity.")


def reject_partially_missing_cameras(root: Path, labels: DatasetLabels) -> None:
    """Raise InputError if only some images have a camera: the missing value would count as another camera."""
    for group in labels.split_groups:
        cameras = {entry.camera for entry in labels.iter_entries(group)}
        if len(cameras) > 1 and (missing := set(filter(is_missing_camera, cameras))):
            example = next(entry for entry in labels.iter_entries(group) if entry.camera in missing)
            raise InputError(
                f"{root}: the camera of {example.path} is the missing value '{example.camera}', while other images "
                f"have cameras; fill it in, or, to score without cameras, {format_config_advice(root, 'cameras: none')}"
            )


FILE_NAME_SOURCE = "file names"
# Layouts whose file names follow no published convention, and may therefore hold labels that are not used.
CUSTOM_LAYOUTS = ("folders", "manifest", "lists")


def make_default_test_tasks(splits: EntriesBySplit) -> dict[str, RetrievalTask]:
    if ("query" in splits) != ("gallery" in splits):
        raise InputError("a test split needs both query and gallery images")
    if "query" in splits and "test" in splits:
        raise InputError("a test split is either query and gallery, or test alone")
    if "test" in splits:
        return {"test": make_all_against_all_task(splits["test"])}
    return (
        {"test": RetrievalTask.from_query_and_gallery(splits["query"], splits["gallery"])} if "query" in splits else {}
    )


def assemble_dataset(
    name: str,
    layout: str,
    root: Path,
    labels: DatasetLabels,
    make_tests: Callable[[EntriesBySplit], dict[str, RetrievalTask]] = make_default_test_tasks,
) -> Dataset:
    config = read_dataset_config(root)
    apply_name_pattern(root, labels)
    distractors = _drop_junk_and_extract_distractors(labels)
    reject_or_drop_missing_identities(root, labels)
    if not config.cameras:
        _fill_cameras_from_file_names(root, labels)
        reject_partially_missing_cameras(root, labels)
        _clear_constant_cameras(labels)
    check_unused_name_fields(
        root, labels, from_directories=layout == "folders", reject_ambiguous=layout in CUSTOM_LAYOUTS
    )
    make_identities_globally_unique(root, labels)
    if config.cameras:
        labels.map_entries(list(labels.splits), _clear_camera)
    _require_disjoint_train_test_identities(root, labels)
    with prefix_errors(f"{root}: "):
        if "" in labels.splits:
            train, test = make_test_split(root, labels.splits[""])
            test_identity_count = len({entry.identity for entry in test.images})
            labels.notes.append(
                f"The dataset has no splits, so {test_identity_count} identities are held out for testing, the same "
                "ones every time."
            )
            tests = {"test": test}
        else:
            train, tests = labels.splits.get("train", []), make_tests(labels.splits)
    if "test" in labels.splits:
        labels.notes.append(
            "The test split names no queries, so one image per identity and camera (each image, without cameras) "
            "is ranked against all."
        )
    if distractors and tests:
        tests = {size: test.extend_gallery(distractors) for size, test in tests.items()}
    return Dataset(
        name=name,
        layout=layout,
        root=root,
        train=train,
        tests=tests,
        whole_benchmark=identify_benchmark(train, tests) is not None,
        identities_from=labels.identities_from,
        cameras_from=labels.cameras_from
        if any(entry.camera for entry in labels.iter_entries(list(labels.splits)))
        else "",
        notes=labels.notes,
        unused=labels.unused,
        label_files=labels.label_files,
        splits=labels.splits,
        annotations=labels.annotations,
    )


def get_file_name(entry: ImageEntry) -> str:
    return entry.path.rpartition("/")[2]


def _drop_junk_and_extract_distractors(labels: DatasetLabels) -> list[ImageEntry]:
    """Remove junk, and distractors outside the gallery. Return the distractors that a generated gallery needs."""
    junk_count, misplaced_count, gallery_distractors = 0, 0, []
    for split, entries in labels.splits.items():
        identities = {entry.identity for entry in entries}
        junk_identities = set(filter(is_junk, identities))
        if MARS_JUNK in identities and any(
            _has_junk_file_name(entry) for entry in entries if entry.identity == MARS_JUNK
        ):
            junk_identities.add(MARS_JUNK)
        if junk_identities:
            entries = [entry for entry in entries if entry.identity not in junk_identities]
            junk_count += len(labels.splits[split]) - len(entries)
        zero_identities = {identity for identity in identities if not identity.strip("0")}
        if zero_identities and split != "gallery":
            distractors = [
                entry for entry in entries if entry.identity in zero_identities and is_distractor(get_file_name(entry))
            ]
            distractor_set = set(distractors)
            entries = [entry for entry in entries if entry not in distractor_set]
            if split in ("", "test"):
                gallery_distractors += distractors
            else:
                misplaced_count += len(distractors)
        labels.splits[split] = entries
    labels.splits = {split: entries for split, entries in labels.splits.items() if entries}
    if junk_count:
        labels.notes.append(f"Ignored as junk (identity -1): {format_count(junk_count, 'image')}.")
    if misplaced_count:
        labels.notes.append(
            f"Ignored outside the gallery: {format_count(misplaced_count, 'distractor')} (identity 0000)."
        )
    return gallery_distractors


def _has_junk_file_name(entry: ImageEntry) -> bool:
    labels = parse_file_name_labels(get_file_name(entry))
    return labels is not None and labels[0] == JUNK


def _clear_camera(entry: ImageEntry) -> ImageEntry:
    return ImageEntry(entry.path, entry.identity)


def _fill_cameras_from_file_names(root: Path, labels: DatasetLabels) -> None:
    """Use file names if nothing else gives cameras. Otherwise a query's neighbouring frames would be matches."""

    def add_camera(entry: ImageEntry) -> ImageEntry:
        if not (name_labels := parse_file_name_labels(get_file_name(entry))):
            raise InputError(
                f"{root / entry.path} has no camera in its name, while {labelled_entry.path} has; rename it, or, to "
                f"score without cameras, {format_config_advice(root, 'cameras: none')}"
            )
        return ImageEntry(entry.path, entry.identity, name_labels[1])

    for group in labels.split_groups:
        if len({entry.camera for entry in labels.iter_entries(group)}) > 1:
            continue
        for labelled_entry in labels.iter_entries(group):
            if parse_file_name_labels(get_file_name(labelled_entry)):
                labels.map_entries(group, add_camera)
                labels.cameras_from = FILE_NAME_SOURCE
                break


def _clear_constant_cameras(labels: DatasetLabels) -> None:
    """Remove a camera that all images share. A single test camera is kept if training has several."""
    groups = labels.split_groups
    training_values, test_values = ({entry.camera for entry in labels.iter_entries(group)} for group in groups)
    drop_flags = [
        len(training_values) == 1,
        len(test_values) == 1 and (len(training_values) <= 1 or is_missing_camera(min(test_values))),
    ]
    for group, cameras, should_drop, noun in zip(
        groups, (training_values, test_values), drop_flags, ("training", "test"), strict=True
    ):
        if should_drop and cameras != {""}:
            labels.map_entries(group, _clear_camera)
            images = "images" if group == [""] else f"{noun} images"
            labels.notes.append(f"All {images} have the camera '{min(cameras)}', so they count as having no cameras.")


def _require_disjoint_train_test_identities(root: Path, labels: DatasetLabels) -> None:
    training_values, test_values = (
        {entry.identity for entry in labels.iter_entries(group)} for group in labels.split_groups
    )
    if shared_identities := sorted(training_values & test_values):
        raise InputError(
            f"{root}: {format_count(len(shared_identities), 'identity is', 'identities are')} in both training and "
            f"test, such as '{shared_identities[0]}', so scores would be too high; keep each in one split. If they are "
            "other vehicles, and the numbering restarts in each split, "
            f"{format_config_advice(root, format_numbering_config_line(root, 'per-split'))}"
        )
