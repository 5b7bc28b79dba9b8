"""The trials of a Bayesian search with their log entries, and their reconstruction from a stored log."""

from dataclasses import replace
from typing import Any

from mdfe.errors import InputError
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import History
from reports.schema import TrialOutcome, TrialState
from search.schedulers.base import PriorResults, ResumeTrial, SchedulerContext, StartTrial, Suggestion
from search.schedulers.bayesian.observations import SegmentOutcome
from search.schedulers.bayesian.policy import MultiFidelityPolicy
from search.schedulers.bayesian.recipe_pool import RecipePool
from search.schedulers.budget import BudgetTracker
from search.schedulers.log_entry import LogEntry, extract_scores_by_epoch
from search.space.rows import Row
from search.study.trial import Trial, create_outcome


class SearchState:
    """Keeps the policy, the pool and the budget consistent with the log, from which all of them can be rebuilt."""

    def __init__(self, context: SchedulerContext, prior_results: PriorResults) -> None:
        self._context, self._prior_results = context, prior_results
        space, self.reference = context.space, context.rows[0]
        self.trials: list[Trial] = []
        self.confirmation_trials: dict[tuple[str, int], Trial] = {}  # By row name and seed.
        self.entries: dict[Trial, list[LogEntry]] = {}
        self.unsaved_entries: list[LogEntry] = []
        self.out_of_range_keys: set[str] = set()  # Final state keys of trials that the edited space excludes.
        self.stale_keys: set[str] = set()  # Those of trials of other code or another device, or of lost results.
        self._row_names: set[str] = set()
        self.pool = RecipePool(context)
        self.budget_tracker = BudgetTracker(space.budget, self.reference.recipe.epochs)
        logged_key = next((entry.final_state_key for entry in prior_results.log_entries), None)
        self._register_trial(reference_trial := context.create_trial(self.reference, space.seeds[0], logged_key))
        reference, enqueued = self.pool.create_candidate(reference_trial), self.pool.create_enqueued_candidates()
        self.policy = MultiFidelityPolicy(reference, self.pool, space.seeds[0], space.sampler, enqueued)

    def restore_log(self) -> None:
        log_entries = self._prior_results.log_entries
        finished_keys = {entry.final_state_key for entry in log_entries if entry.finished}
        for entry in log_entries:
            state_key = entry.final_state_key
            if not (trial := self._find_or_create_trial_for_recipe(entry.recipe, state_key, entry.confirms)):
                continue  # Another base or seed: a different search under the same name.
            self.budget_tracker.entries.append(entry)
            if trial.state_keys[-1] != state_key or (
                state_key in finished_keys and not self._has_stored_result_or_model(trial)
            ):
                self.stale_keys.add(state_key)
            elif not self._is_in_space(trial):
                self.out_of_range_keys.add(state_key)
            else:
                trial.confirms = entry.confirms
                self._restore_entry(trial, entry)

    def warm_start_from_stored_results(self) -> None:
        """Warm-start the search with other studies' results that lie inside the space. They are not charged."""
        for state_key, values in self._prior_results.recipes_by_state.items():
            trial = self._find_or_create_trial_for_recipe(values, state_key, is_confirmation=False)
            is_usable = (
                trial
                and trial.state_keys[-1] == state_key
                and self._has_stored_result_or_model(trial)
                and self._is_in_space(trial)
            )
            if trial and is_usable and (trial not in self.entries or trial.outcome.status is TrialState.PAUSED):
                self.open_segment(trial, trial.recipe.epochs, start_epoch=None)
                trial.outcome = TrialOutcome()

    def list_pending_segments(self) -> list[Suggestion]:
        """Return the restored trials that were interrupted, or whose results are to be read from the store."""
        return [self._create_suggestion(trial) for trial in self.entries if not trial.has_ended]

    def open_segment(self, trial: Trial, target_epoch: int, start_epoch: int | None) -> Suggestion:
        """Log the segment and charge it to the budget, unless `start_epoch` is None."""
        entry = LogEntry(
            key=trial.key,
            recipe=trial.recipe.to_dict(),
            confirms=trial.confirms,
            start=start_epoch,
            until=target_epoch,
            budget=self._context.space.budget.model_dump(),
        )
        self._attach_log_entry_to_trial(trial, entry)
        self.budget_tracker.entries.append(entry)
        self.unsaved_entries.append(entry)
        return self._create_suggestion(trial)

    def close_segment(self, trial: Trial, history: History, device_share: float) -> None:
        entry, status = self.entries[trial][-1], trial.outcome.status
        if entry.ended:
            return
        entry.ended, entry.share, entry.scores = len(history), device_share, extract_scores_by_epoch(history)
        entry.hours = create_outcome(status, history[entry.start or 0 : entry.until], device_share).hours
        entry.key, entry.pruned = trial.key, [] if status is TrialState.FINISHED else history
        entry.cause = trial.outcome.cause if status is TrialState.DIVERGED else ""
        self.unsaved_entries.append(entry)
        self._report_scores_to_policy(trial, entry)

    def abandon_segment(self, trial: Trial) -> None:
        """The entry of a failed segment stays open, so that the next run retries it."""
        if not trial.confirms and not self.entries[trial][-1].ended:
            self.policy.history.on_segment_end(self.pool.create_candidate(trial), {}, SegmentOutcome.FAILED)

    def _create_suggestion(self, trial: Trial) -> Suggestion:
        entries = self.entries[trial]
        target_epoch = trial.recipe.epochs if entries[-1].finished else entries[-1].until
        return (ResumeTrial if len(entries) > 1 else StartTrial)(trial, target_epoch)

    def _find_or_create_trial_for_recipe(
        self, values: dict[str, Any], state_key: str, is_confirmation: bool
    ) -> Trial | None:
        """Return the trial with the recipe `values`, if it differs from the space's base only in varied keys."""
        search_seed = self._context.space.seeds[0]
        try:
            recipe = Recipe(**values)
            identity = Row("", {}, replace(recipe, seed=search_seed)).training_identity
            search_trial = self.pool.trials.get(identity)
            row = search_trial.row if search_trial else self.pool.rebuild_row(values)
            if row.training_identity != identity or not (is_confirmation or recipe.seed == search_seed):
                return None
            trial = self.confirmation_trials.get((row.name, recipe.seed)) if is_confirmation else search_trial
            return trial or self._context.create_trial(row, recipe.seed, state_key)
        except InputError, TypeError:  # The recipe is of another parts file, or is invalid with this base.
            return None

    def _is_in_space(self, trial: Trial) -> bool:
        return trial.row is self.reference or self.pool.allows_row(trial.row)

    def _has_stored_result_or_model(self, trial: Trial) -> bool:
        return trial.key in self._context.plan.result_keys or trial.state_keys[-1] in self._context.plan.checkpoints

    def _register_trial(self, trial: Trial) -> None:
        if trial.confirms:
            self.confirmation_trials[trial.row.name, trial.recipe.seed] = trial
        else:
            if trial.row.name in self._row_names:
                trial.row = replace(trial.row, name=f"{trial.row.name} ({len(self._row_names)})")
            self._row_names.add(trial.row.name)
            self.pool.trials[trial.row.training_identity] = trial
            trial.saves_decay_checkpoints = self.pool.varies_schedule
        self.trials.append(trial)

    def _attach_log_entry_to_trial(self, trial: Trial, entry: LogEntry) -> None:
        if trial not in self.entries and trial is not self.trials[0]:
            self._register_trial(trial)
        self.entries.setdefault(trial, []).append(entry)
        if not trial.confirms:
            self.policy.history.on_segment_start(self.pool.create_candidate(trial), entry.until)

    def _restore_entry(self, trial: Trial, entry: LogEntry) -> None:
        self._attach_log_entry_to_trial(trial, entry)
        trial.target_epoch, trial.outcome = entry.until, TrialOutcome()
        if entry.ended:
            self._report_scores_to_policy(trial, entry)
        if entry.ended and not entry.finished:
            trial.history = entry.pruned
            if entry.key != trial.key:  # Another scorer's scores guide the search, but are not reported.
                trial.history = [record.copy() for record in entry.pruned]
                for record in trial.history:
                    record.pop("scores", None)
            status = TrialState.DIVERGED if entry.cause else TrialState.PAUSED
            trial.outcome = replace(create_outcome(status, trial.history, entry.share, entry.cause), epoch=entry.ended)

    def _report_scores_to_policy(self, trial: Trial, entry: LogEntry) -> None:
        if trial.confirms:
            return
        scores = {int(epoch): metrics[self._context.space.objective] for epoch, metrics in entry.scores.items()}
        self.pool.scores_by_state |= {trial.state_keys[epoch]: score for epoch, score in scores.items()}
        outcome = SegmentOutcome.COMPLETED if entry.finished else SegmentOutcome.PAUSED
        outcome = SegmentOutcome.DIVERGED if entry.cause else outcome
        self.policy.history.on_segment_end(self.pool.create_candidate(trial), scores, outcome)
