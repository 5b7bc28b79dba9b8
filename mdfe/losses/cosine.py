"""Identity losses on the cosines between a feature and each identity's weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class CosineLoss(nn.Module):
    def __init__(self, channels: int, identities: int, label_smoothing: float, scale: float, margin: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(identities, channels))
        self.label_smoothing, self.scale, self.margin = label_smoothing, scale, margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        # Dividing the products avoids a normalised copy of the weight matrix, which is far larger.
        weight_norms = torch.linalg.vector_norm(self.weight, dim=1).clamp(min=1e-12)
        cosines = functional.linear(functional.normalize(features), self.weight) / weight_norms  # [B, identities]
        targets = labels[:, None]
        logits = self.compute_nontarget_logits(cosines)
        logits = logits.scatter(1, targets, self.compute_target_logits(cosines.gather(1, targets)))
        return functional.cross_entropy(self.scale * logits, labels, label_smoothing=self.label_smoothing)

    def compute_target_logits(self, cosines: Tensor) -> Tensor:
        return cosines

    def compute_nontarget_logits(self, cosines: Tensor) -> Tensor:
        return cosines


class CircleSoftmax(CosineLoss):
    """Sun et al., CVPR 2020, equations 5 and 6: each cosine is weighted by how far it is from its optimum."""

    def __init__(
        self, channels: int, identities: int, *, label_smoothing: float, scale: float = 64, margin: float = 0.35
    ) -> None:
        super().__init__(channels, identities, label_smoothing, scale, margin)

    def compute_target_logits(self, cosines: Tensor) -> Tensor:
        return (1 + self.margin - cosines.detach()).relu() * (cosines - (1 - self.margin))

    def compute_nontarget_logits(self, cosines: Tensor) -> Tensor:
        return (cosines.detach() + self.margin).relu() * (cosines - self.margin)


class ArcFace(CosineLoss):
    """Deng et al., CVPR 2019, equation 3: the target identity's cos θ becomes cos(θ + margin)."""

    def __init__(
        self, channels: int, identities: int, *, label_smoothing: float, scale: float = 64, margin: float = 0.5
    ) -> None:
        super().__init__(channels, identities, label_smoothing, scale, margin)

    def compute_target_logits(self, cosines: Tensor) -> Tensor:
        sines = (1 - cosines.square()).clamp(min=1e-7).sqrt()
        shifted_cosines = cosines * math.cos(self.margin) - sines * math.sin(self.margin)
        # Past π the cosine is not monotonic, so subtract a constant instead.
        return torch.where(
            cosines > -math.cos(self.margin), shifted_cosines, cosines - self.margin * math.sin(self.margin)
        )
