"""Study records in a store: the source of truth for reports, status and exports.

Each study has a directory in `studies/`, in which every file has one writer:

    record.json           the `StudyRecord`                                           search.run
    states.txt            the states of its present and earlier trials                search.run
    histories/KEY.json    the history of each trial that `results/` does not have     search.run
    entry.json            the `StudyEntry`, written last                              search.run
    experiment.json       the `ExperimentLink`                                        its MLflow thread
    table.json            the `CommandLineTableOptions`                                         reports
    finals/KEY.json       a `FinalTraining`                                           search.record
"""

import abc
import functools
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mdfe.errors import InputError
from mdfe.fingerprint.digests import hash_values
from mdfe.io.storage import Storage, open_storage
from mdfe.recipe import RECIPE_FIELDS
from mdfe.training.checkpoint import History
from mdfe.training.checkpoint_store import resolve_store_location
from reports.schema import (
    RECORD_FORMAT,
    SCORE_NAMES,
    CommandLineTableOptions,
    FinalTraining,
    RemainingWork,
    StudyRecord,
    TrialRecord,
)
from reports.storage.liveness import is_writer_running, mark_as_stopped

if TYPE_CHECKING:
    from pydantic import TypeAdapter

    from reports.analysis.ranking import StudyAnalysis

STUDIES_DIRECTORY, RESULTS_DIRECTORY = "studies", "results"
_RECORD, _ENTRY, _STATES = "record.json", "entry.json", "states.txt"
_EXPERIMENT, _TABLE, _HISTORIES, _FINALS = "experiment.json", "table.json", "histories", "finals"


@dataclass(frozen=True, kw_only=True)
class StudyEntry:
    """A study's index entry: the fields that lookups and listings read instead of parsing the record."""

    title: str  # Unique in its workspace, and constant. It names the report directory.
    workspace_id: str = ""  # Empty in the workspace's own store and database.
    name: str
    dataset: str
    data: str
    population: str
    scored: str
    split: str
    settings: dict[str, str]
    written_at: float  # Unix time.
    heartbeat: RemainingWork | None = None
    is_complete: bool = False
    trial_count: int = 0
    gpu_hours: float = 0.0  # An epoch that trials share counts once.
    recommended_row: str | None = None

    @classmethod
    def from_record(cls, record: StudyRecord, title: str) -> Self:
        trials = list_trials(record)
        return cls(
            title=title,
            name=record.name,
            dataset=record.scored_dataset,
            data=record.data,
            population=record.population,
            scored=record.scored,
            split=record.split,
            settings=record.settings,
            written_at=time.time(),
            heartbeat=record.under_way,
            is_complete=record.complete,
            trial_count=len(trials),
            gpu_hours=sum(trial.outcome.hours * trial.own_epochs / (trial.outcome.epoch or 1) for trial in trials),
        )

    @property
    def is_running(self) -> bool:
        return is_writer_running(self.heartbeat, self.written_at)

    @property
    def state(self) -> str:
        return "finished" if self.is_complete else "under way" if self.is_running else "stopped"

    def matches_record(self, record: StudyRecord) -> bool:
        """A study is identified by its name, training data, scored data, split and `--set`."""
        fields = ("name", "data", "scored", "split", "settings")
        return all(getattr(self, name) == getattr(record, name) for name in fields)


@dataclass(frozen=True)
class ExperimentLink:
    """The MLflow experiment that a study was last logged to."""

    server: str  # See `hash_tracking_uri`.
    key: str  # Its ID and creation time, since a new database reuses IDs.
    name: str


