"""Pretrained weights that a plugin backbone loads by itself. They are the tensors that do not depend on the seed."""

import hashlib

import torch
from torch import Tensor

from mdfe.components.isolated_validation import restore_environment
from mdfe.components.slots import prefix_errors_with_plugin_location
from mdfe.errors import InputError
from mdfe.models.backbone import inspect_backbone
from mdfe.models.network import load_parts_file
from mdfe.recipe import Recipe
from mdfe.training.seeding import seed_torch

# Up to this fraction of fixed weights, such as analytic filters or position embeddings, is not pretraining.
MAX_FIXED_FRACTION = 0.5


def identify_plugin_weights(recipe: Recipe) -> str:
    """Return a hash of the weights that the backbone loads, for `pretrained: true`."""
    loaded_tensors, loaded_fraction = _find_seed_independent_tensors(recipe)
    if not loaded_fraction:
        raise InputError(
            f"pretrained: {recipe.backbone} loads no weights of its own; use `pretrained: false` or a weights file"
        )
    weights_hash = hashlib.sha256()
    for name, tensor in sorted(loaded_tensors.items()):
        weights_hash.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        weights_hash.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return weights_hash.hexdigest()[:32]


def require_random_initialization(recipe: Recipe) -> None:
    """Raise `InputError` if `pretrained: false` would misdescribe the backbone, and omit its weights from the key."""
    if (loaded_fraction := _find_seed_independent_tensors(recipe)[1]) > MAX_FIXED_FRACTION:
        raise InputError(
            f"pretrained: false, but {recipe.backbone} loads its own weights ({loaded_fraction:.0%} of them do not "
            "depend on the seed); use `pretrained: true`, which makes them part of the key"
        )


@restore_environment()
def _find_seed_independent_tensors(recipe: Recipe) -> tuple[dict[str, Tensor], float]:
    """Return the tensors that are equal for two seeds, and their fraction of all non-constant matrices and kernels."""
    states = []
    with prefix_errors_with_plugin_location("backbone", recipe.selected_parts["backbone"]):
        load_parts_file(recipe)
        for seed in (0, 1):
            with seed_torch(seed, "backbone"):
                state = inspect_backbone(recipe).module.state_dict()
            states.append({name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)})
    loaded = {name: tensor for name, tensor in states[0].items() if torch.equal(tensor, states[1][name])}
    sizes = {
        name: x.numel()
        for name, x in states[0].items()
        if x.ndim > 1 and x.is_floating_point() and _has_distinct_values(x)
    }
    return loaded, sum(size for name, size in sizes.items() if name in loaded) / max(sum(sizes.values()), 1)


def _has_distinct_values(tensor: Tensor) -> bool:
    return bool((tensor != tensor.flatten()[:1]).any())
