"""Branches after conv4 (Almeida et al., ITSC 2023): copies of conv5, concatenated along the channel axis.

With four branches, the last two use self-attention instead of their 3×3 convolutions (Srinivas et al., CVPR 2021).
"""

import copy
import math

import torch
from timm.layers.bottleneck_attn import BottleneckAttn
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck

from mdfe.datasets.geometry import ImageSize

ATTENTION_HEAD_COUNT = 4
CONV4_STRIDE = 16


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] → [B, branches · D, H, W]
        return torch.cat([branch(x) for branch in self], 1)


class BranchNeck(nn.BatchNorm1d):
    """Batch norm that, in eval mode, L2-normalises each branch's features, so that all branches have equal weight."""

    def __init__(self, channels: int, branches: int) -> None:
        super().__init__(branches * channels)
        self.branches = branches

    def forward(self, x: Tensor) -> Tensor:  # [B, branches · D]
        x = super().forward(x)
        return x if self.training else functional.normalize(x.unflatten(1, (self.branches, -1)), dim=2).flatten(1)


class SelfAttention(BottleneckAttn):
    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W]
        return super().forward(x).contiguous(memory_format=torch.channels_last)


def add_branches(backbone: nn.Module, channels: int, *, branches: int, input_size: ImageSize) -> nn.BatchNorm1d:
    """Replace `backbone.layer4` with the branches, and return the neck for `channels` features per branch."""
    copies = Branches(copy.deepcopy(backbone.get_submodule("layer4")) for _ in range(branches))
    feature_size = math.ceil(input_size.height / CONV4_STRIDE), math.ceil(input_size.width / CONV4_STRIDE)
    for block in [module for branch in list(copies)[2:] for module in branch.modules()]:
        if isinstance(block, Bottleneck):
            block.conv2 = SelfAttention(block.conv2.in_channels, feat_size=feature_size, num_heads=ATTENTION_HEAD_COUNT)
    backbone.layer4 = copies
    return BranchNeck(channels, branches)
