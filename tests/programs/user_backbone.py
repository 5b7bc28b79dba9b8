"""A parts file with a backbone, for the component that finds the blocks of a user's backbone."""

from torch import nn


class UserBackbone(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2))
