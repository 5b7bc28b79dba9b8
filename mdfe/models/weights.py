"""Locating and loading initial weights: from the hub, a URL, a local file or an mdfe model."""

from pathlib import Path

import torch
from torch import Tensor

from mdfe.cli.formatting import format_count
from mdfe.components.plugins import PartsFile
from mdfe.components.registry import TIMM_PREFIX
from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError, prefix_errors
from mdfe.inference.model_file import read_model, read_model_unchecked
from mdfe.io.tensor_file import has_mdfe_metadata
from mdfe.models.backbone import inspect_backbone
from mdfe.models.foreign_checkpoint import load_backbone_checkpoint
from mdfe.recipe import Recipe


def resolve_weights_path(recipe: Recipe) -> Path:
    """Return the file with the initial weights: `recipe.pretrained` after validating it, or a cached download."""
    if isinstance(recipe.pretrained, str):
        load_initial_weights(Path(recipe.pretrained), recipe)
        return Path(recipe.pretrained)
    source = recipe.backbone_entry.weights
    if recipe.backbone.startswith(TIMM_PREFIX):
        from mdfe.models.timm_backbone import get_weights_source

        source = get_weights_source(recipe.backbone)
    try:
        return _download_from_url(source) if source.startswith("https:") else _download_from_hub(source)
    except Exception as error:  # The two clients share no error type.
        raise InputError(
            f"pretrained: cannot get the weights of {recipe.backbone} from {source} ({type(error).__name__}); "
            "run python -m search.fetch with network access, or download them and --set pretrained=FILE"
        ) from error


def _download_from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(name, "model.safetensors")
    return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(name, "model.safetensors"))


def _download_from_url(url: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    return path


def load_initial_weights(path: Path, recipe: Recipe) -> dict[str, Tensor]:
    """Return the `weights` argument of `Network`: an mdfe model's whole state dict, else the backbone's."""
    if not has_mdfe_metadata(path):
        return load_backbone_checkpoint(path, recipe).tensors
    with prefix_errors("pretrained: "):
        stored_values, recipe_values = (
            read_model_unchecked(path).recipe.get_architecture_values(),
            recipe.get_architecture_values(),
        )
    if differing := {key: value for key, value in stored_values.items() if recipe_values.get(key) != value}:
        settings = {
            key: ",".join(map(str, value)) if isinstance(value, tuple) else value for key, value in differing.items()
        }
        raise InputError(
            f"pretrained: {path} has a different architecture from this recipe, and cannot be loaded partially; use "
            + " ".join(f"--set {key}={value}" for key, value in settings.items())
        )
    with prefix_errors("pretrained: "):
        model = read_model(path, recipe.parts_file if isinstance(recipe.parts_file, PartsFile) else None)
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}
    if recipe.backbone.startswith(TIMM_PREFIX) and model.recipe.input_size[:2] != recipe.input_size[:2]:
        tensors |= _resample_position_embeddings(tensors, model.recipe.input_size, recipe)
    return tensors


def _resample_position_embeddings(
    tensors: dict[str, Tensor], source_size: ImageSize, recipe: Recipe
) -> dict[str, Tensor]:
    """Return the backbone's tensors for `recipe.image_size`; none if the backbone is convolutional."""
    from mdfe.models.transformer import convert_state_dict, is_transformer

    if not is_transformer(recipe.backbone):
        return {}
    prefix = "backbone."
    state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    converted = convert_state_dict(state, inspect_backbone(recipe).module, source_size)
    return {prefix + name: tensor.contiguous() for name, tensor in converted.items()}


def describe_initial_weights(path: Path, recipe: Recipe) -> str | None:
    """Describe which tensors are loaded from `path`. Return None for a plain ImageNet backbone."""
    leakage_note = " It does not list all its training images, so leakage into the scored images cannot be ruled out."
    if not has_mdfe_metadata(path):
        checkpoint = load_backbone_checkpoint(path, recipe)
        if checkpoint.is_imagenet and not checkpoint.prefix:
            return None
        location = f" under '{checkpoint.prefix}'" if checkpoint.prefix else ""
        groups = ", ".join(
            f"{name} ({format_count(count, 'tensor')})" for name, count in checkpoint.unused_groups.items()
        )
        unused = f" Not used: {groups}." if groups else ""
        return f"Starting from the backbone{location} in {path}.{unused}{leakage_note * (not checkpoint.is_imagenet)}"
    model = read_model_unchecked(path)
    return (
        f"Starting from {path}, trained on {model.dataset}: its backbone, attention, pooling and batch norm are "
        "loaded; the identity classifier, the centres and the optimiser are initialised anew."
        + leakage_note
        * (not model.training_images.is_complete)
    )
