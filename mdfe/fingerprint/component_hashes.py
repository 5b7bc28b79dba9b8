"""Hashes of the code that a training or an evaluation runs: one for the trainer, and one per component in use."""

import functools
from dataclasses import dataclass

from mdfe.components.registry import REGISTRY_TABLES, TIMM_PREFIX, BackboneEntry, ComponentSpec
from mdfe.errors import InputError, prefix_errors
from mdfe.fingerprint.code_hash import ReachabilitySpec, hash_reachable_definitions
from mdfe.fingerprint.digests import hash_values
from mdfe.fingerprint.parts_hash import hash_part_definitions
from mdfe.fingerprint.releases import get_canonical_definitions, get_canonical_hash
from mdfe.recipe import RECIPE_FIELDS, Recipe

TRAINER = "trainer"
REGISTRY_ENTRY_LABEL = "the catalogue's"  # Part of stored hashes, so its spelling is fixed.
_TRAINING = "mdfe.training.session:TrainingSession"
_INITIAL_WEIGHTS = "mdfe.training.pretrained:load_initial_tensors"
_CPU_CONVOLUTIONS = "mdfe.device.cpu_convolution:use_cpu_convolutions"
_PADDING = "mdfe.datasets.decoding:_resize_with_padding"
_WITHOUT_TF32 = "mdfe.device.float32:disable_tf32"
_RERANKING = "mdfe.inference.reranking:score_reranked_features"
_RATES = ("mdfe.training.lr_schedule:compute_learning_rates", "mdfe.training.lr_schedule:compute_warmup_rate_increases")
_PROBE_CHECK = "mdfe.inference.model_file:verify_probe_vectors"  # It only validates, and changes no weight.
_INJECTED_CLASSES = ("mdfe.recipe:Recipe", "mdfe.datasets.split_data:SplitData", "mdfe.datasets.split_data:ImageSet")
_PARTS = ("mdfe.components.registry:ComponentSpec", "mdfe.components.plugins:PartsFile")
_REGISTRY_TABLES = tuple(f"mdfe.components.registry:{name}" for name in REGISTRY_TABLES)
# Their results are in the key of a training that uses them: see `SplitData.hash_train_metadata`.
_METADATA_READERS = ("mdfe.datasets.annotations:encode_cameras", "mdfe.datasets.annotations:read_training_attributes")
# Locks, file writing, threads, resource limits and memory placement, which affect no weight and no score.
INFRASTRUCTURE = (
    "mdfe.io.record_file:fill_record_file",
    "mdfe.datasets.integrity:map_files",
    "mdfe.device.resources:map_in_threads",
    "mdfe.device.resources:count_usable_cores",
    "mdfe.training.loader:get_available_image_bytes",
    "mdfe.training.loader:RETAINED_FRACTION",
)

# The roots are what a worker calls. The schedule is excluded because each epoch's rate is in that epoch's key.
_TRAINER = ReachabilitySpec(
    roots=(
        "mdfe.training.loader:DeviceData",
        *(f"{_TRAINING}.{name}" for name in ("train_epoch", "serialize_checkpoint")),
    ),
    injected_classes=(*_INJECTED_CLASSES, *_PARTS, "mdfe.device.hardware:Hardware"),
    excluded=(
        *_REGISTRY_TABLES,
        *INFRASTRUCTURE,
        *_METADATA_READERS,
        _INITIAL_WEIGHTS,
        _CPU_CONVOLUTIONS,
        _PADDING,
        _WITHOUT_TF32,
        *_RATES,
    ),
)
_OPTIONAL_COMPONENTS = {
    "padding to size": ReachabilitySpec((_PADDING,)),
    "initial weights": ReachabilitySpec(
        (_INITIAL_WEIGHTS,),
        ("mdfe.training.checkpoint:WeightsFile", "mdfe.recipe:Recipe", *_PARTS),
        (*_REGISTRY_TABLES, _PROBE_CHECK),
    ),
    "CPU convolutions": ReachabilitySpec((_CPU_CONVOLUTIONS,)),
    "float32 on a GPU": ReachabilitySpec((_WITHOUT_TF32,)),
}
_SCORER = ReachabilitySpec(
    roots=(f"{_TRAINING}.evaluate_model",),
    injected_classes=(
        *_INJECTED_CLASSES,
        _TRAINING,
        "mdfe.training.loader:BatchLoader",
        "mdfe.datasets.dataset:RetrievalTask",
    ),
    excluded=(*_REGISTRY_TABLES, *INFRASTRUCTURE, _RERANKING, _PADDING),
)


@dataclass(frozen=True)
class ComponentHash:
    hash: str
    definitions: dict[str, str]

    @classmethod
    def from_definitions(cls, definitions: dict[str, str]) -> "ComponentHash":
        return cls(get_canonical_hash(hash_values(definitions)), definitions)


def hash_training_code(recipe: Recipe, device: str, precision: str) -> dict[str, ComponentHash]:
    optional = {
        "padding to size": recipe.keep_aspect,
        "initial weights": recipe.needs_weights_file,
        "CPU convolutions": device == "cpu",
        "float32 on a GPU": (device, precision) == ("cuda", "float32"),
    }
    optional_names = tuple(name for name, is_used in optional.items() if is_used)
    return _hash_components(recipe.backbone_entry, tuple(recipe.get_components().items()), optional_names)


@functools.cache
def _hash_components(
    entry: BackboneEntry, parts: tuple[tuple[str, ComponentSpec], ...], optional: tuple[str, ...]
) -> dict[str, ComponentHash]:
    components = {TRAINER: ComponentHash.from_definitions(hash_reachable_definitions(_TRAINER))}
    for name, part in parts:
        backbone_metadata = (entry.mean, entry.std, entry.classifier) if name.startswith("backbone ") else ()
        definitions, entry_hash = (
            _hash_validated_part(part),
            hash_values(part.name, part.recipe_keys, backbone_metadata)[:16],
        )
        # The hash of a timm backbone covers the model's name, so releases.json cannot list the hash itself.
        if name.startswith(f"backbone {TIMM_PREFIX}"):
            canonical = dict(get_canonical_definitions(definitions | {REGISTRY_ENTRY_LABEL: entry_hash}))
            canonical[f"{REGISTRY_ENTRY_LABEL} {name}"] = canonical.pop(REGISTRY_ENTRY_LABEL)
            components[name] = ComponentHash(hash_values(canonical), definitions | {REGISTRY_ENTRY_LABEL: entry_hash})
        else:
            components[name] = ComponentHash.from_definitions(
                definitions | {f"{REGISTRY_ENTRY_LABEL} {name}": entry_hash}
            )
    return components | {
        name: ComponentHash.from_definitions(hash_reachable_definitions(_OPTIONAL_COMPONENTS[name]))
        for name in optional
    }


def _hash_validated_part(part: ComponentSpec) -> dict[str, str]:
    with prefix_errors(f"mdfe/components/registry.py: {part.name}: "):
        if unknown_keys := [key for key in part.recipe_keys if key not in (*RECIPE_FIELDS, "input_size")]:
            raise InputError(f"'{unknown_keys[0]}' is not a recipe key; add it to RecipeFields and PART_KEYS")
        return hash_part_definitions(part)


@functools.cache
def hash_scoring_code(rerank: bool) -> str:
    return get_canonical_hash(hash_scoring_source(rerank))


def hash_scoring_source(rerank: bool) -> str:
    reranking = hash_reachable_definitions(ReachabilitySpec((_RERANKING,), excluded=INFRASTRUCTURE)) if rerank else {}
    return hash_values(hash_reachable_definitions(_SCORER), reranking)
