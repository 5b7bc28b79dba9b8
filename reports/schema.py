"""The record of a study: plain data that depends neither on MLflow nor on the search that produced it.

Field names are the keys of stored JSON. Renaming a field requires a migration.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from mdfe.training.checkpoint import History

RECORD_FORMAT = 2
REFERENCE_ROW_NAME = "reference"  # Used if the space does not name its reference row.
METRICS = ("mAP", "mPSO", "Rank1")
SCORE_NAMES = (*METRICS, "Rank5", "Rank10")
TABLE_COLUMNS = (*SCORE_NAMES, "seeds", "difference", "verdict", "parameters", "flops", "time", "hours", "published")
PROTOCOL = "image-to-image"  # The evaluation protocol of every study.
DEFAULT_TOLERANCE = 1.0  # The equivalence margin, in percentage points of the objective.
MIN_VERDICT_SEEDS = 3
DEFAULT_MAX_SEEDS = 10  # N of `seeds: auto`.
MAX_AUTO_SEEDS = 100  # The upper limit of N in `seeds: {auto: N}`.

_COLUMNS_BY_LOWERCASE_NAME = {column.lower(): column for column in TABLE_COLUMNS}

CostName = Literal["parameters", "flops"]


class TrialState(StrEnum):
    """The state of a trial. The values appear in JSON and in MLflow's `status` tag."""

    PLANNED = "planned"  # Waiting for a worker.
    RUNNING = "running"
    FINISHED = "finished"  # Trained to its last epoch and scored.
    PAUSED = "pruned"  # Stopped early by the scheduler, which may resume it.
    DIVERGED = "diverged"  # The loss or the features were not finite. This is a stored result and is not retried.
    FAILED = "failed"  # An error ended it. The next run retries it.

    @property
    def is_concluded(self) -> bool:
        """Whether the trial needs no worker, unless the scheduler resumes it."""
        return self not in (TrialState.PLANNED, TrialState.RUNNING)

    @property
    def display_name(self) -> str:
        """The name in messages, tables and figures."""
        return self.name.lower()


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The inputs of the run that last wrote the record. Credentials in URIs are redacted."""

    command: str
    repeat_command: str  # For a directory that contains only `space` and `parts`.
    space: SourceFile
    parts: SourceFile | None = None
    weights_files: dict[str, str] = field(default_factory=dict)  # Content hashes of `pretrained` files, by path.


@dataclass(frozen=True)
class VersionSpan:
    """Consecutive epochs that were trained with the same library versions."""

    first_epoch: int
    last_epoch: int
    versions: dict[str, str]  # By distribution name. Empty for epochs of releases before 0.3.0.


@dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    """The state of a trial and its measurements so far."""

    status: TrialState = TrialState.PLANNED
    epoch: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    initial_scores: dict[str, float] = field(default_factory=dict)  # Of the initial weights. Empty if not scored.
    # Per query identity: the query count under "queries", and each metric's sum over those queries.
    identities: dict[str, list[float]] = field(default_factory=dict)
    unmatched: int = 0  # The number of queries without a true match, which are excluded from the scores.
    hours: float = 0.0  # Device-hours of all its epochs, including those shared with other trials.
    parameters: int = 0
    flops: int = 0  # To embed one image. A multiply-add counts as two.
    image_seconds: float = 0.0  # The time to embed one image, measured in a batch on the trial's device.
    devices: list[str] = field(default_factory=list)
    software: str = ""  # The library and version that scored it.
    trained_with: list[VersionSpan] = field(default_factory=list)
    cause: str = ""  # Why it paused, diverged or failed.

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", TrialState(self.status))


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    key: str
    seed: int
    outcome: TrialOutcome
    code: str
    precision: str
    confirms: bool = False  # Whether it is a confirmation trial of an open search.
    own_epochs: int = 0  # The number of its epochs that no earlier trial of the study shares.
    parts_key: str = ""  # The store key of the parts source that trained it.


@dataclass(frozen=True, kw_only=True)
class RowRecord:
    """One configuration and its trials."""

    name: str
    settings: dict[str, Any]  # The varied keys that are active in this row. A value is a number or a choice's label.
    recipe: dict[str, Any]  # As trained, without the keys that have no effect.
    export: dict[str, Any]  # All recipe keys, without the demo's overlay.
    published: dict[str, float]
    trials: list[TrialRecord]
    place: int = 0  # The row's position in the space file.
    components: dict[str, str] = field(default_factory=dict)  # See `get_component_hashes`. Empty before 0.3.0.
    conditions: dict[str, str] = field(default_factory=dict)  # The parent key of each conditional key in `settings`.


@dataclass(frozen=True, kw_only=True)
class ParameterRange:
    """The searched range of a numeric key."""

    low: float
    high: float
    log: bool = False
    continuous: bool = False
    # Whether the recipe accepts values below `low` and above `high`.
    open_below: bool = True
    open_above: bool = True


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Options for `table.tex` and `table.md`. An empty value selects the default."""

    columns: tuple[str, ...] = ()
    caption: str = ""
    latex_caption: str = ""  # Replaces `caption` in LaTeX, and is not escaped.
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class CommandLineTableOptions:
    """Table options from the command line of `reports`."""

    options: TableOptions
    space_options: TableOptions  # The space file's options at that time. An option that is edited there later wins.


