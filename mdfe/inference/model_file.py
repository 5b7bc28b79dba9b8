"""A trained model as one safetensors file, with its recipe, probe vectors and hashes of its training images."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mdfe.components.plugins import PartsFile, PartsRecord
from mdfe.components.registry import TIMM_CORRECTIONS, TIMM_PREFIX
from mdfe.components.slots import NETWORK_SLOTS, is_option_key
from mdfe.datasets.decoding import FULL_RANGE, PixelRange
from mdfe.datasets.split_data import SplitData
from mdfe.datasets.training_hashes import TrainingImageHashes
from mdfe.device.detection import apply_process_performance_settings, detect_hardware
from mdfe.device.float32 import force_ieee_float32
from mdfe.errors import InputError, prefix_errors
from mdfe.fingerprint.digests import hash_values
from mdfe.inference.embedder import Embedder, generate_probe_images
from mdfe.io.atomic_write import write_atomically
from mdfe.io.tensor_file import deserialize_tensors, require_matching_tensors, serialize_tensors
from mdfe.models.network import Network, load_parts_file
from mdfe.recipe import RECIPE_FIELDS, Recipe, validate_recipe_value
from mdfe.training.seeding import seed_torch

UPGRADE_HINT = "it needs a newer version; upgrade mdfe-search"
PROBE_IMAGE_COUNT = 2
# Relative L2 error for each output of `Network.forward`. Rounding differs between processors by about 1e-6, which the
# last batch norm amplifies where its variance is small.
PROBE_TOLERANCES = {"pooled": 1e-4, "normalised": 1e-2}

# A network's outputs for fixed images, as little-endian float32 in base64, by the names in `PROBE_TOLERANCES`.
# Recomputing them detects a change in the code that the weights depend on.
ProbeVectors = dict[str, str]


@dataclass(frozen=True)
class ModelFile:
    tensors: dict[str, Tensor]
    recipe: Recipe
    dataset: str  # The name of the training dataset.
    training_images: TrainingImageHashes
    probe_vectors: ProbeVectors | None  # None in models of version 0.2.0 and earlier.
    ancestors_checked: bool  # False in those versions, which record any third-party weights as an ImageNet backbone.
    pixel_range: PixelRange | None  # Of the 16-bit training images. None without any, and in those versions.

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that determines the model's vectors, and of nothing else."""
        weights_hash = hashlib.sha256()
        for name in sorted(self.tensors):
            weights_hash.update(self.tensors[name].numpy().data)
        recipe = self.recipe
        options = recipe.get_architecture_values() | {"image_size": recipe.image_size, "flip": recipe.flip_test}
        options |= {"keep_aspect": recipe.keep_aspect, "parts": recipe.parts_record and recipe.parts_record.hash}
        options["pixel_range"] = self.pixel_range != FULL_RANGE and self.pixel_range
        options.pop("timm_legacy", None)  # The fingerprints in embedding files of version 0.2.0 do not include it.
        return hash_values(weights_hash.hexdigest(), {key: value for key, value in options.items() if value})


class LoadedModel(Embedder):
    def __init__(self, file: ModelFile, device_name: str | None, precision: str | None) -> None:
        """If `device_name` or `precision` is None, the fastest on this machine is selected."""
        device = _resolve_device(device_name)
        hardware = detect_hardware(device.type)
        if precision in (None, "auto"):
            resolved_precision = "float32" if file.recipe.precision == "float32" else hardware.precision
            force_precision = False
        else:
            hardware.require_precision(resolved_precision := validate_recipe_value("precision", precision))
            force_precision = resolved_precision != "float32"
        apply_process_performance_settings(device.type)
        network = Network(file.recipe, file.tensors)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        super().__init__(network, file.recipe, resolved_precision, force_precision=force_precision)
        self.file = file
        self.pixel_range = file.pixel_range

    def embed_batches(self, batches: Iterable[Tensor], image_count: int) -> np.ndarray:
        with force_ieee_float32(self.device.type) if self.precision == "float32" else nullcontext():
            return super().embed_batches(batches, image_count)


