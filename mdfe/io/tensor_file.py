"""The format of checkpoints and saved models: safetensors with JSON metadata, so that loading runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mdfe.errors import InputError

FORMAT_VERSION = 1


class CorruptFileError(InputError):
    """The content is truncated, or is not in this format."""


def serialize_tensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bytes:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(cpu_tensors, {"mdfe": json.dumps({"format": FORMAT_VERSION, **metadata})})


def deserialize_tensors(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = json.loads(header["__metadata__"]["mdfe"])
        version = metadata["format"]
    except (SafetensorError, KeyError, ValueError):
        raise CorruptFileError("damaged, or not written by mdfe") from None
    if version != FORMAT_VERSION:
        raise InputError(f"written in format {version}, but this version reads {FORMAT_VERSION}; upgrade mdfe-search")
    return tensors, metadata


def is_safetensors(path: Path) -> bool:
    """Detect the format from the first bytes, a 64-bit header length followed by JSON, regardless of the suffix."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def has_mdfe_metadata(path: Path) -> bool:
    """Return whether the file was written by `serialize_tensors`."""
    try:
        with safe_open(path, "pt") as file:
            return "mdfe" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def require_matching_tensors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], error_prefix: str) -> None:
    """Raise `InputError` unless `actual` has exactly the names and shapes of `expected`, to prevent partial loads."""
    mismatches = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [name for name in actual if name not in expected],
        "of another shape": [
            name for name in actual if name in expected and actual[name].shape != expected[name].shape
        ],
    }
    if descriptions := [
        f"{len(names)} tensors {kind}, such as {names[0]}" for kind, names in mismatches.items() if names
    ]:
        raise InputError(f"{error_prefix}: {'; '.join(descriptions)}")
