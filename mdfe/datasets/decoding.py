"""Decoding an image of any colour mode and bit depth to upright, resized 8-bit RGB."""

import sys
from collections.abc import Collection
from os import PathLike, fspath
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mdfe.datasets.geometry import Box, ImageSize, parse_image_reference
from mdfe.errors import InputError

MAX_SAMPLE = 65535
MAX_14_BIT_SAMPLE = 16383
OUTLIER_PERCENT = 1  # The percentage of an image's samples ignored at each end, such as dead and saturated pixels.
MIN_GREY_LEVELS = 32  # The minimum number of the 256 output levels that an image set must span after scaling.


class PixelRange(NamedTuple):
    """The 16-bit sample values that become black and white. Sensors put 10, 12 or 14 bits into 16-bit files."""

    low: int
    high: int

    @classmethod
    def parse(cls, value: object) -> "PixelRange":
        bounds = list(value) if isinstance(value, list | tuple) else []
        if [type(bound) for bound in bounds] != [int, int] or not 0 <= bounds[0] < bounds[1] <= MAX_SAMPLE:
            raise InputError(f"{value!r} is not two integers LOW < HIGH from 0 to {MAX_SAMPLE}, as in [0, 4095]")
        return cls(*bounds)

    @property
    def level_count(self) -> int:
        return self.high - self.low + 1

    def count_shared_levels(self, other: "PixelRange") -> int:
        return max(0, min(self.high, other.high) - max(self.low, other.low) + 1)

    def retains_contrast(self, measured: "PixelRange") -> bool:
        """Whether at most half of `measured` is clipped, and the rest spans `MIN_GREY_LEVELS`."""
        shared_count = self.count_shared_levels(measured)
        return 2 * shared_count >= measured.level_count and 256 * shared_count >= MIN_GREY_LEVELS * self.level_count

    def scale_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return uint8. For [0, 2ⁿ - 1] these are the top eight of n bits."""
        return ((samples.astype(np.int32) - self.low) * 256 // self.level_count).clip(0, 255).astype(np.uint8)

    def __str__(self) -> str:
        return f"[{self.low}, {self.high}]"


FULL_RANGE = PixelRange(0, MAX_SAMPLE)


class SampleStatistics(NamedTuple):
    """Extremes and percentiles of the samples of one 16-bit image."""

    minimum: int
    low_percentile: int
    high_percentile: int
    maximum: int

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> "SampleStatistics":
        """The percentiles exclude 0 and `MAX_SAMPLE`, which also fill borders and masks."""
        interior = samples[(samples > 0) & (samples < MAX_SAMPLE)]
        percents = (OUTLIER_PERCENT, 100 - OUTLIER_PERCENT)
        low, high = np.percentile(interior if interior.size else samples, percents, method="nearest")
        return cls(int(samples.min()), int(low), int(high), int(samples.max()))

    @property
    def is_narrow(self) -> bool:
        """Whether the image has at most 14 bits, or detail that its high byte would lose."""
        span = self.high_percentile - self.low_percentile
        return 0 < self.high_percentile <= MAX_14_BIT_SAMPLE or 0 < span < 256 * MIN_GREY_LEVELS // 4


def measure_pixel_range(statistics: Collection[SampleStatistics]) -> PixelRange:
    """Return the range of the images' samples without outliers, or `FULL_RANGE` if it needs more than 14 bits."""
    low = min(image.low_percentile for image in statistics)
    high = max(image.high_percentile for image in statistics)
    if (span := high - low) > MAX_14_BIT_SAMPLE:
        return FULL_RANGE
    extremes = [value for image in statistics for value in (image.minimum, image.maximum)]
    inliers = [low, high, *(value for value in extremes if low - span <= value <= high + span)]
    return PixelRange(min(inliers), max(inliers)) if span else FULL_RANGE


MIN_FLOAT_PEAK = 32  # The least maximum at which non-integer samples count as running from 0 to 255.
WHITE_IS_ZERO = 0  # A value of the TIFF tag PhotometricInterpretation.
# Pillow has no 16-bit colour mode: its raw modes keep each sample's high byte. The opposite byte order gives the low.
OPPOSITE_BYTE_ORDERS = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


