"""A parts file with a component for each slot that the example in docs/parts.md leaves out."""

import torch
from torch import nn


class GeM(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Linear(channels, channels)

    def forward(self, x):
        return self.mix(x.amax((2, 3)))


class Focal(nn.Linear):
    def __init__(self, channels, identities, *, power: float = 2):
        super().__init__(channels, identities)
        self.power = power

    def forward(self, features, labels):
        losses = nn.functional.cross_entropy(super().forward(features), labels, reduction="none")
        return ((1 - (-losses).exp()) ** self.power * losses).mean()


def add_noise(images, *, amount=0.1):
    return images + amount * torch.randn_like(images)


class ConvBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.BatchNorm2d(out_channels), nn.ReLU()
        )

    def forward(self, x):
        return self.layers(x)


def build_tiny(*, channels=16):
    return nn.Sequential(ConvBlock(3, 8), ConvBlock(8, 8), ConvBlock(8, channels))
