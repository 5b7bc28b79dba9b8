"""A parts file whose backbone loads its first layer from the file `path`, and initialises the second randomly."""

import torch
from torch import nn


def build_stem(*, path=""):
    stem = nn.Conv2d(3, 8, 4, 4)
    if path:
        stem.load_state_dict(torch.load(path))
    return nn.Sequential(stem, nn.Conv2d(8, 8, 1), nn.ReLU())
