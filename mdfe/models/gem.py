"""Generalised-mean pooling (Radenović et al., TPAMI 2019): (mean xᵖ)^(1/p), with a trainable p that starts at 3."""

import torch
from torch import Tensor, nn


class GeneralisedMean(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] → [B, C]
        return x.float().clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)
