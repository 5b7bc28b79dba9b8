"""Centre loss (Wen et al., ECCV 2016): the batch mean of the squared distance to each identity's centre."""

import torch
from torch import Tensor, nn

CENTRE_LEARNING_RATE = 0.5


class CentreLoss(nn.Module):
    centres: Tensor

    def __init__(self, identities: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.randn(identities, channels))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return (features - self.centres[labels]).square().sum(1).mean()

    @torch.no_grad()
    def update_centres(self, features: Tensor, labels: Tensor) -> None:
        """Take one SGD step on the unweighted loss, so that the centres' learning rate does not depend on β."""
        step_size = CENTRE_LEARNING_RATE * 2 / len(labels)
        self.centres.index_add_(0, labels, features - self.centres[labels], alpha=step_size)
