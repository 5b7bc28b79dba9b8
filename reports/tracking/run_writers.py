"""Two ways of writing runs: through MLflow's client, and in bulk to the workspace's own database.

The client takes five transactions and about 30 ms of CPU time for each write of a run, which would be most of the
driver's time per trial. `SqliteRunWriter` therefore inserts into MLflow's tables directly, which is not public API. A
test checks that both writers leave the same rows.
"""

import sqlite3
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_STATE

RUN_NAME_TAG = "mlflow.runName"
_MAX_BATCH_METRICS = 800  # Of a request to a server.
_MAX_BUFFERED_ROWS = 50_000  # Limits how long a transaction locks the database against the UI.
_MAX_PARAM_LENGTH, _MAX_TAG_LENGTH = 6000, 8000  # The client truncates longer values too.


class MetricPoint(NamedTuple):
    name: str
    epoch: int
    value: float
    timestamp: int  # Unix time in milliseconds, as are all times here.


class RunWriter(Protocol):
    def create_run(self, name: str, started_at: int | None, tags: Mapping[str, str]) -> str:
        """Return the ID of a new run in the state RUNNING."""

    def log_batch(
        self, run_id: str, points: Sequence[MetricPoint], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None: ...

    def set_state(self, run_id: str, state: str, ended_at: int | None) -> None: ...

    def flush(self) -> None:
        """Raise MlflowException, here at the latest, if a written run or the experiment was deleted."""


class ClientRunWriter:
    def __init__(self, client: MlflowClient, experiment_id: str) -> None:
        self._client, self._experiment_id = client, experiment_id

    def create_run(self, name: str, started_at: int | None, tags: Mapping[str, str]) -> str:
        return self._client.create_run(self._experiment_id, started_at, dict(tags), name).info.run_id

    def log_batch(
        self, run_id: str, points: Sequence[MetricPoint], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        metrics = [Metric(point.name, point.value, point.timestamp, point.epoch) for point in points]
        while len(metrics) > _MAX_BATCH_METRICS:
            self._client.log_batch(run_id, metrics[:_MAX_BATCH_METRICS])
            metrics = metrics[_MAX_BATCH_METRICS:]
        self._client.log_batch(
            run_id, metrics, [Param(*item) for item in params.items()], [RunTag(*item) for item in tags.items()]
        )

    def set_state(self, run_id: str, state: str, ended_at: int | None) -> None:
        if state == "RUNNING":
            self._client.update_run(run_id, state)
        else:
            self._client.set_terminated(run_id, state, ended_at)

    def flush(self) -> None:
        """Every write has been sent."""


# In the order of execution.
_INSERT_RUN = """
    INSERT INTO runs (
        run_uuid, name, start_time, experiment_id, artifact_uri,
        status, lifecycle_stage, user_id, source_type, source_name, source_version, entry_point_name
    )
    SELECT ?1, ?2, ?3, experiment_id, rtrim(artifact_location, '/') || '/' || ?1 || '/artifacts',
        'RUNNING', 'active', 'unknown', 'UNKNOWN', '', '', ''
    FROM experiments WHERE experiment_id = ?4 AND lifecycle_stage = 'active'
"""
_CHECK_RUN = "SELECT 1 FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
_INSERT_PARAM = "INSERT OR IGNORE INTO params (run_uuid, key, value) VALUES (?, ?, ?)"
_UPSERT_TAG = "INSERT OR REPLACE INTO tags (run_uuid, key, value) VALUES (?, ?, ?)"
_INSERT_METRIC = (
    "INSERT OR IGNORE INTO metrics (run_uuid, key, step, value, timestamp, is_nan) VALUES (?, ?, ?, ?, ?, 0)"
)
_UPSERT_LATEST_METRIC = """
    INSERT INTO latest_metrics (run_uuid, key, step, value, timestamp, is_nan) VALUES (?, ?, ?, ?, ?, 0)
    ON CONFLICT (key, run_uuid) DO UPDATE
    SET step = excluded.step, value = excluded.value, timestamp = excluded.timestamp
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)
"""
_UPDATE_NAME = "UPDATE runs SET name = ?2 WHERE run_uuid = ?1"
_UPDATE_STATE = "UPDATE runs SET status = ?2, end_time = coalesce(?3, end_time) WHERE run_uuid = ?1"
_UPDATES = (_INSERT_PARAM, _UPSERT_TAG, _INSERT_METRIC, _UPSERT_LATEST_METRIC, _UPDATE_NAME, _UPDATE_STATE)


class SqliteRunWriter:
    """Buffers rows until `flush`, which writes them in one transaction."""

    def __init__(self, database_path: Path, experiment_id: str) -> None:
        self._database_path, self._experiment_id = database_path, experiment_id
        self._rows: dict[str, list[tuple[Any, ...]]] = {statement: [] for statement in (_INSERT_RUN, *_UPDATES)}

    def create_run(self, name: str, started_at: int | None, tags: Mapping[str, str]) -> str:
        run_id = uuid.uuid4().hex
        self._rows[_INSERT_RUN].append((run_id, name, started_at or get_current_timestamp(), self._experiment_id))
        self.log_batch(run_id, [], {}, {**tags, RUN_NAME_TAG: name})
        return run_id

    def log_batch(
        self, run_id: str, points: Sequence[MetricPoint], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        latest_points = {point.name: point for point in sorted(points, key=lambda point: point.epoch)}
        self._rows[_INSERT_PARAM] += [(run_id, key, value[:_MAX_PARAM_LENGTH]) for key, value in params.items()]
        self._rows[_UPSERT_TAG] += [(run_id, key, value[:_MAX_TAG_LENGTH]) for key, value in tags.items()]
        self._rows[_INSERT_METRIC] += [(run_id, *point) for point in points]
        self._rows[_UPSERT_LATEST_METRIC] += [(run_id, *point) for point in latest_points.values()]
        if RUN_NAME_TAG in tags:
            self._rows[_UPDATE_NAME].append((run_id, tags[RUN_NAME_TAG]))
        if sum(map(len, self._rows.values())) > _MAX_BUFFERED_ROWS:
            self.flush()

    def set_state(self, run_id: str, state: str, ended_at: int | None) -> None:
        ended_at = None if state == "RUNNING" else ended_at or get_current_timestamp()
        self._rows[_UPDATE_STATE].append((run_id, state, ended_at))

    def flush(self) -> None:
        rows, self._rows = self._rows, {statement: [] for statement in self._rows}
        if not (run_ids := {row[0] for statement_rows in rows.values() for row in statement_rows}):
            return
        # With mode=rw, a database that was deleted meanwhile is an error, and is not created without its tables.
        uri = f"{self._database_path.as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            database.executemany(_INSERT_RUN, rows[_INSERT_RUN])
            for run_id in run_ids:
                if not database.execute(_CHECK_RUN, (run_id,)).fetchone():
                    raise MlflowException(f"The run {run_id} or its experiment was deleted", INVALID_STATE)
            for statement in _UPDATES:
                database.executemany(statement, rows[statement])


def get_current_timestamp() -> int:
    return round(1000 * time.time())
