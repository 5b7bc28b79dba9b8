"""`seeds: auto`: adds one seed at a time to the reference and to the rows whose verdict is unsettled."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from mdfe.cli.formatting import format_count
from mdfe.errors import InputError
from search.schedulers.base import SchedulerContext, Suggestion, suggest_full_trainings
from search.schedulers.budget import BudgetUsage, compute_remaining_epochs
from search.schedulers.comparison import select_unsettled_rows
from search.schedulers.fixed import FixedScheduler
from search.study.trial import Trial

SEED_MODULUS = 2**31


class _Phase(Enum):
    ADDING_SEEDS = auto()
    SETTLED = auto()
    BUDGET_EXHAUSTED = auto()


class AdaptiveSeedScheduler(FixedScheduler):
    """Adds seeds in rounds. It needs no log: each round is determined by the stored results of earlier rounds."""

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self._phase = _Phase.ADDING_SEEDS
        if (initial_epochs := _count_distinct_epochs(self.trials)) > self._compute_remaining_epochs([]):
            seed_count = len(context.space.seeds)
            raise InputError(f"budget: the first {seed_count} seeds alone take {initial_epochs:,} epochs; raise it")

    @property
    def is_complete(self) -> bool:
        return self._phase is not _Phase.ADDING_SEEDS

    def suggest(self) -> list[Suggestion]:
        if self.is_complete or not all(trial.has_ended for trial in self.trials):
            return []
        space, rows, seed_counts = self.context.space, self.context.rows, self._count_seeds_by_row()
        unsettled_names = set(select_unsettled_rows(space, rows[0], self.trials, space.max_seeds or 0))
        new_trials = [
            self.context.create_trial(row, (space.seeds[0] + seed_counts[row.name]) % SEED_MODULUS)
            for row in rows
            if row.name in unsettled_names
        ]
        if new_trials and _count_distinct_epochs(new_trials) <= self._compute_remaining_epochs(self.trials):
            self.trials += new_trials
            return suggest_full_trainings(new_trials)
        self._phase = _Phase.BUDGET_EXHAUSTED if new_trials else _Phase.SETTLED
        return []

    def count_future_epochs(self) -> int:
        if self.is_complete:
            return 0
        space, seed_counts = self.context.space, self._count_seeds_by_row()
        first_seed_trials = self.trials[: len(self.context.rows)]
        max_epochs = sum(
            _count_distinct_epochs(trial for trial in first_seed_trials if seed_counts[trial.row.name] <= seed_index)
            for seed_index in range(len(space.seeds), space.max_seeds or 0)
        )
        return int(min(max_epochs, self._compute_remaining_epochs(self.trials)))

    def list_notes(self) -> list[str]:
        added_count = len(self.trials) - len(self.context.rows) * len(self.context.space.seeds)
        notes = [f"seeds: auto added {format_count(added_count, 'trial')}."]
        if self._phase is _Phase.BUDGET_EXHAUSTED:
            notes.append("The budget is spent before every row is settled; raise it to add seeds.")
        return notes

    def _count_seeds_by_row(self) -> Counter[str]:
        return Counter(trial.row.name for trial in self.trials)

    def _compute_remaining_epochs(self, trials: list[Trial]) -> float:
        training_epochs, used_epochs = max(1, self.context.rows[0].recipe.epochs), _count_distinct_epochs(trials)
        timed_epochs = sum(trial.outcome.epoch for trial in trials)
        epoch_hours = sum(trial.outcome.hours for trial in trials) / timed_epochs if timed_epochs else 0
        usage = BudgetUsage(used_epochs / training_epochs, used_epochs, used_epochs * epoch_hours)
        return compute_remaining_epochs(self.context.space.budget, usage, training_epochs, epoch_hours)


def _count_distinct_epochs(trials: Iterable[Trial]) -> int:
    return len({state_key for trial in trials for state_key in trial.state_keys[1:]})
