"""Bounding-box columns. They crop whole frames, and are ignored if the images are already cropped."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from mdfe.datasets.dataset_config import (
    BOX_ROLES,
    format_config_advice,
    format_config_mapping_line,
    read_dataset_config,
)
from mdfe.datasets.decoding import IMAGE_FORMATS
from mdfe.datasets.geometry import Box, format_image_reference
from mdfe.datasets.readers.columns import ColumnRoles, is_attribute_name, normalize_column_name, normalize_column_words
from mdfe.datasets.readers.file_listing import is_image
from mdfe.errors import InputError

type Corners = tuple[float, float, float, float]  # Left, top, right, bottom.
type Size = tuple[int, int]  # Width, height.

SAMPLE_SIZE = 200
SIZE_TOLERANCE = 2  # Pixels.
MINIMUM_SIDE = 8  # In pixels, for box columns that are detected by their values alone.
MINIMUM_CROP_FRACTION = 1 / 3
_COORDINATES = {
    "left": "xmin|minx|x1|left|xtl|tlx|xleft|leftx|topleftx|startx|xstart",
    "top": "ymin|miny|y1|top|ytl|tly|ytop|topy|toplefty|starty|ystart",
    "right": "xmax|maxx|x2|right|xbr|brx|xright|rightx|bottomrightx|endx|xend",
    "bottom": "ymax|maxy|y2|bottom|ybr|bry|ybottom|bottomy|bottomrighty|endy|yend",
    "center_x": "cx|xc|xcent(?:er|re)|cent(?:er|re)x",
    "center_y": "cy|yc|ycent(?:er|re)|cent(?:er|re)y",
    "width": "width|w",
    "height": "height|h",
    "x": "x",
    "y": "y",
    "x0": "x0",
    "y0": "y0",
    "x3": "x3",
    "y3": "y3",
}
_AFFIX = re.compile(r"(bounding|bbox|box|bb|crop|roi|rect|det|vehicle|object|obj|px|norm|normali[sz]ed)*")
_CONVERTERS: dict[tuple[str, ...], Callable[[float, float, float, float], Corners]] = {
    ("left", "top", "right", "bottom"): lambda left, top, right, bottom: (left, top, right, bottom),
    ("left", "top", "width", "height"): lambda x, y, width, height: (x, y, x + width, y + height),
    ("center_x", "center_y", "width", "height"): lambda x, y, w, h: (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
}
_CORNERS, _CORNER_AND_SIZE, _CENTER_AND_SIZE = _CONVERTERS
_CELL_FORMATS = {"xyxy": _CORNERS, "xywh": _CORNER_AND_SIZE}
# The coordinates that a table has, and the formats that they may be in.
_COLUMN_SETS = {
    ("left", "top", "x3", "y3"): [_CORNERS],  # Opposite corners of a quadrilateral, which may be rotated.
    ("x0", "y0", "left", "top"): [_CORNERS],
    **{coordinates: [coordinates] for coordinates in _CONVERTERS},
    ("x0", "y0", "width", "height"): [_CORNER_AND_SIZE],
    ("x", "y", "right", "bottom"): [_CORNERS],
    ("x", "y", "width", "height"): [_CORNER_AND_SIZE, _CENTER_AND_SIZE],
}
_BOX_CELL_NAME = re.compile("box|roi|rect|crop|xywh|xyxy|tlwh|ltrb")
_COORDINATE_WORDS = re.compile(
    r"box|\b(bb|roi|rect|crop|[xy]\w?|left|top|right|bottom|(row|col)\w?)\b|\b(w|h|width|height)$"
)
_VERTICAL_WORDS = re.compile(r"\b(y|row)(\d|min|max)?\b")
_KEYED_NUMBER = re.compile(r"""(\w+)['"]?\s*[:=]\s*['"]?(-?[\d.]+)""")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class BoxColumns:
    indices: list[int]  # Four columns, or one whose cells hold four numbers.
    formats: list[tuple[str, ...]]  # Keys of `_CONVERTERS` that the names allow.
    is_known: bool = True  # Whether the names are known to mean the vehicle's box.
    is_named: bool = True  # Whether the names suggest a box at all.