class PixelTraits(NamedTuple):
    """The conversions that a file's pixels need. They enter the key of an `ImageSet`."""

    is_rescaled: bool = False  # Its 32-bit samples are scaled to 8 bits.
    is_recoloured: bool = False  # Inversion or transparency makes it differ from version 0.2.0's decoding.
    statistics: SampleStatistics | None = None  # Only for 16-bit samples.

    @classmethod
    def from_json(cls, fields: list[Any]) -> "PixelTraits":
        is_rescaled, is_recoloured, statistics = fields
        return cls(is_rescaled, is_recoloured, statistics and SampleStatistics(*statistics))


def convert_to_rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """Scale 16-bit samples by `pixel_range`, invert WhiteIsZero, and composite transparency over black."""
    samples = _read_16_bit_samples(image)
    if pixel_range is None and samples is not None and SampleStatistics.from_samples(samples).is_narrow:
        raise ValueError(
            f"its 16-bit samples run only from {samples.min()} to {samples.max()}, and the model stores no range for "
            "them; give the values of black and white with --pixel-range LOW HIGH, or mdfe.load(pixel_range=...)"
        )
    pixel_range = pixel_range or FULL_RANGE
    if pixel_range == FULL_RANGE and image.format == "PPM":
        samples = None  # These are rounded to 8 bits rather than truncated, as stored results were.
    white, is_inverted = _find_white_value(image), _needs_inversion(image)
    upright = ImageOps.exif_transpose(image)
    if samples is not None:
        converted = Image.fromarray(pixel_range.scale_samples(samples))
    elif white != 255 or is_inverted:
        scaled = (np.asarray(upright) * (255 / white)).round().astype(np.uint8)
        converted = Image.fromarray(255 - scaled if is_inverted else scaled)
    else:
        converted = upright
    rgb = converted.convert("RGBA").convert("RGB") if converted.has_transparency_data else converted.convert("RGB")
    alpha = _read_alpha(upright)
    return rgb if alpha is None else Image.composite(rgb, Image.new("RGB", rgb.size), alpha)


def inspect_pixels(image: Image.Image) -> PixelTraits:
    """Return the conversions that the unloaded `image` needs. Opaque 8-bit images are not decoded."""
    samples, is_recoloured = _read_16_bit_samples(image), _needs_inversion(image)
    if (alpha := _read_alpha(ImageOps.exif_transpose(image) if image.has_transparency_data else image)) is not None:
        opacity = np.asarray(alpha)
        colours = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3] if samples is None else samples
        is_recoloured |= bool(colours[opacity < 255].any())
        if samples is not None:
            samples = samples[opacity > 0]
    statistics = SampleStatistics.from_samples(samples) if samples is not None and samples.size else None
    return PixelTraits(_find_white_value(image) != 255, is_recoloured, statistics)


def _needs_inversion(image: Image.Image) -> bool:
    """Pillow inverts WhiteIsZero only up to 8 bits."""
    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    return photometric == WHITE_IS_ZERO and image.mode.startswith(("I", "F"))


