"""`Recipe`: the validated configuration of one training."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mdfe.components.plugins import PartsFile, PartsRecord
from mdfe.components.registry import BACKBONES, BackboneEntry, ComponentSpec, create_traced_backbone_entry
from mdfe.components.slots import NETWORK_SLOTS, PartsSource, list_metadata_inputs
from mdfe.datasets.geometry import ImageSize
from mdfe.fingerprint.parts_hash import create_parts_record, get_plugin_network_parts
from mdfe.recipe.components import get_option_values, list_components, resolve_recorded_parts, select_parts
from mdfe.recipe.constraints import get_stage_channels, validate_attention_positions, validate_constraints
from mdfe.recipe.fields import (
    IMPLICIT_DEFAULTS,
    PART_KEYS,
    RECIPE_DEFAULTS,
    RECIPE_FIELDS,
    RecipeFields,
    validate_recipe_value,
)

__all__ = [
    "IMPLICIT_DEFAULTS",
    "RECIPE_DEFAULTS",
    "RECIPE_FIELDS",
    "Recipe",
    "get_stage_channels",
    "validate_recipe_value",
]


@dataclass(frozen=True, init=False)
class Recipe(RecipeFields):
    options: tuple[tuple[str, Any], ...] = ()  # The `SLOT.OPTION` values that were passed.
    parts_file: PartsSource = None
    selected_parts: dict[str, ComponentSpec] = field(init=False, repr=False, compare=False)  # By slot.
    backbone_entry: BackboneEntry = field(init=False, repr=False, compare=False)

    def __init__(self, **values: Any) -> None:
        """Validate `values`, which have the form that `to_dict` returns.

        `parts` is a `PartsFile`, or the record of one. With a record, the recipe can be compared but not built.
        """
        inherited_parts = values.pop("parts_file", None)  # Passed by `dataclasses.replace`, as `options` is.
        parts = values.pop("parts", None) or inherited_parts
        if parts is not None and not isinstance(parts, PartsFile | PartsRecord):
            parts = PartsRecord.from_dict(parts)
        values = dict(values.pop("options", ())) | values
        values = {key: validate_recipe_value(key, value, parts) for key, value in values.items()}
        options = {key: values.pop(key) for key in sorted(values) if key not in RECIPE_FIELDS}
        vars(self).update(RECIPE_DEFAULTS | values, options=tuple(options.items()), parts_file=parts)

        selected_parts = select_parts(self)
        entry = BACKBONES.get(self.backbone) or create_traced_backbone_entry(self.backbone, selected_parts["backbone"])
        vars(self).update(selected_parts=selected_parts, backbone_entry=entry)
        validate_constraints(self)

    @property
    def input_size(self) -> ImageSize:
        size = self.image_size
        height, width = (size, size) if isinstance(size, int) else size
        return ImageSize(height, width, self.keep_aspect)

    @property
    def decay_epochs(self) -> tuple[int, ...]:
        """The milestones before the last epoch at which the learning rate decays."""
        if self.schedule != "step" or self.lr_decay == 1:
            return ()
        return tuple(epoch for epoch in self.milestones if epoch < self.epochs)

    @property
    def has_parameter_groups(self) -> bool:
        return self.backbone_lr_scale != 1 or self.layer_decay != 1

    @property
    def has_plugin_sampler(self) -> bool:
        return self.selected_parts["batch_sampler"].parts_file is not None

    @property
    def metadata_inputs(self) -> tuple[str, ...]:
        """Those of "cameras" and "attributes" that a loss or the batch sampler declares."""
        return list_metadata_inputs(self.selected_parts.values())

    @property
    def has_plugin_weights(self) -> bool:
        """Whether the backbone is a plugin that loads pretrained weights when it is built."""
        return self.pretrained is True and self.selected_parts["backbone"].parts_file is not None

    @property
    def needs_weights_file(self) -> bool:
        return bool(self.pretrained) and not self.has_plugin_weights

    @property
    def attention_part(self) -> ComponentSpec | None:
        return self.selected_parts.get("attention")

    @property
    def metric_part(self) -> ComponentSpec | None:
        return self.selected_parts.get("metric_loss")

    @property
    def parts_record(self) -> PartsRecord | None:
        return create_parts_record(self.parts_file, self.selected_parts) if self.parts_file else None

    def get_components(self) -> dict[str, ComponentSpec]:
        return list_components(self)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values that rebuild the recipe, with every option of its parts."""
        values = self._get_field_values() | dict(self.options) | get_option_values(self.selected_parts)
        return values | ({"parts": record.to_dict()} if (record := self.parts_record) else {})

    def get_effective_values(self) -> dict[str, Any]:
        """Return the values that have an effect. Two recipes train identically if these are equal."""
        values = self._get_field_values() | get_option_values(self.selected_parts) | {"milestones": self.decay_epochs}
        unused_keys = set(PART_KEYS).difference(*(part.recipe_keys for part in self.get_components().values()))
        unused_keys.add("pretrained_on")
        if not self.attention_part:
            values["attention"] = "none"
            unused_keys.add("placement")
        if not self.metric_part:
            values["metric_loss"] = "none"
            unused_keys.add("gamma")
        if "auxiliary_loss" not in self.selected_parts:
            values["auxiliary_loss"] = "none"
            unused_keys.add("auxiliary_weight")
        if not self.alpha:
            unused_keys.add("identity_loss")
        if not self.warmup_epochs:
            unused_keys.add("warmup_per_step")
        if not self.decay_epochs:
            unused_keys |= {"milestones", "lr_decay"}
        return {key: value for key, value in values.items() if key not in unused_keys}

    def get_architecture_values(self) -> dict[str, Any]:
        """Return the effective values that determine the network's layers."""
        keys = {*NETWORK_SLOTS, "placement", "branches", "embedding_dim", *["image_size"] * (self.branches == 4)}
        keys.update(*(part.recipe_keys for slot, part in self.selected_parts.items() if slot in NETWORK_SLOTS))
        keys.discard("drop_path")  # It has no tensors, and no effect in eval mode.
        return {key: value for key, value in self.get_effective_values().items() if key.partition(".")[0] in keys}

    def bind_parts_file(self, parts_file: PartsFile | None) -> "Recipe":
        """Return a recorded recipe whose network can be built. `parts_file` must define the recorded network."""
        record = self.parts_record
        if not record or not get_plugin_network_parts(self.selected_parts):
            return self
        if parts_file is None:
            record.load_module()  # Raises the error that asks for the file.
        recipe = copy.copy(self)
        resolved_parts = resolve_recorded_parts(self.selected_parts, record, parts_file)
        vars(recipe).update(selected_parts=self.selected_parts | resolved_parts)
        return recipe

    def validate_placement(self, channels_by_position: Mapping[str, int]) -> None:
        """Validate `placement` for a traced backbone, whose positions are known only after it is built."""
        validate_attention_positions(self, channels_by_position)

    def _get_field_values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in RECIPE_FIELDS}
