"""Convolutions as matrix products, which train faster in bfloat16 on a CPU when feature maps are small."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck

# With fewer output pixels per batch and input channel, reordering the weights dominates oneDNN's run time.
MAX_PIXELS_PER_CHANNEL = 3


def use_cpu_convolutions(network: nn.Module) -> None:
    """Convert the 1×1 and 3×3 convolutions of the network's bottleneck blocks to `MatmulConv2d`."""
    for block in network.modules():
        for layer in block.modules() if isinstance(block, Bottleneck) else ():
            if type(layer) is nn.Conv2d and _is_supported_convolution(layer):
                layer.__class__ = MatmulConv2d  # torchvision's blocks take no other class, and only `forward` differs.


def _is_supported_convolution(layer: nn.Conv2d) -> bool:
    is_dense = layer.groups == 1 and layer.bias is None and layer.dilation == (1, 1)
    has_supported_kernel = (layer.kernel_size, layer.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
    return is_dense and layer.stride[0] == layer.stride[1] and has_supported_kernel


class MatmulConv2d(nn.Conv2d):
    """A `Conv2d` that uses matrix products on channels-last data for small bfloat16 training inputs on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        stride = self.stride[0]
        pixel_count = x.numel() // x.shape[1] // stride**2
        is_cpu_bfloat16 = x.device.type == "cpu" and x.dtype == torch.bfloat16
        if not is_cpu_bfloat16 or torch.compiler.is_compiling():
            return super().forward(x)
        if not self.training or pixel_count > MAX_PIXELS_PER_CHANNEL * self.in_channels:
            return super().forward(x)
        if self.kernel_size == (1, 1):
            pixels = x.permute(0, 2, 3, 1)[:, ::stride, ::stride] if stride > 1 else x.permute(0, 2, 3, 1)
            return functional.linear(pixels, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)
        return _Conv3x3Function.apply(x, self.weight, stride)


class _Conv3x3Function(torch.autograd.Function):
    """im2col with padding 1 and no bias. Autograd's backward pass through `unfold` is slower than `Conv2d`'s."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, stride).unfold(2, 3, stride).permute(0, 1, 2, 4, 5, 3).flatten(3)  # [B, H, W, 9C]
        context.stride, context.padded_shape, context.weight_dtype = stride, padded.shape, weight.dtype
        weight = weight.permute(0, 2, 3, 1).flatten(1).to(x.dtype)
        context.save_for_backward(patches, weight)
        return functional.linear(patches, weight).permute(0, 3, 1, 2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (patches, weight), stride = context.saved_tensors, context.stride
        gradient = gradient.permute(0, 2, 3, 1)
        weight_gradient = (gradient.flatten(0, 2).T @ patches.flatten(0, 2)).to(context.weight_dtype)
        patch_gradient = (gradient @ weight).unflatten(3, (3, 3, -1))
        padded_gradient = torch.zeros(context.padded_shape, dtype=context.weight_dtype)
        height, width = gradient.shape[1:3]
        for row in range(3):
            for column in range(3):
                window = padded_gradient[:, row::stride, column::stride][:, :height, :width]
                window += patch_gradient[:, :, :, row, column]
        input_gradient = padded_gradient[:, 1:-1, 1:-1].to(gradient.dtype).permute(0, 3, 1, 2)
        return input_gradient, weight_gradient.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2), None
