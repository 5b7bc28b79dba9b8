"""Resolving the names in a recipe to the components that it builds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mdfe.components import registry
from mdfe.components.plugins import PartsFile, PartsRecord
from mdfe.components.registry import ComponentSpec
from mdfe.components.slots import SLOTS, normalize_component_name, resolve_component
from mdfe.errors import InputError, prefix_errors
from mdfe.fingerprint.parts_hash import get_plugin_network_parts, matches_parts_record

if TYPE_CHECKING:
    from mdfe.recipe import Recipe


def select_parts(recipe: "Recipe") -> dict[str, ComponentSpec]:
    """Return the component of each slot that has an effect."""
    is_disabled = {
        "attention": not recipe.placement,
        "identity_loss": not recipe.alpha,
        "metric_loss": not recipe.gamma,
        "auxiliary_loss": not recipe.auxiliary_weight,
    }
    enabled_slots = [slot for slot in SLOTS if not is_disabled.get(slot)]
    options = dict(recipe.options)
    parts = {slot: resolve_component(slot, getattr(recipe, slot), options, recipe.parts_file) for slot in enabled_slots}
    return {slot: part for slot, part in parts.items() if part}


def list_components(recipe: "Recipe") -> dict[str, ComponentSpec]:
    """Return every separately hashed component by its label. The labels are stored in fingerprints."""
    parts = recipe.selected_parts
    components: dict[str, ComponentSpec | None] = {
        f"backbone {recipe.backbone}": parts["backbone"],
        f"attention {recipe.attention}": parts.get("attention"),
        f"pooling {recipe.pooling}": parts["pooling"],
        f"metric loss {recipe.metric_loss}": parts.get("metric_loss"),
        "centre loss": registry.CENTRE_LOSS if recipe.beta else None,
        f"optimizer {recipe.optimizer}": parts["optimizer"],
        f"identity loss {recipe.identity_loss}": parts.get("identity_loss"),
        f"augmentation {recipe.augmentation}": parts.get("augmentation"),
        "finding a backbone's blocks": registry.OWN_BACKBONE if parts["backbone"].parts_file else None,
        "freezing": registry.FREEZING if recipe.frozen_epochs else None,
        "branches": registry.BRANCHES if recipe.branches else None,
        "drop path": registry.DROP_PATH if recipe.drop_path and not recipe.backbone_entry.is_traced else None,
        "projection": registry.PROJECTION if recipe.embedding_dim else None,
        "losses of branches": registry.BRANCH_LOSSES if recipe.branches else None,
        "parameter groups": registry.PARAMETER_GROUPS if recipe.has_parameter_groups else None,
        "gradient clipping": registry.GRADIENT_CLIPPING if recipe.grad_clip else None,
        "weight average": registry.WEIGHT_AVERAGE if recipe.ema_decay else None,
        f"auxiliary loss {recipe.auxiliary_loss}": parts.get("auxiliary_loss"),
        f"batch sampler {recipe.batch_sampler}": parts["batch_sampler"] if recipe.has_plugin_sampler else None,
        "batch sampler adapter": registry.SAMPLER_ADAPTER if recipe.has_plugin_sampler else None,
        "optimizer adapter": registry.OPTIMIZER_ADAPTER if parts["optimizer"].parts_file else None,
        "training metadata": registry.TRAINING_METADATA if recipe.metadata_inputs else None,
    }
    return {label: component for label, component in components.items() if component}


def get_option_values(parts: Mapping[str, ComponentSpec]) -> dict[str, Any]:
    """Return the value of every option of `parts`, by `SLOT.OPTION`."""
    return {f"{slot}.{option}": value for slot, part in parts.items() for option, value in part.options}


def resolve_recorded_parts(
    recorded_parts: Mapping[str, ComponentSpec], record: PartsRecord, parts_file: PartsFile
) -> dict[str, ComponentSpec]:
    """Return the user's network parts as `parts_file` defines them. Raise `InputError` if their code differs."""
    network_parts, options = get_plugin_network_parts(recorded_parts), get_option_values(recorded_parts)
    resolved_parts = {}
    with prefix_errors(f"{parts_file.path} is not the {record.name} that it was trained with: "):
        for slot, recorded_part in network_parts.items():
            name = normalize_component_name(slot, recorded_part.name, parts_file)
            if part := resolve_component(slot, name, options, parts_file):
                resolved_parts[slot] = part
        if not matches_parts_record(record, parts_file, resolved_parts):
            raise InputError(f"the code of {' or '.join(part.name for part in network_parts.values())} differs")
    return resolved_parts
