"""Named files in a directory or on S3. Writes are atomic, and an empty file counts as absent."""

import abc
import contextlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import filelock

from mdfe.errors import InputError
from mdfe.io.atomic_write import PARTIAL_SUFFIX, create_exclusively, write_atomically
from mdfe.io.locking import LEASE_SECONDS

LEASES_DIRECTORY = "claims"
_MISTYPED_URI = re.compile(r"(^|/)s3:|:[^/]*@|(^|/)[A-Z0-9]{16,}:.*@", re.IGNORECASE)


class Storage(abc.ABC):
    @abc.abstractmethod
    def read_file(self, name: str, byte_count: int | None = None) -> bytes | None:
        """Return the whole file, or at most its first `byte_count` bytes; None if it is absent."""

    @abc.abstractmethod
    def get_size(self, name: str) -> int:
        """Return the size in bytes, or 0 if the file is absent."""

    @abc.abstractmethod
    def write_file(self, name: str, content: bytes) -> None: ...

    @abc.abstractmethod
    def create_file(self, name: str, content: bytes, is_valid: Callable[[], bool] = lambda: True) -> bool:
        """Write unless the file exists and `is_valid`. Of concurrent writers, exactly one gets True."""

    @abc.abstractmethod
    def delete_file(self, name: str) -> None: ...

    @abc.abstractmethod
    def _list_directory(self, directory: str) -> tuple[dict[str, int], list[str]]:
        """Return the size of each file by name, and the names of the subdirectories."""

    def is_read_only(self) -> bool:
        """Return whether writes are known to fail. False if that cannot be detected without writing."""
        return False

    def exists(self, name: str) -> bool:
        return self.get_size(name) > 0

    def list_file_sizes(self, directory: str, *, partial: bool = False) -> dict[str, int]:
        """Return the complete files in `directory`; or with `partial`, the temporary files of writers."""
        sizes, _ = self._list_directory(directory)
        if partial:
            return {name: size for name, size in sizes.items() if name.endswith(PARTIAL_SUFFIX)}
        # Hidden files are those of file managers and NFS clients.
        return {
            name: size
            for name, size in sizes.items()
            if size and not name.endswith(PARTIAL_SUFFIX) and not name.startswith(".")
        }

    def list_subdirectories(self, directory: str) -> list[str]:
        return sorted(self._list_directory(directory)[1])

    def delete_directory(self, directory: str, last_name: str | None = None) -> None:
        """Delete the files in `directory`, and `last_name` after the others. Subdirectories stay."""
        for name in sorted(self._list_directory(directory)[0], key=lambda name: name == last_name):
            self.delete_file(f"{directory}/{name}")

    def read_json(self, name: str) -> Any:
        """Return the parsed content, or None if the file is absent or corrupt and must be written again."""
        try:
            return json.loads(self.read_file(name) or b"null")
        except ValueError:
            return None

    def write_json(self, name: str, value: Any) -> None:
        self.write_file(name, json.dumps(value, allow_nan=False).encode())


@dataclass(frozen=True)
class LocalStorage(Storage):
    root: Path

    def read_file(self, name: str, byte_count: int | None = None) -> bytes | None:
        try:
            with (self.root / name).open("rb") as file:
                return file.read(byte_count) or None
        except FileNotFoundError:
            return None

    def get_size(self, name: str) -> int:
        return _get_file_size(self.root / name)

    def write_file(self, name: str, content: bytes) -> None:
        write_atomically(self.root / name, content)

    def create_file(self, name: str, content: bytes, is_valid: Callable[[], bool] = lambda: True) -> bool:
        path = self.root / name
        if not path.exists() and create_exclusively(path, content):
            return True
        # The file exists, or the file system has no hard links. Unlike flock, a lease file excludes other nodes.
        lease_path = self.root / LEASES_DIRECTORY / f"{name.replace('/', '.')}.lease"
        with filelock.SoftFileLease(lease_path, lease_duration=LEASE_SECONDS):
            if self.exists(name) and is_valid():
                return False
            write_atomically(path, content)
            return True

    def delete_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def delete_directory(self, directory: str, last_name: str | None = None) -> None:
        super().delete_directory(directory, last_name)
        with contextlib.suppress(OSError):  # It is absent, or has subdirectories.
            (self.root / directory).rmdir()

    def is_read_only(self) -> bool:
        return self.root.exists() and not os.access(self.root, os.W_OK)

    def _list_directory(self, directory: str) -> tuple[dict[str, int], list[str]]:
        try:
            entries = list(os.scandir(self.root / directory))
        except FileNotFoundError:
            return {}, []
        sizes = {entry.name: _get_file_size(entry) for entry in entries if entry.is_file()}
        return sizes, [entry.name for entry in entries if entry.is_dir()]


def open_storage(location: str) -> Storage:
    """Return the storage at a directory's path, a file:// URI or an s3:// URI."""
    scheme, separator, _ = location.partition("://")
    try:
        if not separator:
            if _MISTYPED_URI.search(location) and not Path(location).is_dir():
                raise ValueError("it looks like a mistyped URI; write s3://BUCKET/PATH")
            return LocalStorage(Path(location))
        if scheme == "s3":
            from mdfe.io.s3 import S3Storage

            return S3Storage(location)
        if location.startswith("file:///"):
            return LocalStorage(Path(unquote(urlsplit(location).path)))
        raise ValueError("it is neither a directory nor s3://BUCKET/PATH")
    except (OSError, ValueError) as error:
        raise InputError(f"--storage {location} cannot be used: {error}") from None


def _get_file_size(path: Path | os.DirEntry[str]) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
