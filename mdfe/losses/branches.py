"""Loss branch split (Almeida et al., ITSC 2023): identity loss on odd branches, metric loss on even ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mdfe.losses.objective import Metadata, Objective
from mdfe.recipe import Recipe


class BranchObjective(Objective):
    """Each term is the mean over its branches. The centre and auxiliary losses use the concatenated features."""

    def build_identity_loss(self, recipe: Recipe, channels: int, inputs: Mapping[str, Any]) -> nn.Module:
        build_loss, branch_channels = super().build_identity_loss, channels // recipe.branches
        return nn.ModuleList(build_loss(recipe, branch_channels, inputs) for _ in range(recipe.branches // 2))

    def compute_terms(self, pooled: Tensor, normalized: Tensor, labels: Tensor, metadata: Metadata) -> list[Tensor]:
        assert isinstance(self.classifier, nn.ModuleList)
        assert self.metric is not None
        branch_count = 2 * len(self.classifier)
        identity_branches = zip(self.classifier, normalized.chunk(branch_count, 1)[::2], strict=True)
        inputs = self.select_metadata_inputs("identity_loss", metadata)
        identity = torch.stack([loss(features, labels, **inputs) for loss, features in identity_branches]).mean()
        metric_branches, inputs = (
            pooled.chunk(branch_count, 1)[1::2],
            self.select_metadata_inputs("metric_loss", metadata),
        )
        metric = torch.stack([self.metric(features, labels, **inputs) for features in metric_branches]).mean()
        return [identity, metric] if self.centre is None else [identity, self.centre(pooled, labels), metric]
