"""Weighted regularisation triplet loss (Ye et al., TPAMI 2021): softplus(Σ wp·dp − Σ wn·dn) per anchor."""

import torch
from torch import Tensor
from torch.nn import functional

from mdfe.losses.pairs import average_over_anchors, compute_pair_distances


def wrt_loss(features: Tensor, labels: Tensor) -> Tensor:
    """wp is the softmax of dp over an anchor's positives, and wn that of −dn over its negatives."""
    distances, positive, negative = compute_pair_distances(features, labels)
    mask_value = torch.finfo(distances.dtype).min
    positive_distances = (distances.masked_fill(~positive, mask_value).softmax(1) * distances).sum(1)
    negative_distances = ((-distances).masked_fill(~negative, mask_value).softmax(1) * distances).sum(1)
    losses = functional.softplus(positive_distances - negative_distances, threshold=40)
    return average_over_anchors(losses, positive, negative)