def load_model(
    path: Path,
    device: str | None = None,
    precision: str | None = None,
    parts_path: Path | None = None,
    pixel_range: Sequence[int] | None = None,
) -> LoadedModel:
    file = read_model(path, PartsFile.read(parts_path) if parts_path else None)
    if pixel_range is not None:
        with prefix_errors("pixel_range: "):
            file = replace(file, pixel_range=PixelRange.parse(pixel_range))
    return LoadedModel(file, device, precision)


def _resolve_device(name: str | None) -> torch.device:
    device_type, separator, index = str(name or detect_hardware().device).partition(":")
    if device_type not in ("cpu", "cuda") or (separator and not index.isdecimal()):
        raise InputError(f"device: '{name}' is not known; choose from cpu, cuda and cuda:N")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: there is no {name}; PyTorch finds {torch.cuda.device_count()} GPUs on this machine")
    return torch.device(device_type + separator + index)


def save_model(
    path: Path, network: Network, recipe: Recipe, data: SplitData, inherited: TrainingImageHashes | None = None
) -> None:
    state = network.state_dict()
    write_model(path, state, recipe, data.dataset.name, data.train.hashes, inherited, None, data.train.pixel_range)


def write_model(
    path: Path,
    tensors: Mapping[str, Tensor],
    recipe: Recipe,
    dataset: str,
    image_hashes: Sequence[str] | None,
    inherited: TrainingImageHashes | None = None,
    probe_vectors: ProbeVectors | None = None,
    pixel_range: Sequence[int] | None = None,
) -> None:
    """Write `tensors`, the state dict of a `Network` that was trained on the images with `image_hashes`.

    `inherited` lists the training images of the file `recipe.pretrained` at the start of this training. Both are None
    if unknown. `probe_vectors` defaults to those of the installed code, provided that `recipe` can be built.
    """
    training_images = TrainingImageHashes.from_training(dataset, image_hashes)
    if isinstance(recipe.pretrained, str):
        training_images |= (inherited or TrainingImageHashes(unknown=True)).apply_pretrained_on(recipe.pretrained_on)
    elif recipe.has_plugin_weights:
        training_images |= TrainingImageHashes(unknown=True).apply_pretrained_on(recipe.pretrained_on)
    if probe_vectors is None and _can_build_network(recipe):
        probe_vectors = compute_probe_vectors(recipe, tensors)
    metadata = {
        "kind": "model",
        "recipe": recipe.to_dict(),
        "dataset": dataset,
        "seen": training_images.to_json(),
        "probe_vectors": probe_vectors,
        "pixel_range": pixel_range,
    }
    write_atomically(path, serialize_tensors(tensors, metadata))


def _can_build_network(recipe: Recipe) -> bool:
    """False if a layer comes from a parts file of which only the record is available, not the source."""
    components = (component for slot, component in recipe.selected_parts.items() if slot in NETWORK_SLOTS)
    return not any(isinstance(component.parts_file, PartsRecord) for component in components)


def read_model(path: Path, parts: PartsFile | None = None) -> ModelFile:
    """Read and validate a model file, or the one in the directory `path`. The only user code that runs is `parts`."""
    file = read_model_unchecked(path)
    with prefix_errors(f"{path}: "):
        recipe = file.recipe.bind_parts_file(parts)
        load_parts_file(recipe)
        # User modules and traced backbones compute during construction, which meta tensors do not support.
        with torch.device("cpu" if recipe.parts_file or recipe.backbone_entry.is_traced else "meta"):
            expected = Network(recipe).state_dict()
        require_matching_tensors(file.tensors, expected, "its tensors do not match its recipe")
        tensors = {name: file.tensors[name].to(tensor.dtype) for name, tensor in expected.items()}
        if file.probe_vectors:
            verify_probe_vectors(recipe, tensors, file.probe_vectors)
    return replace(file, tensors=tensors, recipe=recipe)


