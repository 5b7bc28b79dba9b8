"""MDFE-Net (Bai and Rong, Scientific Reports 14:31386, 2024): backbone with attention, pooling, batch norm."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from mdfe.components.plugins import PartsFile
from mdfe.components.registry import BRANCHES, PROJECTION
from mdfe.models.backbone import build_backbone
from mdfe.recipe import Recipe
from mdfe.training.seeding import seed_torch


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, weights: Mapping[str, Tensor] | None = None) -> None:
        """`weights` is the state dict of the backbone or of a whole network. Its tensors are assigned, not copied.

        Each component has its own random stream, so the components that two ablation rows share are initialised alike.
        """
        super().__init__()
        with seed_torch(recipe.seed, "backbone"):
            spec = build_backbone(recipe, uninitialized=bool(weights))
        self.backbone, self.token_layout = spec.module, spec.tokens
        if weights and "neck.weight" not in weights:
            self.backbone.load_state_dict(weights, assign=True)
        if attention := recipe.attention_part:
            for position in recipe.placement:
                name, channels = spec.positions[position]
                with seed_torch(recipe.seed, position):
                    layers = OrderedDict(block=self.backbone.get_submodule(name), attention=attention(recipe, channels))
                self.backbone.set_submodule(name, nn.Sequential(layers))
        self.channels = recipe.embedding_dim or spec.channels * (recipe.branches or 1)
        neck = nn.BatchNorm1d(self.channels)
        if recipe.branches:
            with seed_torch(recipe.seed, "branches"):
                neck = BRANCHES(recipe, self.backbone, self.channels // recipe.branches)
        pooling = recipe.selected_parts["pooling"]
        pooling_channels = spec.pooling_channels or spec.channels * (recipe.branches or 1)
        with seed_torch(recipe.seed, "pooling"):
            self.pool = pooling(recipe, pooling_channels) if pooling.takes_channels else pooling(recipe)
        self.pools_class_token = recipe.pooling == "cls"
        # Built-in poolings accept 16-bit input, which saves a float32 copy of the feature maps.
        self.pools_in_float32 = pooling.parts_file is not None
        if spec.pooling_layer:
            self.backbone.set_submodule(spec.pooling_layer, InnerPooling(self.pool))
            self.pool, self.pools_in_float32 = nn.Flatten(), True
        with seed_torch(recipe.seed, "projection"):
            self.projection = PROJECTION(recipe, spec.channels) if recipe.embedding_dim else None
        self.neck = neck
        self.neck.bias.requires_grad_(False)
        self.register_buffer("mean", 255 * torch.tensor(spec.mean))
        self.register_buffer("std", 255 * torch.tensor(spec.std))
        if weights and "neck.weight" in weights:
            self.load_state_dict(weights, assign=True)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map RGB values from 0 to 255, [B, H, W, 3], to float32 features before and after the neck, [B, D] each."""
        features = self._run_backbone(pixels)
        if self.token_layout and not self.pools_class_token:
            features = self.token_layout.to_feature_maps(features)
        with torch.autocast(pixels.device.type, enabled=False):
            pooled = self.pool(features.float() if self.pools_in_float32 else features)
            if self.token_layout and hasattr(self.backbone, "fc_norm"):  # timm's norm after the pooling.
                pooled = self.backbone.get_submodule("fc_norm")(pooled)
            if self.projection is not None:
                pooled = self.projection(pooled)
            return pooled, self.neck(pooled)

    def compute_feature_maps(self, pixels: Tensor) -> Tensor:
        """Return the last spatial feature maps before the pooling, [B, C, h, w]."""
        if self.token_layout:
            return self.token_layout.to_feature_maps(self._run_backbone(pixels))
        pooling = next((layer for layer in self.backbone.modules() if isinstance(layer, InnerPooling)), None)
        if pooling is None:
            return self._run_backbone(pixels)
        pooling_inputs: list[Tensor] = []
        with pooling.register_forward_pre_hook(lambda _, inputs: pooling_inputs.extend(inputs)):
            self._run_backbone(pixels)
        return pooling_inputs[0]

    def _run_backbone(self, pixels: Tensor) -> Tensor:
        """Return the backbone's feature maps, or a transformer's tokens."""
        images = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)
        backbone: Any = self.backbone
        return backbone.forward_features(images) if self.token_layout else backbone(images)


class InnerPooling(nn.Module):
    """The recipe's pooling inside a backbone whose head follows it, as in MobileNetV3 and ConvNeXt."""

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] → [B, C, 1, 1]
        with torch.autocast(x.device.type, enabled=False):
            return self.pool(x.float())[:, :, None, None]


def load_parts_file(recipe: Recipe) -> None:
    """Execute the file with a fixed seed. Call this before building anything, so that every trial sees its patches."""
    for component in recipe.selected_parts.values():
        if isinstance(component.parts_file, PartsFile):
            with seed_torch(0, "parts file"):
                component.parts_file.load_module()


def create_autocast_context(device: torch.device, precision: str) -> AbstractContextManager[object]:
    enabled = precision != "float32"
    return torch.autocast(device.type, getattr(torch, precision) if enabled else None, enabled, cache_enabled=False)
