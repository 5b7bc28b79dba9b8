"""Input sizes, crop boxes and image references.

A reference is a file path, optionally followed by a crop as a W3C media fragment: `a.jpg#xywh=8,4,32,32`.
"""

import re
from typing import NamedTuple

from mdfe.fingerprint.digests import hash_bytes, hash_values


class ImageSize(NamedTuple):
    """The size that images are resized to."""

    height: int
    width: int
    keep_aspect: bool = False  # Pad rather than stretch.

    @classmethod
    def from_size(cls, size: "int | ImageSize") -> "ImageSize":
        return size if isinstance(size, ImageSize) else cls(size, size)

    @property
    def area(self) -> int:
        return self.height * self.width

    def __str__(self) -> str:
        sides = str(self.height) if self.height == self.width else f"{self.height}x{self.width}"
        return sides + "-padded" * self.keep_aspect


CROP_MARKER = "#xywh="
_REFERENCE = re.compile(rf"(.*){CROP_MARKER}(\d+),(\d+),(\d+),(\d+)", re.DOTALL)


class Box(NamedTuple):
    """In pixels of the upright image. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int


def format_image_reference(path: str, box: Box) -> str:
    return f"{path}{CROP_MARKER}{box.left},{box.top},{box.right - box.left},{box.bottom - box.top}"


def parse_image_reference(reference: str) -> tuple[str, Box | None]:
    if CROP_MARKER not in reference or not (match := _REFERENCE.fullmatch(reference)):
        return reference, None
    left, top, width, height = map(int, match.groups()[1:])
    return match[1], Box(left, top, left + width, top + height)


def hash_image(content: bytes, box: Box | None) -> str:
    """Return the hash of a file's `content`, or of the crop `box` of it."""
    return hash_values(hash_bytes(content), list(box)) if box else hash_bytes(content)