def _read_alpha(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I;16"):
        return Image.fromarray(255 * (np.asarray(image) != image.info["transparency"]).astype(np.uint8))
    return image.convert("RGBA").getchannel("A")


def _find_white_value(image: Image.Image) -> int:
    """Return the sample value of white. Pillow assumes 255 even for 32-bit files, which do not store it."""
    if image.mode not in ("I", "F"):
        return 255
    if image.mode == "I" and image.format == "PPM":
        return MAX_SAMPLE
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1 and image.mode == "F":
        return 1
    # Non-integer samples below MIN_FLOAT_PEAK are more likely on another scale, such as 0 to 1.2.
    if low >= 0 and high <= 255 and (high >= MIN_FLOAT_PEAK or (values == values.round()).all()):
        return 255
    raise ValueError(f"its values run from {low:g} to {high:g}, so white is not known; save it with 8 or 16 bits")


def _read_16_bit_samples(image: Image.Image) -> np.ndarray | None:
    """Return upright uint16 [H, W] or [H, W, 3] in which 0 is black; None for another bit depth."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        is_inverted = _needs_inversion(image)
        samples = np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
        return MAX_SAMPLE - samples if is_inverted else samples
    tiles = getattr(image, "tile", None)  # Empty once the image is loaded.
    if not tiles or not (raw_modes := _get_byte_raw_modes(tiles[0])):
        return None
    high_bytes, low_bytes = (_decode_with_raw_mode(image, raw_mode) for raw_mode in raw_modes)
    if raw_modes[0] == "LA;16B":
        return high_bytes[..., 0] << 8 | low_bytes[..., 1]
    return (high_bytes << 8 | low_bytes)[..., :3]


def _get_byte_raw_modes(tile: Any) -> tuple[str, str] | None:
    """Return the raw modes that unpack the high and the low bytes of a 16-bit colour tile."""
    arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
    if tile.codec_name == "ppm":
        return ("RGB;16B", "RGB;16L") if arguments == ("RGB", MAX_SAMPLE) else None
    channels, _, byte_order = str(arguments[0]).partition(";")
    if arguments[0] == "LA;16B":
        return "LA;16B", "RGBA"  # The four bytes, unconverted.
    if channels in ("RGB", "RGBA", "RGBX") and byte_order in OPPOSITE_BYTE_ORDERS:
        return arguments[0], f"{channels};{OPPOSITE_BYTE_ORDERS[byte_order]}"
    return None


def _decode_with_raw_mode(image: Any, raw_mode: str) -> np.ndarray:
    """Decode the file of the unloaded `image` once more, and leave `image` unloaded."""
    copy: Any = Image.open(image.fp, formats=[image.format])
    copy.tile = [
        tile._replace(
            codec_name="raw" if tile.codec_name == "ppm" else tile.codec_name,
            args=raw_mode if tile.codec_name == "ppm" or isinstance(tile.args, str) else (raw_mode, *tile.args[1:]),
        )
        for tile in copy.tile
    ]
    return np.asarray(ImageOps.exif_transpose(copy)).astype(np.uint16)


# Without this list, Pillow tries every format that it knows, some of them through external programs.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")


def decode_image(
    source: str | PathLike[str] | IO[bytes] | Image.Image,
    size: int | ImageSize,
    box: Box | None = None,
    pixel_range: PixelRange | None = FULL_RANGE,
) -> np.ndarray:
    """Return uint8 RGB [H, W, 3], upright and cropped to `box`. A path may include a box: see `geometry`.

    `pixel_range` applies to 16-bit samples. If it is None, an image that needs a range raises InputError.
    """
    if isinstance(source, str | PathLike) and box is None:
        source, box = parse_image_reference(fspath(source))
    try:
        if isinstance(source, Image.Image):
            return _convert_and_resize(source, ImageSize.from_size(size), box, pixel_range)
        with Image.open(source, formats=IMAGE_FORMATS) as image:
            return _convert_and_resize(image, ImageSize.from_size(size), box, pixel_range)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = f"{source}: " if isinstance(source, str | PathLike) else ""
        if isinstance(error, Image.UnidentifiedImageError):
            raise InputError(f"{name}not an image in a format that is read ({', '.join(IMAGE_FORMATS)})") from None
        raise InputError(f"{name}{getattr(error, 'strerror', None) or error}") from None


def read_pixel_traits(path: str) -> PixelTraits:
    with Image.open(path, formats=IMAGE_FORMATS) as image:
        return inspect_pixels(image)


def _convert_and_resize(
    image: Image.Image, size: ImageSize, box: Box | None, pixel_range: PixelRange | None
) -> np.ndarray:
    image = convert_to_rgb(image, pixel_range)
    if box:
        image = image.crop(box)
    if size.keep_aspect:
        return _resize_with_padding(image, size)
    return np.asarray(image.resize((size.width, size.height), Image.Resampling.BILINEAR))


def _resize_with_padding(image: Image.Image, size: ImageSize) -> np.ndarray:
    """Resize to the largest size that fits into `size`, and centre the result on a black background."""
    scale = min(size.height / image.height, size.width / image.width)
    width, height = (max(1, round(side * scale)) for side in image.size)
    top, left = (size.height - height) // 2, (size.width - width) // 2
    pixels = np.zeros((size.height, size.width, 3), np.uint8)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels[top : top + height, left : left + width] = np.asarray(resized)
    return pixels
