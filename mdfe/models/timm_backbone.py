"""timm's models as headless backbones, and the parts of their fingerprint that depend on the installed timm."""

import contextlib
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.layers import BlurPool2d, DropPath, SelectAdaptivePool2d
from torch import nn

from mdfe.components.registry import TIMM_PREFIX
from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError, format_suggestion
from mdfe.models.backbone import BackboneSpec
from mdfe.models.tracing import TRACE_IMAGE_SIZE, trace_backbone, trace_shapes
from mdfe.models.transformer import build_transformer, is_transformer
from mdfe.training.seeding import seed_torch

UNSUPPORTED_BACKBONE_MESSAGE = "is not a convolutional network or a supported transformer (ViT, DeiT, EVA, Swin)"
IDENTITY_LAYER_TYPES = (nn.Identity, nn.Dropout, nn.Flatten)
# The architectures by their default weights tag in timm 1.1.0, which version 0.2.0 was released with. Do not update.
RELEASED_DEFAULT_TAGS = Path(__file__).with_name("timm_default_tags.json")

_corrections_cache: dict[tuple[str, int, bool], str] = {}


def get_pretrained_config(backbone: str) -> Any:
    name = backbone.removeprefix(TIMM_PREFIX)
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        suggestion = format_suggestion(name, timm.list_models())
        hint = suggestion if suggestion.startswith("did") else "timm.list_models() lists the valid names"
        raise InputError(f"backbone: timm has no model '{architecture}'; {hint}")
    if tag and name not in (tagged_names := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise InputError(
            f"backbone: timm has no weights '{name}'; {format_suggestion(name, tagged_names or [architecture])}"
        )
    return timm.models.get_pretrained_cfg(name)


def get_weights_source(backbone: str) -> str:
    """Return the hub name or URL of the backbone's pretrained weights."""
    config = get_pretrained_config(backbone)
    if not (source := config and (config.hf_hub_id or config.url)):
        raise InputError(f"pretrained: timm has no weights for {backbone}; set it to false or to a weights file")
    return source


def build_timm_backbone(
    *, backbone: str, last_stride: int, input_size: ImageSize, timm_legacy: bool, drop_path: float = 0.0
) -> BackboneSpec:
    """`timm_legacy` selects the network of version 0.2.0: the head before the pooling, and strided blur pooling."""
    get_pretrained_config(backbone)
    if is_transformer(backbone):
        return build_transformer(backbone, input_size, drop_path)
    try:
        model = _create_convolutional_model(backbone, drop_path)
        spec = trace_backbone(model, input_size=input_size)
    except (InputError, AssertionError, RuntimeError) as error:
        raise InputError(
            f"backbone: {backbone} {UNSUPPORTED_BACKBONE_MESSAGE} at image_size {input_size}: {error}"
        ) from None
    if drop_path and not any(isinstance(layer, DropPath) for layer in model.modules()):
        raise InputError(f"drop_path: timm's {backbone} has no stochastic depth, got {drop_path}; use `drop_path: 0`")
    if getattr(model, "output_fmt", "NCHW") != "NCHW":
        raise InputError(f"backbone: {backbone} {UNSUPPORTED_BACKBONE_MESSAGE}: it does not return maps [B, C, H, W]")
    if not timm_legacy:
        spec = _locate_pooling_before_head(spec, input_size)
    return _remove_last_stride(spec, timm_legacy) if last_stride == 1 else spec


def _create_convolutional_model(backbone: str, drop_path: float) -> Any:
    """At `drop_path` 0, or if the architecture has no such argument, the model keeps timm's default rate."""
    name = backbone.removeprefix(TIMM_PREFIX)
    if drop_path:
        with contextlib.suppress(TypeError):  # The caller finds no `DropPath` layer, and raises.
            return timm.create_model(name, num_classes=0, global_pool="", drop_path_rate=drop_path)
    return timm.create_model(name, num_classes=0, global_pool="")


def _locate_pooling_before_head(spec: BackboneSpec, input_size: ImageSize) -> BackboneSpec:
    """Return `spec`, with `pooling_layer` set if timm runs layers after its global pooling."""
    model: Any = spec.module
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if not any(layer.children()) or isinstance(layer, nn.BatchNorm2d)  # timm nests the activation in it.
    }
    shapes = trace_shapes(model, input_size, layers)[1]
    pooling_names = [f"{name}.pool" for name, layer in model.named_modules() if type(layer) is SelectAdaptivePool2d]
    following_names = list(itertools.takewhile(lambda name: name not in pooling_names, reversed(shapes)))
    if len(following_names) == len(shapes) or all(
        isinstance(layers[name], IDENTITY_LAYER_TYPES) for name in following_names
    ):
        return spec
    pooling_name = list(shapes)[-len(following_names) - 1]
    channels = shapes[pooling_name][0][1]
    return replace(spec, pooling_layer=pooling_name, pooling_channels=channels, corrections=("head after pooling",))


