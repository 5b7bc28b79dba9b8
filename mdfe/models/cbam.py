"""CBAM (Woo et al., ECCV 2018) and its spatial and channel modules, from timm, as in Table 6 of MDFE-Net."""

from timm.layers import cbam
from torch import nn


def build_spatial_attention(channels: int) -> nn.Module:
    return cbam.SpatialAttn()


def build_channel_attention(channels: int) -> nn.Module:
    return cbam.ChannelAttn(channels)


def build_cbam(channels: int) -> nn.Module:
    return cbam.CbamModule(channels)
