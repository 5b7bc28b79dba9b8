"""Connects the schedulers to the plan and the store: applies their suggestions, and reports trial outcomes."""

from collections.abc import Callable

from mdfe.device.resources import map_in_threads
from mdfe.errors import InputError, format_suggestion, prefix_errors
from mdfe.training.checkpoint import History
from reports.schema import TrialOutcome, TrialState
from search.schedulers.base import ResumeTrial, Suggestion
from search.storage.fingerprint_registry import FingerprintRegistry
from search.storage.result_store import READER_THREAD_COUNT, ResultStore, TrainingSet
from search.study.study import Study
from search.study.trial import Divergence, Trial, TrialResult, create_outcome_from_stored_result
from search.study.trial_factory import TrialFactory

MAX_SUGGESTED_ROWS = 200


class TrialManager:
    """Resolves each suggested trial from the store, or adds it to the plan. It writes nothing before `commit_plan`."""

    def __init__(
        self,
        studies: list[Study],
        store: ResultStore,
        registry: FingerprintRegistry,
        trial_factory: TrialFactory,
        *,
        device_share: float,
        restore: str | None,
    ) -> None:
        """`restore` names the row whose deleted models are to be trained again; "" means all rows."""
        self.studies = {study.space.name: study for study in studies}
        self.store, self.registry, self.trial_factory = store, registry, trial_factory
        self.plan = trial_factory.plan
        self.device_share = device_share
        self.on_trial_end: Callable[[Trial], None] = lambda trial: None
        self._restore = restore
        self._is_committed = False

    @property
    def trials(self) -> list[Trial]:
        return [trial for study in self.studies.values() for trial in study.trials]

    def count_future_epochs(self) -> int:
        """Return the maximum number of epochs that the schedulers may still add to the plan."""
        return sum(study.scheduler.count_future_epochs() for study in self.studies.values())

    def start_schedulers(self) -> None:
        """Replay stored results until each study is complete or has a trial waiting."""
        for study in self.studies.values():
            with prefix_errors(f"{study.space.path}: "):
                self._complete_or_enqueue_suggestions(study.scheduler.start())
        for name, study in self.studies.items():
            while not any(trial.study == name for trial in self.plan.waiting) and self._poll_scheduler(study):
                pass
        row_names = list(dict.fromkeys(trial.row.name for trial in self.trials))
        if self._restore and self._restore not in row_names:
            suggestion = format_suggestion(self._restore, row_names[:MAX_SUGGESTED_ROWS])
            raise InputError(f"--restore {self._restore}: there is no such row; {suggestion}")

    def commit_plan(self) -> None:
        """Store all that planning has decided. Call it before the first job."""
        self.registry.save_code_equivalences_and_aliases(self.trials, self.plan.result_keys)
        for study in self.studies.values():
            self._save_training_image_hashes(study)
            if study.space.provenance:
                self.store.put_provenance(study.space.provenance)
        self._is_committed = True
        for study in self.studies.values():
            self._save_search_log_or_pending_states(study)
            self._evict_checkpoints(study)

    def poll_schedulers_for_trials(self) -> bool:
        """Poll the schedulers until one suggests a trial, and return whether one did."""
        # Fewest trials first. A study without trials waits for another to complete, which only polling that one shows.
        studies = sorted(self.studies.values(), key=lambda study: (not study.trials, len(study.trials)))
        return any(map(self._poll_scheduler, studies))

    def end_trial(self, trial: Trial, outcome: TrialOutcome, history: History) -> None:
        """Set the outcome of a trial that has finished, paused, diverged or failed, and notify its scheduler."""
        trial.outcome, trial.history = outcome, [] if outcome.status == TrialState.FINISHED else history
        scheduler = self.studies[trial.study].scheduler
        if outcome.status is TrialState.FAILED:
            scheduler.on_trial_error(trial)
        elif outcome.status is TrialState.PAUSED:
            scheduler.on_trial_pause(trial, history, self.device_share)
        else:
            scheduler.on_trial_complete(trial, history, self.device_share)
        self.on_trial_end(trial)

    def complete_trial(self, trial: Trial, result: TrialResult | Divergence) -> None:
        self.end_trial(trial, create_outcome_from_stored_result(result), result.history)

    def on_job_end(self, trial: Trial) -> None:
        self._save_log_entries(study := self.studies[trial.study])
        self._evict_checkpoints(study)

    def should_retrain_deleted_model(self, trial: Trial) -> bool:
        """Return whether `--restore` selects `trial`, and it has a result but no final checkpoint."""
        is_selected = self._restore in ("", trial.row.name) and trial.key in self.plan.result_keys
        return is_selected and trial.state_keys[-1] not in self.plan.checkpoints

    def _poll_scheduler(self, study: Study) -> bool:
        if suggestions := study.scheduler.suggest():
            self._complete_or_enqueue_suggestions(suggestions)
            if self._is_committed:
                self._save_search_log_or_pending_states(study)
        return bool(suggestions)

    def _save_log_entries(self, study: Study) -> None:
        if study.search_log:
            study.search_log.save_entries(study.scheduler.pop_unsaved_entries())

    def _save_search_log_or_pending_states(self, study: Study) -> None:
        """Record which checkpoints an interrupted run would resume from, so that `search.clean` keeps them."""
        if study.search_log:
            self._save_log_entries(study)
        elif pending_states := {
            trial.key: [trial.state_keys[epoch] for epoch in self.plan.list_checkpoint_epochs(trial)]
            for trial in self.plan.waiting
            if trial.study == study.space.name
        }:
            self.store.put_pending_states(
                (study.space.name, study.data.train_key, study.space.settings), pending_states
            )

    def _evict_checkpoints(self, study: Study) -> None:
        for state_key in study.scheduler.select_evictable_checkpoints():
            self.store.states.delete_checkpoint(state_key, self.plan.checkpoints.pop(state_key))

    def _save_training_image_hashes(self, study: Study) -> None:
        """An exported model lists its training data, and may be exported where the dataset is not available."""
        data = study.data
        for weights_hash, image_hashes in study.inherited_images.items():
            self.store.put_inherited_images(weights_hash, image_hashes)
        if not study.split.is_cross_dataset and not self.store.has_training_set(data.train_key):
            training_paths = set(data.train.paths)
            identities = sorted({entry.identity for entry in data.dataset.train if entry.path in training_paths})
            training_set = TrainingSet(identities, list(data.train.hashes), data.train.pixel_range)
            self.store.put_training_set(data.train_key, training_set)

    def _complete_or_enqueue_suggestions(self, suggestions: list[Suggestion]) -> None:
        for suggestion in suggestions:
            suggestion.trial.target_epoch = suggestion.target_epoch
            if isinstance(suggestion, ResumeTrial):
                suggestion.trial.outcome = TrialOutcome()
        trials = [suggestion.trial for suggestion in suggestions]
        results = map_in_threads(self._load_result, trials, READER_THREAD_COUNT)
        for trial, result in zip(trials, results, strict=True):
            if result:
                self.complete_trial(trial, result)
            else:
                self.plan.add_trial(trial)

    def _load_result(self, trial: Trial) -> TrialResult | Divergence | None:
        if self.should_retrain_deleted_model(trial):
            return None
        if trial.key in self.plan.result_keys and (result := self.store.get_result(trial.key)):
            return result
        if not self.plan.divergence_keys:
            return None
        keys = self.plan.divergence_keys.intersection([*trial.state_keys, trial.key])
        return next(filter(None, map(self.store.get_divergence, keys)), None)
