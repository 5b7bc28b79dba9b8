"""The interface between the controller and a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mdfe.recipe import Recipe
from mdfe.training.checkpoint import History
from reports.schema import SurrogatePrediction
from search.schedulers.log_entry import LogEntry
from search.space.rows import Row
from search.space.schema import Space
from search.study.cost_estimates import ModelCost
from search.study.execution_plan import ExecutionPlan
from search.study.trial import Trial


@dataclass(frozen=True)
class StartTrial:
    """Train `trial` up to `target_epoch`, from the deepest stored checkpoint on its path."""

    trial: Trial
    target_epoch: int


@dataclass(frozen=True)
class ResumeTrial:
    """Train a paused or interrupted `trial` further, up to `target_epoch`."""

    trial: Trial
    target_epoch: int


Suggestion = StartTrial | ResumeTrial


class TrialCreator(Protocol):
    def __call__(self, row: Row, seed: int, final_state_key: str | None = None, /) -> Trial:
        """Return a new trial. Its keys lead to `final_state_key` if any equivalent version of the code's do."""


@dataclass(frozen=True, kw_only=True)
class SchedulerContext:
    space: Space
    rows: Sequence[Row]  # Those that the design lists, the reference first.
    create_trial: TrialCreator
    get_cost: Callable[[Recipe], ModelCost]  # Slow for an architecture that it has not seen.
    plan: ExecutionPlan  # Read-only for schedulers: the stored checkpoints and results, and the queued work.
    estimate_checkpoint_bytes: Callable[[Recipe], int]
    is_demo: bool


@dataclass(frozen=True)
class PriorResults:
    """What earlier runs stored, for a scheduler that keeps a log."""

    log_entries: Sequence[LogEntry] = ()
    recipes_by_state: dict[str, dict[str, Any]] = field(default_factory=dict)  # Of results that the log lacks.


@dataclass(frozen=True)
class SearchDiagnostics:
    completion_costs: list[tuple[int, str]] = field(default_factory=list)  # Cumulative epochs and a row's name.
    predictions: dict[str, list[SurrogatePrediction]] = field(default_factory=dict)  # By parameter name.


@dataclass(frozen=True)
class ConstraintSummary:
    excluded_count: int  # Of the recipes that break a constraint.
    recipe_count: int
    is_sample: bool  # True for an open search, whose recipes cannot be listed.


class Scheduler(ABC):
    """Decides which trials of one study are trained, and how far.

    The controller calls `start` once, `suggest` whenever a slot is free, and one `on_trial_*` hook for each suggestion
    after it has set the trial's `outcome`. It answers suggestions from the store where it can.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self.context = context
        self.trials: list[Trial] = []  # All so far, the reference's first.
        self.constraint_summary: ConstraintSummary | None = None  # None without `constraints`.

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def start(self) -> list[Suggestion]:
        """Return the work that is known in advance."""

    @abstractmethod
    def suggest(self) -> list[Suggestion]:
        """Return more work. An empty list means to wait for a result or, if no trial is active, that it is over."""

    def on_trial_pause(self, trial: Trial, history: History, device_share: float) -> None:  # noqa: B027
        """The trial has reached a `target_epoch` before its last epoch, using `device_share` of a device."""

    def on_trial_complete(self, trial: Trial, history: History, device_share: float) -> None:  # noqa: B027
        """The trial has finished or diverged."""

    def on_trial_error(self, trial: Trial) -> None:  # noqa: B027
        """The trial has failed, for a reason that may not recur in the next run."""

    def pop_unsaved_entries(self) -> list[LogEntry]:
        """Return the log entries that are new or changed. The controller stores them before it starts their work."""
        return []

    def select_evictable_checkpoints(self) -> set[str]:
        """Return the state keys of the checkpoints to delete."""
        return set()

    def count_future_epochs(self) -> int:
        """Return an upper bound on the epochs of future suggestions."""
        return 0

    def estimate_future_bytes(self) -> int:
        """Return the approximate size of the checkpoints of future suggestions."""
        recipe = self.context.rows[0].recipe
        training_count = self.count_future_epochs() / max(1, recipe.epochs)
        checkpoint_count = training_count * (len(recipe.decay_epochs) + 1)
        return round(checkpoint_count * self.context.estimate_checkpoint_bytes(recipe))

    def list_required_recipes(self) -> list[Recipe]:
        """Return recipes that together need all the weights, image sizes and precisions that the run may need."""
        has_future_work = self.count_future_epochs() > 0
        return [trial.recipe for trial in self.trials if has_future_work or not trial.has_ended]

    def get_diagnostics(self) -> SearchDiagnostics:
        return SearchDiagnostics()

    def list_notes(self) -> list[str]:
        """Return the messages to print at the end of the run."""
        return []


def suggest_full_trainings(trials: Sequence[Trial]) -> list[Suggestion]:
    return [StartTrial(trial, trial.recipe.epochs) for trial in trials]
