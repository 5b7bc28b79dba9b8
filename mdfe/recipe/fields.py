"""The recipe keys: their types, defaults and ranges, and the validation of a single value."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from mdfe.components.coercion import coerce_value, require_range
from mdfe.components.slots import SLOTS, PartsSource, is_option_key, normalize_component_name, validate_option
from mdfe.errors import InputError, format_suggestion

MAX_EPOCHS = 10_000
MAX_ASPECT_RATIO = 8
MAX_EMA_DECAY = 0.99999  # Above this, most of each update is lost to float32 rounding.
# Keys that have an effect only through the components whose registry entries list them.
PART_KEYS = ("width", "last_stride", "r", "nla_softmax", "margin", "label_smoothing", "timm_legacy")
# Omitted from fingerprints, so that results from before these keys existed keep their fingerprints.
IMPLICIT_DEFAULTS = {
    "identity_loss": "softmax",
    "augmentation": "none",
    "auxiliary_loss": "none",
    "batch_sampler": "pk",
    "optimizer.momentum": 0.9,
    "backbone_lr_scale": 1.0,
    "layer_decay": 1.0,
}


def _declare_numeric_field(default: float, low: float, high: float = math.inf, *, exclude_low: bool = False) -> Any:
    return field(default=default, metadata={"range": (low, high, exclude_low)})


def _declare_choice_field(default: Any, choices: Iterable[Any]) -> Any:
    return field(default=default, metadata={"choices": choices})


@dataclass(frozen=True, init=False)
class RecipeFields:
    """Every field is searchable, logged and exported. The defaults are the paper's.

    A new field must be off at False, 0 or None, or have its default in `IMPLICIT_DEFAULTS`.
    """

    backbone: str = "resnet50"
    pretrained: bool | str = True
    pretrained_on: str = ""  # The training datasets of a third-party `pretrained` file. Only the leak check reads it.
    width: float = _declare_numeric_field(1.0, 1 / 16, 4)
    last_stride: int = _declare_numeric_field(1, 1, 2)
    timm_legacy: bool = False
    attention: str = "nla"
    placement: tuple[str, ...] = ("conv3_4", "conv4_5", "conv4_6")
    r: int = _declare_numeric_field(8, 1)
    nla_softmax: bool = False
    pooling: str = "avg"
    branches: int = _declare_choice_field(0, [0, 2, 4])
    embedding_dim: int = _declare_numeric_field(0, 0, 65_536)
    drop_path: float = _declare_numeric_field(0.0, 0, 0.9)

    alpha: float = _declare_numeric_field(1.0, 0)
    beta: float = _declare_numeric_field(0.0005, 0)
    gamma: float = _declare_numeric_field(1.0, 0)
    identity_loss: str = "softmax"
    metric_loss: str = "wrt"
    margin: float = _declare_numeric_field(0.3, 0)
    label_smoothing: float = _declare_numeric_field(0.1, 0, 1)
    auxiliary_loss: str = "none"
    auxiliary_weight: float = _declare_numeric_field(1.0, 0)

    optimizer: str = "adam"
    lr: float = _declare_numeric_field(3.5e-4, 0, exclude_low=True)
    backbone_lr_scale: float = _declare_numeric_field(1.0, 0, exclude_low=True)
    layer_decay: float = _declare_numeric_field(1.0, 0, 1, exclude_low=True)
    weight_decay: float = _declare_numeric_field(5e-4, 0)
    grad_clip: float = _declare_numeric_field(0.0, 0)
    ema_decay: float = _declare_numeric_field(0.0, 0, MAX_EMA_DECAY)
    warmup_epochs: int = _declare_numeric_field(10, 0, MAX_EPOCHS)
    warmup_per_step: bool = False
    frozen_epochs: int = _declare_numeric_field(0, 0, MAX_EPOCHS)
    schedule: str = _declare_choice_field("step", ["step", "cosine"])
    milestones: tuple[int, ...] = (10, 50)
    lr_decay: float = _declare_numeric_field(0.1, 0, 1, exclude_low=True)
    epochs: int = _declare_numeric_field(90, 0, MAX_EPOCHS)
    steps_per_epoch: int = _declare_numeric_field(0, 0, 100_000)

    image_size: int | tuple[int, int] = _declare_numeric_field(256, 16, 2048)
    keep_aspect: bool = False
    batch_size: int = _declare_numeric_field(32, 2, 16_384)
    instances: int = _declare_numeric_field(4, 1)
    batch_sampler: str = "pk"
    padding: int = _declare_numeric_field(10, 0)
    erasing: float = _declare_numeric_field(0.5, 0, 1)
    augmentation: str = "none"
    flip_test: bool = False
    rerank: bool = False

    precision: str = _declare_choice_field("auto", ["auto", "bfloat16", "float16", "float32"])
    seed: int = _declare_numeric_field(0, 0, 2**31 - 1)


RECIPE_FIELDS = {recipe_field.name: recipe_field for recipe_field in fields(RecipeFields)}
RECIPE_DEFAULTS = {key: recipe_field.default for key, recipe_field in RECIPE_FIELDS.items()}


def validate_recipe_value(key: str, value: Any, parts: PartsSource = None) -> Any:
    """Return `value` in the type and normal form of `key`. Raise `InputError` if no recipe could have it."""
    if is_option_key(key):
        return validate_option(key, value, parts)
    if key not in RECIPE_FIELDS:
        raise InputError(f"{key}: unknown key; {format_suggestion(key, RECIPE_FIELDS)}")
    if key == "image_size":
        return _parse_image_size(value)
    if key == "pretrained_on" and isinstance(value, list | tuple):
        return ", ".join(coerce_value(key, str, name) for name in value)
    value_type = (str if isinstance(value, str) else bool) if key == "pretrained" else RECIPE_FIELDS[key].type
    value, rules = coerce_value(key, value_type, value), RECIPE_FIELDS[key].metadata
    if key in SLOTS:
        return normalize_component_name(key, value, parts)
    if "choices" in rules:
        value = value.strip().lower() if value_type is str else value
        if value not in rules["choices"]:
            suggestion = format_suggestion(str(value), map(str, rules["choices"]))
            raise InputError(f"{key}: '{value}' is not known; {suggestion}")
    if "range" in rules:
        require_range(key, value, *rules["range"])
    if key == "milestones" and any(earlier >= later for earlier, later in itertools.pairwise((0, *value))):
        raise InputError(f"milestones: {list(value)} must be positive and increasing")
    if key == "placement":
        value = tuple(sorted(position.strip().lower() for position in value))
        if len(set(value)) < len(value):
            raise InputError(f"placement: {list(value)} names a position twice")
    return value


def _parse_image_size(value: Any) -> int | tuple[int, int]:
    """Return one number for a square, else (height, width)."""
    if isinstance(value, str) and re.fullmatch(r"\d+[\s,x×]+\d+", value):
        value = re.findall(r"\d+", value)
    raw_sides = value if isinstance(value, list | tuple) else (value, value)
    if len(raw_sides) != 2:
        raise InputError(f"image_size: {list(raw_sides)} is not a number or [HEIGHT, WIDTH]")
    height, width = sides = [coerce_value("image_size", int, side) for side in raw_sides]
    for side in sides:
        require_range("image_size", side, *RECIPE_FIELDS["image_size"].metadata["range"])
    if max(sides) > MAX_ASPECT_RATIO * min(sides):
        raise InputError(f"image_size: one side of {sides} is more than {MAX_ASPECT_RATIO} times the other")
    return height if height == width else (height, width)