@dataclass(frozen=True)
class SurrogatePrediction:
    """The final score that the surrogate predicts at one value of a key: the median and a 90% credible interval."""

    value: Any
    middle: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class RowSelection:
    """For a study of `--score-on`: the source study's recommended row, and the split that it was selected on."""

    split: str
    dataset: str
    row: str
    scores: dict[str, float]  # Each row's mean objective on that split.
    reason: str = ""  # Why the source study recommends `row`.
    study: str = ""  # The source study's name.


@dataclass(frozen=True, kw_only=True)
class RemainingWork:
    """An upper bound on the remaining work of the current run, over all its studies."""

    epochs_left: int
    seconds_left: float | None
    # The heartbeat of the process that writes the record. None in records of release 0.2.
    pid: int | None = None
    pid_scope: str | None = None
    expires_at: float | None = None  # Unix time.


@dataclass(frozen=True, kw_only=True)
class FinalTraining:
    """A training by `mdfe.train` of a recipe that was exported from the study, as recorded by `search.record`."""

    row: str | None  # None if the study has no row of the exported name.
    dataset: str
    seed: int
    scores: dict[str, float]  # On the test split of `dataset`.
    edits: str = ""  # How the trained recipe differs from the row's.


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    format: int = RECORD_FORMAT
    name: str
    design: str
    objective: str  # The name of the score that ranks the rows.
    split: str
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION  # Unused if the study trains on all identities.
    dataset: str  # The training dataset.
    evaluation_dataset: str | None = None  # The dataset of `--score-on`.
    layout: str  # Of `dataset`.
    data: str  # A hash of the training images and labels.
    population: str  # A hash of the names of the training identities, which edits to images do not change.
    counts: dict[str, int]
    device: str
    reference: str
    citation: str
    rows: list[RowRecord]
    axes: dict[
        str, ParameterRange
    ]  # Conditional keys are named by `format_conditional_key_name`, also in `choices` and `expected`.
    complete: bool
    scored: str = ""  # A hash of the scored images and their protocol.
    settings: dict[str, str] = field(default_factory=dict)  # From `--set`.
    notes: list[str] = field(default_factory=list)  # Caveats for the reader, such as results kept by `--keep-results`.
    tolerance: float = DEFAULT_TOLERANCE
    most_seeds: int | None = None  # N of `seeds: {auto: N}`; None with a fixed seed count.
    cost_objective: CostName | None = None  # The second objective, which is minimised.
    constraints: dict[str, float] = field(default_factory=dict)  # Upper limits, by `CostName`.
    choices: dict[str, list[Any]] = field(default_factory=dict)  # All values of each categorical key, tried or not.
    bundles: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)  # Key → choice → the values it fixes.
    table: TableOptions = TableOptions()  # From the space file.
    table_override: CommandLineTableOptions | None = None
    progress: list[tuple[int, str]] = field(default_factory=list)  # (Cumulative epochs, row name) as rows finished.
    expected: dict[str, list[SurrogatePrediction]] = field(default_factory=dict)  # By key, around the best recipe.
    selection: RowSelection | None = None
    under_way: RemainingWork | None = None  # None unless a run is writing the record.
    provenance: Provenance | None = None  # None in records from before 0.3.0.
    final_trainings: list[FinalTraining] = field(default_factory=list)

    @property
    def is_demo(self) -> bool:
        return self.layout == "demo"

    @property
    def scored_dataset(self) -> str:
        """The dataset whose images the scores are computed on."""
        return self.evaluation_dataset or self.dataset

    @property
    def title(self) -> str:
        return f"{self.name} ({self.scored_dataset})"

    @property
    def table_options(self) -> TableOptions:
        """`table` with `table_override` applied."""
        return replace(self.table, **self._get_overridden_options())

    def _get_overridden_options(self) -> dict[str, Any]:
        if not (override := self.table_override):
            return {}
        return {
            name: value
            for name, value in asdict(override.options).items()
            if value and getattr(self.table, name) == getattr(override.space_options, name)
        }

    def merge_table_override(self, changes: Mapping[str, Any]) -> CommandLineTableOptions:
        """Return `table_override` updated with `changes`. An empty value restores the space file's option."""
        options = TableOptions(**{**self._get_overridden_options(), **changes})
        return CommandLineTableOptions(options=options, space_options=self.table)