def apply_crop_boxes(root: Path, roles: ColumnRoles, paths: list[str]) -> tuple[list[str], list[int]]:
    """Return each row's image reference, and the indices of the box columns that were applied.

    `paths` are relative to `root`, one per row. Columns with a box's names are removed from `roles.free_indices`.
    """
    declared = read_dataset_config(root).boxes
    candidates = find_box_columns(roles)
    named_indices = {index for columns in candidates if columns.is_named for index in columns.indices}
    roles.free_indices = [index for index in roles.free_indices if index not in named_indices]
    if declared == "unused":
        return paths, []
    get_size = functools.cache(lambda path: _read_image_size(root / path))
    croppers = [_BoxColumnCropper(root, roles, columns, paths, get_size) for columns in candidates]
    croppers = [
        cropper for cropper in croppers if (declared and cropper.columns.is_named) or cropper.has_uncropped_frames()
    ]
    if declared and not croppers:
        line = format_config_mapping_line(root, "columns", dict(zip("ABCD", _CORNERS, strict=True)))
        raise InputError(
            f"`boxes: crop` needs box columns; to name the columns A to D, {format_config_advice(root, line)}"
        )
    if not croppers:
        return paths, []
    if len(croppers) > 1 or not croppers[0].columns.is_known:
        raise croppers[0].make_ambiguous_box_error("may be the vehicle's box in a whole frame")
    return croppers[0].build_crop_references(), croppers[0].columns.indices


def find_box_columns(roles: ColumnRoles) -> list[BoxColumns]:
    if declared := {role: index for role, index in roles.indices.items() if role in BOX_ROLES}:
        for role in declared.keys() & _CELL_FORMATS:
            return [BoxColumns([declared[role]], [_CELL_FORMATS[role]])]
        for coordinates in _CONVERTERS:
            if declared.keys() >= set(coordinates):
                return [BoxColumns([declared[role] for role in coordinates], [coordinates])]
        expected = "; or ".join(", ".join(coordinates) for coordinates in _CONVERTERS)
        raise InputError(f"`columns` names only {', '.join(declared)} of a box; it needs {expected}")
    header, candidates = roles.table.header, []
    for index in roles.free_indices:
        name = normalize_column_name(header[index])
        first_cell = next(filter(None, roles.table.columns[index]), "")
        if len(_parse_box_cell(first_cell, name)) == 4:
            formats = [format_ for role, format_ in _CELL_FORMATS.items() if role in name] or [*_CELL_FORMATS.values()]
            if keyed := _match_box_coordinate_keys(tuple(dict(_KEYED_NUMBER.findall(first_cell)))):
                formats = keyed.formats[:1]
            is_named = bool(_BOX_CELL_NAME.search(name))
            is_known = is_named and bool(_AFFIX.fullmatch(re.sub("xywh|xyxy", "", name)))
            candidates.append(BoxColumns([index], formats, is_known, is_named))
    candidates += _match_box_coordinate_names({index: header[index] for index in roles.free_indices})
    return (
        candidates
        if any(columns.is_named for columns in candidates)
        else candidates + _guess_box_columns_from_numeric_columns(roles)
    )


def _match_box_coordinate_names(names: dict[int, str]) -> list[BoxColumns]:
    """Return the sets of four `names` (by index) that spell a box's coordinates with one affix."""
    by_affix: dict[str, dict[str, int]] = {}
    for index, name in names.items():
        for coordinate, spellings in _COORDINATES.items():
            if match := re.fullmatch(rf"(.*?)(?:{spellings})((?:px|norm\w*)?)", normalize_column_name(name)):
                by_affix.setdefault(match[1] + match[2], {})[coordinate] = index
    candidates = []
    for affix, indices in by_affix.items():
        if coordinates := next((candidate for candidate in _COLUMN_SETS if indices.keys() >= set(candidate)), ()):
            columns = [indices[coordinate] for coordinate in coordinates]
            is_known = bool(_AFFIX.fullmatch(affix)) and "x3" not in coordinates
            candidates.append(BoxColumns(columns, _COLUMN_SETS[coordinates], is_known))
    return candidates


