"""Detecting data leakage: initial weights that were trained on the scored images or identities."""

import contextlib
import itertools
import re
from dataclasses import replace
from pathlib import Path

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import Dataset, identify_benchmark
from mdfe.datasets.integrity import make_file_list_error
from mdfe.datasets.split_data import SplitData
from mdfe.datasets.training_hashes import TrainingImageHashes
from mdfe.errors import InputError, prefix_errors
from mdfe.inference.model_file import read_model_unchecked
from mdfe.io.tensor_file import has_mdfe_metadata
from mdfe.models.foreign_checkpoint import load_backbone_checkpoint
from mdfe.recipe import Recipe

# Spellings of the public benchmarks' names. VERI-Wild precedes VeRi-776, whose pattern matches its first word.
BENCHMARK_SPELLINGS = {
    "veriwild": r"veri ?wild ?\d*",
    "veri776": r"veri( ?776)?",
    "cityflow": r"city ?flow ?(v?\d)?|aic ?\d+|ai ?city ?\d*",
    "market1501": r"market( ?1501)?",
    "dukemtmc": r"duke( ?mtmc)?( ?reid)?",
}


def read_pretraining_image_hashes(recipe: Recipe) -> TrainingImageHashes:
    """Return the training images of the file `recipe.pretrained`, before `pretrained_on` is applied."""
    if isinstance(recipe.pretrained, bool):
        return TrainingImageHashes()
    path = Path(recipe.pretrained)
    if not has_mdfe_metadata(path):
        return TrainingImageHashes(unknown=not load_backbone_checkpoint(path, recipe).is_imagenet)
    with prefix_errors("pretrained: "):
        model = read_model_unchecked(path)
    ancestor = model.recipe.pretrained
    # Version 0.2.0 recorded every third-party ancestor as leak-free. If that file still exists, add its images.
    if not model.ancestors_checked and isinstance(ancestor, str) and not has_mdfe_metadata(Path(ancestor)):
        with contextlib.suppress(InputError):
            return model.training_images | read_pretraining_image_hashes(replace(recipe, pretrained=ancestor))
    return model.training_images


def require_no_leakage(recipe: Recipe, pretraining_images: TrainingImageHashes, data: SplitData) -> None:
    """Raise `InputError` if the training images of `recipe.pretrained` may overlap the scored images of `data`."""
    path, pretraining_images = recipe.pretrained, pretraining_images.apply_pretrained_on(recipe.pretrained_on)
    leaked_paths = pretraining_images.find_trained_paths(data.scored)
    if data.duplicate_count:  # Exempt a benchmark's own train-test duplicates, which every training on it sees.
        training_hashes, hash_by_path = (
            set(data.train.hashes),
            dict(zip(data.scored.paths, data.scored.hashes, strict=True)),
        )
        leaked_paths = [name for name in leaked_paths if hash_by_path[name] not in training_hashes]
    advice = "start from a model that was trained on other images"
    if data.split == "validation":
        advice += ", or use `split: test` (validation holds out some of the training identities)"
        if any(_mentions_dataset(statement, data.dataset) for statement in pretraining_images.unlisted_datasets):
            raise InputError(f"pretrained: {path} was trained on all the identities of {data.dataset.name}; {advice}")
    if leaked_paths:
        image_count = format_count(len(leaked_paths), f"{data.split} image")
        heading = f"pretrained: {path} was trained on {image_count}, which biases the scores upwards; {advice}:"
        raise make_file_list_error(heading, leaked_paths)
    if pretraining_images.unknown and data.split == "validation":
        raise InputError(
            f"pretrained: {path} is not a plain ImageNet backbone and its training images are unknown. If they include "
            f"those of {data.dataset.name}, it was trained on the validation identities; state its training datasets "
            "with `--set pretrained_on=NAME`, or use `split: test`"
        )


def _mentions_dataset(statement: str, dataset: Dataset) -> bool:
    """Whether consecutive words of `statement` spell the name, the directory or the benchmark of `dataset`."""
    names = (dataset.name, dataset.root.name, identify_benchmark(dataset.train, dataset.tests) or "")
    name_words = [_split_dataset_name_into_words(name) for name in names]
    spellings = {"".join(words) for words in name_words} | (BENCHMARK_SPELLINGS.keys() & set().union(*name_words))
    words = _split_dataset_name_into_words(statement)
    spans = itertools.combinations(range(len(words) + 1), 2)
    return any("".join(words[start:end]) in spellings for start, end in spans)


def _split_dataset_name_into_words(name: str) -> list[str]:
    """Split into lower-case words, with each benchmark's name as one canonical word."""
    text = re.sub(r"[\W_]+", " ", name.casefold())
    for canonical, pattern in BENCHMARK_SPELLINGS.items():
        text = re.sub(rf"\b({pattern})\b", canonical, text)
    return text.split()
