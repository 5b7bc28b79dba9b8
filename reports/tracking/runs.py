"""An experiment's runs, one for each training. Their contents are cached, so that only changes are sent."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlflow.entities import Run

from mdfe.training.checkpoint import EpochRecord, History
from reports.schema import RowRecord, TrialState, format_value
from reports.storage.workspace import DATABASE_FILENAME
from reports.tracking.client import TrackingClient, fetch_all_pages
from reports.tracking.run_writers import (
    RUN_NAME_TAG,
    ClientRunWriter,
    MetricPoint,
    RunWriter,
    SqliteRunWriter,
    get_current_timestamp,
)

KEY_TAG = "key"
# A copy that users cannot remove, because the UI hides tags with this prefix. It must not be a param: the compare page
# opens its parallel coordinates on the first three params that differ between runs.
_HIDDEN_KEY_TAG = "mlflow.mdfe.key"
CONFIRMATION_TAG = "confirmation"  # "true" on the confirmation trials of an open search.
BUNDLE_TAG_PREFIX = "bundle."  # Followed by a bundle's name. The value is the label of the row's choice.
STATUS_TAG, ROW_TAG, VERDICT_TAG, WINNER_TAG, EDITED_TAG = "status", "row", "verdict", "winner", "edited"
CURRENT_TAG = "current"  # "true" while the run is part of the study as last logged.
INTERRUPTED_STATUS = "interrupted"
FINAL_ROW = "final"  # A final training's row, and the prefix of its key.
TEST_METRIC_PREFIX = "test_"  # A final training's scores must not be ranked among validation scores.
MAX_NAME_LENGTH = 250  # Of MLflow's column; PostgreSQL and MySQL reject a longer run name.
_RUN_STATES: dict[str, str] = {
    TrialState.RUNNING: "RUNNING",
    TrialState.FINISHED: "FINISHED",
    TrialState.PAUSED: "KILLED",
    TrialState.DIVERGED: "FAILED",
    TrialState.FAILED: "FAILED",
    INTERRUPTED_STATUS: "KILLED",
}


@dataclass
class LoggedRun:
    id: str
    key: str | None
    state: str
    tags: dict[str, str]
    param_names: set[str]
    metric_names: set[str]
    epoch: int  # The last logged epoch.
    has_last_scores: bool = False  # Whether that epoch's scores are known to have been sent.

    @classmethod
    def from_entity(cls, run: Run) -> LoggedRun:
        tags, params, metrics = dict(run.data.tags), run.data.params, run.data.metrics
        key = tags.get(_HIDDEN_KEY_TAG) or params.get(KEY_TAG) or tags.get(KEY_TAG)  # Release 0.2 logged the param.
        epoch = int(metrics.get("epoch", 0))
        return cls(run.info.run_id, key, run.info.status, tags, set(params), set(metrics), epoch)

    @property
    def is_final(self) -> bool:
        return (self.key or "").startswith(f"{FINAL_ROW}-")

    def has_ended_as(self, status: TrialState, epoch: int) -> bool:
        """Whether a trial that ended with `status` at `epoch` is completely logged: `log_run` sets the state last."""
        has_state = self.state == _RUN_STATES[status] != "RUNNING"
        return has_state and self.tags.get(STATUS_TAG) == status and self.epoch >= epoch


class ExperimentRunStore:
    """A cached reader and writer of one experiment's runs. Call `flush` after writing."""

    def __init__(self, tracking: TrackingClient, experiment_id: str) -> None:
        self._client = tracking.client
        self._writer: RunWriter = ClientRunWriter(self._client, experiment_id)
        if tracking.is_embedded:
            self._writer = SqliteRunWriter(tracking.workspace / DATABASE_FILENAME, experiment_id)
        entities = fetch_all_pages(self._client.search_runs, [experiment_id], max_results=5000)
        self._runs = list(map(LoggedRun.from_entity, entities))
        # A deleted run is logged again, and may then be restored. Of the two, the current one stays in use.
        sorted_runs = sorted(self._runs, key=lambda run: run.tags.get(CURRENT_TAG) == "true")
        self._runs_by_key = {run.key: run for run in sorted_runs}

    def __iter__(self) -> Iterator[LoggedRun]:
        return iter(self._runs)

    def get_run(self, key: str | None) -> LoggedRun | None:
        return self._runs_by_key.get(key)

    def log_run(
        self,
        key: str,
        name: str,
        recipe: Mapping[str, Any],
        tags: Mapping[str, str],
        history: History,
        untrained_scores: Mapping[str, float],
    ) -> LoggedRun:
        """Create or update the run of `key`. A name that it was given in the UI stays.

        `untrained_scores` are logged at epoch 0, for a recipe without epochs.
        """
        tags = {**tags, KEY_TAG: key, _HIDDEN_KEY_TAG: key}
        tags["device"] = ", ".join(sorted({epoch["device"] for epoch in history}))
        run = self.get_run(key) or self._create_run(key, name, tags, history)
        params = {name: value for name, value in _format_params(recipe).items() if name not in run.param_names}
        points = [MetricPoint(name, 0, score, get_current_timestamp()) for name, score in untrained_scores.items()]
        self._send_run_changes(run, tags, points + _list_unsent_points(run, history), params)
        if history and len(history) >= run.epoch:
            run.epoch, run.has_last_scores = len(history), "scores" in history[-1]
        self.set_state(run, tags[STATUS_TAG], _get_timestamp(history[-1]) if history else None)
        return run

    def _create_run(self, key: str, name: str, tags: Mapping[str, str], history: History) -> LoggedRun:
        started_at = round(1000 * (history[0]["time"] - history[0]["seconds"])) if history else None
        tags = {tag: value for tag, value in tags.items() if value}
        run_id = self._writer.create_run(name := _truncate_run_name(name), started_at, tags)
        run = self._runs_by_key[key] = LoggedRun(run_id, key, "RUNNING", tags | {RUN_NAME_TAG: name}, set(), set(), 0)
        self._runs.append(run)
        return run

    def set_state(self, run: LoggedRun, status: str, ended_at: int | None = None) -> None:
        """`ended_at` is in Unix milliseconds."""
        state = _RUN_STATES[status]
        if run.state != state or (ended_at and state != "RUNNING"):
            self._writer.set_state(run.id, state, ended_at)
        run.state = state

    def set_tags(self, run: LoggedRun, tags: Mapping[str, str]) -> None:
        """Send the changed `tags`. An empty value is equivalent to an absent tag."""
        self._send_run_changes(run, tags, [], {})

    def rename_run(self, run: LoggedRun, old_name: str, new_name: str) -> None:
        """Rename `run` from `old_name` to `new_name`, unless the user has renamed it."""
        if run.tags.get(RUN_NAME_TAG) in (old_name, _truncate_run_name(old_name)):
            self.set_tags(run, {RUN_NAME_TAG: _truncate_run_name(new_name)})

    def fetch_metric_points(self, key: str, names: Iterable[str] | None = None) -> list[MetricPoint]:
        """Return the points of the metrics `names`; by default of all the run's."""
        if (run := self.get_run(key)) is None:
            return []
        points = (
            point for name in names or run.metric_names for point in self._client.get_metric_history(run.id, name)
        )
        return [MetricPoint(point.key, point.step, point.value, point.timestamp) for point in points]

    def flush(self) -> None:
        self._writer.flush()

    def _send_run_changes(
        self, run: LoggedRun, tags: Mapping[str, str], points: list[MetricPoint], params: Mapping[str, str]
    ) -> None:
        changed_tags = {tag: value for tag, value in tags.items() if run.tags.get(tag, "") != value}
        if changed_tags or points or params:
            self._writer.log_batch(run.id, points, params, changed_tags)
            run.tags |= changed_tags
            run.param_names.update(params)
            run.metric_names.update(point.name for point in points)


