"""Batch-hard triplet loss (Hermans et al., 2017): max(0, farthest positive − nearest negative + margin)."""

import torch
from torch import Tensor
from torch.nn import functional

from mdfe.losses.pairs import average_over_anchors, compute_pair_distances


def triplet_loss(features: Tensor, labels: Tensor, *, margin: float) -> Tensor:
    gaps, positive, negative = _compute_hardest_gaps(features, labels)
    return average_over_anchors((gaps + margin).relu(), positive, negative)


def soft_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """The same paper's soft margin: ln(1 + exp(farthest positive − nearest negative))."""
    gaps, positive, negative = _compute_hardest_gaps(features, labels)
    return average_over_anchors(functional.softplus(gaps, threshold=40), positive, negative)


def _compute_hardest_gaps(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    distances, positive, negative = compute_pair_distances(features, labels)
    farthest = distances.masked_fill(~positive, 0).amax(1)
    nearest = distances.masked_fill(~negative, torch.inf).amin(1)
    return farthest - nearest, positive, negative
