"""The keys of stored states and scores. The state after an epoch is a pure function of its key."""

import functools
import hashlib
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mdfe.components.registry import PLUGIN_WEIGHTS_NAME, TIMM_CORRECTIONS, TIMM_PREFIX, TIMM_WEIGHTS_NAME
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.component_hashes import hash_scoring_code, hash_training_code
from mdfe.fingerprint.digests import hash_bytes, hash_values
from mdfe.recipe import IMPLICIT_DEFAULTS, Recipe
from mdfe.training.lr_schedule import SCHEDULE_KEYS, compute_learning_rates, compute_warmup_rate_increases

if TYPE_CHECKING:
    from mdfe.datasets.split_data import SplitData

NO_WEIGHTS = "none"
SCORING_KEYS = ("flip_test", "rerank")
_SEPARATELY_HASHED_KEYS = {*SCHEDULE_KEYS, *SCORING_KEYS, "pretrained", "precision", "timm_legacy"}


@dataclass(frozen=True, kw_only=True)
class TrainingFingerprint:
    """Everything that determines a training's weights, except its schedule. The field names are stored."""

    recipe: str
    data: str
    weights: str
    device: str
    precision: str
    code: dict[str, str]  # A hash for each component.
    corrections: str = ""  # How a timm backbone differs from version 0.2.0's. In the key only if it does.

    @functools.cached_property
    def key(self) -> str:
        return hash_values({name: value for name, value in asdict(self).items() if value or name != "corrections"})

    def describe_changes_since(self, earlier: "TrainingFingerprint") -> list[str]:
        """Return the differences from `earlier`, other than in code, that prevent reusing its results."""
        changes = []
        if self.data != earlier.data:
            changes.append("the training images or labels differ (another dataset or split, or an edit)")
        if self.weights != earlier.weights:
            changes.append("the initial weights changed")
        if self.device != earlier.device:
            changes.append(f"the device changed from {earlier.device} to {self.device}")
        if self.precision != earlier.precision:
            changes.append(f"the precision changed from {earlier.precision} to {self.precision}")
        if self.corrections != earlier.corrections:
            changes.append(f"the timm backbone is built differently ({self.corrections or 'timm_legacy'})")
        return changes


def compute_fingerprint(
    recipe: Recipe, data: str, hardware: Hardware, weights: str | None = None
) -> TrainingFingerprint:
    """Pass `weights`, the identifier of the initial weights, where their file may not be accessible."""
    return TrainingFingerprint(
        recipe=compute_recipe_key(recipe),
        data=data,
        weights=weights or identify_initial_weights(recipe),
        device=hardware.device,
        precision=hardware.resolve_precision(recipe),
        code={
            name: component.hash
            for name, component in hash_training_code(
                recipe, hardware.device, hardware.resolve_precision(recipe)
            ).items()
        },
        corrections=TIMM_CORRECTIONS(recipe) if recipe.backbone.startswith(TIMM_PREFIX) else "",
    )


def compute_data_key(recipe: Recipe, data: "SplitData") -> str:
    """Return the hash of the training images and labels, and of the cameras and attributes that `recipe` uses."""
    metadata_hash = data.hash_train_metadata(recipe.metadata_inputs)
    return hash_values(data.train_key, metadata_hash) if metadata_hash else data.train_key


def compute_recipe_key(recipe: Recipe) -> str:
    # Values that are off are omitted, so that an option added to the recipe keeps every stored result.
    # A part's option is not off at 0, since its default may be anything.
    values = {key: value for key, value in recipe.get_effective_values().items() if value or "." in key}
    omitted_keys = _SEPARATELY_HASHED_KEYS.union(
        key for key, default in IMPLICIT_DEFAULTS.items() if values.get(key) == default
    )
    return hash_values({key: value for key, value in values.items() if key not in omitted_keys})


def identify_initial_weights(recipe: Recipe) -> str:
    if recipe.has_plugin_weights:
        return PLUGIN_WEIGHTS_NAME(recipe, recipe)
    if recipe.pretrained is True and recipe.backbone.startswith(TIMM_PREFIX):
        return TIMM_WEIGHTS_NAME(recipe)
    if isinstance(recipe.pretrained, bool):
        return recipe.backbone_entry.weights if recipe.pretrained else NO_WEIGHTS
    path = Path(recipe.pretrained)
    if not path.is_file():
        raise InputError(f"pretrained: there is no weights file {path}")
    return _hash_weights_file(path, path.stat().st_ctime_ns)


@functools.cache
def _hash_weights_file(path: Path, ctime_ns: int) -> str:
    return hash_bytes(path.read_bytes())


def compute_state_keys(fingerprint_key: str, recipe: Recipe) -> list[str]:
    """Return the key of the state after each epoch. Index 0 is the untrained state, with `fingerprint_key`."""
    state = bytes.fromhex(fingerprint_key)
    keys = [fingerprint_key]
    for rate, increase in zip(compute_learning_rates(recipe), compute_warmup_rate_increases(recipe), strict=True):
        schedule = struct.pack("<dd", rate, increase) if increase else struct.pack("<d", rate)
        state = hashlib.blake2s(state + schedule, digest_size=16).digest()
        keys.append(state.hex())
    return keys


def compute_scorer_key(recipe: Recipe, scored_images: str) -> str:
    """Return the hash of everything that determines a score, except the state that is scored."""
    return _hash_scorer_inputs(scored_images, recipe.flip_test, hash_scoring_code(recipe.rerank))


@functools.cache
def _hash_scorer_inputs(*values: object) -> str:
    return hash_values(values)[:16]
