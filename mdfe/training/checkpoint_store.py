"""The checkpoints of a search's store, by state key. Final training reads them too. See also `search.storage`."""

import json
from pathlib import Path

from mdfe.io.storage import Storage
from mdfe.training.checkpoint import CheckpointType

CHECKPOINTS_DIRECTORY = "checkpoints"  # Files are named STATE_KEY.TYPE.
ALIASES_DIRECTORY = "aliases"  # Maps a fingerprint key to the equivalent key that its states are stored under.
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_RETENTION_ORDER = (CheckpointType.RESUME, CheckpointType.FORK, CheckpointType.END)


def resolve_store_location(workspace: Path, storage: str | None) -> str:
    """Return the URI or absolute path that `--storage` names, by default the workspace's store."""
    if storage and "://" in storage:
        return storage
    return str((Path(storage).expanduser() if storage else workspace / "store").resolve())


class CheckpointStore:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def list_types(self) -> dict[str, CheckpointType]:
        """Return the checkpoint type by state key. Of several, return the one that is retained longest."""
        return dict(sorted(self.list_sizes(), key=lambda checkpoint: _RETENTION_ORDER.index(checkpoint[1])))

    def list_sizes(self) -> dict[tuple[str, CheckpointType], int]:
        """Return the size in bytes by state key and type."""
        sizes = {}
        for name, size in self._storage.list_file_sizes(CHECKPOINTS_DIRECTORY).items():
            state_key, _, suffix = name.partition(".")
            if suffix in _RETENTION_ORDER:
                sizes[state_key, CheckpointType(suffix)] = size
        return sizes

    def read_checkpoint(self, state_key: str, checkpoint_type: CheckpointType) -> bytes | None:
        return self._storage.read_file(_format_checkpoint_path(state_key, checkpoint_type))

    def create_checkpoint(self, state_key: str, checkpoint_type: CheckpointType, content: bytes) -> bool:
        """Return False if an intact checkpoint already exists. A corrupt one is replaced."""
        path = _format_checkpoint_path(state_key, checkpoint_type)
        return self._storage.create_file(path, content, lambda: self.is_intact(state_key, checkpoint_type))

    def is_intact(self, state_key: str, checkpoint_type: CheckpointType) -> bool:
        """Whether the file has the length that its safetensors header declares. Only the header is read."""
        path = _format_checkpoint_path(state_key, checkpoint_type)
        file_size = self._storage.get_size(path)
        header_end = _LENGTH_BYTES + int.from_bytes(self._storage.read_file(path, _LENGTH_BYTES) or b"", "little")
        if header_end > file_size:
            return False
        try:
            header = json.loads((self._storage.read_file(path, header_end) or b"")[_LENGTH_BYTES:])
            data_size = max((entry["data_offsets"][1] for entry in header.values() if "dtype" in entry), default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
        return header_end + data_size == file_size

    def delete_checkpoint(self, state_key: str, checkpoint_type: CheckpointType) -> None:
        self._storage.delete_file(_format_checkpoint_path(state_key, checkpoint_type))

    def list_temporary_files(self) -> dict[str, int]:
        """Return the sizes, by name, of the partial files that killed writers left."""
        return self._storage.list_file_sizes(CHECKPOINTS_DIRECTORY, partial=True)

    def delete_temporary_file(self, name: str) -> None:
        self._storage.delete_file(f"{CHECKPOINTS_DIRECTORY}/{name}")

    def resolve_alias(self, fingerprint_key: str) -> str:
        """Return the key that the states of this fingerprint are stored under."""
        return (self._storage.read_file(f"{ALIASES_DIRECTORY}/{fingerprint_key}") or fingerprint_key.encode()).decode()

    def set_alias(self, fingerprint_key: str, stored_key: str) -> None:
        self._storage.write_file(f"{ALIASES_DIRECTORY}/{fingerprint_key}", stored_key.encode())


def _format_checkpoint_path(state_key: str, checkpoint_type: CheckpointType) -> str:
    return f"{CHECKPOINTS_DIRECTORY}/{state_key}.{checkpoint_type}"
