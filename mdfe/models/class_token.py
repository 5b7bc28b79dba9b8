"""Class-token pooling (Dosovitskiy et al., ICLR 2021): the feature is a transformer's first output token."""

from torch import Tensor, nn


class ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:  # [B, N, C] → [B, C]
        return tokens[:, 0].float()
