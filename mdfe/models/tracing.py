"""Inferring a backbone's stages, blocks and channel counts from one forward pass."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError
from mdfe.models.backbone import BackboneSpec

# A power of two, so that every strided layer halves the feature maps without rounding.
TRACE_IMAGE_SIZE = ImageSize(256, 256)
MIN_TRACE_SIDE = 128  # Below this, the last feature maps may reach 1×1 and hide a stride.

LayerShapes = dict[str, tuple[torch.Size, torch.Size]]


def trace_backbone(module: nn.Module, *, input_size: ImageSize) -> BackboneSpec:
    """Return the traced spec. Normalisation and classifier names come from timm's `pretrained_cfg`, if present."""
    if not isinstance(module, nn.Module):
        raise InputError(f"it must be or return an nn.Module, not {type(module).__name__}")
    output, _ = trace_shapes(module, input_size, {})
    if not isinstance(output, Tensor) or output.ndim != 4:
        raise InputError(f"it returns {list(getattr(output, 'shape', ())) or 'no tensor'}, not maps [B, C, H, W]")
    config = getattr(module, "pretrained_cfg", {})
    classifiers = config.get("classifier") or ()
    mean, std = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
    classifiers = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    return BackboneSpec(
        module, output.shape[1], _find_attention_positions(module, input_size), tuple(mean), tuple(std), classifiers
    )


@torch.no_grad()
def trace_shapes(module: nn.Module, input_size: ImageSize, layers: Mapping[str, nn.Module]) -> tuple[Any, LayerShapes]:
    """Return the output, and the input and output shapes of those `layers` that map 4-D to 4-D, in call order."""
    shapes: LayerShapes = {}
    names = {layer: name for name, layer in layers.items()}

    def record_shapes(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 1 and all(isinstance(value, Tensor) and value.ndim == 4 for value in (*inputs, output)):
            shapes[names[layer]] = inputs[0].shape, output.shape

    hooks = [layer.register_forward_hook(record_shapes) for layer in names]
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        return module.eval()(torch.zeros(1, 3, input_size.height, input_size.width)), shapes
    finally:
        for hook in hooks:
            hook.remove()
        for layer, mode in modes:
            layer.training = mode


def _find_attention_positions(module: nn.Module, input_size: ImageSize) -> dict[str, tuple[str, int]]:
    """Return each block's name and channel count by position `convS_N`. Stage S has a total stride of 2^S."""
    blocks = dict(_find_convolutional_blocks(module, ""))
    shapes = trace_shapes(module, input_size, blocks)[1]
    has_fixed_size = getattr(module, "pretrained_cfg", {}).get("fixed_input_size")
    is_small = min(input_size[:2]) < MIN_TRACE_SIDE
    if is_small and not has_fixed_size and not _has_exact_strides(shapes, blocks, input_size):
        with contextlib.suppress(Exception):  # The user's module may reject another size with any error.
            input_size, shapes = TRACE_IMAGE_SIZE, trace_shapes(module, TRACE_IMAGE_SIZE, blocks)[1]
    positions, block_counts = {}, Counter[int]()
    for name, (_, shape) in shapes.items():
        stage = round(math.log2(input_size.height / shape[2]))
        block_counts[stage] += 1
        positions[f"conv{stage}_{block_counts[stage]}"] = name, shape[1]
    return positions


def _has_exact_strides(shapes: LayerShapes, blocks: Mapping[str, nn.Module], input_size: ImageSize) -> bool:
    """Whether each block's output height is the image's divided by its stride, with no rounding."""
    for name, (input_shape, output_shape) in shapes.items():
        strides = (getattr(layer, "stride", 1) for layer in blocks[name].modules())
        if input_shape[2] == 1 and any(stride not in (1, (1, 1)) for stride in strides):
            return False
        if not math.log2(input_size.height / output_shape[2]).is_integer():
            return False
    return True


def _find_convolutional_blocks(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost non-container modules that contain a convolution, except the stem and the head."""
    for name, child in parent.named_children():
        if any(word in name for word in ("stem", "head", "downsample")):
            continue
        if isinstance(child, nn.Sequential | nn.ModuleList) or type(child).__name__.endswith("Stage"):
            yield from _find_convolutional_blocks(child, f"{prefix}{name}.")
        elif any(isinstance(layer, nn.Conv2d) for layer in child.modules() if layer is not child):
            yield prefix + name, child
