"""The paper's total loss, α·identity + β·centre + γ·metric, and an optional auxiliary loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mdfe.components.registry import CENTRE_LOSS
from mdfe.recipe import Recipe
from mdfe.training.seeding import seed_torch

Metadata = Mapping[str, Any]  # By "cameras" and "attributes". See `TrainingMetadata`.


class Objective(nn.Module):
    """Holds the state that only training needs: the classifier and the centres."""

    weights: Tensor

    def __init__(
        self, recipe: Recipe, identity_count: int, channels: int, class_counts: Metadata | None = None
    ) -> None:
        super().__init__()
        parts = recipe.selected_parts
        inputs = {"channels": channels, "identities": identity_count, **(class_counts or {})}
        self._call_inputs = {slot: part.call_inputs for slot, part in parts.items()}
        with seed_torch(recipe.seed, "metric"):
            self.metric = part.create_callable(recipe, inputs) if (part := parts.get("metric_loss")) else None
        with seed_torch(recipe.seed, "classifier"):
            self.classifier = self.build_identity_loss(recipe, channels, inputs) if recipe.alpha else None
        with seed_torch(recipe.seed, "centres"):
            self.centre = CENTRE_LOSS(recipe, identity_count, channels) if recipe.beta else None
        with seed_torch(recipe.seed, "auxiliary"):
            self.auxiliary = part.create_callable(recipe, inputs) if (part := parts.get("auxiliary_loss")) else None
        weights = {
            "ce": recipe.alpha,
            "centre": recipe.beta,
            "metric": recipe.gamma if "metric_loss" in parts else 0,
            "auxiliary": recipe.auxiliary_weight if "auxiliary_loss" in parts else 0,
        }
        self.names = [name for name, weight in weights.items() if weight]
        # A tensor, not Python numbers, so that other weights cause no recompilation.
        self.register_buffer("weights", torch.tensor([float(weights[name]) for name in self.names]), persistent=False)

    def build_identity_loss(self, recipe: Recipe, channels: int, inputs: Mapping[str, Any]) -> nn.Module:
        return recipe.selected_parts["identity_loss"].bind_options(recipe, inputs)(channels, inputs["identities"])

    def forward(
        self, pooled: Tensor, normalized: Tensor, labels: Tensor, metadata: Metadata | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the total loss, and the unweighted terms in the order of `names`."""
        metadata = metadata or {}
        terms = self.compute_terms(pooled, normalized, labels, metadata)
        if self.auxiliary is not None:
            terms.append(self.auxiliary(pooled, labels, **self.select_metadata_inputs("auxiliary_loss", metadata)))
        stacked_terms = torch.stack(terms)
        return (stacked_terms * self.weights).sum(), stacked_terms.detach()

    def compute_terms(self, pooled: Tensor, normalized: Tensor, labels: Tensor, metadata: Metadata) -> list[Tensor]:
        terms = []
        if self.classifier is not None:
            terms.append(self.classifier(normalized, labels, **self.select_metadata_inputs("identity_loss", metadata)))
        if self.centre is not None:
            terms.append(self.centre(pooled, labels))
        if self.metric is not None:
            terms.append(self.metric(pooled, labels, **self.select_metadata_inputs("metric_loss", metadata)))
        return terms

    def select_metadata_inputs(self, slot: str, metadata: Metadata) -> dict[str, Any]:
        """Return the entries of `metadata` that the loss in `slot` declares."""
        return {name: metadata[name] for name in self._call_inputs[slot]}
