"""The scheduler of `design: optimize`: segments from the policy within a budget, followed by confirmation."""

import math
from dataclasses import replace

from mdfe.cli.formatting import format_count
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import History
from reports.schema import SurrogatePrediction, TrialState
from search.schedulers.base import PriorResults, Scheduler, SchedulerContext, SearchDiagnostics, Suggestion
from search.schedulers.bayesian import checkpoint_eviction
from search.schedulers.bayesian.confirmation import ConfirmationPlanner, ConfirmationRun, count_run_epochs
from search.schedulers.bayesian.diagnostics import (
    list_cumulative_epochs_at_completion,
    predict_scores_along_each_parameter,
)
from search.schedulers.bayesian.sampling import get_sequence_points
from search.schedulers.bayesian.search_state import SearchState
from search.schedulers.constraints import summarize_violations
from search.schedulers.log_entry import LogEntry
from search.space.boundary_configs import list_boundary_rows
from search.study.trial import Trial

CONSTRAINT_SAMPLE_COUNT = 64


class BayesianScheduler(Scheduler):
    """Every decision follows from the log, so a search that is killed continues like an uninterrupted one."""

    def __init__(self, context: SchedulerContext, prior_results: PriorResults) -> None:
        super().__init__(context)
        self._boundary_rows = [context.rows[0], *list_boundary_rows(context.space, context.is_demo)]
        if not all(row.recipe.epochs for row in self._boundary_rows):
            raise InputError("epochs: an open search needs at least 1; compare `epochs: 0` in a grid")
        for row in self._boundary_rows:  # Hash all code and weights now: they may be edited before a trial uses them.
            context.create_trial(row, context.space.seeds[0])
        self.state = SearchState(context, prior_results)
        self.trials = self.state.trials
        max_training_epochs = max(row.recipe.epochs for row in self._boundary_rows)
        self._confirmation = ConfirmationPlanner(context.space, self.state, max_training_epochs)
        if context.space.constraints:
            points = get_sequence_points(
                self.state.pool.transform, "qmc", context.space.seeds[0], 0, CONSTRAINT_SAMPLE_COUNT
            )
            self.constraint_summary = summarize_violations(
                context, self.state.pool.list_distinct_rows(points), is_sample=True
            )
        self._is_exhausted = False
        self._predictions: dict[str, list[SurrogatePrediction]] | None = None

    @property
    def is_complete(self) -> bool:
        return self._is_exhausted and not self._is_reference_unfinished

    @property
    def _is_reference_unfinished(self) -> bool:
        return self.trials[0].outcome.status in (TrialState.PLANNED, TrialState.PAUSED)

    def start(self) -> list[Suggestion]:
        self.state.restore_log()
        if not self.state.confirmation_trials:
            self._confirmation.validate_budget()
        self.state.warm_start_from_stored_results()
        return self.state.list_pending_segments()

    def suggest(self) -> list[Suggestion]:
        # Segments that wait for a shared checkpoint leave slots free. Filling those would commit the budget before
        # any of the results are known.
        plan = self.context.plan
        waiting_count = sum(trial.study == self.context.space.name for trial in plan.waiting)
        if self._is_exhausted or waiting_count >= max(1, len(plan.running)):
            return []
        active_trials = [trial for trial in self.state.entries if not trial.has_ended]
        if suggestion := self._suggest_search_segment():
            return [suggestion]
        if search_trials := [trial for trial in active_trials if not trial.confirms]:
            runs = self._confirmation.select_runs_for_idle_slot(search_trials)
        else:
            runs = self._confirmation.select_runs(has_active_trials=bool(active_trials))
        self._is_exhausted = not runs and not active_trials
        return [self._start_confirmation_run(run) for run in runs]

    def on_trial_pause(self, trial: Trial, history: History, device_share: float) -> None:
        self.state.close_segment(trial, history, device_share)

    def on_trial_complete(self, trial: Trial, history: History, device_share: float) -> None:
        self.state.close_segment(trial, history, device_share)

    def on_trial_error(self, trial: Trial) -> None:
        self.state.abandon_segment(trial)

    def pop_unsaved_entries(self) -> list[LogEntry]:
        entries, self.state.unsaved_entries = self.state.unsaved_entries, []
        return list(dict.fromkeys(entries))

    def select_evictable_checkpoints(self) -> set[str]:
        return checkpoint_eviction.select_evictable_checkpoints(self.state, self.context)

    def count_future_epochs(self) -> int:
        tracker = self.state.budget_tracker
        return tracker.get_remaining_epochs() if tracker.is_convertible_to_epochs and not self._is_exhausted else 0

    def estimate_future_bytes(self) -> int:
        return checkpoint_eviction.estimate_retained_bytes(self.state, self.context, self.count_future_epochs())

    def list_required_recipes(self) -> list[Recipe]:
        boundary_recipes = (row.recipe for row in self._boundary_rows)
        return [] if self.is_complete else [*super().list_required_recipes(), *boundary_recipes]

    def get_diagnostics(self) -> SearchDiagnostics:
        if self.is_complete and self._predictions is None:
            self._predictions = predict_scores_along_each_parameter(self.state, self.context.space)
        return SearchDiagnostics(list_cumulative_epochs_at_completion(self.state), self._predictions or {})

    def list_notes(self) -> list[str]:
        state, confirmation, tracker, notes = self.state, self._confirmation, self.state.budget_tracker, []
        if self._is_exhausted:
            search_epochs = tracker.get_remaining_epochs() - confirmation.count_reserved_epochs()
            is_spent = search_epochs < confirmation.max_training_epochs
            notes.append(
                "The budget is spent; raise it and run again to continue." if is_spent else "No recipe is left to try."
            )
        usage = tracker.usage
        notes.append(
            f"Spent: {usage.trainings:.3g} full-training equivalents, {usage.epochs:,} epochs, {usage.hours:.3g} hours."
        )
        if state.out_of_range_keys:
            trial_count = format_count(len(state.out_of_range_keys), "trial")
            notes.append(f"Outside the current space or its constraints, and counted only as spent: {trial_count}.")
        if state.stale_keys:
            notes.append(
                f"Counted only as spent: {format_count(len(state.stale_keys), 'trial')} of other training code or "
                "another device, or whose checkpoints were deleted before the scoring code changed."
            )
        if self.context.space.confirm.top and not confirmation.finalists:
            notes.append("Nothing was confirmed: the budget did not cover it, or no other recipe finished.")
        elif added_epochs := count_run_epochs(confirmation.list_missing_finalist_runs()):
            added_trainings = math.ceil(added_epochs / tracker.training_epochs)
            notes.append(
                f"The added seeds need {added_epochs:,} more epochs ({added_trainings} trials), which the budget does "
                "not allow: raise it by that much."
            )
        return notes

    def _suggest_search_segment(self) -> Suggestion | None:
        if self._confirmation.has_started:
            return None
        state, tracker, pool = self.state, self.state.budget_tracker, self.state.pool
        budget_epochs = 0
        if tracker.is_convertible_to_epochs:
            budget_epochs = tracker.get_remaining_epochs() - self._confirmation.count_reserved_epochs()
        if self._is_reference_unfinished and not state.stale_keys:
            reference = state.policy.reference
            budget_epochs = max(budget_epochs, reference.epochs - pool.get_stored_prefix(reference)[0])
        pool.clear_proposals()
        if budget_epochs <= 0 or not (segment := state.policy.select_segment(budget_epochs)):
            return None
        start_epoch, _ = pool.get_stored_prefix(segment.candidate)
        return state.open_segment(pool.get_trial(segment.candidate), segment.until, start_epoch)

    def _start_confirmation_run(self, run: ConfirmationRun) -> Suggestion:
        trial = replace(self.context.create_trial(run.row, run.seed), confirms=True)
        return self.state.open_segment(trial, trial.recipe.epochs, self.context.plan.get_start_epoch(trial))
