"""The image cache: each image set is decoded once per size into a uint8 file, which trials memory-map."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mdfe.datasets.decoding import FULL_RANGE, decode_image
from mdfe.datasets.geometry import ImageSize, hash_image, parse_image_reference
from mdfe.datasets.integrity import map_files
from mdfe.datasets.split_data import ImageSet
from mdfe.device.resources import ProgressWrapper, hide_progress
from mdfe.errors import InputError
from mdfe.fingerprint.code_hash import hash_reachable_code
from mdfe.fingerprint.digests import hash_values
from mdfe.io.record_file import fill_record_file


def get_cache_path(images: ImageSet, size: int | ImageSize, cache: Path) -> Path:
    return (
        cache
        / "images"
        / f"{hash_values(images.key, hash_reachable_code('mdfe.datasets.decoding:decode_image'))}-{size}.uint8"
    )


def count_uncached_bytes(images: ImageSet, size: int | ImageSize, cache: Path) -> int:
    path = get_cache_path(images, size, cache)
    return max(
        0, len(images.paths) * ImageSize.from_size(size).area * 3 - (path.stat().st_size if path.exists() else 0)
    )


def load_cached_pixels(
    images: ImageSet, size: int | ImageSize, cache: Path, progress: ProgressWrapper = hide_progress
) -> np.ndarray:
    """Return uint8 [N, H, W, 3], after decoding the images that are not yet in the cache file."""
    path, image_size, image_count = get_cache_path(images, size, cache), ImageSize.from_size(size), len(images.paths)
    fill_record_file(
        path, image_count, image_size.area * 3, lambda start: _decode_images(images[start:], size, progress)
    )
    return np.memmap(path, np.uint8, "r", shape=(image_count, *image_size[:2], 3))


def _decode_images(images: ImageSet, size: int | ImageSize, progress: ProgressWrapper) -> Iterator[bytes]:
    def decode_row(index: int, source: str) -> bytes:
        file, box = parse_image_reference(source)
        content = Path(file).read_bytes()
        if hash_image(content, box) != images.hashes[index]:
            raise InputError("changed since the run began")
        return decode_image(io.BytesIO(content), size, box, images.pixel_range or FULL_RANGE).tobytes()

    return map_files(decode_row, images.root, images.paths, progress, f"Decoding at {size} px")
