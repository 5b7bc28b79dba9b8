"""Extracting a backbone's state dict from a checkpoint that another tool wrote, without running code from it."""

import contextlib
import itertools
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mdfe.errors import InputError
from mdfe.io.tensor_file import is_safetensors, require_matching_tensors
from mdfe.models.backbone import inspect_backbone
from mdfe.recipe import Recipe
from mdfe.training.seeding import seed_torch

MAX_NESTING_DEPTH = 5
# ImageNet-1k, with a background class, and the subsets of ImageNet-21k that published classifiers have.
IMAGENET_CLASS_COUNTS = (1000, 1001, 10450, 11221, 11821, 19167, 21841, 21843)
# Wrapper keys of training scripts and DataParallel. Any other prefix names a submodule of a larger network.
WRAPPER_PREFIX = re.compile(r"((\w*state(_dict)?\w*|model|model_ema|ema|net|network|weights|module|_orig_mod)\.)*")
TRAINING_STATE_PATTERN = re.compile(r"(\w+\.)?\w*(optim|scheduler|scaler|rng|epoch|best_(acc|prec))[^.]*(\.|$)")
REID_SCORE_PATTERN = re.compile(r"(\w+_)?(rank.?1|map|cmc)", re.IGNORECASE)
# Scores and arguments in checkpoints are pickled as calls of these. NumPy 1 has `core` where NumPy 2 has `_core`.
IGNORED_GLOBALS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
)


class _UnpicklingStub:
    """Unpickled instead of each of `IGNORED_GLOBALS`, so that the file's arguments never reach the real callable."""

    def __init__(self, *arguments: object) -> None:
        """Discard the constructor arguments."""

    def __setstate__(self, state: object) -> None:
        """Discard the pickled state."""


@dataclass(frozen=True, kw_only=True)
class BackboneCheckpoint:
    """A backbone's weights in a file that another tool wrote."""

    tensors: dict[str, Tensor]
    prefix: str
    unused_groups: Mapping[str, int]  # Tensor counts of the modules outside the backbone, by module name.
    is_imagenet: bool  # The file has no evidence of training on anything but ImageNet.


