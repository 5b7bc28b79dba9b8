"""Distances within a batch, and which pairs are positive and negative."""

import torch
from torch import Tensor


def compute_pair_distances(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return Euclidean distances and the positive and negative masks, [B, B] each. Positives exclude the diagonal."""
    with torch.autocast(features.device.type, enabled=False):
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        features = features - features.mean(0).detach()  # Centring reduces cancellation in the subtraction below.
        squared_norms = features.square().sum(1)
        distances = (squared_norms[:, None] + squared_norms - 2 * features @ features.T).clamp(min=1e-12).sqrt()
    is_same_identity = labels[:, None] == labels
    is_diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return distances, is_same_identity & ~is_diagonal, ~is_same_identity


def average_over_anchors(losses: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Return the mean over the anchors that have both a positive and a negative."""
    is_valid = positive.any(1) & negative.any(1)
    return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)
