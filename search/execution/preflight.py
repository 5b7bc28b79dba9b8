"""Checks that run before any training, so that no trial is the first to find an error.

torch is imported only for weights files and for backbones that are not built in.
"""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mdfe.cli.formatting import format_size
from mdfe.components.isolated_validation import restore_environment, validate_components_in_subprocess
from mdfe.datasets.cache import count_uncached_bytes
from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError, prefix_errors
from mdfe.fingerprint.digests import hash_values
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import WeightsFile
from search.backends.base import ImageCacheRequirement
from search.execution.controller import Controller
from search.study.cost_estimates import estimate_store_bytes
from search.study.study import Study


@restore_environment()
def check_backbones(study: Study) -> None:
    if recipes := [recipe for recipe in study.list_all_recipes() if recipe.backbone_entry.is_traced]:
        from mdfe.components.validation import validate_backbones

        with prefix_errors(f"{study.space.path}: "):
            validate_backbones(recipes)


@restore_environment()
def check_weights_files(study: Study) -> None:
    """Reject a `pretrained` file that does not fit or that leaks, also for stored trials. This downloads nothing."""
    recipes = [recipe for recipe in study.list_all_recipes() if isinstance(recipe.pretrained, str)]
    for recipe in {_hash_weights_file_and_architecture(recipe): recipe for recipe in recipes}.values():
        from mdfe.models.leakage import read_pretraining_image_hashes, require_no_leakage
        from mdfe.models.weights import resolve_weights_path

        with prefix_errors(f"{study.space.path}: "):
            file = WeightsFile(study.trial_factory.get_weights_name(recipe), resolve_weights_path(recipe))
            pretraining_images = read_pretraining_image_hashes(recipe)
            file.read_verified_bytes()  # `pretraining_images` must describe the file whose hash is in the key.
            require_no_leakage(recipe, pretraining_images, study.data)
        study.inherited_images[file.name] = pretraining_images


def _hash_weights_file_and_architecture(recipe: Recipe) -> str:
    """Return a hash that is equal for recipes that load the same file into the same architecture."""
    return hash_values(recipe.pretrained, recipe.pretrained_on, recipe.get_architecture_values())


def check_components(study: Study, scratch_directory: Path) -> None:
    """The check runs outside the user's working directory, as workers do, so that a relative path fails here."""
    with prefix_errors(f"{study.space.path}: "):
        validate_components_in_subprocess(study.scheduler.list_required_recipes(), scratch_directory, study.data)


def list_required_images(studies: Iterable[Study]) -> list[ImageCacheRequirement]:
    required: dict[tuple[object, ImageSize], ImageCacheRequirement] = {}
    for study in studies:
        for size in {recipe.input_size: None for recipe in study.scheduler.list_required_recipes()}:
            required[study.split, size] = ImageCacheRequirement(study.split, study.data, size)
    return list(required.values())


def estimate_cache_bytes(studies: Iterable[Study], cache_directory: Path) -> int:
    return sum(
        count_uncached_bytes(image_set, required.size, cache_directory)
        for required in list_required_images(studies)
        for image_set in (required.data.train, required.data.scored)
    )


def require_disk_space(controller: Controller, cache_directory: Path | None) -> None:
    """`cache_directory` is None on a cluster, where each node has its own."""
    required_bytes = {}
    if cache_directory:
        required_bytes[cache_directory] = estimate_cache_bytes(controller.studies.values(), cache_directory)
    if store_directory := controller.store.directory:
        required_bytes[store_directory] = estimate_store_bytes(controller.studies, controller.plan)
    bytes_by_device: Counter[int] = Counter()
    for directory, byte_count in required_bytes.items():
        directory.mkdir(parents=True, exist_ok=True)
        bytes_by_device[device := directory.stat().st_dev] += byte_count
        if bytes_by_device[device] > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"this plan needs about {format_size(bytes_by_device[device])} at {directory}, but "
                f"{format_size(free_bytes)} are free; free space (python -m search.clean), pass another --storage or "
                "--output, or run a smaller study"
            )
