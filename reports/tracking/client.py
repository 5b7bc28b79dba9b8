"""Opening MLflow: SQLite in the workspace, or a server.

Creating the SQLite file, reopening it and following a moved workspace bypass MLflow's public API. Its client would
create the file with an artifact root in the working directory, and keep it open; and no call changes an experiment's
artifact location.
"""

import logging
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from mdfe.cli.command_line import TRACKING_URI_VARIABLE, resolve_tracking_uri
from mdfe.errors import InputError, redact_credentials
from reports.storage.workspace import (
    ARTIFACTS_DIRECTORY,
    DAMAGED_DATABASE_ADVICE,
    DATABASE_FILENAME,
    hash_tracking_uri,
)

# SQLite's messages, since MLflow passes on the text of an error but not its type.
_DAMAGE = re.compile(r"file is not a database|database disk image is malformed|malformed database schema|no such table")
_DISK_FULL = "database or disk is full"

# This logger prints the traceback of each database error that MLflow then raises.
logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)


class TrackingError(OSError):
    """MLflow could not be read or written."""


@contextmanager
def translate_tracking_errors(database: Path | str = f"the workspace's {DATABASE_FILENAME}") -> Iterator[None]:
    """Raise the errors of MLflow and of its database as a one-line `TrackingError`."""
    try:
        yield
    except TrackingError:
        raise
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        if damage := _DAMAGE.search(str(error)):
            raise TrackingError(f"{database} is damaged ({damage[0]}). {DAMAGED_DATABASE_ADVICE}") from None
        raise TrackingError(
            f"MLflow: {_DISK_FULL if _DISK_FULL in str(error) else format_redacted_error(error)}"
        ) from None


class TrackingClient:
    def __init__(self, workspace: Path, uri: str | None, *, create: bool = False) -> None:
        """Open `uri`, else $MLFLOW_TRACKING_URI, else the workspace's database, which `create` allows to be new."""
        self.workspace = workspace.resolve()
        self._option_name = "--tracking-uri" if uri else TRACKING_URI_VARIABLE
        uri, database_path = resolve_tracking_uri(uri), self.workspace / DATABASE_FILENAME
        self.server_hash = hash_tracking_uri(uri, workspace)
        self.is_embedded = not self.server_hash
        self.uri = _format_sqlite_uri(database_path) if self.is_embedded else str(uri)
        if not self.is_embedded:
            try:
                with translate_tracking_errors(redact_credentials(self.uri)):
                    self._connect()
            except (TrackingError, ImportError) as error:  # A database's driver may not be installed.
                raise InputError(f"{self._option_name} cannot be used: {error}") from None
            return
        if not create and not database_path.exists():
            raise InputError(
                f"{workspace} has no {DATABASE_FILENAME}; run a study, or pass the --output or --tracking-uri it used"
            )
        with translate_tracking_errors(database_path):
            _create_or_relocate_database(database_path, (self.workspace / ARTIFACTS_DIRECTORY).as_uri())
            self._connect()

    def _connect(self) -> None:
        self.client = MlflowClient(self.uri, registry_uri=self.uri)
        if self.is_embedded:  # MLflow keeps connections for the process's lifetime, also to a file that was deleted.
            self.client._tracking_client.store.engine.dispose()
        self.client.search_experiments(max_results=1)

    def describe_location(self) -> str:
        """Return the database's path, or the URI without credentials and the unused local database, if any."""
        database_path = self.workspace / DATABASE_FILENAME
        if self.is_embedded:
            return str(database_path)
        unused_database = f", not {database_path}" * database_path.exists()
        return f"{redact_credentials(self.uri)} (from {self._option_name}){unused_database}"

    def get_artifact_location(self, name: str) -> str | None:
        """Return the artifact URI for a new experiment; None for a server, which assigns its own."""
        is_server = self.uri.startswith(("http", "databricks"))
        return None if is_server else (self.workspace / ARTIFACTS_DIRECTORY / name).as_uri()


def open_workspace_database(workspace: Path) -> TrackingClient:
    """Return a client for the workspace's database, creating it if necessary. $MLFLOW_TRACKING_URI is ignored."""
    return TrackingClient(workspace, _format_sqlite_uri(workspace.resolve() / DATABASE_FILENAME), create=True)


def fetch_all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    page = search(*arguments, **options)
    items = list(page)
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        items += page
    return items


def format_redacted_error(error: Exception) -> str:
    return redact_credentials(" ".join(str(error).split()))[:400]


def _format_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path), safe='/ ')}"


def _create_or_relocate_database(path: Path, artifact_root: str) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _create_database(path, artifact_root)
    _update_artifact_paths_in_database(path, artifact_root)


def _create_database(path: Path, artifact_root: str) -> None:
    """Create the database under a temporary name: a kill or a reader during its schema migration would corrupt it."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".new-") as directory:
        SqlAlchemyStore(_format_sqlite_uri(Path(directory, path.name)), artifact_root).engine.dispose()
        Path(directory, path.name).rename(path)


def _update_artifact_paths_in_database(path: Path, artifact_root: str) -> None:
    """MLflow stores absolute paths. That of its default experiment, which cannot be deleted, gives the old root."""
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        (location,) = database.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        if (old_root := location.removesuffix("0")) != f"{artifact_root}/":
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old_root, "new": f"{artifact_root}/"},
                )
