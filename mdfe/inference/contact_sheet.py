"""Grids of captioned thumbnails, such as a query followed by its matches."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from mdfe.datasets.decoding import FULL_RANGE, PixelRange, decode_image
from mdfe.errors import InputError

THUMBNAIL_SIZE, BORDER_WIDTH, GAP, CAPTION_HEIGHT = 112, 4, 8, 14
QUERY_COLOUR = (0, 0, 0)
MATCH_COLOURS = {True: (0, 160, 60), False: (215, 30, 30), None: (150, 150, 150)}  # By correctness; None is unknown.


class ThumbnailCell(NamedTuple):
    image: Image.Image  # A square of `THUMBNAIL_SIZE` pixels.
    border_colour: tuple[int, int, int]
    caption: str


def render_contact_sheet(rows: Sequence[Sequence[ThumbnailCell]]) -> Image.Image:
    """Draw `rows`, with a wider gap after the first column."""
    cell_size = THUMBNAIL_SIZE + 2 * BORDER_WIDTH
    column_step, row_step = cell_size + GAP, cell_size + GAP + CAPTION_HEIGHT
    sheet = Image.new("RGB", (max(map(len, rows)) * column_step + 3 * GAP, len(rows) * row_step + GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(CAPTION_HEIGHT - 2)
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            left, top = GAP + column * column_step + (2 * GAP if column else 0), GAP + row * row_step
            draw.rectangle((left, top, left + cell_size - 1, top + cell_size - 1), fill=cell.border_colour)
            sheet.paste(cell.image, (left + BORDER_WIDTH, top + BORDER_WIDTH))
            draw.text((left, top + cell_size + 2), cell.caption, fill="black", font=font)
    return sheet


def load_thumbnail(path: Path, pixel_range: PixelRange | None) -> Image.Image:
    try:
        return Image.fromarray(decode_image(path, THUMBNAIL_SIZE, pixel_range=pixel_range or FULL_RANGE))
    except InputError:  # An embedding file may list images that were deleted since.
        placeholder = Image.new("RGB", (THUMBNAIL_SIZE, THUMBNAIL_SIZE), "white")
        ImageDraw.Draw(placeholder).text((GAP, GAP), "image not found", fill="black")
        return placeholder
