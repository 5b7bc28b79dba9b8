"""An entry of a search log: one training segment, with its cost and its result."""

from dataclasses import dataclass, field
from typing import Any

from mdfe.training.checkpoint import History


@dataclass(eq=False, kw_only=True)
class LogEntry:
    """The field names are stored in JSON; renaming one needs a migration."""

    key: str  # The result key of the trial's final score.
    recipe: dict[str, Any]
    confirms: bool
    start: int | None  # The epoch that the segment resumed from; None if the budget is not charged for it.
    until: int  # The target epoch.
    ended: int | None = None  # The last epoch; None while the segment is running, and after a failure.
    hours: float = 0.0
    share: float = 1.0  # Of a device.
    budget: dict[str, Any] | None = None  # The space's budget when the segment was started.
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # By epoch, from the trial's first.
    pruned: History = field(default_factory=list)  # The history of a paused or diverged trial, which has no result.
    cause: str = ""  # Of a divergence.
    is_charged_in_full: bool = False  # `budget.trials` counts it as one training, however few epochs it had.

    @property
    def final_state_key(self) -> str:
        return self.key.partition("-")[0]

    @property
    def charged_epochs(self) -> int:
        """The epochs that the segment trained, or its maximum while it is running."""
        return 0 if self.start is None else max(0, min(self.ended or self.until, self.until) - self.start)

    @property
    def finished(self) -> bool:
        return self.ended == self.recipe["epochs"] and not self.cause


def extract_scores_by_epoch(history: History) -> dict[str, dict[str, float]]:
    return {str(record["epoch"]): record["scores"] for record in history if "scores" in record}
