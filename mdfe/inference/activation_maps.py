"""Where a network responds in an image: activation maps, and the affinity maps of its non-local blocks.

The activation map is the sum of squares over the channels of the last feature map (Zagoruyko and Komodakis, ICLR
2017). An affinity map is one row of a non-local block's pairwise matrix (Wang et al., CVPR 2018).
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mdfe.inference.embedder import Embedder
from mdfe.models.network import create_autocast_context
from mdfe.models.non_local import NonLocal


@dataclass(frozen=True)
class ActivationMaps:
    activation: np.ndarray  # [h, w]
    peak: tuple[float, float]  # The centre of the highest activation, as (y, x) from 0 to 1.
    # By block, [h, w] each: the weight of every position in the block's output at `peak`.
    affinities: dict[str, np.ndarray]


@torch.inference_mode()
def compute_activation_maps(model: Embedder, pixels: np.ndarray) -> list[ActivationMaps]:
    """Return the maps of each image in `pixels`, which is uint8 [B, H, W, 3] at the model's input size."""
    blocks = {name: module for name, module in model.network.backbone.named_modules() if isinstance(module, NonLocal)}
    projections: dict[str, Tensor] = {}
    map_sizes: dict[str, torch.Size] = {}

    def record_size(name: str, module: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        map_sizes[name] = inputs[0].shape[2:]

    def record_projection(name: str, module: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        projections[name] = output

    with ExitStack() as hooks, create_autocast_context(model.device, model.precision):
        for name, block in blocks.items():
            hooks.enter_context(block.register_forward_pre_hook(partial(record_size, name)))
            hooks.enter_context(block.project.register_forward_hook(partial(record_projection, name)))
        feature_maps = model.network.compute_feature_maps(torch.from_numpy(pixels).to(model.device))

    labels = list(blocks)
    if len(blocks) == len(model.recipe.placement):  # Label each block with its position, such as conv3_4.
        labels = sorted(model.recipe.placement, key=lambda position: list(map(int, re.findall(r"\d+", position))))
    results = []
    for index, activation in enumerate(feature_maps.float().square().sum(1).cpu().numpy()):
        row, column = np.unravel_index(activation.argmax(), activation.shape)
        peak = (int(row) + 0.5) / activation.shape[0], (int(column) + 0.5) / activation.shape[1]
        affinities = {
            label: _compute_affinity_map(projections[name][index], map_sizes[name], peak, block)
            for label, (name, block) in zip(labels, blocks.items(), strict=True)
        }
        results.append(ActivationMaps(activation, peak, affinities))
    return results


def _compute_affinity_map(
    projection: Tensor, size: torch.Size, point: tuple[float, float], block: NonLocal
) -> np.ndarray:
    """Return the [h, w] weights of the output at `point`. `projection` is one image's θ, φ and g: [h · w, 3 · C/r]."""
    height, width = size
    theta, phi, _ = projection.float().chunk(3, dim=1)
    products = phi @ theta[int(point[0] * height) * width + int(point[1] * width)]
    weights = products.softmax(0) if block.softmax else products / len(products)
    return weights.view(height, width).cpu().numpy()
