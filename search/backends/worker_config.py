"""The configuration that all workers of a run share, and how a worker opens the store and the data on its node."""

import socket
from dataclasses import dataclass
from pathlib import Path

from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import SplitData, prepare_cross_dataset_split, prepare_split
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.io.atomic_write import write_atomically
from mdfe.io.locking import get_cache_directory
from mdfe.training.checkpoint import WeightsFile
from search.storage.result_store import ResultStore
from search.study.trial import SplitKey


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    storage: str
    store_id: str | None
    data: Path | None  # None for the demo.
    data_keys: dict[SplitKey, tuple[str, str]]  # The expected `train_key` and `scored_key` of each split.
    cache: Path | None  # None on a cluster, where each node has its own.
    weights: dict[str, WeightsFile]  # The driver's files, by name.
    hardware: Hardware
    threads: int
    device_share: float  # The fraction of a device that a trial uses, for counting device-hours.

    @property
    def node_cache(self) -> Path:
        return self.cache or get_cache_directory(Path.home() / ".cache" / "mdfe")

    def open_store(self, marker_file: str | None = None) -> ResultStore:
        """Open the driver's store. The driver has just written `marker_file`, so a copy of the store lacks it."""
        store = ResultStore(self.storage)
        if store.id != self.store_id or (marker_file and not store.has_marker_file(marker_file)):
            raise InputError(
                f"the node {socket.gethostname()} does not share the storage {self.storage}; pass --storage with "
                "a directory that is mounted at the same path on every node, or with s3://BUCKET/PATH"
            )
        return store

    def load_split(self, split: SplitKey) -> SplitData:
        """Read `split` on this node, and verify that its images are those that the driver planned with."""
        node, path, cache = f"the node {socket.gethostname()}", self.data, self.node_cache
        try:
            data = prepare_split(
                open_dataset(path, cache), split.name, cache, validation_fraction=split.validation_fraction
            )
            if split.is_cross_dataset:
                path = split.evaluation_path
                data = prepare_cross_dataset_split(data, open_dataset(path, cache), cache)
        except InputError as error:
            raise InputError(f"{node} cannot read the dataset; put it at {path} on every node: {error}") from None
        if (data.train_key, data.scored_key) != self.data_keys[split]:
            raise InputError(f"the dataset at {path} on {node} is different from the driver's; copy it again")
        return data

    def get_weights_file(self, name: str, store: ResultStore) -> WeightsFile | None:
        """Return the driver's file or, on a cluster, this node's copy of the uploaded file."""
        if name not in self.weights or self.cache:
            return self.weights.get(name)
        file_name = self._get_upload_name(name)
        if not (path := self.node_cache / "weights" / file_name).exists():
            if (content := store.get_weights(file_name)) is None:
                return None
            write_atomically(path, content)
        return WeightsFile(name, path)

    def upload_weights(self, store: ResultStore) -> None:
        for name, file in self.weights.items():
            if not store.has_weights(file_name := self._get_upload_name(name), file.path.stat().st_size):
                store.put_weights(file_name, file.read_verified_bytes())

    def _get_upload_name(self, name: str) -> str:
        return f"{hash_values('checked', name)}{self.weights[name].path.suffix}"
