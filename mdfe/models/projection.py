"""A linear projection of the pooled features to `embedding_dim`. It has no bias, because a batch norm follows."""

import torch
from torch import Tensor, nn


class Projection(nn.ModuleList):
    """One linear layer per branch, so that each branch's loss trains only that branch."""

    def __init__(self, channels: int, *, embedding_dim: int, branches: int) -> None:
        branch_count = branches or 1
        super().__init__(nn.Linear(channels, embedding_dim // branch_count, bias=False) for _ in range(branch_count))

    def forward(self, features: Tensor) -> Tensor:  # [B, branches · C] → [B, embedding_dim]
        return torch.cat([layer(chunk) for layer, chunk in zip(self, features.chunk(len(self), 1), strict=True)], 1)