class StoredStudy(abc.ABC):
    """A recorded study. Its record is read on first use."""

    def __init__(self, entry: StudyEntry, experiment: ExperimentLink | None) -> None:
        self.entry, self.experiment = entry, experiment
        self.alias: str | None = None  # For another workspace's study whose title is already in use.

    @abc.abstractmethod
    def _read_record(self) -> StudyRecord: ...

    @abc.abstractmethod
    def get_history(self, trial_key: str) -> History:
        """Return the trial's epoch records; an empty list if it has not started."""

    def read_state_keys(self) -> set[str]:
        """Return the states on the paths of the study's trials, which name the checkpoints that it uses."""
        return set()

    def save_table_override(self, override: CommandLineTableOptions | None) -> None:
        """Apply `override` to `record`. Only a study in a writable store keeps it for later commands."""
        self.record = replace(self.record, table_override=override)
        vars(self).pop("analysis", None)

    @property
    def name(self) -> str:
        """The name that commands print and accept."""
        return self.experiment.name if self.experiment else self.entry.title

    @functools.cached_property
    def record(self) -> StudyRecord:
        record = self._read_record()
        return record if is_writer_running(record.under_way, self.entry.written_at) else mark_as_stopped(record)

    @functools.cached_property
    def analysis(self) -> StudyAnalysis:
        from reports.analysis.ranking import analyze_study  # scipy is slow to import.

        return analyze_study(self.record)

    def build_listing_entry(self) -> StudyEntry:
        """Return `entry` with its state, counts and recommended row."""
        return self.entry

    def set_entry_recommended_row(self) -> None:
        """Set `entry.recommended_row`. An unfinished study has none, and is not analysed."""
        if self.record.complete and (winner := self.analysis.winner):
            self.entry = replace(self.entry, recommended_row=winner.row.name)

    def get_curve(self, trial_key: str, metric: str) -> dict[int, float]:
        """Return a loss or a score by epoch."""
        values = {epoch["epoch"]: epoch["losses"] | epoch.get("scores", {}) for epoch in self.get_history(trial_key)}
        return {epoch: metrics[metric] for epoch, metrics in values.items() if metric in metrics}


class StudyDirectory(StoredStudy):
    """A study in a store."""

    def __init__(self, storage: Storage, entry: StudyEntry) -> None:
        self._storage, self._path = storage, f"{STUDIES_DIRECTORY}/{hash_values(entry.title, entry.workspace_id)}"
        link = self._read_json(_EXPERIMENT)
        super().__init__(entry, link and ExperimentLink(**link))

    def _read_record(self) -> StudyRecord:
        try:
            return self.merge_final_trainings_and_table_override(parse_record(self._read_json(_RECORD), self.name))
        except InputError:
            raise
        except ValueError, TypeError:
            raise InputError(
                f"{self._path}/{_RECORD} in the store is missing or damaged; run the study '{self.entry.name}' again "
                "to rewrite it, which trains no stored trial"
            ) from None

    def get_history(self, trial_key: str) -> History:
        if result := self._storage.read_json(f"{RESULTS_DIRECTORY}/{trial_key}.json"):
            return result["history"]
        return self._read_json(f"{_HISTORIES}/{trial_key}.json") or []

    def read_state_keys(self) -> set[str]:
        return set((self._storage.read_file(f"{self._path}/{_STATES}") or b"").decode(errors="replace").split())

    def merge_final_trainings_and_table_override(self, record: StudyRecord) -> StudyRecord:
        """Return `record` with the final trainings of `search.record` and the table override of `reports`."""
        names = sorted(self._storage.list_file_sizes(f"{self._path}/{_FINALS}"))
        finals = filter(None, (self._read_json(f"{_FINALS}/{name}") for name in names))
        return replace(
            record,
            final_trainings=[FinalTraining(**values) for values in finals],
            table_override=_get_pydantic_adapter(CommandLineTableOptions | None).validate_python(
                self._read_json(_TABLE)
            ),
        )

    def save_table_override(self, override: CommandLineTableOptions | None) -> None:
        super().save_table_override(override)
        if not self._storage.is_read_only():
            self._write_json(_TABLE, override and asdict(override))

    def save_final_training(self, key: str, training: FinalTraining) -> None:
        self._write_json(f"{_FINALS}/{key}.json", asdict(training))
        self.record = self.merge_final_trainings_and_table_override(self.record)
        vars(self).pop("analysis", None)

    def save_experiment_link(self, link: ExperimentLink) -> None:
        if link != self.experiment:
            self._write_json(_EXPERIMENT, asdict(link))
            self.experiment = link

    def save_history(self, trial_key: str, history: History) -> None:
        self._write_json(f"{_HISTORIES}/{trial_key}.json", history)

    def delete_history(self, trial_key: str) -> None:
        self._storage.delete_file(f"{self._path}/{_HISTORIES}/{trial_key}.json")

    def has_result(self, trial_key: str) -> bool:
        return self._storage.exists(f"{RESULTS_DIRECTORY}/{trial_key}.json")

    def save_state_keys(self, state_keys: Iterable[str]) -> None:
        self._storage.write_file(f"{self._path}/{_STATES}", "\n".join(state_keys).encode())

    def save_record(self, content: bytes) -> None:
        """Write the serialised record and then `entry`, without which the study is not listed."""
        self._storage.write_file(f"{self._path}/{_RECORD}", content)
        self._write_json(_ENTRY, asdict(self.entry))

    def delete_files(self) -> None:
        """Delete `entry` last, so that an interrupted deletion can be repeated."""
        for directory in (f"{self._path}/{_HISTORIES}", f"{self._path}/{_FINALS}", self._path):
            self._storage.delete_directory(directory, last_name=_ENTRY)

    def _read_json(self, name: str) -> Any:
        return self._storage.read_json(f"{self._path}/{name}")

    def _write_json(self, name: str, value: Any) -> None:
        self._storage.write_json(f"{self._path}/{name}", value)


