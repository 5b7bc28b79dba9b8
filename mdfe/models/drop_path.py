"""Stochastic depth (Huang et al., ECCV 2016) for the built-in ResNets, with timm's `DropPath`."""

from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck


def add_drop_path(backbone: nn.Module, *, drop_path: float) -> None:
    """Drop residual branches with a probability that rises linearly to `drop_path`, as timm's ResNets do."""
    blocks = [module for module in backbone.modules() if isinstance(module, Bottleneck)]
    for index, block in enumerate(blocks):
        # A hook on the branch's last layer keeps torchvision's block, its tensor names and batch-norm folding.
        block.bn3.drop_path = DropPath(drop_path * index / (len(blocks) - 1))
        block.bn3.register_forward_hook(_apply_drop_path)


def _apply_drop_path(norm: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return norm.get_submodule("drop_path")(output)
