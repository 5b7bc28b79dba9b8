"""Atomic file writes: a reader never observes a partially written file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
CHUNK_BYTES = 32 * 2**20


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Create or replace `path`. With `durable`, fsync first, so that a power failure cannot leave it empty."""
    with _write_temporary_file(path, content, durable) as temporary_path:
        temporary_path.replace(path)


def create_exclusively(path: Path, content: bytes) -> bool:
    """Create `path` atomically. Return False if it exists, or if the file system has no hard links."""
    with _write_temporary_file(path, content, durable=True) as temporary_path:
        try:
            path.hardlink_to(temporary_path)
        except OSError:
            return False
    return True


@contextmanager
def _write_temporary_file(path: Path, content: bytes, durable: bool) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            for start in range(0, len(content), CHUNK_BYTES):
                file.write(memoryview(content)[start : start + CHUNK_BYTES])
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
                if durable and len(content) > CHUNK_BYTES and hasattr(os, "posix_fadvise"):
                    # Recycling page-cache pages is faster than allocating more, and evicts no cached images.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)
