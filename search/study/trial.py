"""A trial, the keys that identify its data and its result, and the result as it is stored."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mdfe.datasets import DEFAULT_VALIDATION_FRACTION
from mdfe.fingerprint.keys import TrainingFingerprint
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import History
from reports.schema import TrialOutcome, TrialState, group_epochs_by_versions

if TYPE_CHECKING:  # The space's schema is slow to import, and the store needs only the results.
    from search.space.rows import Row
    from search.space.schema import Space

DEMO_DATASET = "demo"


class ResultKey(str):
    """Identifies a score: a model state and the scorer that evaluated it. The store and JSON use its text."""

    __slots__ = ()

    @classmethod
    def from_parts(cls, state_key: str, scorer_key: str) -> Self:
        return cls(f"{state_key}-{scorer_key}")

    @property
    def state_key(self) -> str:
        return self.partition("-")[0]

    @property
    def scorer_key(self) -> str:
        return self.partition("-")[2]


@dataclass(frozen=True)
class SplitKey:
    """Identifies the training and evaluation images of a trial within one run."""

    name: str  # The split of the run's dataset: "validation" or "test".
    # From `--score-on`: an absolute path, or `DEMO_DATASET`. Its test split provides the evaluation images.
    evaluation_dataset: str | None = None
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION

    @classmethod
    def from_space(cls, space: Space) -> Self:
        return cls(space.split, validation_fraction=space.validation_fraction)

    @property
    def training_split(self) -> Self:
        """The split that has the same training images, and is evaluated on the run's own dataset."""
        return replace(self, evaluation_dataset=None)

    @property
    def is_cross_dataset(self) -> bool:
        return self.evaluation_dataset is not None

    @property
    def evaluation_path(self) -> Path | None:
        """The path of the `--score-on` dataset; None for the demo."""
        dataset = self.evaluation_dataset
        return Path(dataset) if dataset and dataset != DEMO_DATASET else None


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """A finished training's scores, stored under its `ResultKey`."""

    recipe: dict[str, Any]
    evaluation: Any  # An `mdfe.inference.evaluation.Evaluation`.
    parameters: int
    software: str
    history: History
    share: float  # The fraction of a device that the trial used.
    cost: dict[str, Any] = field(default_factory=dict)  # An `mdfe.inference.embedder.InferenceCost`.


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A non-finite loss, stored under its state key; or non-finite features, stored under a `ResultKey`."""

    cause: str
    history: History
    share: float


@dataclass(eq=False, kw_only=True)
class Trial:
    """One recipe with one seed."""

    study: str
    row: Row
    recipe: Recipe
    split: SplitKey
    planned_fingerprint: TrainingFingerprint  # With the hashes of the current code.
    # The root of `state_keys`: `planned_fingerprint`, or a stored fingerprint whose code is equivalent.
    fingerprint: TrainingFingerprint
    state_keys: list[str]  # By epoch, from 0.
    scorer_key: str
    target_epoch: int  # Below `recipe.epochs` if the trial is to pause there.
    confirms: bool = False  # True for a confirmation seed of an open search.
    saves_decay_checkpoints: bool = True  # Whether it writes a checkpoint before each learning-rate decay.
    outcome: TrialOutcome = field(default_factory=TrialOutcome)
    history: History = field(default_factory=list)  # Emptied once a stored result holds it. Never mutated in place.

    @property
    def key(self) -> ResultKey:
        """The key of the final score."""
        return ResultKey.from_parts(self.state_keys[-1], self.scorer_key)

    @property
    def target_state_keys(self) -> list[str]:
        """The state keys from epoch 0 to `target_epoch`."""
        return self.state_keys[: self.target_epoch + 1]

    @property
    def name(self) -> str:
        return f"{self.study}: {self.row.name}, {'confirmation ' * self.confirms}seed {self.recipe.seed}"

    @property
    def has_ended(self) -> bool:
        """Also true for a paused trial, which a scheduler may resume."""
        return self.outcome.status.is_concluded


def create_outcome(status: TrialState, history: History, device_share: float, cause: str = "") -> TrialOutcome:
    return TrialOutcome(
        status=status,
        epoch=len(history),
        scores=history[-1].get("scores", {}) if history and status == TrialState.PAUSED else {},
        initial_scores=history[0].get("initial_scores", {}) if history else {},
        hours=device_share * sum(epoch["seconds"] for epoch in history) / 3600,
        devices=sorted({epoch["device"] for epoch in history}),
        trained_with=group_epochs_by_versions(history),
        cause=f"paused at epoch {len(history)}" if status == TrialState.PAUSED else cause,
    )


def create_outcome_from_stored_result(stored: TrialResult | Divergence) -> TrialOutcome:
    if isinstance(stored, Divergence):
        return create_outcome(TrialState.DIVERGED, stored.history, stored.share, stored.cause)
    outcome = create_outcome(TrialState.FINISHED, stored.history, stored.share)
    return replace(outcome, **stored.evaluation, **stored.cost, parameters=stored.parameters, software=stored.software)