def _guess_box_columns_from_numeric_columns(roles: ColumnRoles) -> list[BoxColumns]:
    """Return four numeric columns that are named like coordinates, as bbox_0 is, or else any four adjacent ones."""
    table, formats = roles.table, [_CORNERS, _CORNER_AND_SIZE]
    words = {
        index: normalize_column_words(table.header[index])
        for index in roles.free_indices
        if _parse_number(table.columns[index][0]) is not None
    }
    named_indices = [index for index in words if _COORDINATE_WORDS.search(words[index])]
    sizes = {index for index in named_indices if words[index].endswith(("width", "height"))}
    if len(named_indices) >= 4 and len(sizes.intersection(named_indices[:4])) <= 2:
        y = [index for index in named_indices[:4] if _VERTICAL_WORDS.search(words[index])]
        x = [index for index in named_indices[:4] if index not in y]
        indices = [x[0], y[0], x[1], y[1]] if len(y) == 2 else named_indices[:4]
        return [BoxColumns(indices, [_CORNER_AND_SIZE] if indices[-1] in sizes else formats, is_known=False)]
    usable = {index for index in words if index in named_indices or not is_attribute_name(words[index])}
    windows = (range(index, index + 4) for index in sorted(usable))
    return [
        BoxColumns([*window], [_CORNER_AND_SIZE] if window[-1] in sizes else formats, is_known=False, is_named=False)
        for window in windows
        if usable >= {*window}
    ]


@functools.cache
def _match_box_coordinate_keys(keys: tuple[str, ...]) -> BoxColumns | None:
    """Return where a box's four coordinates are among the `keys` of a JSON-like cell."""
    return next(iter(_match_box_coordinate_names(dict(enumerate(keys)))), None)


def _parse_box_cell(cell: str, column_name: str) -> list[str]:
    """Return the numbers in `cell`. Keyed coordinates are put in order, and a polygon gives its enclosing corners."""
    if is_image(cell):
        return []
    keyed = _KEYED_NUMBER.findall(cell)
    if columns := _match_box_coordinate_keys(tuple(key for key, _ in keyed)):
        return [keyed[index][1] for index in columns.indices]
    numbers = _NUMBER.findall(cell)
    if len(numbers) >= 6 and "polygon" in column_name.lower():
        return [extreme(numbers[axis::2], key=float) for extreme in (min, max) for axis in (0, 1)]
    return numbers


def _parse_number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _read_image_size(path: Path) -> Size | None:
    """Return the upright size from the file's header, or None for a file that the integrity check will report."""
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            # Pillow reports a TIFF's size upright already, and would decode a PNG to look for its EXIF data.
            has_exif = image.format != "TIFF" and "exif" in image.info
            is_rotated = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_rotated else image.size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


