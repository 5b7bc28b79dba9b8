"""Constraints between the keys of a recipe."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mdfe.components.registry import TIMM_PREFIX
from mdfe.errors import InputError

if TYPE_CHECKING:
    from mdfe.recipe import Recipe


def validate_constraints(recipe: "Recipe") -> None:
    _validate_network_settings(recipe)
    _validate_batch_settings(recipe)
    _validate_loss_settings(recipe)


def get_stage_channels(position: str, width: float) -> int:
    """Return the channel count of a ResNet-50 at the position `convS_N`."""
    return 4 * round(64 * width) * 2 ** (int(position[4]) - 2)


def validate_attention_positions(recipe: "Recipe", channels_by_position: Mapping[str, int]) -> None:
    for position in recipe.placement:
        if position not in channels_by_position:
            stages = itertools.groupby(channels_by_position, lambda name: name.partition("_")[0])
            ranges = ", ".join(f"{stage}_1 to {[*blocks][-1]}" for stage, blocks in stages)
            advice = f"it has {ranges}" if ranges else "set attention to none"
            raise InputError(f"placement: {recipe.backbone} has no position '{position}'; {advice}")
        channels = channels_by_position[position]
        if "r" in recipe.selected_parts["attention"].recipe_keys and recipe.r > channels:
            raise InputError(f"r: {recipe.r} is more than the {channels} channels at {position}")


def _validate_network_settings(recipe: "Recipe") -> None:
    backbone, shorter_side = recipe.backbone_entry, min(recipe.input_size[:2])
    if shorter_side < backbone.min_image_size:
        raise InputError(f"image_size: {recipe.backbone} needs at least {backbone.min_image_size} pixels")
    if recipe.padding >= shorter_side:
        raise InputError(f"padding: {recipe.padding} must be less than image_size ({shorter_side})")
    if recipe.pretrained is True and recipe.width != 1 and "width" in backbone.component.recipe_keys:
        raise InputError(f"pretrained: there are no ImageNet weights at width {recipe.width}; set width to 1")
    if recipe.branches and not backbone.positions:
        raise InputError(f"branches: {recipe.backbone} has none; use resnet50 or resnet50_ibn_a")
    if recipe.branches == 4 and recipe.last_stride != 1:
        raise InputError(f"branches: 4 requires last_stride 1, got {recipe.last_stride}")
    if recipe.branches and recipe.embedding_dim % recipe.branches:
        raise InputError(f"embedding_dim: {recipe.embedding_dim} is not divisible by branches ({recipe.branches})")
    is_timm = recipe.backbone.startswith(TIMM_PREFIX)  # Validated when it is built.
    if recipe.pooling == "cls" and not is_timm:
        raise InputError(f"pooling: {recipe.backbone} has no class token; use `pooling: avg`")
    if recipe.drop_path and not (is_timm or backbone.positions):
        raise InputError(
            f"drop_path: {recipe.backbone} has no stochastic depth, got {recipe.drop_path}; use `drop_path: 0`, or "
            "resnet50, resnet50_ibn_a or a timm backbone"
        )
    if not recipe.attention_part or backbone.is_traced:
        return
    if not backbone.positions:
        raise InputError(f"placement: {recipe.backbone} has no position {recipe.placement[0]}; set attention to none")
    validate_attention_positions(
        recipe, {position: get_stage_channels(position, recipe.width) for position in backbone.positions}
    )


def _validate_batch_settings(recipe: "Recipe") -> None:
    if recipe.batch_size % recipe.instances:
        raise InputError(f"batch_size: {recipe.batch_size} is not divisible by instances ({recipe.instances})")
    if recipe.metric_part and not 2 <= recipe.instances < recipe.batch_size:
        raise InputError(
            f"instances: the {recipe.metric_loss} loss needs two or more identities in a batch and two or more "
            f"images of each, but batch_size is {recipe.batch_size} and instances is {recipe.instances}"
        )


def _validate_loss_settings(recipe: "Recipe") -> None:
    if not (recipe.alpha or recipe.beta or recipe.metric_part or "auxiliary_loss" in recipe.selected_parts):
        raise InputError("alpha: every loss is off; set alpha, beta or gamma above 0")
    if recipe.branches and not (recipe.alpha and recipe.metric_part):
        raise InputError("branches: half take the identity loss and half the metric loss, so both must be on")
    if recipe.frozen_epochs and not recipe.alpha:
        raise InputError("frozen_epochs: only the identity loss trains in frozen epochs, so alpha must be above 0")
