"""A file of fixed-size records that several processes may fill at once, with or without a working lock.

Record `i` has the same bytes whoever produces it, and is written at offset `i * record_bytes`. The file is never
truncated or appended to, so concurrent writers only repeat each other's writes. A sidecar file holds the number of
leading records that have been synced to disk. The lock only avoids duplicate work.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from mdfe.io.atomic_write import write_atomically
from mdfe.io.locking import lock_file

COMMIT_INTERVAL = 1024  # Records between fsyncs, and therefore the maximum that a killed writer loses.


def fill_record_file(
    path: Path, record_count: int, record_bytes: int, generate_records: Callable[[int], Iterable[bytes]]
) -> None:
    """Write the missing records. `generate_records(start)` yields those from index `start` to the last."""
    if _read_committed_count(path, record_bytes) >= record_count:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with lock_file(path.with_suffix(".lock")), path.open("r+b") as file:
        start = _read_committed_count(path, record_bytes)
        if start >= record_count:
            return
        file.seek(start * record_bytes)
        for written_count, record in enumerate(generate_records(start), start + 1):
            file.write(record)
            if written_count % COMMIT_INTERVAL == 0 or written_count == record_count:
                file.flush()
                os.fsync(file.fileno())
                write_atomically(_get_count_path(path), str(written_count).encode())


def _read_committed_count(path: Path, record_bytes: int) -> int:
    try:
        return min(int(_get_count_path(path).read_bytes()), path.stat().st_size // record_bytes)
    except (FileNotFoundError, ValueError):
        return 0


def _get_count_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.count")