def open_workspace_storage(workspace: Path) -> Storage:
    """Return the store in `workspace`. It has the workspace's records even if `--storage` has the results."""
    return open_storage(resolve_store_location(workspace, None))


def list_study_directories(storage: Storage) -> list[StudyDirectory]:
    """Return the studies of all workspaces that use the store, the oldest first."""
    studies = []
    for directory in storage.list_subdirectories(STUDIES_DIRECTORY):
        if values := storage.read_json(f"{STUDIES_DIRECTORY}/{directory}/{_ENTRY}"):
            heartbeat = values["heartbeat"] and RemainingWork(**values["heartbeat"])
            studies.append(StudyDirectory(storage, StudyEntry(**values | {"heartbeat": heartbeat})))
    return sorted(studies, key=lambda study: study.entry.written_at)


def list_trials(record: StudyRecord) -> list[TrialRecord]:
    return [trial for row in record.rows for trial in row.trials]


def diff_recipes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each key that differs. A missing key has its default: it may be a later one."""
    defaults = {key: field.default for key, field in RECIPE_FIELDS.items()}
    old, new = (json.loads(json.dumps({**defaults, **recipe})) for recipe in (old, new))  # Tuples become lists.
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def serialize_record(record: StudyRecord) -> bytes:
    return _get_pydantic_adapter(StudyRecord).dump_json(record)


def parse_record(document: Mapping[str, Any], name: str) -> StudyRecord:
    if document["format"] > RECORD_FORMAT:
        raise InputError(f"{name} has record format {document['format']}, not {RECORD_FORMAT}; upgrade mdfe-search")
    return _get_pydantic_adapter(StudyRecord).validate_python(document)


@functools.cache
def _get_pydantic_adapter(value_type: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter  # Slow to import, and `search.list` parses no record.

    return TypeAdapter(value_type)


def rebuild_history_from_metrics(points: Iterable[tuple[str, int, float, int]]) -> History:
    """Return the history that MLflow's metrics hold. Each point is a name, an epoch, a value and Unix milliseconds."""
    epochs: dict[int, Any] = {}
    for name, number, value, milliseconds in sorted(points, key=lambda point: (point[1], point[3])):
        empty_epoch = {"epoch": number, "rate": 0, "losses": {}, "seconds": 0, "device": ""}
        epoch = epochs.setdefault(number, empty_epoch | {"time": milliseconds / 1000})
        if name in SCORE_NAMES:
            epoch.setdefault("scores", {})[name] = value
        elif name == "learning_rate":
            epoch["rate"] = value
        elif name != "epoch":
            epoch["losses"][name] = value
    return list(epochs.values())