class _BoxColumnCropper:
    """Compares one set of box columns with the sizes of the images."""

    def __init__(
        self,
        root: Path,
        roles: ColumnRoles,
        columns: BoxColumns,
        paths: list[str],
        get_size: Callable[[str], Size | None],
    ) -> None:
        self.root, self.table, self.columns, self.paths, self.get_size = root, roles.table, columns, paths, get_size
        self.names = [self.table.header[index] for index in columns.indices]
        self.subject = f"the box in {', '.join(map(repr, self.names))}"
        self.sample = [
            row for row in range(0, len(paths), math.ceil(len(paths) / SAMPLE_SIZE)) if self.parse_box_values(row)
        ]
        values = [value for row in self.sample for value in self.parse_box_values(row)]
        self.is_normalized = any(0 < value < 1 for value in values) and max(values) <= 1.1

    def parse_box_values(self, row: int) -> list[float]:
        """Return the row's four numbers, or an empty list if one is missing."""
        cells = [self.table.columns[index][row] for index in self.columns.indices]
        numbers = list(map(_parse_number, _parse_box_cell(cells[0], self.names[0]) if len(cells) == 1 else cells))
        valid_numbers = [number for number in numbers if number is not None]
        return valid_numbers if len(valid_numbers) == len(numbers) == 4 else []

    def get_corners(self, row: int, box_format: tuple[str, ...], size: Size) -> Corners:
        scales = size * 2 if self.is_normalized else (1, 1, 1, 1)
        return _CONVERTERS[box_format](
            *(value * scale for value, scale in zip(self.parse_box_values(row), scales, strict=True))
        )

    def list_boxes(self, rows: Sequence[int], box_format: tuple[str, ...]) -> list[tuple[Corners, Size]]:
        sizes = {row: size for row in rows if (size := self.get_size(self.paths[row]))}
        return [(self.get_corners(row, box_format, size), size) for row, size in sizes.items()]

    def has_uncropped_frames(self) -> bool:
        if not self.sample:
            return False
        if not self.columns.is_named:
            return not self.is_normalized and bool(self._list_box_formats_fitting_images(self.sample, MINIMUM_SIDE))
        if len(set(self.paths)) < len(self.paths) and self._has_several_boxes_per_file():
            return True
        boxes_by_format = [self.list_boxes(self.sample, box_format) for box_format in self.columns.formats]
        if any(all(_box_size_equals_image_size(*box) for box in boxes) for boxes in boxes_by_format):
            return False
        fraction = min(sum(_is_box_in_source_frame(*box) for box in boxes) / len(boxes) for boxes in boxes_by_format)
        if fraction >= MINIMUM_CROP_FRACTION and not self.is_normalized:
            return False
        if fraction or self.is_normalized:
            reason = "is in fractions of the image size" if self.is_normalized else "lies outside some images"
            raise InputError(
                f"{self.subject} {reason}, so the images may be whole frames or crops. To crop them to the boxes, "
                f"{format_config_advice(self.root, 'boxes: crop')}; if they are crops already, `boxes: unused`"
            )
        return True

    def _list_box_formats_fitting_images(self, rows: Sequence[int], minimum_side: int = 0) -> list[tuple[str, ...]]:
        """Return the formats in which the boxes of all `rows` are inside their images."""
        return [
            box_format
            for box_format in self.columns.formats
            if all(_is_box_inside_image(*box, minimum_side) for box in self.list_boxes(rows, box_format))
        ]

    def _has_several_boxes_per_file(self) -> bool:
        rows = zip(self.paths, *(self.table.columns[index] for index in self.columns.indices), strict=True)
        return len(set(rows)) > len(set(self.paths))

    def make_ambiguous_box_error(self, cause: str) -> InputError:
        def format_line(box_format: tuple[str, ...]) -> str:
            cell_roles = [role for role, candidate in _CELL_FORMATS.items() if candidate == box_format]
            roles = dict(zip(self.names, cell_roles if len(self.names) == 1 else box_format, strict=True))
            return format_config_mapping_line(self.root, "columns", roles)

        first, *others = map(format_line, self._list_box_formats_fitting_images(self.sample) or self.columns.formats)
        return InputError(
            f"{self.subject} {cause}. To crop to it, {format_config_advice(self.root, first)}"
            f"{''.join(f', or `{line}`' for line in others)}; if the images are crops already, `boxes: unused`"
        )

    def build_crop_references(self) -> list[str]:
        rows, formats = range(len(self.paths)), self.columns.formats
        if (incomplete := next((row for row in rows if not self.parse_box_values(row)), None)) is not None:
            raise self.table.make_error(incomplete, f"{self.subject} does not have four numbers")
        if len(formats) > 1:
            formats = self._list_box_formats_fitting_images(rows)
            if len(formats) != 1:
                raise self.make_ambiguous_box_error("has more than one possible format")
        return [self._build_crop_reference(row, formats[0]) for row in rows]

    def _build_crop_reference(self, row: int, box_format: tuple[str, ...]) -> str:
        path = self.paths[row]
        if not (size := self.get_size(path)):
            return path
        corners = zip(self.get_corners(row, box_format, size), size * 2, strict=True)
        box = Box(*(min(max(round(value), 0), limit) for value, limit in corners))
        if box.left >= box.right or box.top >= box.bottom:
            raise self.table.make_error(row, f"{self.subject} contains no pixel of {path} ({size[0]}×{size[1]})")
        return path if box == (0, 0, *size) else format_image_reference(path, box)


def _box_size_equals_image_size(corners: Corners, size: Size) -> bool:
    left, top, right, bottom = corners
    return max(abs(right - left - size[0]), abs(bottom - top - size[1])) <= SIZE_TOLERANCE


def _is_box_in_source_frame(corners: Corners, size: Size) -> bool:
    """Return whether the box can only refer to a larger frame, from which the image was cut."""
    left, top = corners[:2]
    return (
        left >= size[0]
        or top >= size[1]
        or (_box_size_equals_image_size(corners, size) and max(left, top) > SIZE_TOLERANCE)
    )


def _is_box_inside_image(corners: Corners, size: Size, minimum_side: int) -> bool:
    left, top, right, bottom = corners
    is_large = min(right - left, bottom - top) >= minimum_side
    return is_large and -1 <= left < right <= size[0] + 1 and -1 <= top < bottom <= size[1] + 1
