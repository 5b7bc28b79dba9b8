"""Options shared by the commands that load a model. torch is imported lazily, so that `--help` is fast."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mdfe.cli.command_line import parse_path

if TYPE_CHECKING:
    from mdfe.inference.model_file import LoadedModel


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=parse_path, metavar="MODEL", help="a model.safetensors, or its directory")
    parser.add_argument("--parts", type=parse_path, metavar="FILE", help="your parts file, if the model needs one")


def add_pixel_range_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pixel-range",
        type=int,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values of black and white in 16-bit files (default: the model's)",
    )


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--precision", help="float32, bfloat16 or float16 (default: the device's fastest)")


def add_rerank_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rerank",
        action=argparse.BooleanOptionalAction,
        help="k-reciprocal re-ranking (default: as in the model's recipe)",
    )


def should_rerank(arguments: argparse.Namespace, model: LoadedModel) -> bool:
    return model.recipe.rerank if arguments.rerank is None else arguments.rerank


def load_model_from_arguments(arguments: argparse.Namespace, path: Path | None = None) -> LoadedModel:
    """Load `path`, by default MODEL, with the command's device, precision, parts file and pixel range."""
    from mdfe.inference.model_file import load_model

    pixel_range = getattr(arguments, "pixel_range", None)
    return load_model(path or arguments.model, arguments.device, arguments.precision, arguments.parts, pixel_range)
