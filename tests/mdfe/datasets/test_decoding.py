"""Bit depths, WhiteIsZero and transparency: the pixels that the network gets, and which datasets get new keys."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mdfe.datasets.cache import load_cached_pixels
from mdfe.datasets.dataset import ImageEntry
from mdfe.datasets.decoding import FULL_RANGE, PixelRange, SampleStatistics, decode_image, measure_pixel_range
from mdfe.datasets.split_data import ImageSet
from mdfe.device.resources import hide_progress
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_bytes

GREY = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOUR = np.dstack([GREY, GREY.T, 255 - GREY])
OPAQUE = np.full((16, 16), 65535, np.uint16)
MASK = GREY % 3 > 0


def write_png(path, samples):
    """Pillow cannot write 16-bit colour."""
    colour_type = {2: 4, 3: 2, 4: 6}[samples.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = struct.pack(">IIBBBBB", 16, 16, 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(path, samples, photometric, compressed=False):
    content = samples.astype(samples.dtype.newbyteorder("<")).tobytes()
    content = zlib.compress(content) if compressed else content
    tags = {256: 16, 257: 16, 258: 8 * samples.itemsize, 259: 8 if compressed else 1, 262: photometric, 273: 8}
    tags |= {277: samples.size // 256, 278: 16, 279: len(content), 339: 3 if samples.dtype.kind == "f" else 1}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory)


WRITERS = {
    "grey PNG": (GREY, lambda path, samples: Image.fromarray(samples).save(path, "PNG")),
    "grey TIFF": (GREY, lambda path, samples: write_tiff(path, samples, 1)),
    "PGM": (GREY, lambda path, samples: path.write_bytes(b"P5 16 16 65535 " + samples.astype(">u2").tobytes())),
    "grey PNG with alpha": (GREY, lambda path, samples: write_png(path, np.dstack([samples, OPAQUE]))),
    "colour PNG": (COLOUR, write_png),
    "colour PNG with alpha": (COLOUR, lambda path, samples: write_png(path, np.dstack([samples, OPAQUE]))),
    "colour TIFF": (COLOUR, lambda path, samples: write_tiff(path, samples, 2)),
    "compressed colour TIFF": (COLOUR, lambda path, samples: write_tiff(path, samples, 2, compressed=True)),
    "PPM": (COLOUR, lambda path, samples: path.write_bytes(b"P6 16 16 65535 " + samples.astype(">u2").tobytes())),
}


def load_image_set(*names, preferred=None):
    entries = [ImageEntry(name, "vehicle") for name in names]
    return ImageSet.from_entries(Path.cwd(), entries, Path("cache"), hide_progress).resolve_pixel_range(preferred)


def assert_pixels(images, expected):
    actual = load_cached_pixels(images, 16, Path("cache"))[0]
    np.testing.assert_array_equal(actual, np.broadcast_to(np.atleast_3d(expected), (16, 16, 3)))


def has_unchanged_cache_key(images):
    return images.key in {hash_bytes(f"{images.hashes[0]}{mark}".encode()) for mark in ("", "rescaled")}


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(("gain", "offset"), [(4, 0), (16, 0), (64, 0), (1, 7700), (8, 40000), (257, 0)])
def test_16_bit_files_keep_their_contrast(file_format, gain, offset):
    expected, write_file = WRITERS[file_format]
    write_file(Path("image"), expected * gain + offset)
    for _ in ("hashed", "memoised"):
        assert_pixels(images := load_image_set("image"), expected)
        assert has_unchanged_cache_key(images) == (gain == 257)


def test_range_is_one_setting_for_all_images_and_ignores_dead_pixels():
    bright = GREY * 16
    bright[0, 1] = 65535
    Image.fromarray(GREY * 4).save("dark.png")
    Image.fromarray(bright).save("bright.png")
    images = load_image_set("dark.png", "bright.png")
    assert abs(images.pixel_range.high - 4080) < 64
    assert load_cached_pixels(images, 16, Path("cache"))[0].max() == 64


def test_stated_range_precedes_the_preferred_one_which_must_retain_contrast():
    Image.fromarray(GREY * 4).save("a.png")
    assert load_image_set("a.png", preferred=PixelRange(0, 2047)).pixel_range == (0, 2047)
    assert load_image_set("a.png", preferred=FULL_RANGE).pixel_range == (0, 1020)
    Path("mdfe-dataset.yaml").write_text("pixel_range: [0, 4095]")
    assert_pixels(load_image_set("a.png", preferred=PixelRange(0, 2047)), GREY // 4)
    for value in ("[9000, 9999]", "[9, 1]", "4095", "[0, 70000]", "[0, 1.5]"):
        Path("mdfe-dataset.yaml").write_text(f"pixel_range: {value}")
        with pytest.raises(InputError, match="pixel_range"):
            load_image_set("a.png")


@pytest.mark.parametrize(
    "samples",
    [(255 - GREY).astype(np.uint8), (255 - GREY) * 257, (255 - GREY) * 16, (1 - GREY / 255).astype(np.float32)],
    ids=["8 bits", "16 bits", "12 bits", "float"],
)
def test_white_is_zero_tiff_is_decoded_as_it_is_displayed(samples):
    write_tiff(Path("image"), samples, photometric=0)
    assert_pixels(images := load_image_set("image"), GREY)
    assert has_unchanged_cache_key(images) == (samples.itemsize == 1)


@pytest.mark.parametrize("background", [0, 200])
@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tiff"), ("RGBA", "webp")])
def test_pixels_under_alpha_zero_have_no_effect(mode, suffix, background):
    channels = np.dstack([np.where(MASK, GREY, background), 255 * MASK]).astype(np.uint8)
    Image.fromarray(channels).convert(mode).save(name := f"a.{suffix}", lossless=True, exact=True)
    assert_pixels(images := load_image_set(name), GREY * MASK)
    assert has_unchanged_cache_key(images) == (background == 0)
    np.testing.assert_array_equal(
        decode_image(Image.open(name), 7), decode_image(Image.fromarray(channels[..., 0] * MASK), 7)
    )


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "I;16"])
def test_transparent_colour_has_no_effect(mode):
    image = Image.fromarray(GREY * 257) if mode == "I;16" else Image.fromarray(GREY.astype(np.uint8)).convert(mode)
    image.save("a.png", transparency=image.getpixel((8, 8)))
    assert_pixels(images := load_image_set("a.png"), GREY * (GREY[8, 8] != GREY))
    assert not has_unchanged_cache_key(images)


@pytest.mark.parametrize("fill_value", [0, 65535])
def test_border_of_fill_values_does_not_widen_the_range(fill_value):
    samples = np.pad(np.arange(7700, 7956, dtype=np.uint16).reshape(16, 16), 2, constant_values=fill_value)
    assert measure_pixel_range([SampleStatistics.from_samples(samples)]) == pytest.approx((7700, 7955), abs=3)


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "a.JPG"), ("CMYK", "a.jpg"), ("RGBA", "a.png"), ("P", "a.png"), ("I;16", "a.png")]
)
def test_every_colour_mode_is_read(mode, name):
    grey = (
        Image.new("I;16", (9, 5), 102 * 257) if mode == "I;16" else Image.new("RGB", (9, 5), (102,) * 3).convert(mode)
    )
    grey.save(name)
    np.testing.assert_allclose(decode_image(name, 4), np.full((4, 4, 3), 102), atol=2)


def test_exif_rotation_is_applied():
    pixels, exif = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("a.png", exif=exif)
    assert np.array_equal(decode_image("a.png", 4), np.rot90(pixels, -1))
