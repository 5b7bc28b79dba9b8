"""Global average pooling (Lin et al., ICLR 2014), the default of MDFE-Net."""

import torch
from torch import Tensor, nn


class AveragePool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] → [B, C]
        # Reducing the channels-last view keeps the gradient channels-last too.
        return x.permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32)
