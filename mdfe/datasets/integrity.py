"""Hashing image files, and detecting missing, truncated and duplicate ones."""

import json
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mdfe.cli.formatting import format_count
from mdfe.datasets.dataset import encode_labels
from mdfe.datasets.decoding import PixelTraits, decode_image, read_pixel_traits
from mdfe.datasets.geometry import hash_image, parse_image_reference
from mdfe.device.resources import ProgressWrapper, hide_progress, map_in_threads, split_range
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.io.atomic_write import write_atomically

CHUNK_SIZE = 128
# Threads are slower than a loop below this time per file. The margin is how far the loop may lag behind that rate.
SERIAL_SECONDS_PER_FILE, SERIAL_MARGIN_SECONDS = 30e-6, 0.05
# The last bytes of a complete JPEG and PNG. Any other file must be decoded to detect truncation.
END_MARKERS = (b"\xff\xd9", b"IEND\xaeB`\x82")
TAIL_BYTES = 4096
HASH_CACHE_FORMAT = 3  # Earlier formats lack `PixelTraits`.
PNG_BIT_DEPTH_OFFSET, PNG_COLOUR_TYPE_OFFSET, PNG_ALPHA_FLAG = 24, 25, 4


def map_files[T](
    function: Callable[[int, str], T], root: Path, paths: Sequence[str], progress: ProgressWrapper, label: str
) -> Iterator[T]:
    """Call `function` with each index and absolute path on all cores, and yield the results in order.

    After the first unreadable file nothing is yielded, but all files are processed, so that the error names every one.
    """

    def process_chunk(chunk: range) -> tuple[list[T], list[str]]:
        results, chunk_errors = [], []
        for index in chunk:
            path = name if (name := paths[index]).startswith("/") else f"{root}/{name}"
            try:
                results.append(function(index, path))
            except (OSError, ValueError) as error:
                chunk_errors.append(f"{path}: {str(getattr(error, 'strerror', error)).removeprefix(f'{path}: ')}")
        return results, chunk_errors

    file_errors: list[str] = []
    chunks = split_range(len(paths), CHUNK_SIZE)
    for results, chunk_errors in progress(
        _map_chunks_serially_or_in_threads(process_chunk, chunks), len(chunks), label
    ):
        file_errors += chunk_errors
        if not file_errors:
            yield from results
    if file_errors:
        raise make_file_list_error(
            f"{format_count(len(file_errors), 'image')} cannot be read; restore or remove:", sorted(file_errors)
        )


def _map_chunks_serially_or_in_threads[T](function: Callable[[range], T], chunks: list[range]) -> Iterator[T]:
    """Run on this thread while the time per file is below `SERIAL_SECONDS_PER_FILE`, then on all cores."""
    start_time = time.perf_counter()
    for index, chunk in enumerate(chunks):
        if time.perf_counter() - start_time > SERIAL_MARGIN_SECONDS + SERIAL_SECONDS_PER_FILE * chunk.start:
            yield from map_in_threads(function, chunks[index:])
            return
        yield function(chunk)


def validate_and_checksum_images(
    root: Path, paths: Sequence[str], progress: ProgressWrapper = hide_progress
) -> np.ndarray:
    """Raise InputError for missing and truncated files, by reading only the last `TAIL_BYTES` of each.

    Return a checksum per file, which is equal for duplicates and rarely for other files.
    """

    def compute_checksum(index: int, reference: str) -> int:
        path, box = parse_image_reference(reference)
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            size = os.lseek(file, 0, os.SEEK_END)
            tail = os.pread(file, TAIL_BYTES, max(0, size - TAIL_BYTES))
        finally:
            os.close(file)
        if not tail.endswith(END_MARKERS):
            decode_image(path, 1)
        return (size % 2**31) << 32 | zlib.crc32(tail, hash(box) % 2**32 if box else 0)

    return np.fromiter(map_files(compute_checksum, root, paths, progress, "Checking images"), np.int64)


def assign_content_ids(root: Path, paths: Sequence[str], progress: ProgressWrapper = hide_progress) -> np.ndarray:
    """Check the files, and return an ID per file that only duplicates share. Only equal checksums are hashed."""
    _, content_ids, counts = np.unique(
        validate_and_checksum_images(root, paths, progress), return_inverse=True, return_counts=True
    )
    candidates = np.flatnonzero(counts[content_ids] > 1).tolist()

    def hash_file(index: int, reference: str) -> str:
        path, box = parse_image_reference(reference)
        return hash_image(_read_file_with_stat_signature(path)[1], box)

    hashes = map_files(hash_file, root, [paths[index] for index in candidates], progress, "Comparing")
    content_ids[candidates] = len(counts) + encode_labels(hashes)
    return content_ids


