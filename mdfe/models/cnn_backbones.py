"""The backbones of MDFE-Net's Table 2 other than ResNet-50. Each builder returns a headless module and its channels."""

from collections import OrderedDict
from typing import Any

import timm
from torch import nn
from torchvision import models


def _create_timm_model(name: str) -> tuple[nn.Module, int]:
    model: Any = timm.create_model(name, num_classes=0, global_pool="")
    return model, model.num_features


def build_mobilenet() -> tuple[nn.Module, int]:
    return _create_timm_model("mobilenetv2_100")


def build_xception() -> tuple[nn.Module, int]:
    return _create_timm_model("legacy_xception")


def build_inception() -> tuple[nn.Module, int]:
    return _create_timm_model("inception_v4")


def build_densenet() -> tuple[nn.Module, int]:
    return _create_timm_model("densenet169")


def build_squeezenet() -> tuple[nn.Module, int]:
    return nn.Sequential(OrderedDict(features=models.squeezenet1_1().features)), 512


def build_shufflenet() -> tuple[nn.Module, int]:
    layers = OrderedDict(models.shufflenet_v2_x1_0().named_children())
    del layers["fc"]
    return nn.Sequential(layers), 1024
