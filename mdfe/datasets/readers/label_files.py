"""Finding the files that may hold labels, sampling them, and parsing delimited text and Parquet."""

import csv
import io
import itertools
import os
import re
import sys
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mdfe.datasets.dataset_config import CONFIG_FILE_NAME
from mdfe.datasets.readers.file_listing import exclude_command_outputs, is_image, read_text
from mdfe.errors import InputError, prefix_errors

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
CHUNK_ROWS = 4096
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")


@dataclass(frozen=True)
class RawTable:
    header: list[str]  # 1-based column numbers if the file has no header.
    columns: list[list[str]]
    line_numbers: Sequence[int]  # Per row.
    has_header: bool = True

    def make_error(self, row_index: int, message: str) -> InputError:
        return InputError(f"line {self.line_numbers[row_index]}: {message}")


def read_raw_table(path: Path, is_header: Callable[[list[str]], bool], text: str | None = None) -> RawTable:
    """Parse `path`, or `text` if only a sample of a delimited file is needed. The table has at least one row."""
    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
    if text is None and not is_parquet:
        text = read_text(path)
    with prefix_errors(f"{path}: "):
        table = _read_parquet(path) if is_parquet else _parse_delimited_text(text or "", is_header)
        if not table.line_numbers:
            raise InputError("lists no image")
    return table


def _read_parquet(path: Path) -> RawTable:
    import pyarrow  # Slow to import, and few datasets need it.
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            for column in file.schema_arrow:
                if pyarrow.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
                    raise InputError(
                        f"the column '{column.name}' embeds the images; save them as files, and list their paths"
                    )
            table = file.read()
        columns = [_format_parquet_cells(column.to_pylist()) for column in table.columns]
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise InputError(f"cannot be read as Parquet: {error}") from None
    return RawTable(table.column_names, columns, range(1, table.num_rows + 1))


def _format_parquet_cells(values: list[object]) -> list[str]:
    """Null becomes an empty cell. pandas stores an integer column with nulls as floats, so 7.0 becomes 7."""

    def format_cell(value: object) -> str:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value).strip()
        return text[:-2] if isinstance(value, float) and _INTEGRAL_FLOAT.fullmatch(text) else text

    return ["" if value is None else format_cell(value) for value in values]


def _parse_delimited_text(text: str, is_header: Callable[[list[str]], bool]) -> RawTable:
    lines = io.StringIO(text, newline=None).readlines()
    skipped_count, separator, header, has_header = _detect_header_and_separator(lines, is_header)
    columns: list[list[str]] = [[] for _ in header]
    line_numbers = array("q")
    for chunk in itertools.batched(_parse_rows(lines, skipped_count, separator, len(header)), CHUNK_ROWS):
        numbers, rows = zip(*chunk, strict=True)
        line_numbers.extend(numbers)
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
            # Labels repeat, so interning them saves most of their memory. Paths do not.
            column.extend(cells if is_image(cells[0]) else map(sys.intern, cells))
    return RawTable(header, columns, line_numbers, has_header)


def _parse_rows(lines: list[str], skipped_count: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[skipped_count:], delimiter=separator, skipinitialspace=True)
    previous_line = skipped_count
    try:
        for raw_cells in reader:
            cells, line = list(map(str.strip, raw_cells)), skipped_count + reader.line_num
            if line > previous_line + 1 and any(map(is_image, re.split(r"[,;\t|\n]", "\n".join(cells))[len(cells) :])):
                raise InputError(f"line {previous_line + 1}: a quote is not closed, so a cell contains the next rows")
            previous_line = line
            if len(cells) != width:
                if any(cells[width:]):
                    raise InputError(f"line {line}: more cells than the header has; quote the names")
                cells = (cells + [""] * width)[:width]
            if any(cells):
                yield line, cells
    except csv.Error as error:
        raise InputError(f"line {skipped_count + reader.line_num}: {error}") from None


def _split_line(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line[:10_000].rstrip()], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _detect_header_and_separator(
    lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str], bool]:
    """Return the number of lines before the first row, the separator, the column names, and `has_header`."""
    first_lines = [
        (number, line) for number, line in enumerate(lines[: MAX_TITLE_LINES + 1], 1) if line.strip(SEPARATORS + " \n")
    ]
    # Spaces separate columns only in the first line, because a title has them too.
    candidates = [(number, line, separator) for number, line in first_lines for separator in SEPARATORS]
    for number, line, separator in candidates + [(number, line, " ") for number, line in first_lines[:1]]:
        header = _split_line(line, separator)
        if is_header(header) and not any(map(is_image, header)):
            return number, separator, header, True
    # With unknown column names, the header is the line above the first that has an image.
    for index, (_, line) in enumerate(first_lines):
        rows = {
            separator: row for separator in SEPARATORS + " " if any(map(is_image, row := _split_line(line, separator)))
        }
        if not rows:
            continue
        widest_first = sorted(rows, key=lambda separator: len(rows[separator]) == 1)
        if not index:
            # A space in a lone path is not a separator.
            separator = next(candidate for candidate in widest_first if candidate != " " or len(rows) == 1)
            return 0, separator, [str(number + 1) for number in range(len(rows[separator]))], False
        for separator in widest_first:
            if len(header := _split_line(first_lines[index - 1][1], separator)) == len(rows[separator]):
                return first_lines[index - 1][0], separator, header, True
        break
    raise InputError("no header with the columns `path` and `identity` (and optionally `camera` and `split`)")


SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".ods")
BINARY_SUFFIXES = (".xls", ".mat", ".npy", ".pkl", ".pickle", ".h5", ".hdf5", ".feather", ".arrow")
LIST_SUFFIXES = (*TABLE_SUFFIXES, ".lst", ".list", ".dat", ".tab")
_LABEL_SUFFIXES = (
    *LIST_SUFFIXES,
    ".json",
    ".jsonl",
    ".ndjson",
    ".xml",
    ".yaml",
    ".yml",
    *SPREADSHEET_SUFFIXES,
    *BINARY_SUFFIXES,
)
LABEL_WORDS = re.compile(
    r"label|anno|identit|split|box|camera|track|(?<![a-z])(gt|ground.?truth|p?ids?|idx|cams?)(?![a-z])"
)
# Documentation, checksums, Excel's lock files, and the hash-named files of the image cache and the store.
_NON_LABEL_NAME = re.compile(r"(readme|licen[cs]e|citation|changelog|md5|sha\d|checksum|~\$).*|[0-9a-f-]{16,}\.json")
_MISNAMED_CONFIG = re.compile(r"mdfe[-_ .]?datasets?(\.ya?ml)*(\.txt)?")
MAX_SEARCH_DEPTH = 3
MAX_SUBDIRECTORIES, SAMPLED_SUBDIRECTORIES = 50, 5
MAX_SEARCHED_DIRECTORIES = 300
MAX_FILES_PER_SUFFIX = 100  # Per directory. More files than this are per-image annotations.
MAX_COMPLETE_BYTES = 1_000_000
SAMPLE_BYTES, SAMPLE_BLOCKS = 200_000, 16


def find_label_files(directory: Path, max_depth: int = MAX_SEARCH_DEPTH) -> Iterator[Path]:
    """Search breadth first. Of more than MAX_SUBDIRECTORIES siblings, which hold identities, only a few are entered."""
    queue = [(directory, 0)]
    for current, depth in queue:
        try:
            with os.scandir(current) as entries:
                others = [
                    entry for entry in entries if not is_image(entry.name) and not entry.name.startswith((".", "__"))
                ]
        except OSError:  # A reader reports the directories that it needs.
            continue
        subdirectories = []
        suffix_counts: Counter[str] = Counter()
        for entry in sorted(exclude_command_outputs(others), key=lambda entry: entry.name):
            if entry.is_dir():
                subdirectories.append(entry.name)
            elif suffix_counts[
                suffix := entry.name.rpartition(".")[2]
            ] < MAX_FILES_PER_SUFFIX and _is_label_file_candidate(entry):
                suffix_counts[suffix] += 1
                yield Path(entry.path)
        if len(subdirectories) > MAX_SUBDIRECTORIES:
            words = [name for name in subdirectories if not re.search(r"\d", name)][:MAX_SUBDIRECTORIES]
            subdirectories = list(dict.fromkeys(subdirectories[:SAMPLED_SUBDIRECTORIES] + words))
        if depth < max_depth:
            queue += [(current / name, depth + 1) for name in subdirectories][: MAX_SEARCHED_DIRECTORIES - len(queue)]


def _is_label_file_candidate(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    has_label_format = name.endswith(_LABEL_SUFFIXES) or ("." not in name and LABEL_WORDS.search(name))
    return (
        bool(has_label_format) and name != CONFIG_FILE_NAME and not _NON_LABEL_NAME.fullmatch(name) and entry.is_file()
    )


def reject_misnamed_dataset_config(directory: Path) -> None:
    """Reject a file such as mdfe-dataset.yml, or Notepad's mdfe-dataset.yaml.txt, which would have no effect."""
    if not (directory / CONFIG_FILE_NAME).exists():
        for path in directory.glob("mdfe*", case_sensitive=False):
            if _MISNAMED_CONFIG.fullmatch(path.name.lower()) and path.is_file():
                raise InputError(f"{path} would have no effect; rename it to {CONFIG_FILE_NAME}")


def read_text_sample(path: Path) -> tuple[str, bool]:
    """Return the text of `path`, and whether it is complete. A large file gives evenly spaced lines."""
    try:
        if path.suffix.lower() in SPREADSHEET_SUFFIXES and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = [
                    name for name in archive.namelist() if re.search(r"sharedStrings|sheet1\.xml|^content", name)
                ]
                blocks, is_complete = [archive.open(name).read(MAX_COMPLETE_BYTES) for name in members], False
        else:
            size = path.stat().st_size
            is_complete = size <= MAX_COMPLETE_BYTES
            with path.open("rb") as file:
                blocks = [file.read()] if is_complete else []
                for index in range(0 if is_complete else SAMPLE_BLOCKS):
                    block_size = SAMPLE_BYTES // SAMPLE_BLOCKS
                    file.seek((size - block_size) * index // (SAMPLE_BLOCKS - 1))
                    block = file.read(block_size)
                    blocks.append(block[block.find(b"\n") + 1 if index else 0 : block.rfind(b"\n") + 1 or None])
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None
    # Without its NUL bytes, UTF-16 and UTF-32 text still shows ASCII file names.
    return b"".join(blocks).replace(b"\0", b"").decode("utf-8-sig", errors="ignore"), is_complete
