"""The parameters, FLOPs and checkpoint size of a recipe's network, before it is trained.

Schedulers receive these functions in their context, so they do not import torch.
"""

from mdfe.components.isolated_validation import restore_environment
from mdfe.fingerprint.digests import hash_values
from mdfe.recipe import Recipe, get_stage_channels
from search.study.cost_estimates import ModelCost

_CONV5_PARAMETER_COUNT = 15e6
_FLOAT32_BYTES = 4
_BUFFER_FACTOR, _HEADER_BYTES = 1.05, 200_000  # For batch norm statistics; for tensor names and the history.

_costs: dict[tuple[object, ...], ModelCost] = {}  # By architecture.
_backbone_sizes: dict[tuple[object, ...], tuple[int, int]] = {}


def get_model_cost(recipe: Recipe) -> ModelCost:
    """Return the network's parameter count and FLOPs, measured on the CPU once per architecture."""
    values = recipe.get_architecture_values()
    if "width" in values:  # Widths that round to the same channel counts give the same network.
        values["width"] = get_stage_channels("conv2_1", recipe.width)
    key = hash_values(values), recipe.input_size, recipe.flip_test, recipe.parts_file
    if key not in _costs:
        _costs[key] = _measure_model_cost(recipe)
    return _costs[key]


def estimate_checkpoint_bytes(recipe: Recipe, identity_count: int) -> int:
    """Return a little more than the size of a checkpoint. A backbone that is not built in is built for that."""
    backbone, values = recipe.backbone_entry, recipe.get_effective_values()
    width = values.get("width", 1)
    parameter_count, channels = backbone.parameter_count * width**2, backbone.channels * width
    if backbone.is_traced:
        parameter_count, channels = _get_traced_backbone_size(recipe)
    classifier_size = identity_count * channels
    parameter_count += classifier_size if recipe.alpha else 0
    parameter_count += max(recipe.branches - 1, 0) * (_CONV5_PARAMETER_COUNT * width**2 + classifier_size)
    if "r" in values and not backbone.is_traced:
        parameter_count += sum(4 * get_stage_channels(position, width) ** 2 / recipe.r for position in recipe.placement)
    copy_count = 2 if recipe.optimizer == "sgd" else 3  # The weights, and the optimiser's moments.
    copy_count += bool(recipe.ema_decay)
    value_count = copy_count * parameter_count + (classifier_size if recipe.beta else 0)
    return round(_BUFFER_FACTOR * _FLOAT32_BYTES * value_count) + _HEADER_BYTES


def _get_traced_backbone_size(recipe: Recipe) -> tuple[int, int]:
    """Return the backbone's parameter and channel counts, which do not depend on `drop_path`."""
    component = recipe.selected_parts["backbone"]
    key = component, *(getattr(recipe, key) for key in component.recipe_keys if key != "drop_path")
    if key not in _backbone_sizes:
        _backbone_sizes[key] = _measure_backbone_size(recipe)
    return _backbone_sizes[key]


@restore_environment()
def _measure_backbone_size(recipe: Recipe) -> tuple[int, int]:
    from mdfe.models.backbone import inspect_backbone
    from mdfe.models.network import load_parts_file

    if recipe.selected_parts["backbone"].parts_file:
        load_parts_file(recipe)
    backbone = inspect_backbone(recipe)
    return sum(parameter.numel() for parameter in backbone.module.parameters()), backbone.channels


@restore_environment()
def _measure_model_cost(recipe: Recipe) -> ModelCost:
    import torch

    from mdfe.inference.embedder import count_flops
    from mdfe.models.network import Network, load_parts_file

    load_parts_file(recipe)
    network = Network(recipe).eval()
    image = torch.zeros(1, recipe.input_size.height, recipe.input_size.width, 3, dtype=torch.uint8)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return ModelCost(parameter_count, count_flops(network, image, recipe.flip_test))
