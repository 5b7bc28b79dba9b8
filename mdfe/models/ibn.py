"""ResNet-50 IBN-a (Pan et al., ECCV 2018): up to conv4, half of each block's first norm is an instance norm."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mdfe.models.resnet import build_resnet50


class InstanceNorm(nn.InstanceNorm2d):
    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W]
        batch_size, channels, height, width = x.shape
        if not self.training or height * width == 1:  # Equivalent with one group per channel, and exportable to ONNX.
            return functional.group_norm(x, channels, self.weight, self.bias, self.eps).to(x.dtype)
        # Also equivalent, and faster: a batch norm over the positions, with one column per image and channel.
        columns = x.permute(2, 3, 0, 1).reshape(height * width, batch_size * channels)
        weight, bias = self.weight.repeat(batch_size), self.bias.repeat(batch_size)
        normalized = functional.batch_norm(columns, None, None, weight, bias, training=True, eps=self.eps)
        return normalized.view(height, width, batch_size, channels).permute(2, 3, 0, 1)


class InstanceBatchNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sizes = [channels // 2, channels - channels // 2]
        # The attribute names match the authors' checkpoint.
        self.IN = InstanceNorm(self.sizes[0], affine=True)
        self.BN = nn.BatchNorm2d(self.sizes[1])

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W]
        instance_half, batch_half = x.split(self.sizes, 1)
        instance_half = _to_dense_channels_last(self.IN(instance_half))
        batch_half = _to_dense_channels_last(self.BN(_to_dense_channels_last(batch_half)))
        return torch.cat([instance_half, batch_half], 1)


def _to_dense_channels_last(x: Tensor) -> Tensor:
    """Strided slices select slow kernels. Flattening makes the gradient dense and channels-last as well."""
    permuted = x.permute(0, 2, 3, 1)
    return permuted.flatten().view_as(permuted).permute(0, 3, 1, 2)


def build_resnet50_ibn_a(*, width: float, last_stride: int) -> tuple[nn.Module, int]:
    network, channels = build_resnet50(width=width, last_stride=last_stride)
    for stage in ("layer1", "layer2", "layer3"):
        for block in network.get_submodule(stage).children():
            block.bn1 = InstanceBatchNorm(len(block.get_parameter("bn1.weight")))
    return network, channels
