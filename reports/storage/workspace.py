"""A workspace's paths, and the ID that distinguishes it from others on a shared store or tracking server."""

import json
import os
import uuid
from pathlib import Path
from urllib.parse import unquote

from mdfe.errors import redact_credentials
from mdfe.fingerprint.digests import hash_values
from mdfe.io.atomic_write import write_atomically

DATABASE_FILENAME = "mlflow.db"
ARTIFACTS_DIRECTORY = "mlflow-artifacts"
ID_FILENAME = ".workspace.json"
DAMAGED_DATABASE_ADVICE = (
    f"Move {DATABASE_FILENAME}* out of the workspace, then repeat each search.run and search.record: results are in "
    "the store, so nothing that finished trains again."
)


def is_read_only(workspace: Path) -> bool:
    return workspace.exists() and not os.access(workspace, os.W_OK)


def can_write_database(workspace: Path) -> bool:
    return (workspace / DATABASE_FILENAME).exists() and not is_read_only(workspace)


def is_workspace_database_uri(tracking_uri: str | None, workspace: Path) -> bool:
    if not tracking_uri:
        return True
    path = tracking_uri.removeprefix("sqlite:///")
    own_path = workspace.resolve() / DATABASE_FILENAME
    return path != tracking_uri and own_path in (Path(path).resolve(), Path(unquote(path)).resolve())


def hash_tracking_uri(tracking_uri: str | None, workspace: Path) -> str:
    """Return an identifier without credentials; empty for the workspace's own database, so that it can be moved."""
    return (
        ""
        if is_workspace_database_uri(tracking_uri, workspace)
        else hash_values(redact_credentials(str(tracking_uri)).rstrip("/"))
    )


def read_workspace_id(workspace: Path) -> str | None:
    """Return the workspace's ID; None if it has never written to a tracking server or an external store."""
    return _read_id_file(workspace).get("id")


def assign_workspace_id(workspace: Path) -> str:
    """Return the ID of the absolute path `workspace`. A moved workspace keeps its ID, and a copy gets a new one."""
    stored = _read_id_file(workspace)
    if stored.get("path") == str(workspace):
        return stored["id"]
    is_moved = bool(stored) and _read_id_file(Path(stored["path"])) != stored
    is_alias = bool(stored) and not is_moved and workspace.samefile(stored["path"])  # A second mount point.
    workspace_id = stored["id"] if is_moved or is_alias else uuid.uuid4().hex
    write_atomically(workspace / ID_FILENAME, json.dumps({"id": workspace_id, "path": str(workspace)}).encode())
    return workspace_id


def add_workspace_id_to_title(title: str, workspace_id: str) -> str:
    """Return `nla (veri, workspace 5e1f03ab)` for the title `nla (veri)`."""
    start, _, copy_number = title.rpartition(")")
    return f"{start}, workspace {workspace_id[:8]}){copy_number}"


def _read_id_file(workspace: Path) -> dict[str, str]:
    try:
        stored = json.loads((workspace / ID_FILENAME).read_bytes())
        return {"id": stored["id"], "path": stored["path"]}
    except FileNotFoundError, NotADirectoryError, PermissionError, ValueError, KeyError, TypeError:
        return {}