def hash_files(
    root: Path, paths: Sequence[str], cache: Path, progress: ProgressWrapper = hide_progress
) -> tuple[list[str], dict[str, PixelTraits]]:
    """Return each file's content hash, cached by size and timestamps, and the non-default traits by hash."""
    cache_path = cache / "hashes" / f"{hash_values(str(root), HASH_CACHE_FORMAT)}.json"
    try:
        cached_entries = json.loads(cache_path.read_bytes())
    except (FileNotFoundError, ValueError):
        cached_entries = {}
    traits: dict[str, PixelTraits] = {}
    is_modified = False

    def hash_file(index: int, reference: str) -> str:
        nonlocal is_modified
        path, box = parse_image_reference(reference)
        entry = cached_entries.get(paths[index])
        if not entry or not entry.startswith(signature := _format_stat_signature(os.stat(path))):  # noqa: PTH116 (a Path doubles the time)
            signature, content = _read_file_with_stat_signature(path)
            entry = signature + hash_image(content, box)
            if not _is_complete_8_bit_opaque(content):
                decode_image(path, 1)
                if (file_traits := read_pixel_traits(path)) != PixelTraits():
                    entry += f" {json.dumps(file_traits)}"
            cached_entries[paths[index]], is_modified = entry, True
        result, _, traits_json = entry.removeprefix(signature).partition(" ")
        if traits_json:
            traits[result] = PixelTraits.from_json(json.loads(traits_json))
        return result

    try:
        return list(map_files(hash_file, root, paths, progress, "Hashing images")), traits
    finally:
        if is_modified:
            write_atomically(cache_path, json.dumps(cached_entries).encode())


def _is_complete_8_bit_opaque(content: bytes) -> bool:
    """Whether the bytes are a complete JPEG, or a complete PNG of at most 8 bits without transparency."""
    if not content.endswith(END_MARKERS):
        return False
    if not content.startswith(b"\x89PNG"):
        return content.startswith(b"\xff\xd8")
    if len(header := content[: content.find(b"IDAT")]) <= PNG_COLOUR_TYPE_OFFSET:
        return False
    has_transparency = header[PNG_COLOUR_TYPE_OFFSET] & PNG_ALPHA_FLAG or b"tRNS" in header
    return header[PNG_BIT_DEPTH_OFFSET] <= 8 and not has_transparency


def _format_stat_signature(status: os.stat_result) -> str:
    # ctime detects an edit that restores mtime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "


def _read_file_with_stat_signature(path: str) -> tuple[str, bytes]:
    """Return the file's stat signature and content, with half the system calls of `open`."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(file)
        content = os.read(file, status.st_size)
        while len(content) < status.st_size and (remainder := os.read(file, status.st_size)):
            content += remainder
        return _format_stat_signature(status), content
    finally:
        os.close(file)


MAX_LISTED_FILES = 25


def make_file_list_error(heading: str, file_errors: Sequence[str]) -> InputError:
    """Return an error with the first `MAX_LISTED_FILES` lines. A longer list is written to a temporary file."""
    lines = [heading, *file_errors[:MAX_LISTED_FILES]]
    if len(file_errors) > MAX_LISTED_FILES:
        # The dataset directory is often read-only, and not every command has a workspace.
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", errors="surrogateescape", prefix="mdfe-faults-", suffix=".txt", delete=False
        ) as file:
            file.writelines(f"{file_error}\n" for file_error in file_errors)
        lines.append(f"and {len(file_errors) - MAX_LISTED_FILES:,} more; all are listed in {file.name}")
    return InputError("\n  ".join(lines))


PathContentIds = Iterable[tuple[str, Hashable]]  # Each path, with a value that is equal only for equal contents.


def find_duplicates(trained: PathContentIds, scored: PathContentIds) -> dict[str, str]:
    """Map each `scored` path whose content is also in `trained` to that training path."""
    contents = dict(scored)
    scored_contents = set(contents.values())
    originals = {content: path for path, content in trained if content in scored_contents}
    return {path: originals[content] for path, content in contents.items() if content in originals}


def make_leak_error(root: Path, split: str, duplicates: dict[str, str]) -> InputError:
    heading = (
        f"{root}: {format_count(len(duplicates), f'{split} image is', f'{split} images are')} also among the training "
        "images, byte for byte, so scores would be too high; remove one of each pair"
    )
    if split == "validation":
        heading += ", or give both one identity (validation holds out some of the training identities)"
    return make_file_list_error(
        f"{heading}:", [f"{duplicate} = {original}" for duplicate, original in sorted(duplicates.items())]
    )