def read_model_unchecked(path: Path) -> ModelFile:
    """Read a model file's tensors and metadata without building its network."""
    path = path / "model.safetensors" if path.is_dir() else path
    with prefix_errors(f"{path}: "):
        if not path.is_file():
            raise InputError("there is no such model file")
        tensors, metadata = deserialize_tensors(path.read_bytes())
        if metadata.get("kind") != "model":
            raise InputError("this is a training checkpoint; use the model.safetensors that mdfe.train writes")
        recipe = parse_stored_recipe(metadata["recipe"])
    training_images = TrainingImageHashes.from_json(metadata["seen"]) if "seen" in metadata else TrainingImageHashes()
    if not len(training_images.hashes):  # Version 0.1.0 stored no image hashes.
        training_images |= TrainingImageHashes(unlisted_datasets=(metadata["dataset"],))
    return ModelFile(
        tensors=tensors,
        recipe=recipe,
        dataset=metadata["dataset"],
        training_images=training_images,
        probe_vectors=metadata.get("probe_vectors"),
        ancestors_checked="unknown" in metadata.get("seen", ()),
        pixel_range=PixelRange(*metadata["pixel_range"]) if metadata.get("pixel_range") else None,
    )


def parse_stored_recipe(values: Mapping[str, Any]) -> Recipe:
    """Keys of a later version are ignored if they are off: False, 0 or None."""
    known_values = {
        key: value for key, value in values.items() if key in (*RECIPE_FIELDS, "parts") or is_option_key(key)
    }
    if unknown_keys := sorted(key for key, value in values.items() if value and key not in known_values):
        raise InputError(f"its recipe uses {', '.join(unknown_keys)}, so {UPGRADE_HINT}")
    try:
        recipe = Recipe(**known_values)
    except (ValueError, TypeError) as error:
        raise InputError(f"its recipe cannot be read ({error}); perhaps {UPGRADE_HINT}") from None
    if "timm_legacy" not in values and recipe.backbone.startswith(TIMM_PREFIX) and TIMM_CORRECTIONS(recipe):
        return replace(recipe, timm_legacy=True)  # Trained by version 0.2.0.
    return recipe


def compute_probe_vectors(recipe: Recipe, tensors: Mapping[str, Tensor]) -> ProbeVectors:
    """Run the network with the state dict `tensors` in float32 on the CPU, regardless of their device."""
    cpu_tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    pixels = torch.from_numpy(generate_probe_images(PROBE_IMAGE_COUNT, recipe.input_size))
    network = Network(recipe, cpu_tensors).eval()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), force_ieee_float32("cpu"), seed_torch(0, "probe"):
        outputs = network(pixels)
    return {
        name: base64.b64encode(output.numpy().astype("<f4").tobytes()).decode()
        for name, output in zip(PROBE_TOLERANCES, outputs, strict=True)
    }


def verify_probe_vectors(recipe: Recipe, tensors: Mapping[str, Tensor], expected: ProbeVectors) -> None:
    """Raise `InputError` unless the installed code reproduces `expected`."""
    actual = compute_probe_vectors(recipe, tensors)
    for name, tolerance in PROBE_TOLERANCES.items():
        if not (error := _compute_relative_error(actual[name], expected[name])) <= tolerance:
            raise InputError(
                f"the installed code does not reproduce its probe vectors (relative error {error:.2g}, tolerance "
                f"{tolerance:g}): a layer of this package, of a library or of the parts file has changed since it was "
                "trained, or its tensors were edited. Restore that version, or train the model again"
            )


def _compute_relative_error(actual_base64: str, expected_base64: str) -> float:
    actual, expected = (
        np.nan_to_num(np.frombuffer(base64.b64decode(text), "<f4")).astype(np.float64)
        for text in (actual_base64, expected_base64)
    )
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30))
