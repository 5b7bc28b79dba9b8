"""Dispatches jobs, and applies the workers' events and errors to the plan. It is independent of Ray."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from mdfe.training.checkpoint import History
from reports.schema import TrialOutcome, TrialState
from search.execution import events
from search.execution.trial_manager import TrialManager
from search.study.cost_estimates import compute_timing_key
from search.study.execution_plan import Job
from search.study.study import Study
from search.study.trial import Divergence, ResultKey, Trial, TrialResult, create_outcome

# A trial that loses its worker this often without a new checkpoint is probably the cause.
MAX_WORKER_LOSSES = 3


class Controller:
    """The `Dispatcher` of a run."""

    def __init__(self, trial_manager: TrialManager) -> None:
        self.trial_manager, self.plan, self.store = trial_manager, trial_manager.plan, trial_manager.store
        self.has_work = not self.plan.is_idle  # At the start of the run.
        self.epochs_trained = 0  # In this run.
        self.change_count = 0  # Increases whenever a trial's outcome changes.
        self.on_message: Callable[[str], None] = lambda message: None
        self.on_progress: Callable[[], None] = lambda: None
        self._epoch_seconds: defaultdict[str, list[float]] = defaultdict(list)  # By timing key.
        self._worker_loss_counts: Counter[tuple[Trial, int]] = Counter()  # By trial and start epoch.

    @property
    def studies(self) -> dict[str, Study]:
        return self.trial_manager.studies

    @property
    def trials(self) -> list[Trial]:
        return self.trial_manager.trials

    def count_max_total_epochs(self) -> int:
        """Return the maximum number of epochs that this run trains, including those already trained."""
        return self.epochs_trained + self.plan.count_remaining_epochs() + self.trial_manager.count_future_epochs()

    def compute_device_hours_per_epoch(self) -> dict[str, float]:
        """Return the mean device-hours per epoch in this run, by timing key."""
        share = self.trial_manager.device_share
        return {key: share * sum(seconds) / len(seconds) / 3600 for key, seconds in self._epoch_seconds.items()}

    def get_job_name(self, job: Job) -> str:
        return self.plan.running[job].name

    def get_history(self, trial: Trial) -> History:
        result = self.store.get_result(trial.key) if trial.outcome.status == TrialState.FINISHED else None
        return result.history if result else trial.history

    def commit(self) -> None:
        """Store the plan. Call it before the first job."""
        self.trial_manager.commit_plan()

    def start_next_job(self) -> Job | None:
        """Return the next job, or None. Schedulers are polled only when a slot is free, to use the latest results."""
        while (job := self.plan.start_next_job()) is None:
            if not self.trial_manager.poll_schedulers_for_trials():
                return None
            self.change_count += 1
        self.trial_manager.registry.save_trial_fingerprint_and_code(self.plan.running[job])
        return job

    def on_job_events(self, job: Job, batch: list[events.Event]) -> bool:
        """Apply `batch`, and return whether `job` has ended."""
        trial = self.plan.running[job]
        for event in batch:
            self._apply_event(job, trial, event)
        if job in self.plan.running:
            trial.outcome = create_outcome(TrialState.RUNNING, trial.history, self.trial_manager.device_share)
        else:
            self.trial_manager.on_job_end(trial)
        self.change_count += 1
        self.on_progress()
        return job not in self.plan.running

    def on_job_error(self, job: Job, cause: str, *, worker_lost: bool = False) -> None:
        """Fail the trial of `job`. If `worker_lost`, requeue it instead, up to `MAX_WORKER_LOSSES` times."""
        current_epoch = self.plan.get_current_epoch(job)
        trial = self.plan.release_job(job)
        # The worker may have written checkpoints that it did not report.
        self.plan.checkpoints = self.store.states.list_types()
        start_epoch = self.plan.get_start_epoch(trial)
        self._worker_loss_counts[trial, start_epoch] += 1
        if worker_lost and self._worker_loss_counts[trial, start_epoch] < MAX_WORKER_LOSSES:
            self.on_message(f"{trial.name}: its worker was lost; resuming after epoch {start_epoch}")
            self.plan.add_trial(trial)
        else:
            outcome = create_outcome(TrialState.FAILED, trial.history, self.trial_manager.device_share, cause)
            self.trial_manager.end_trial(trial, replace(outcome, epoch=current_epoch), trial.history)
            self.change_count += 1

    def on_interrupt(self) -> None:
        """Reset the running trials to planned."""
        for trial in self.trials:
            if trial.outcome.status == TrialState.RUNNING:
                trial.outcome = TrialOutcome()
                self.change_count += 1

    def _apply_event(self, job: Job, trial: Trial, event: events.Event) -> None:
        match event:
            case events.JobStarted(history):
                trial.history = history
            case events.EpochTrained(epoch):
                trial.history = [*trial.history, epoch]  # A new list: snapshots refer to the old one.
                self.epochs_trained += 1
                self._epoch_seconds[compute_timing_key(trial)].append(epoch["seconds"])
            case events.CheckpointSaved(state_key, checkpoint_type):
                self.plan.on_checkpoint_saved(state_key, checkpoint_type)
            case events.CheckpointDeleted(state_key, checkpoint_type):
                if self.plan.checkpoints.get(state_key) == checkpoint_type:
                    del self.plan.checkpoints[state_key]
            case events.StateScored(state_key, result):
                self._on_state_scored(job, state_key, result)
            case events.LossDiverged(state_key, divergence):
                self._on_loss_diverged(job, state_key, divergence)
            case events.JobPaused(history):
                outcome = create_outcome(TrialState.PAUSED, history, self.trial_manager.device_share)
                self.trial_manager.end_trial(self.plan.release_job(job), outcome, history)
            case events.JobRequeued(reason):
                self.on_message(f"{trial.name}: {reason}")
                self.plan.add_trial(self.plan.release_job(job))
            case events.WorkerMessage(text):
                self.on_message(f"{trial.name}: {text}")

    def _on_state_scored(self, job: Job, state_key: str, result: TrialResult | Divergence) -> None:
        """Complete every trial that ends in this state and has the scorer of `job`."""
        key = ResultKey.from_parts(state_key, job.scorer_key)
        if isinstance(result, TrialResult):
            self.plan.on_result_stored(key)
        else:
            self.plan.divergence_keys.add(key)
        for trial in self.plan.list_waiting_trials_ending_at(state_key):
            if trial.key == key:
                self.plan.remove_trial(trial)
                self.trial_manager.complete_trial(trial, result)
        is_final = job.target_epoch == job.recipe.epochs or isinstance(result, Divergence)
        if state_key == job.state_keys[-1] and is_final:
            self.trial_manager.complete_trial(self.plan.release_job(job), result)

    def _on_loss_diverged(self, job: Job, state_key: str, divergence: Divergence) -> None:
        """Complete the trial of `job`, and every waiting trial that passes through this state."""
        self.plan.divergence_keys.add(state_key)
        epoch = job.state_keys.index(state_key)
        sharing_trials = [trial for trial in self.plan.waiting if state_key in trial.state_keys[epoch : epoch + 1]]
        for trial in sharing_trials:
            self.plan.remove_trial(trial)
        for trial in (self.plan.release_job(job), *sharing_trials):
            self.trial_manager.complete_trial(trial, divergence)
