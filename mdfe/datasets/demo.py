"""The demo dataset of generated vehicles, and the overlay that scales a recipe down for it."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mdfe.components.registry import BACKBONES, TIMM_PREFIX
from mdfe.datasets.dataset import Annotations, ImageEntry
from mdfe.fingerprint.code_hash import hash_reachable_code
from mdfe.io.atomic_write import write_atomically

IMAGE_SIZE = 32
TRAIN_IDENTITIES, TEST_IDENTITIES, VALIDATION_IDENTITIES = 160, 40, 40
COLOURS = ((200, 40, 40), (40, 80, 200), (220, 220, 215), (60, 150, 70), (225, 190, 50))
# Half the body's width, the top of the cabin, and half the cabin's width: saloon, van, lorry.
BODY_SHAPES = ((0.80, -0.45, 0.50), (0.72, -0.70, 0.62), (0.90, -0.80, 0.35))
# Mirror, shear, zoom, and the gain in red, green and blue.
CAMERAS = (
    (1, 0.0, 1.0, (1.0, 1.0, 1.0)),
    (-1, 0.15, 0.95, (0.85, 0.85, 0.95)),
    (1, -0.2, 1.08, (1.1, 1.0, 0.85)),
    (-1, 0.05, 1.12, (0.75, 0.8, 0.8)),
)
MARK_COUNT = 3


def apply_demo_overlay(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe values for the demo. Precedence: `overrides`, then the overlay, then `values`."""
    name = str({**values, **overrides}.get("backbone", "resnet50"))
    backbone = BACKBONES.get(name.lower())
    size = max(IMAGE_SIZE, backbone.min_image_size) if backbone else IMAGE_SIZE
    if patch := re.match(rf"{TIMM_PREFIX}\w*patch([1-9]\d*)", name):  # A transformer needs whole patches.
        size += -size % int(patch[1])
    overlay = {"pretrained": False, "width": 0.125, "steps_per_epoch": 2, "image_size": size, "padding": 2}
    if values.get("pretrained") is True and not (backbone or name.startswith(TIMM_PREFIX)):
        del overlay["pretrained"]  # A plugin backbone loads its own weights on the demo too.
    return {**values, **overlay, **overrides}


def write_demo_dataset(cache: Path) -> Path:
    """Generate the demo dataset unless it exists in `cache`, and return the path of its manifest."""
    manifest = cache / f"demo-{hash_reachable_code(f'{__name__}:write_demo_dataset')[:8]}" / "manifest.csv"
    if manifest.exists():
        return manifest
    manifest.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    lines = ["path,identity,camera,split"]
    for identity in range(TRAIN_IDENTITIES + TEST_IDENTITIES):
        marks = _sample_marks(generator)
        for camera in generator.permutation(len(CAMERAS))[:3].tolist():
            for shot in range(2):
                name = _format_file_name(identity, camera, shot)
                _save_image(manifest.parent / name, _render_vehicle(identity, marks, camera, generator))
                split = "train" if identity < TRAIN_IDENTITIES else "gallery" if shot else "query"
                lines.append(f"{name},{identity:04d},c{camera},{split}")
    for identity, cameras in _get_validation_cameras().items():
        marks = _sample_marks(generator)
        for camera in cameras:
            _save_image(
                manifest.parent / _format_file_name(identity, camera),
                _render_vehicle(identity, marks, camera, generator),
            )
    write_atomically(manifest, "\n".join(lines).encode())
    return manifest


def list_demo_validation_entries() -> list[ImageEntry]:
    """Return the images that only validation scores. They are not in the manifest, so they change no training."""
    return [
        ImageEntry(_format_file_name(identity, camera), f"{identity:04d}", f"c{camera}")
        for identity, cameras in _get_validation_cameras().items()
        for camera in cameras
    ]


def build_demo_annotations(entries: Sequence[ImageEntry]) -> Annotations:
    """Return the colour and body shape that each vehicle was drawn with, and one track per vehicle and camera."""
    attributes = {
        name: {entry.path: str(int(entry.identity) % len(choices)) for entry in entries}
        for name, choices in (("colour", COLOURS), ("type", BODY_SHAPES))
    }
    tracks = {entry.path: f"{entry.identity}_{entry.camera}" for entry in entries}
    return Annotations(tracks, "the demo's identities and cameras", attributes)


def _get_validation_cameras() -> dict[int, list[int]]:
    """Return each identity's cameras. With one image per camera, more identities fit into the scoring time."""
    first, cameras = TRAIN_IDENTITIES + TEST_IDENTITIES, range(len(CAMERAS))
    identities = range(first, first + VALIDATION_IDENTITIES)
    return {identity: [camera for camera in cameras if camera != identity % len(cameras)] for identity in identities}


def _format_file_name(identity: int, camera: int, shot: int = 0) -> str:
    return f"{identity:04d}_c{camera}_{shot}.bmp"  # Uncompressed, so the bytes are equal on every machine.


def _save_image(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
    write_atomically(path, buffer.getvalue(), durable=False)


def _sample_marks(generator: np.random.Generator) -> np.ndarray:
    """Return the patches that distinguish a vehicle within its shape and colour: x, y, red, green and blue."""
    return np.hstack(
        [generator.uniform((-0.55, 0), (0.55, 0.45), (MARK_COUNT, 2)), generator.integers(0, 256, (MARK_COUNT, 3))]
    )


def _render_vehicle(identity: int, marks: np.ndarray, camera: int, generator: np.random.Generator) -> np.ndarray:
    mirror, shear, zoom, gain = CAMERAS[camera]
    half_body, roof, half_cabin = BODY_SHAPES[identity % len(BODY_SHAPES)]
    colour = COLOURS[identity % len(COLOURS)]
    axis = (2 * np.arange(IMAGE_SIZE) + 1) / IMAGE_SIZE - 1
    y = axis[:, None] / zoom + generator.uniform(-0.08, 0.08)
    x = mirror * axis / zoom + shear * y + generator.uniform(-0.08, 0.08)
    image = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), generator.uniform(70, 130))

    def fill_rectangle(centre: float, half_width: float, top: float, bottom: float, value: Any) -> None:
        image[(abs(x - centre) < half_width) & (y > top) & (y < bottom)] = value

    for side in (-1, 1):
        fill_rectangle(side * (half_body - 0.22), 0.15, 0.5, 0.82, 20)
    fill_rectangle(0, half_body, -0.15, 0.62, colour)
    fill_rectangle(0, half_cabin, roof, 0, colour)
    fill_rectangle(0, half_cabin - 0.1, roof + 0.1, -0.18, (40, 55, 70))
    for mark_x, mark_y, *mark in marks:
        fill_rectangle(mark_x, 0.16, mark_y - 0.14, mark_y + 0.14, mark)
    light = np.array(gain) * generator.uniform(0.9, 1.1)
    return (image * light + generator.uniform(-10, 10, image.shape)).clip(0, 255).astype(np.uint8)
