"""Train, score and use one MDFE-Net. Importing this package does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from mdfe.version import __version__ as __version__

if TYPE_CHECKING:
    from mdfe.inference.embedder import Embedder


def load(
    path: str | Path,
    device: str | None = None,
    precision: str | None = None,
    parts: str | Path | None = None,
    pixel_range: tuple[int, int] | None = None,
) -> Embedder:
    """Load a model file or its directory. The result's `embed` maps files, Pillow images and arrays to vectors.

    `device` is "cpu", "cuda" or "cuda:N", else the GPU if there is one. `precision` is "float32", "bfloat16" or
    "float16", else the device's fastest. `parts` is your parts file, for a network that uses it; that file is run.
    `pixel_range` has the values of black and white in 16-bit files, else those that the model was trained with.
    """
    from mdfe.inference.model_file import load_model

    return load_model(
        Path(path).expanduser(), device, precision, Path(parts).expanduser() if parts else None, pixel_range
    )