def format_value(value: Any) -> str:
    """Return a recipe value as short text."""
    if isinstance(value, list | tuple):
        return ",".join(format_value(item).removeprefix("conv") for item in value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_conditional_key_name(key: str, parent_key: str, parent_choice: Any) -> str:
    """Return the name of the dimension that `key` forms under one choice, such as "lr (optimizer=sgd)"."""
    return f"{key} ({parent_key}={format_value(parent_choice)})"


def group_epochs_by_versions(history: History) -> list[VersionSpan]:
    spans = []
    for versions, group in itertools.groupby(history, lambda epoch: epoch.get("versions", {})):
        epochs = [epoch["epoch"] for epoch in group]
        spans.append(VersionSpan(epochs[0], epochs[-1], versions))
    return spans


def parse_table_options(
    columns: str | Sequence[str], caption: str, label: str, latex_caption: str = ""
) -> TableOptions:
    """Validate table options from a space file or the command line. Column names ignore case and hyphens."""
    names = (columns if isinstance(columns, str) else " ".join(columns)).replace(",", " ").split()
    selected_columns = []
    for name in names:
        if (column := _COLUMNS_BY_LOWERCASE_NAME.get(name.lower().replace("-", ""))) is None:
            raise InputError(f"columns: '{name}' is not known; {format_suggestion(name, TABLE_COLUMNS)}")
        selected_columns.append(column)
    # LaTeX cannot escape a character in a label.
    if not re.fullmatch(r"[A-Za-z0-9:._-]*", label):
        raise InputError(f"label: '{label}' is not a valid LaTeX label; use letters, digits and : . _ -")
    return TableOptions(
        columns=tuple(dict.fromkeys(selected_columns)),
        caption=caption.strip(),
        latex_caption=_parse_latex_caption(latex_caption),
        label=label,
    )


def _parse_latex_caption(text: str) -> str:
    """Return `text` on one line. Reject what would break the enclosing table or silently drop part of the caption."""
    # Without escaped characters. A trailing backslash remains.
    markup = re.sub(r"(?s)\\.", "", text.strip())
    depths = [0, *itertools.accumulate((character == "{") - (character == "}") for character in markup)]
    if re.search(r"[\x00-\x09\x0b-\x1f\x85\u2028\u2029]", text):
        problem = "a control character; in YAML, use single quotes, which keep backslashes"
    elif "%" in markup:
        problem = "a % that would start a comment; write \\%"
    elif min(depths) < 0 or depths[-1]:
        problem = "unbalanced braces"
    elif markup.count("$") % 2:
        problem = "an unclosed $; write \\$ for a dollar sign"
    elif "\\" in markup:
        problem = "a trailing backslash"
    else:
        return " ".join(text.split())
    raise InputError(f"latex_caption: {text!r} has {problem}")
