"""Batched augmentation with per-image parameters: flip, crop and erasing; colour jitter; AutoAugment."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import AutoAugment
from torchvision.transforms.v2 import functional

FLIP_PROBABILITY = 0.5
# Random erasing (Zhong et al., AAAI 2020): the ranges of the box's area fraction and aspect ratio.
ERASED_AREA = (0.02, 0.4)
ERASED_ASPECT = (0.3, 1 / 0.3)

MAX_MAGNITUDE = 9
_SIGNED_OPERATIONS = ("Rotate", "ShearX", "Color", "Contrast", "Sharpness")
# Each takes uint8 images and a strength of at most 1, which spans the range in Table 6 of the AutoAugment paper.
AUTOAUGMENT_OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Rotate": lambda images, strength: functional.rotate(images, 30 * strength),
    "ShearX": lambda images, strength: functional.affine(
        images, 0, [0, 0], 1, [math.degrees(math.atan(0.3 * strength)), 0], center=[0, 0]
    ),
    "Color": lambda images, strength: functional.adjust_saturation(images, 1 + 0.9 * strength),
    "Contrast": lambda images, strength: functional.adjust_contrast(images, 1 + 0.9 * strength),
    "Sharpness": lambda images, strength: functional.adjust_sharpness(images, 1 + 0.9 * strength),
    "Posterize": lambda images, strength: functional.posterize(images, 8 - round(4 * strength)),
    "Solarize": lambda images, strength: functional.solarize(images, 255 * (1 - strength)),
    "AutoContrast": lambda images, _: functional.autocontrast(images),
    "Equalize": lambda images, _: functional.equalize(images),
    "Invert": lambda images, _: functional.invert(images),
}


def sample_transform_parameters(
    generator: np.random.Generator, image_count: int, size: tuple[int, int], padding: int, erasing: float
) -> np.ndarray:
    """Return [image_count, 7]: flip, vertical and horizontal shift, and the erased box's top, left, height, width."""
    flips = generator.random((image_count, 1)) < FLIP_PROBABILITY
    shifts = np.floor(generator.random((image_count, 2)) * (2 * padding + 1)) - padding
    box_sizes = np.full((image_count, 2), size)
    while (oversized := np.flatnonzero((box_sizes >= size).any(1))).size:
        areas = generator.uniform(*ERASED_AREA, oversized.size) * (size[0] * size[1])
        aspects = generator.uniform(*ERASED_ASPECT, oversized.size)
        box_sizes[oversized] = np.sqrt([areas * aspects, areas / aspects]).T.round()
    corners = generator.integers(0, np.array(size) - box_sizes + 1)
    box_sizes *= generator.random((image_count, 1)) < erasing
    return np.hstack([flips, shifts, corners, box_sizes]).astype(np.int64)


def apply_transforms(images: Tensor, transform_parameters: Tensor, fill_colour: Tensor) -> Tensor:
    """Flip, pad with black, crop, and erase with `fill_colour`. Maps [B, H, W, 3], from 0 to 255, to float32."""
    batch_size, height, width = images.shape[:3]
    flip, shift_y, shift_x, top, left, box_height, box_width = transform_parameters[:, :, None].unbind(1)  # [B, 1]
    y, x = torch.arange(height, device=images.device), torch.arange(width, device=images.device)
    rows, columns = y - shift_y, x - shift_x  # [B, H] and [B, W]: the source coordinates of each output pixel.
    is_inside = ((rows >= 0) & (rows < height))[:, :, None] & ((columns >= 0) & (columns < width))[:, None, :]
    columns = torch.where(flip == 1, width - 1 - columns, columns)
    image_indices = torch.arange(batch_size, device=images.device)[:, None, None]
    shifted = images[image_indices, rows.clamp(0, height - 1)[:, :, None], columns.clamp(0, width - 1)[:, None, :]]
    is_erased = ((y >= top) & (y < top + box_height))[:, :, None] & ((x >= left) & (x < left + box_width))[:, None, :]
    return torch.where(is_erased[..., None], fill_colour, shifted * is_inside[..., None])


def apply_colour_jitter(
    images: Tensor, *, chance: float = 0.5, brightness: float = 0.2, contrast: float = 0.15, saturation: float = 0.1
) -> Tensor:  # [B, 3, H, W], from 0 to 1
    """Scale brightness, contrast and saturation, each by a factor within 1 ± its option.

    Hue is unchanged, because colour identifies a vehicle.
    """
    uniforms = torch.rand(4, len(images), 1, 1, 1, device=images.device)
    offsets = (2 * uniforms[1:] - 1) * (uniforms[0] < chance)
    images = (images * (1 + brightness * offsets[0])).clamp_(0, 1)
    images = images.lerp_(_to_grayscale(images).mean((2, 3), keepdim=True), -contrast * offsets[1]).clamp_(0, 1)
    return images.lerp_(_to_grayscale(images), -saturation * offsets[2]).clamp_(0, 1)


def _to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def apply_autoaugment(images: Tensor, *, chance: float = 0.1) -> Tensor:  # [B, 3, H, W], from 0 to 1
    """AutoAugment's ImageNet policy (Cubuk et al., CVPR 2019). Images that drew the same operation form one batch."""
    uniforms = torch.rand(len(images), 6).tolist()  # On the CPU, so that grouping needs no device synchronisation.
    policy = _get_imagenet_policy()
    indices_by_operation: dict[tuple[int, str, float], list[int]] = defaultdict(list)
    for index, (apply_draw, policy_draw, *operation_draws) in enumerate(uniforms):
        for order, (name, probability, magnitude) in enumerate(policy[int(policy_draw * len(policy))]):
            if apply_draw < chance and operation_draws[order] < probability:
                sign = -1 if name in _SIGNED_OPERATIONS and operation_draws[2 + order] < 0.5 else 1
                indices_by_operation[order, name, sign * (magnitude or 0) / MAX_MAGNITUDE].append(index)
    images = images.clone()
    for (_, name, strength), indices in sorted(indices_by_operation.items()):
        device_indices = torch.tensor(indices).to(images.device, non_blocking=True)
        pixels = images[device_indices].mul_(255).round_().to(torch.uint8).contiguous()
        images[device_indices] = AUTOAUGMENT_OPERATIONS[name](pixels, strength) / 255
    return images


@functools.cache
def _get_imagenet_policy() -> Any:
    """Return the 25 sub-policies, each a pair of (operation, probability, magnitude)."""
    return AutoAugment().policies
