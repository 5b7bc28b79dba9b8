"""Building a recipe's backbone, with the metadata that `Network` needs to attach attention and pooling."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mdfe.components.registry import DROP_PATH, OWN_BACKBONE, TIMM_PREFIX
from mdfe.errors import InputError
from mdfe.recipe import Recipe, get_stage_channels


@dataclass(frozen=True, kw_only=True)
class TokenLayout:
    """The output of a transformer's `forward_features`: `prefix_count` special tokens, then one per grid cell."""

    stride: int  # The side of a grid cell in pixels: the patch size, or 32 for Swin.
    grid_size: tuple[int, int]
    prefix_count: int
    has_class_token: bool

    def to_feature_maps(self, tokens: Tensor) -> Tensor:  # [B, N, C], or Swin's [B, h, w, C] → [B, C, h, w]
        return tokens.flatten(1, -2)[:, self.prefix_count :].unflatten(1, self.grid_size).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class BackboneSpec:
    module: nn.Module
    channels: int
    positions: dict[str, tuple[str, int]]  # Submodule name and channel count, by position `convS_N`.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classifiers: tuple[str, ...]  # Names of the classifier heads in pretrained weights, which are not loaded.
    pooling_layer: str = ""  # If layers of `module` follow the pooling: the placeholder that the pooling replaces.
    pooling_channels: int = 0  # At `pooling_layer`.
    ignores_last_stride: bool = False  # The recipe has last_stride 1, but the last downsampling cannot be removed.
    corrections: tuple[str, ...] = ()  # Differences from the network of version 0.2.0. They are part of the key.
    tokens: TokenLayout | None = None  # Set for a transformer.

    @property
    def channels_by_position(self) -> dict[str, int]:
        return {position: channels for position, (_, channels) in self.positions.items()}


def build_backbone(recipe: Recipe, uninitialized: bool = False) -> BackboneSpec:
    """With `uninitialized`, the tensors may be on the meta device, for `load_state_dict(assign=True)`."""
    entry, component = recipe.backbone_entry, recipe.selected_parts["backbone"]
    if entry.is_traced:
        with torch.device("cpu"):  # Tracing runs it, and checkpoints omit its non-persistent buffers.
            backbone = OWN_BACKBONE(recipe, component(recipe)) if component.parts_file else component(recipe)
        validate_backbone_settings(recipe, backbone)
        return backbone
    with torch.device("meta") if uninitialized else nullcontext():
        module, channels = component(recipe)
    if recipe.drop_path:
        DROP_PATH(recipe, module)
    positions = {
        position: (f"layer{int(position[4]) - 1}.{int(position[6:]) - 1}", get_stage_channels(position, recipe.width))
        for position in entry.positions
    }
    return BackboneSpec(module, channels, positions, entry.mean, entry.std, (entry.classifier,))


def inspect_backbone(recipe: Recipe) -> BackboneSpec:
    """Build the backbone for its metadata and tensor shapes, without validating `recipe` against it."""
    if recipe.backbone.startswith(TIMM_PREFIX):
        from mdfe.models.transformer import is_transformer  # Imports timm, which the built-in ResNets do not need.

        if is_transformer(recipe.backbone):
            with torch.device("meta"):
                return recipe.selected_parts["backbone"](recipe)
    # Building a traced backbone validates the attention positions.
    unvalidated_recipe = replace(recipe, attention="none") if recipe.backbone_entry.is_traced else recipe
    return build_backbone(unvalidated_recipe, uninitialized=True)


def validate_backbone_settings(recipe: Recipe, backbone: BackboneSpec) -> None:
    """Raise one `InputError` with every setting that a traced backbone cannot have, and a valid value for each."""
    name, tokens, errors = recipe.backbone, backbone.tokens, []
    if tokens and any(side % tokens.stride for side in recipe.input_size[:2]):
        sides = [max(round(side / tokens.stride), 1) * tokens.stride for side in recipe.input_size[:2]]
        sides = [side if side >= recipe.backbone_entry.min_image_size else side + tokens.stride for side in sides]
        errors.append(
            f"image_size: {name} needs sides that are multiples of {tokens.stride}, got {recipe.input_size}; "
            f"use `image_size: {sides[0] if sides[0] == sides[1] else sides}`"
        )
    if tokens and recipe.attention_part:
        errors.append(
            f"attention: {recipe.attention} is inserted between convolutional blocks, and {name} is a transformer; "
            "use `attention: none`"
        )
    if recipe.pooling == "cls" and not (tokens and tokens.has_class_token):
        errors.append(f"pooling: {name} has no class token; use `pooling: avg`")
    if errors:
        raise InputError("\n".join(errors))
    if recipe.attention_part:
        recipe.validate_placement(backbone.channels_by_position)
