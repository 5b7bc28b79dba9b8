"""Budget accounting in full-training equivalents, epochs and hours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from search.schedulers.log_entry import LogEntry
from search.space.schema import MAX_TRIALS, Budget


@dataclass(frozen=True)
class BudgetUsage:
    trainings: float = 0.0  # Full-training equivalents.
    epochs: int = 0
    hours: float = 0.0


def compute_remaining_epochs(
    budget: Budget, usage: BudgetUsage, training_epochs: int, epoch_hours: float | None
) -> float:
    """Return infinity if no limit applies. `budget.gpu_hours` applies only if `epoch_hours` is known."""
    limits = [math.inf]
    if budget.trials:
        limits.append(round((budget.trials - usage.trainings) * training_epochs))
    if budget.epochs:
        limits.append(budget.epochs - usage.epochs)
    if budget.gpu_hours and epoch_hours:
        limits.append(math.floor((budget.gpu_hours - usage.hours) / epoch_hours + 1e-6))
    return max(0, min(limits))


class BudgetTracker:
    """Charges a search's log entries to its budget. Running segments count in full, so it is never exceeded."""

    def __init__(self, budget: Budget, training_epochs: int) -> None:
        self.budget, self.training_epochs = budget, training_epochs
        self.entries: list[LogEntry] = []

    @property
    def usage(self) -> BudgetUsage:
        return self._compute_usage(self.entries, self.estimate_epoch_hours())

    @property
    def is_convertible_to_epochs(self) -> bool:
        """False for a budget in hours until a segment has been timed."""
        return not self.budget.gpu_hours or self.estimate_epoch_hours() is not None

    def get_remaining_epochs(self, *, limit_hours: bool = True) -> int:
        return self.compute_allowance(self.budget, self.entries, self.estimate_epoch_hours() if limit_hours else None)

    def compute_allowance(self, budget: Budget, entries: Sequence[LogEntry], epoch_hours: float | None) -> int:
        """Return the epochs that `budget` allows after `entries`."""
        usage = self._compute_usage(entries, epoch_hours)
        allowance = compute_remaining_epochs(budget, usage, self.training_epochs, epoch_hours)
        return int(min(allowance, MAX_TRIALS * self.training_epochs))

    def split_at_budget_change(self) -> tuple[list[LogEntry], list[LogEntry]]:
        """Return the entries from before the budget was last edited, and those since."""
        current_budget, index = self.budget.model_dump(), len(self.entries)
        while index and self.entries[index - 1].budget == current_budget:
            index -= 1
        return self.entries[:index], self.entries[index:]

    def estimate_epoch_hours(self, max_entry_count: int | None = None) -> float | None:
        """Return the mean hours per epoch of the first `max_entry_count` timed segments, by default of all."""
        timed = [entry for entry in self.entries if entry.ended and entry.charged_epochs and entry.hours]
        timed = timed[:max_entry_count]
        return sum(entry.hours for entry in timed) / sum(entry.charged_epochs for entry in timed) if timed else None

    def _compute_usage(self, entries: Sequence[LogEntry], epoch_hours: float | None) -> BudgetUsage:
        charged = [entry for entry in entries if entry.start is not None]
        return BudgetUsage(
            trainings=sum(
                1 if entry.is_charged_in_full else entry.charged_epochs / self.training_epochs for entry in charged
            ),
            epochs=sum(entry.charged_epochs for entry in charged),
            hours=sum(entry.hours if entry.ended else entry.charged_epochs * (epoch_hours or 0) for entry in charged),
        )
