"""MLflow's artifacts as a directory of files.

MLflow's client can neither delete an artifact nor address one that belongs to an experiment, so this uses its artifact
repositories, which are not public API.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from reports.tracking.client import TrackingClient


@dataclass(frozen=True)
class ArtifactDirectory:
    repository: ArtifactRepository
    path: str

    @classmethod
    def from_location(cls, tracking: TrackingClient, location: str, path: str) -> ArtifactDirectory:
        """`location` is a run's `artifact_uri` or an experiment's `artifact_location`."""
        return cls(get_artifact_repository(location, tracking_uri=tracking.uri), path)

    def __truediv__(self, name: str) -> ArtifactDirectory:
        return ArtifactDirectory(self.repository, f"{self.path}/{name}")

    def list_files(self) -> list[str]:
        return [info.path.rpartition("/")[2] for info in self.repository.list_artifacts(self.path) if not info.is_dir]

    def read_file(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            return Path(self.repository.download_artifacts(f"{self.path}/{name}", directory)).read_bytes()

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write in the order given."""
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
                self.repository.log_artifact(str(Path(directory, name)), self.path)

    def delete_files(self, names: list[str]) -> None:
        for name in names:
            self.repository.delete_artifacts(f"{self.path}/{name}")

    def copy_to(self, target: ArtifactDirectory) -> None:
        if self.repository.list_artifacts(self.path):
            with tempfile.TemporaryDirectory() as directory:
                target.repository.log_artifacts(self.repository.download_artifacts(self.path, directory), target.path)