def format_bundle_tags(row: RowRecord) -> dict[str, str]:
    """Return a tag for each bundle choice of `row`. A bundle is not a recipe key, so it has no param."""
    return {
        BUNDLE_TAG_PREFIX + re.sub(r"[^\w-]", "_", key): format_value(value)
        for key, value in row.settings.items()
        if key.partition(" ")[0] not in row.export
    }


def _truncate_run_name(name: str) -> str:
    """Omit the middle of a name that exceeds `MAX_NAME_LENGTH`, so that it keeps its seed."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[: MAX_NAME_LENGTH // 2 - 3]}...{name[-MAX_NAME_LENGTH // 2 :]}"


def _format_params(recipe: Mapping[str, Any]) -> dict[str, str]:
    """MLflow's parallel coordinates have no log axis and cannot plot lists, hence the derived scalars."""
    params = {name: format_value(value) for name, value in recipe.items()}
    if "lr" in recipe:
        params["log10_lr"] = f"{math.log10(recipe['lr']):.3f}"
    params["blocks"] = str(len(recipe.get("placement", ())))
    milestones = recipe.get("milestones", ())[:4]
    return params | {f"milestone_{number}": str(epoch) for number, epoch in enumerate(milestones, 1)}


def _list_unsent_points(run: LoggedRun, history: History) -> list[MetricPoint]:
    """Return the metric points of `history` that `run` lacks. Epochs repeated after a resume are omitted."""
    values_by_epoch = [
        (epoch, {**epoch["losses"], **epoch.get("scores", {}), "learning_rate": epoch["rate"]})
        for epoch in history[run.epoch :]
    ]
    if values_by_epoch:
        values_by_epoch.append((history[-1], {"epoch": len(history)}))
    if 0 < run.epoch <= len(history) and not run.has_last_scores:  # Its last epoch may since have been scored.
        values_by_epoch.insert(0, (history[run.epoch - 1], history[run.epoch - 1].get("scores", {})))
    return [
        MetricPoint(name, epoch["epoch"], float(value), _get_timestamp(epoch))
        for epoch, values in values_by_epoch
        for name, value in values.items()
    ]


def _get_timestamp(epoch: EpochRecord) -> int:
    return round(1000 * epoch["time"])