def _remove_last_stride(spec: BackboneSpec, timm_legacy: bool) -> BackboneSpec:
    model = spec.module
    layers = _find_last_strided_layers(model)
    blur_names = [name for name, layer in layers.items() if isinstance(layer, BlurPool2d) and not timm_legacy]
    other_layers = [layer for name, layer in layers.items() if name not in blur_names]
    if not layers or not all(map(_can_remove_stride, other_layers)):
        return replace(spec, ignores_last_stride=True)
    for layer in other_layers:
        layer.stride = (1, 1)
        if _get_side_length(layer.kernel_size) == 2:
            layer.kernel_size = (1, 1)
    for name in blur_names:  # timm builds no anti-aliasing layer into a block of stride 1.
        model.set_submodule(name, nn.Identity())
    return replace(spec, corrections=(*spec.corrections, "last_stride 1 for blur pooling")) if blur_names else spec


def _find_last_strided_layers(model: Any) -> dict[str, Any]:
    """Return the layers of the last downsampling, by name."""
    if model.pretrained_cfg.get("fixed_input_size"):
        return {}
    layers = {name: layer for name, layer in model.named_modules() if not any(layer.children())}
    output, shapes = trace_shapes(model, TRACE_IMAGE_SIZE, layers)
    return {
        name: layers[name]
        for name, (input_shape, output_shape) in shapes.items()
        if input_shape[2] > output_shape[2] == output.shape[2]
    }


def _can_remove_stride(layer: Any) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d):
        return False
    kernel_side = _get_side_length(layer.kernel_size)
    if kernel_side % 2 == 0:  # The 2×2 pooling of a shortcut, which becomes 1×1.
        return kernel_side == 2 and not isinstance(layer, nn.Conv2d)
    return type(layer).__name__.endswith("Same") or _get_side_length(layer.padding) == kernel_side // 2


def _get_side_length(size: Any) -> Any:
    return size if isinstance(size, int) else size[0]


def resolve_weights_name(*, backbone: str) -> str:
    """Append the tag that timm resolves `backbone` to, unless the bare name already meant that tag in stored keys."""
    tag = getattr(get_pretrained_config(backbone), "tag", None)
    if "." in backbone or not tag:
        return backbone
    released_defaults = json.loads(RELEASED_DEFAULT_TAGS.read_bytes()).get(tag, ())
    return backbone if backbone.removeprefix(TIMM_PREFIX) in released_defaults else f"{backbone}.{tag}"


def describe_changes_from_legacy_network(
    *, backbone: str, last_stride: int, input_size: ImageSize, timm_legacy: bool
) -> str:
    """Return how this network differs from the one that version 0.2.0 built; empty if it does not."""
    if is_transformer(backbone):
        return ""
    if (cache_key := (backbone, last_stride, timm_legacy)) not in _corrections_cache:  # `input_size` changes no layer.
        with seed_torch(0, "backbone"):
            spec = build_timm_backbone(
                backbone=backbone, last_stride=last_stride, input_size=input_size, timm_legacy=timm_legacy
            )
        _corrections_cache[cache_key] = " and ".join(spec.corrections)
    return _corrections_cache[cache_key]
