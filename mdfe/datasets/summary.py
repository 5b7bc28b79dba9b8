"""Counts, notes, limits and problems of a dataset."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdfe.cli.formatting import describe_unmatched_queries, format_count
from mdfe.datasets.dataset import Dataset, ImageEntry, RetrievalTask
from mdfe.datasets.integrity import assign_content_ids, find_duplicates, make_leak_error
from mdfe.datasets.split_data import ImageSet, fill_cameras_and_require_matches
from mdfe.datasets.splits import describe_missing_cameras, make_validation_split
from mdfe.device.resources import ProgressWrapper
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.sampler import describe_epoch_coverage


def summarize_and_validate_dataset(dataset: Dataset, progress: ProgressWrapper) -> dict[str, Any]:
    """Return the JSON of `mdfe.datasets`. `limits` prevent some uses of the dataset; `problems` prevent any use."""
    notes, problems = list(dataset.notes), []
    limits = _list_usage_limitations(dataset)
    tests = list(dataset.tests.values())
    query, gallery = (
        ([tests[0].images[index] for index in indices] for indices in tests[0].draws[0]) if tests else ([], [])
    )
    if len(tests) > 1:
        notes.append(
            f"The counts are of test list {next(iter(dataset.tests))}; the lists are {', '.join(dataset.tests)}."
        )
    image_counts = Counter(entry.identity for entry in dataset.train)
    if singleton_count := sum(size == 1 for size in image_counts.values()):
        notes.append(
            f"{format_count(singleton_count, 'training identity has', 'training identities have')} only one image."
        )
    if not tests and (len(image_counts) < 2 or singleton_count == len(image_counts)):
        problems.append("there is nothing to train on, and nothing to score")
    notes += describe_missing_cameras(dataset)
    notes += describe_epoch_coverage(np.array(list(image_counts.values())), [Recipe()])
    validation = None
    if dataset.train:
        try:
            validation = make_validation_split(dataset)
            held_out_count = len({entry.identity for entry in validation[1].images})
            notes.append(f"A search holds out {held_out_count} of the training identities for validation.")
        except InputError as error:
            limits.append(str(error))
    try:
        problems += _check_files_leaks_and_matches(dataset, validation, notes, progress)
    except InputError as error:
        problems.append(str(error))
    return {
        "name": dataset.name,
        "layout": dataset.layout,
        "root": str(dataset.root),
        "whole_benchmark": dataset.whole_benchmark,
        "identities_from": dataset.identities_from,
        "cameras_from": dataset.cameras_from or None,
        "train": _count_images_identities_cameras(dataset.train),
        "query": _count_images_identities_cameras(query),
        "gallery": _count_images_identities_cameras(gallery),
        "unused": dataset.unused,
        "notes": notes,
        "limits": limits,
        "problems": problems,
    }


def _list_usage_limitations(dataset: Dataset) -> list[str]:
    identities, recipe = len({entry.identity for entry in dataset.train}), Recipe()
    limits = [] if dataset.tests else ["It has no test split, so it gives validation scores but no test score."]
    if not identities:
        limits.append("It has no training images, so it can only score a model, with mdfe.evaluate.")
    elif identities == len(dataset.train):
        limits.append("No training identity has two images, so there is no match to learn from; check the identities.")
    elif identities < (required_count := recipe.batch_size // recipe.instances):
        limits.append(
            f"It has only {identities} of the {required_count} training identities that the paper's batch needs."
        )
    return limits


def _check_files_leaks_and_matches(
    dataset: Dataset,
    validation: tuple[list[ImageEntry], RetrievalTask] | None,
    notes: list[str],
    progress: ProgressWrapper,
) -> list[str]:
    """Read the image files, append to `notes`, and return the problems found."""
    test_entries = [entry for test in dataset.tests.values() for entry in test.images]
    paths = list(dict.fromkeys(entry.path for entries in (dataset.train, test_entries) for entry in entries))
    content_ids = dict(zip(paths, assign_content_ids(dataset.root, paths, progress).tolist(), strict=True))
    problems = []
    entries_by_split = {"test": (dataset.train, test_entries)} | (
        {"validation": (validation[0], validation[1].images)} if validation else {}
    )
    for split, entry_lists in entries_by_split.items():
        duplicates = find_duplicates(
            *(((entry.path, content_ids[entry.path]) for entry in entries) for entries in entry_lists)
        )
        if duplicates and dataset.whole_benchmark:
            handling = "kept, as the benchmark's protocol requires" if split == "test" else "excluded"
            notes.append(f"Copies of training images in the {split} split: {len(duplicates):,}, {handling}.")
        elif duplicates:
            problems.append(str(make_leak_error(dataset.root, split, duplicates)))
    for test in list(dataset.tests.values())[:1]:
        test_paths = [entry.path for entry in test.images]
        try:
            test = fill_cameras_and_require_matches(
                test, ImageSet(dataset.root, test_paths, [str(content_ids[path]) for path in test_paths])
            )
        except InputError as error:
            return [*problems, str(error)]
        if unmatched := test.count_unmatched_queries():
            notes.append(describe_unmatched_queries(unmatched))
    return problems


def _count_images_identities_cameras(entries: Sequence[ImageEntry]) -> dict[str, int]:
    return {
        "images": len(entries),
        "identities": len({entry.identity for entry in entries}),
        "cameras": len({entry.camera for entry in entries} - {""}),
    }
