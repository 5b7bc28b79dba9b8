"""A parts file with backbones for test_backbones.py."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)

    def forward(self, x):
        return self.convolution(x).relu()


class FixedSize(nn.Module):
    """Its position embedding fits only images of 64 px."""

    def __init__(self):
        super().__init__()
        self.position_embedding = nn.Parameter(torch.zeros(3, 64, 64))
        self.blocks = nn.Sequential(Block(3, 8, 4), Block(8, 16, 2))
        self.input_sizes = set()

    def forward(self, x):
        self.input_sizes.add(x.shape[2])
        return self.blocks(x + self.position_embedding)


def build_unrectified():
    return nn.Conv2d(3, 8, 4, 4)
