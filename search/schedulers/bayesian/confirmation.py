"""Confirmation: the best rows and the reference are trained on new seeds, which alone decide the recommendation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mdfe.errors import InputError
from reports.analysis.pareto import find_pareto_front
from reports.schema import TrialState
from search.schedulers.adaptive_seeds import SEED_MODULUS
from search.schedulers.bayesian.search_state import SearchState
from search.schedulers.comparison import select_unsettled_rows
from search.schedulers.log_entry import LogEntry
from search.space.rows import Row
from search.space.schema import Budget, Space
from search.study.trial import Trial

# Far from the seeds of fixed designs, so that no result that guided the search has used them.
CONFIRMATION_SEED_OFFSET = 1000
RESERVED_EXTRA_SEEDS = 2  # With `seeds: auto`, the budget is reserved for this many beyond the initial ones.


class ConfirmationRun(NamedTuple):
    row: Row
    seed: int


class ConfirmationPlanner:
    """Reserves part of the budget for confirmation, and selects the runs."""

    def __init__(self, space: Space, state: SearchState, max_training_epochs: int) -> None:
        self._space, self._state, self._tracker = space, state, state.budget_tracker
        self._reference, self.max_training_epochs = state.reference, max_training_epochs

    @property
    def finalists(self) -> list[Row]:
        """The rows besides the reference that have confirmation trials."""
        rows = {trial.row.name: trial.row for trial in self._state.confirmation_trials.values()}
        return [row for row in rows.values() if row is not self._reference]

    @property
    def has_started(self) -> bool:
        """Whether a finalist's run was started under the current budget, which ends the search phase."""
        _, current_entries = self._tracker.split_at_budget_change()
        reference_entries = self._get_reference_entries()
        return any(
            entry.confirms and entry.start is not None and entry not in reference_entries for entry in current_entries
        )

    def validate_budget(self) -> None:
        confirm, training_epochs = self._space.confirm, self._tracker.training_epochs
        allowance = self._tracker.compute_allowance(self._space.budget, [], None)
        if training_epochs > allowance:
            raise InputError(f"budget.epochs: the reference alone takes {training_epochs} epochs")
        required_epochs = self._count_max_confirmation_epochs(confirm.top, confirm.seeds, 0)
        if confirm.top and not self._space.confirm_is_default and required_epochs + 2 * training_epochs > allowance:
            raise InputError(
                f"budget: confirming the top {confirm.top} and the reference on {confirm.seeds} seeds takes "
                f"{(confirm.top + 1) * confirm.seeds} trainings ({required_epochs:,} epochs), which leaves nothing to "
                "search with; raise the budget, or lower `confirm`"
            )

    def count_reserved_epochs(self) -> int:
        """Return the epochs that the search must leave. Seeds added to confirmed rows count, if the budget allows."""
        reserved_epochs = self._count_new_finalist_epochs()
        added_runs = self.list_missing_finalist_runs()
        if not self._is_affordable(added_runs):
            return reserved_epochs
        # Nonzero `reserved_epochs` already include the reference's seeds.
        return reserved_epochs + count_run_epochs(
            run for run in added_runs if not reserved_epochs or run.row is not self._reference
        )

    def list_missing_finalist_runs(self) -> list[ConfirmationRun]:
        """Return the runs that existing finalists lack, after `confirm.seeds` was raised."""
        return self._list_missing_runs(finalists) if (finalists := self.finalists) else []

    def select_runs_for_idle_slot(self, active_search_trials: Sequence[Trial]) -> list[ConfirmationRun]:
        """Return a run for a slot that the search cannot use: one that is needed whatever the active trials score."""
        finalist_count = self._count_affordable_finalists() if self._tracker.is_convertible_to_epochs else 0
        if not finalist_count or len(self._state.trials) == 1:
            return []
        # A finalist's run ends the search phase, so the reference's come first.
        runs = self._list_missing_runs([]) or self._list_missing_runs(
            self._list_guaranteed_finalists(finalist_count, active_search_trials)
        )
        return runs[:1] if self._is_affordable(runs[:1]) else []

    def select_runs(self, *, has_active_trials: bool) -> list[ConfirmationRun]:
        """Return the next runs once the search phase is over."""
        leaders, reserved_count = self._rank_finished_rows(), self._count_affordable_finalists()
        for count in range(min(len(leaders), self._space.confirm.top), 0, -1):
            runs = self._list_missing_runs([*{row.name: row for row in (*leaders[:count], *self.finalists)}.values()])
            # Hours were reserved by an estimate, and a slow GPU must not leave the search without a recommendation.
            if runs and self._is_affordable(runs, limit_hours=count > reserved_count):
                return runs
        if (runs := self.list_missing_finalist_runs()) and self._is_affordable(runs):
            return runs
        runs = self._list_runs_for_unsettled_rows() if self.finalists and not has_active_trials else []
        return runs if self._is_affordable(runs) else []

    def _list_guaranteed_finalists(self, finalist_count: int, active_search_trials: Sequence[Trial]) -> list[Row]:
        """Return the rows that stay among the top `finalist_count` even if every active trial beats them."""
        search_epochs = self._tracker.get_remaining_epochs() - self.count_reserved_epochs()
        is_search_ending = search_epochs < self._tracker.training_epochs and all(
            trial.target_epoch == trial.recipe.epochs for trial in active_search_trials
        )
        if not is_search_ending or self._space.cost_objective:
            return []
        rival_count = sum(trial.row is not self._reference for trial in active_search_trials)
        return self._rank_finished_rows()[: max(0, finalist_count - rival_count)]

    def _rank_finished_rows(self) -> list[Row]:
        """Return the rows besides the reference by their score in the search. A finalist wins a tie.

        With a cost objective, the best row is followed by those that add the most to the Pareto front.
        """
        pool, finalist_names, objective = self._state.pool, {row.name for row in self.finalists}, self._space.objective
        trials = [
            trial
            for trial in pool.trials.values()
            if trial.outcome.status is TrialState.FINISHED and trial.row is not self._reference
        ]
        trials.sort(key=lambda trial: (-trial.outcome.scores[objective], trial.row.name not in finalist_names))
        if self._space.cost_objective and trials:
            costs = [pool.create_candidate(trial).inference_cost for trial in trials]
            scores = [trial.outcome.scores[objective] for trial in trials]
            trials = [trials[index] for index in _select_by_greedy_hypervolume(costs, scores, self._space.confirm.top)]
        return [trial.row for trial in trials]

    def _list_missing_runs(self, rows: Sequence[Row]) -> list[ConfirmationRun]:
        """Return the runs that `rows` and the reference lack of their initial seeds."""
        seeds = map(self._get_seed, range(self._space.confirm.seeds))
        runs = (ConfirmationRun(row, seed) for seed in seeds for row in (self._reference, *rows))
        return [run for run in runs if (run.row.name, run.seed) not in self._state.confirmation_trials]

    def _list_runs_for_unsettled_rows(self) -> list[ConfirmationRun]:
        """Return one more run for each row that `seeds: auto` has not settled."""
        trials, max_seeds = list(self._state.confirmation_trials.values()), self._space.confirm.max_seeds
        rows = {trial.row.name: trial.row for trial in trials}
        names = select_unsettled_rows(self._space, self._reference, trials, max_seeds) if max_seeds else []
        seed_counts = {name: sum(trial.row.name == name for trial in trials) for name in names}
        return [ConfirmationRun(rows[name], self._get_seed(count)) for name, count in seed_counts.items()]

    def _get_seed(self, seed_index: int) -> int:
        return (self._space.seeds[0] + CONFIRMATION_SEED_OFFSET + seed_index) % SEED_MODULUS

    def _get_reference_entries(self) -> set[LogEntry]:
        trials = self._state.confirmation_trials.values()
        return {self._state.entries[trial][0] for trial in trials if trial.row is self._reference}

    def _is_affordable(self, runs: Sequence[ConfirmationRun], *, limit_hours: bool = True) -> bool:
        return count_run_epochs(runs) <= self._tracker.get_remaining_epochs(limit_hours=limit_hours)

    def _compute_remaining_budget_epochs(self, budget: Budget, entries: Sequence[LogEntry]) -> int:
        """Hours are converted at the first segment's speed, so that the reservation does not fluctuate."""
        return self._tracker.compute_allowance(budget, entries, self._tracker.estimate_epoch_hours(max_entry_count=1))

    def _count_affordable_finalists(self) -> int:
        """Return the finalist count. The default `confirm` may use half of the budget; any, half of an increase."""
        space, (earlier_entries, _) = self._space, self._tracker.split_at_budget_change()
        allowance = self._compute_remaining_budget_epochs(space.budget, earlier_entries)
        if earlier_entries and (previous_budget := earlier_entries[-1].budget):
            allowance = min(
                allowance,
                (allowance + self._compute_remaining_budget_epochs(Budget(**previous_budget), earlier_entries)) // 2,
            )
        elif any(entry.confirms for entry in earlier_entries):
            allowance //= 2
        if space.confirm_is_default:
            allowance = min(allowance, self._compute_remaining_budget_epochs(space.budget, []) // 2)
        reference_run_count = len(self._get_reference_entries().intersection(earlier_entries))
        counts = range(space.confirm.top, 0, -1)
        return next(
            (
                count
                for count in counts
                if self._count_max_confirmation_epochs(count, space.confirm.seeds, reference_run_count) <= allowance
            ),
            0,
        )

    def _count_new_finalist_epochs(self) -> int:
        confirm, finalist_count = self._space.confirm, self._count_affordable_finalists()
        reference_run_count = len(self._get_reference_entries())
        initial_epochs = self._count_max_confirmation_epochs(finalist_count, confirm.seeds, reference_run_count)
        seed_count = min(confirm.max_seeds or confirm.seeds, confirm.seeds + RESERVED_EXTRA_SEEDS)
        half_allowance = (
            self._compute_remaining_budget_epochs(self._space.budget, self._tracker.split_at_budget_change()[0]) // 2
        )
        return max(
            initial_epochs,
            min(self._count_max_confirmation_epochs(finalist_count, seed_count, reference_run_count), half_allowance),
        )

    def _count_max_confirmation_epochs(self, finalist_count: int, seed_count: int, reference_run_count: int) -> int:
        """Return the most epochs that confirmation takes, if the reference already has `reference_run_count` runs."""
        if not finalist_count:
            return 0
        reference_epochs = max(0, seed_count - reference_run_count) * self._tracker.training_epochs
        return finalist_count * seed_count * self.max_training_epochs + reference_epochs


def _select_by_greedy_hypervolume(costs: Sequence[float], scores: Sequence[float], count: int) -> list[int]:
    """Return up to `count` indices: the first, and then greedily those with the largest hypervolume.

    `scores` are in descending order. Points on the Pareto front precede dominated ones.
    """
    selected, front = [0], find_pareto_front(costs, scores)

    def compute_priority(index: int) -> tuple[bool, float]:
        hypervolume, level = 0.0, scores[-1]
        for member in sorted([*selected, index], key=costs.__getitem__):
            hypervolume += max(0, scores[member] - level) * (max(costs) - costs[member])
            level = max(level, scores[member])
        return index in front, hypervolume

    while len(selected) < min(count, len(scores)):
        selected.append(max((index for index in range(len(scores)) if index not in selected), key=compute_priority))
    return selected


def count_run_epochs(runs: Iterable[ConfirmationRun]) -> int:
    return sum(run.row.recipe.epochs for run in runs)
