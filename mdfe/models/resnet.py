"""ResNet-50 (He et al., CVPR 2016) with torchvision's blocks and tensor names, at any `width` and `last_stride`."""

from collections import OrderedDict

from torch import nn
from torchvision.models.resnet import Bottleneck

from mdfe.components.registry import RESNET_BLOCKS


def build_resnet50(*, width: float, last_stride: int) -> tuple[nn.Module, int]:
    channels = stem_channels = round(64 * width)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, stem_channels, 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(stem_channels),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    for stage, (block_count, stride) in enumerate(zip(RESNET_BLOCKS, (1, 2, 2, last_stride), strict=True)):
        inner_channels = stem_channels * 2**stage
        shortcut = nn.Sequential(
            nn.Conv2d(channels, 4 * inner_channels, 1, stride, bias=False), nn.BatchNorm2d(4 * inner_channels)
        )
        blocks = [Bottleneck(channels, inner_channels, stride, shortcut)]
        channels = 4 * inner_channels
        blocks += [Bottleneck(channels, inner_channels) for _ in range(block_count - 1)]
        for block in blocks:
            nn.init.constant_(block.bn3.weight, 0.2)  # Without pretraining, near-identity blocks converge faster.
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    network = nn.Sequential(layers)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            # Batch norm makes the output scale-invariant, so small weights raise Adam's effective learning rate.
            nn.init.normal_(module.weight, std=0.01)
    return network, channels
