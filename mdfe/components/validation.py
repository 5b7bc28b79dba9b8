"""Validating plugins and timm backbones on random tensors, so that errors are raised before any training starts.

Building a network does not call this module, so a saved model opens even if its recipe is no longer accepted.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mdfe.components.plugin_weights import require_random_initialization
from mdfe.components.registry import PARAMETER_GROUPS, TIMM_PREFIX
from mdfe.components.resume_validation import check_exact_resume
from mdfe.components.slots import SLOTS, list_metadata_inputs, prefix_errors_with_plugin_location
from mdfe.components.training_validation import (
    make_batch_metadata,
    reject_undetected_metadata_inputs,
    validate_optimizer,
    validate_sampler,
)
from mdfe.datasets.split_data import SplitData
from mdfe.errors import InputError
from mdfe.models.backbone import BackboneSpec, inspect_backbone, validate_backbone_settings
from mdfe.models.network import load_parts_file
from mdfe.models.timm_backbone import get_weights_source
from mdfe.recipe import Recipe
from mdfe.training.plugin_adapters import TrainingMetadata
from mdfe.training.seeding import seed_torch

BATCH_SIZE = 6
IDENTITY_COUNT = 3
RECTIFIERS = ("ReLU", "SiLU", "Swish", "GELU", "Mish", "ELU")  # Substrings of class names in torch and timm.


def validate_components(recipes: Iterable[Recipe], data: SplitData | None = None) -> None:
    """Execute the parts file, and run each plugin once for each combination of options and input shape.

    Without `data`, the batch sampler and the losses that declare metadata are skipped.
    """
    backbones: dict[object, BackboneSpec] = {}
    validated_cases = set()
    for recipe in recipes:
        plugin_slots = [slot for slot, component in recipe.selected_parts.items() if component.parts_file]
        if not (plugin_slots or recipe.backbone_entry.is_traced):
            continue
        if plugin_slots:
            with prefix_errors_with_plugin_location(plugin_slots[0], recipe.selected_parts[plugin_slots[0]]):
                load_parts_file(recipe)
        if (backbone_key := _get_backbone_cache_key(recipe)) not in backbones:
            with (
                prefix_errors_with_plugin_location("backbone", recipe.selected_parts["backbone"]),
                seed_torch(recipe.seed, "backbone"),
            ):
                backbones[backbone_key] = inspect_backbone(recipe)
        backbone = backbones[backbone_key]
        validate_backbone_settings(recipe, backbone)
        if recipe.layer_decay != 1:
            PARAMETER_GROUPS(recipe, (), backbone.module)  # Raises if the backbone has only one layer.
        for slot in plugin_slots:
            for settings, check in _list_plugin_checks(recipe, slot, backbone, data):
                if (case := (slot, recipe.selected_parts[slot], settings)) not in validated_cases:
                    validated_cases.add(case)
                    with prefix_errors_with_plugin_location(slot, recipe.selected_parts[slot]):
                        check()


def _list_plugin_checks(
    recipe: Recipe, slot: str, backbone: BackboneSpec, data: SplitData | None
) -> Iterator[tuple[object, Callable[[], None]]]:
    """Yield each check of the plugin in `slot`, with the settings that its result depends on."""
    metadata_inputs = list_metadata_inputs([recipe.selected_parts[slot]])
    if slot == "optimizer":
        yield recipe.has_parameter_groups, functools.partial(validate_optimizer, recipe)
    elif slot == "batch_sampler":
        if data:
            settings = recipe.batch_size, recipe.instances, recipe.steps_per_epoch
            yield settings, functools.partial(validate_sampler, recipe, data)
    elif data or not metadata_inputs:
        class_counts = TrainingMetadata(data, metadata_inputs).class_counts if data else {}
        for shape in _list_input_shapes(recipe, slot, backbone):
            yield shape, functools.partial(_validate_determinism_and_resume, recipe, slot, shape, class_counts)


def _get_backbone_cache_key(recipe: Recipe) -> tuple[object, ...]:
    """Return a value that is equal for recipes that build the same backbone."""
    component = recipe.selected_parts["backbone"]
    return component, recipe.input_size, *(getattr(recipe, key) for key in component.recipe_keys)


def _list_input_shapes(recipe: Recipe, slot: str, backbone: BackboneSpec) -> Iterator[tuple[int, ...]]:
    height, width, _ = recipe.input_size
    if slot == "attention":
        for position in recipe.placement:
            stage = int(position.removeprefix("conv").partition("_")[0])
            yield BATCH_SIZE, backbone.channels_by_position[position], *_compute_feature_map_size(recipe, stage)
    elif slot == "pooling":
        channels = backbone.pooling_channels or backbone.channels * (recipe.branches or 1)
        map_size = backbone.tokens.grid_size if backbone.tokens else _compute_feature_map_size(recipe, 5)
        yield BATCH_SIZE, channels, *map_size
    else:
        channels = recipe.embedding_dim // (recipe.branches or 1) or backbone.channels
        yield (BATCH_SIZE, channels) if slot.endswith("loss") else (BATCH_SIZE, 3, height, width)


def _compute_feature_map_size(recipe: Recipe, stage: int) -> Iterator[int]:
    downsampling_count = (
        min(stage, 4) if recipe.last_stride == 1 and not recipe.selected_parts["backbone"].parts_file else stage
    )
    return (-(-side // 2**downsampling_count) for side in recipe.input_size[:2])


def _validate_determinism_and_resume(
    recipe: Recipe, slot: str, shape: tuple[int, ...], class_counts: dict[str, Any]
) -> None:
    first_output, second_output = (_check_forward_backward(recipe, slot, shape, class_counts) for _ in range(2))
    if not torch.equal(first_output, second_output):
        raise InputError(
            "it is not deterministic for a fixed seed; draw random numbers with torch, and keep no global state"
        )

    def build_component() -> Callable[..., Any]:
        with seed_torch(recipe.seed, "check"):
            return _build_component(recipe, slot, shape[1], class_counts)

    def run_step(component: Callable[..., Any], index: int) -> Tensor:
        with seed_torch(recipe.seed, "check", index):
            return _call_component(recipe, slot, component, _make_random_input(slot, shape), class_counts).detach()

    file = recipe.selected_parts[slot].parts_file
    assert file
    check_exact_resume(build_component, run_step, file.load_module())


def _make_random_input(slot: str, shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape).contiguous(memory_format=_get_memory_format(shape)).requires_grad_(slot != "augmentation")


def _call_component(
    recipe: Recipe, slot: str, component: Callable[..., Any], inputs: Tensor, class_counts: dict[str, Any]
) -> Any:
    labels = [torch.arange(BATCH_SIZE) % IDENTITY_COUNT] if slot.endswith("loss") else []
    metadata = {}
    if labels:
        reject_undetected_metadata_inputs(recipe.selected_parts[slot], component)
        metadata = make_batch_metadata(recipe.selected_parts[slot], class_counts, *labels)
    # As in training, only the backbone and its attention blocks run in mixed precision.
    with torch.autocast("cpu", enabled=slot in ("backbone", "attention") and recipe.precision != "float32"):
        return component(inputs.clone(), *labels, **metadata)


def _check_forward_backward(recipe: Recipe, slot: str, shape: tuple[int, ...], class_counts: dict[str, Any]) -> Tensor:
    with seed_torch(recipe.seed, "check"):
        inputs = _make_random_input(slot, shape)
        output = _call_component(
            recipe, slot, _build_component(recipe, slot, shape[1], class_counts), inputs, class_counts
        )
    if not isinstance(output, Tensor):
        raise InputError(f"it returns {type(output).__name__}, not a tensor")
    expected_shape = {"backbone": output.shape, "pooling": shape[:2]}.get(slot, () if slot.endswith("loss") else shape)
    if tuple(output.shape) != tuple(expected_shape):
        raise InputError(
            f"for input shape {list(shape)} it returns {list(output.shape)}, not {list(expected_shape) or 'a scalar'}"
        )
    if not output.isfinite().all():
        raise InputError("its output is not finite")
    if inputs.requires_grad:
        gradient = torch.autograd.grad(output.sum(), inputs, allow_unused=True)[0] if output.requires_grad else None
        if gradient is None:
            raise InputError("no gradient flows back through it")
        if not gradient.isfinite().all():
            raise InputError("its gradient is not finite")
    return output.detach()


def _get_memory_format(shape: tuple[int, ...]) -> torch.memory_format:
    return torch.channels_last if len(shape) == 4 else torch.contiguous_format


def _build_component(recipe: Recipe, slot: str, channels: int, class_counts: dict[str, Any]) -> Callable[..., Any]:
    component = recipe.selected_parts[slot]
    inputs = {"channels": channels, "identities": IDENTITY_COUNT, **class_counts}
    if SLOTS[slot].call_arguments:
        return component.create_callable(recipe, inputs)
    arguments = {
        "attention": (channels,),
        "identity_loss": (channels, IDENTITY_COUNT),
        "pooling": (channels,) * component.takes_channels,
    }
    module = component.bind_options(recipe, inputs)(*arguments.get(slot, ()))
    if not isinstance(module, nn.Module):
        raise InputError(f"it must be or return an nn.Module, not {type(module).__name__}")
    return module


def validate_backbones(recipes: Sequence[Recipe]) -> None:
    """Build and run each distinct backbone once. This runs a parts file only if it defines the backbone."""
    recipes = [recipe for recipe in recipes if recipe.backbone_entry.is_traced]
    validate_components(recipe for recipe in recipes if recipe.selected_parts["backbone"].parts_file)
    groups: dict[object, list[Recipe]] = {}
    for recipe in recipes:
        groups.setdefault(_get_backbone_cache_key(recipe), []).append(recipe)
    with_stride_two = {recipe.backbone for recipe in recipes if recipe.last_stride == 2}
    for group in groups.values():
        name = group[0].backbone
        with seed_torch(0, "backbone"):
            backbone = inspect_backbone(group[0])
            # GeM is used on a transformer's signed tokens too, and then pools their positive values.
            has_signed_maps = not backbone.tokens and _has_negative_feature_maps(backbone, group[0])
        if backbone.ignores_last_stride and name in with_stride_two:
            raise InputError(
                f"last_stride: 1 has no effect on {name}, whose last downsampling cannot be disabled, so rows "
                "with 1 and with 2 would be the same network; set last_stride to 2 in every row"
            )
        if group[0].selected_parts["backbone"].parts_file and any(recipe.pretrained is False for recipe in group):
            require_random_initialization(group[0])
        for recipe in group:
            validate_backbone_settings(recipe, backbone)
            if recipe.pretrained is True and name.startswith(TIMM_PREFIX):
                get_weights_source(name)
            if recipe.pooling == "gem" and has_signed_maps:
                raise InputError(
                    f"pooling: gem clamps negative values, and the maps of {name} are signed because its last layer "
                    "is not an activation such as nn.ReLU; use `pooling: avg`"
                )


@torch.no_grad()
def _has_negative_feature_maps(backbone: BackboneSpec, recipe: Recipe) -> bool:
    """Whether the pooling's input has negative values other than the tail of a rectifier such as SiLU."""
    rectified_outputs: list[Tensor] = []
    pooling_inputs: list[Tensor] = []
    for layer in backbone.module.modules():
        if any(name.lower() in type(layer).__name__.lower() for name in RECTIFIERS):
            layer.register_forward_hook(lambda layer, inputs, output: rectified_outputs.append(output))
    if backbone.pooling_layer:
        pooling: nn.Module = backbone.module.get_submodule(backbone.pooling_layer)
        pooling.register_forward_pre_hook(lambda layer, inputs: pooling_inputs.append(inputs[0]))
    try:
        output = backbone.module.eval()(torch.randn(1, 3, *recipe.input_size[:2]))
    except RuntimeError as error:
        advice = "; try last_stride 2" * (recipe.last_stride == 1)
        raise InputError(
            f"backbone: {recipe.backbone} does not run at image_size {recipe.input_size} ({error}){advice}"
        ) from None
    maps = pooling_inputs[0] if pooling_inputs else output
    return bool(maps.min() < 0) and not any(maps is rectified for rectified in rectified_outputs)