def load_backbone_checkpoint(path: Path, recipe: Recipe) -> BackboneCheckpoint:
    """Return the tensors under the key prefix whose names and shapes exactly match the recipe's backbone."""
    stored, has_reid_scores = _read_tensors_and_detect_scores(path)
    with seed_torch(recipe.seed, "backbone"):
        spec = inspect_backbone(recipe)
    if spec.tokens:
        stored = _convert_transformer_checkpoint(stored, spec.module, path)
    expected, classifier_prefixes = spec.module.state_dict(), tuple(f"{name}." for name in spec.classifiers)
    # Older files lack the batch norms' step counters, which nothing reads.
    counters = {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")}
    submodules = {name.partition(".")[0] for name in expected}

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        unprefixed = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
        return counters | {
            name: tensor
            for name, tensor in unprefixed.items()
            if name.partition(".")[0] in submodules and not name.startswith(classifier_prefixes)
        }

    last_name = next(name for name in reversed(expected) if name not in counters)
    prefixes = [name.removesuffix(last_name) for name in stored if f".{name}".endswith(f".{last_name}")]
    shapes = {name: tensor.shape for name, tensor in expected.items()}
    candidates = {prefix: select_tensors(prefix) for prefix in prefixes}
    matching_prefixes = [
        prefix for prefix in prefixes if {name: x.shape for name, x in candidates[prefix].items()} == shapes
    ]
    copies = [candidates[prefix] for prefix in matching_prefixes]
    if not all(torch.equal(tensor, copies[0][name]) for copy in copies[1:] for name, tensor in copy.items()):
        raise InputError(
            f"pretrained: {path} holds several backbones, under {' and '.join(map(repr, matching_prefixes))}; "
            "save the intended state dict to a separate file"
        )
    prefix = next(iter(matching_prefixes or prefixes), "")
    weights = select_tensors(prefix)
    error_prefix = f"pretrained: {path} does not hold the weights of {recipe.backbone}"
    try:
        require_matching_tensors(weights, expected, error_prefix)
    except InputError as error:
        raise InputError(f"{error}. Set `backbone` to the architecture that the file was trained with") from None

    used = {matching_prefix + name for matching_prefix in matching_prefixes for name in expected}
    unused = {name: x for name, x in stored.items() if name not in used and not TRAINING_STATE_PATTERN.match(name)}
    head_prefixes = tuple(
        matching_prefix + classifier_prefix
        for matching_prefix in matching_prefixes
        for classifier_prefix in classifier_prefixes or ("",)
    )
    has_imagenet_head = all(
        name.startswith(head_prefixes) and tensor.ndim and len(tensor) in IMAGENET_CLASS_COUNTS
        for name, tensor in unused.items()
    )
    is_whole_network = bool(unused) or WRAPPER_PREFIX.fullmatch(prefix) is not None
    return BackboneCheckpoint(
        tensors={name: tensor.to(expected[name].dtype, copy=True) for name, tensor in weights.items()},
        prefix=prefix,
        unused_groups=Counter(_get_unused_module_name(name, prefix) for name in unused),
        is_imagenet=has_imagenet_head and is_whole_network and not has_reid_scores,
    )


def _convert_transformer_checkpoint(stored: dict[str, Tensor], model: nn.Module, path: Path) -> dict[str, Tensor]:
    from mdfe.models.transformer import convert_checkpoint  # Imports timm, which the built-in ResNets do not need.

    wrapper = WRAPPER_PREFIX.match(next(iter(stored)))
    try:
        return convert_checkpoint(stored, model, wrapper.group() if wrapper else "")
    except Exception as error:  # timm's conversions raise assertion, lookup and shape errors alike.
        raise InputError(
            f"pretrained: timm cannot convert {path} for this backbone ({type(error).__name__}: {error}). "
            "Set `backbone` to the architecture that the file was trained with"
        ) from error


def _get_unused_module_name(tensor_name: str, backbone_prefix: str) -> str:
    """Return the outermost module that contains the tensor but not the backbone, without wrapper keys."""
    components, prefix_components = tensor_name.split("."), backbone_prefix.split(".")
    depth = len(
        list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(components, prefix_components, strict=False)))
    )
    return WRAPPER_PREFIX.sub("", ".".join(components[: depth + 1]), count=1)


def _is_legacy_tar_format(path: Path) -> bool:
    with contextlib.suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
        return "storages" in archive.getnames()
    return False


def _read_tensors_and_detect_scores(path: Path) -> tuple[dict[str, Tensor], bool]:
    """Return every tensor by its dotted key path, and whether the file contains retrieval scores."""
    try:
        with torch.serialization.safe_globals([(_UnpicklingStub, name) for name in IGNORED_GLOBALS]):
            stored = load_file(path) if is_safetensors(path) else torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"pretrained: {path}: {error.strerror or 'damaged'}") from error
    except Exception as error:  # An unpickler can raise nearly anything.
        if _is_legacy_tar_format(path):
            cause = "is in PyTorch's oldest format, which cannot be read without running code from it"
            advice = "for ImageNet's weights, --set pretrained=true; else convert it"
        else:
            cause = f"is not a file of named tensors ({type(error).__name__})"
            advice = "if it is intact but also contains other objects, save only its state dict"
        raise InputError(
            f"pretrained: {path} {cause}; {advice}, provided that you trust it: "
            "torch.save(WEIGHTS, 'new.pth'), with the state dict from torch.load(FILE, weights_only=False)"
        ) from error
    if not (tensors := dict(_flatten_tensors(stored, ()))):
        raise InputError(f"pretrained: {path} is not a file of named tensors")
    return tensors, any(REID_SCORE_PATTERN.fullmatch(str(key)) for key in stored)


def _flatten_tensors(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and keys:
        yield ".".join(keys), value.detach()
    elif isinstance(value, Mapping) and len(keys) < MAX_NESTING_DEPTH:
        for key, child in value.items():
            yield from _flatten_tensors(child, (*keys, str(key)))
