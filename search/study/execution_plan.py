"""Assigns epochs to jobs so that no state is trained twice. Pure bookkeeping: no files and no Ray."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mdfe.fingerprint.keys import TrainingFingerprint
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import CheckpointType
from search.study.trial import ResultKey, SplitKey, Trial


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """A worker's task: train one trial from `start_epoch` to `target_epoch`."""

    recipe: Recipe
    split: SplitKey
    fingerprint: TrainingFingerprint  # As planned. The worker checks its own code and data against it.
    state_keys: list[str]  # By epoch, from 0 to `target_epoch`.
    scorer_key: str
    start_epoch: int
    start_checkpoint_type: CheckpointType | None  # None if the job starts from the initial weights.
    deletes_start_checkpoint: bool  # True for a resume checkpoint, which the job's next checkpoint supersedes.
    checkpoints: dict[int, CheckpointType]  # To write, by epoch.
    awaited_epochs: frozenset[int]  # Other trials wait for these checkpoints, so their events are sent immediately.
    # To store results for, by final epoch: the job's own unless it pauses, and shorter trials that are its prefixes.
    result_recipes: dict[int, Recipe]

    @property
    def target_epoch(self) -> int:
        return len(self.state_keys) - 1


class ExecutionPlan:
    """The waiting and running trials of all studies, and the keys of what the store holds."""

    def __init__(
        self,
        checkpoints: dict[str, CheckpointType],
        result_keys: Iterable[str] = (),
        divergence_keys: Iterable[str] = (),
    ) -> None:
        self.checkpoints = checkpoints  # By state key.
        self.result_keys = set(map(ResultKey, result_keys))
        self.divergence_keys = set(divergence_keys)  # State keys and result keys: see `Divergence`.
        self.running: dict[Job, Trial] = {}
        self._scored_states = {key.state_key for key in self.result_keys}
        self._waiting: dict[Trial, int] = {}  # With the first epoch that is counted in `_waiting_counts`.
        self._waiting_counts: Counter[str] = Counter()  # By state key, the waiting trials that pass through it.
        self._trials_by_final_state: dict[str, list[Trial]] = {}  # Waiting trials only.
        self._pending_checkpoints: dict[str, Job] = {}  # By state key, the running job that will write it.
        self._blocked_trials: dict[str, list[Trial]] = {}  # By the state key of the pending checkpoint.
        self._queue: list[tuple[int, int, Trial]] = []
        self._sequence_numbers = itertools.count()

    @property
    def waiting(self) -> Iterable[Trial]:
        return self._waiting

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self.running

    def get_start_epoch(self, trial: Trial) -> int:
        """Return the latest epoch up to `trial.target_epoch` that has a stored checkpoint, or 0."""
        epochs = range(trial.target_epoch, 0, -1)
        return next((epoch for epoch in epochs if trial.state_keys[epoch] in self.checkpoints), 0)

    def has_result(self, state_key: str) -> bool:
        """Return whether any scorer has a result for `state_key`. Its checkpoint is then a final model."""
        return state_key in self._scored_states

    def is_checkpoint_needed(self, state_key: str) -> bool:
        """Return whether a waiting or running trial may still read the checkpoint."""
        return state_key in self._waiting_counts or any(
            state_key in job.state_keys[job.start_epoch :] for job in self.running
        )

    def list_waiting_trials_ending_at(self, state_key: str) -> list[Trial]:
        return list(self._trials_by_final_state.get(state_key, ()))

    def add_trial(self, trial: Trial) -> None:
        start_epoch = self._waiting[trial] = self.get_start_epoch(trial)
        self._waiting_counts.update(trial.target_state_keys[start_epoch:])
        if trial.target_epoch == trial.recipe.epochs:
            self._trials_by_final_state.setdefault(trial.state_keys[-1], []).append(trial)
        self._enqueue_trial(trial)

    def remove_trial(self, trial: Trial) -> None:
        for state_key in trial.target_state_keys[self._waiting.pop(trial) :]:
            self._waiting_counts[state_key] -= 1
            if not self._waiting_counts[state_key]:
                del self._waiting_counts[state_key]
        if trial.target_epoch == trial.recipe.epochs:
            self._trials_by_final_state[trial.state_keys[-1]].remove(trial)

    def start_next_job(self) -> Job | None:
        """Start a waiting trial. A trial is blocked until a running job has written the checkpoint that it needs."""
        while self._queue:
            trial = heapq.heappop(self._queue)[2]
            if trial not in self._waiting:
                continue
            start_epoch = self.get_start_epoch(trial)
            latest_first = trial.target_state_keys[:start_epoch:-1]
            if pending_key := next((key for key in latest_first if key in self._pending_checkpoints), None):
                self._blocked_trials.setdefault(pending_key, []).append(trial)
                continue
            self.remove_trial(trial)
            job = self._create_job(trial, start_epoch)
            self.running[job] = trial
            self._pending_checkpoints |= {job.state_keys[epoch]: job for epoch in job.checkpoints}
            return job
        return None

    def release_job(self, job: Job) -> Trial:
        """End `job`, successful or not. Trials that waited for a checkpoint that it did not write train it instead."""
        for epoch in job.checkpoints:
            if self._pending_checkpoints.get(job.state_keys[epoch]) is job:
                self._unblock_trials(job.state_keys[epoch])
        return self.running.pop(job)

    def on_checkpoint_saved(self, state_key: str, checkpoint_type: CheckpointType) -> None:
        self.checkpoints[state_key] = checkpoint_type
        self._unblock_trials(state_key)

    def on_result_stored(self, key: ResultKey) -> None:
        self.result_keys.add(key)
        self._scored_states.add(key.state_key)

    def list_checkpoint_epochs(self, trial: Trial) -> list[int]:
        """Return the epochs at which the waiting `trial` has, or will have, a checkpoint to resume from."""
        return [self._waiting[trial], *self._plan_checkpoints(trial, self._waiting[trial])]

    def get_future_checkpoints(self) -> dict[str, Trial]:
        """Return the state keys that the waiting trials will save, each with one trial that passes through it."""
        return {
            trial.state_keys[epoch]: trial
            for trial, start_epoch in self._waiting.items()
            for epoch in self._plan_checkpoints(trial, start_epoch)
        }

    def count_epochs_per_trial(self) -> dict[Trial, int]:
        """Return the epochs that each waiting trial has to train. A shared epoch counts for the first trial only."""
        counted_states: set[str] = set()
        epoch_counts = {}
        for trial, start_epoch in self._waiting.items():
            previous_count = len(counted_states)
            counted_states.update(trial.target_state_keys[start_epoch + 1 :])
            epoch_counts[trial] = len(counted_states) - previous_count
        return epoch_counts

    def get_current_epoch(self, job: Job) -> int:
        """Return the last epoch that the running `job` has reported."""
        return max(job.start_epoch, len(self.running[job].history))

    def count_remaining_epochs(self) -> int:
        """Return the distinct epochs that running and waiting trials have yet to train."""
        untrained: set[str] = set()
        trained: set[str] = set()
        for job in self.running:
            next_epoch = self.get_current_epoch(job) + 1
            trained.update(job.state_keys[job.start_epoch + 1 : next_epoch])
            untrained.update(job.state_keys[next_epoch:])
        waiting = {key for trial in self._waiting for key in trial.target_state_keys[self.get_start_epoch(trial) + 1 :]}
        return len(untrained | (waiting - trained))

    def _enqueue_trial(self, trial: Trial) -> None:
        priority = self._waiting[trial] - trial.target_epoch  # Longest first: shorter trials may fork from it.
        heapq.heappush(self._queue, (priority, next(self._sequence_numbers), trial))

    def _unblock_trials(self, state_key: str) -> None:
        self._pending_checkpoints.pop(state_key, None)
        for trial in self._blocked_trials.pop(state_key, ()):
            if trial in self._waiting:
                self._enqueue_trial(trial)

    def _create_job(self, trial: Trial, start_epoch: int) -> Job:
        result_recipes = {
            epoch: shorter_trial.recipe
            for epoch in range(start_epoch + 1, trial.target_epoch + 1)
            for shorter_trial in self.list_waiting_trials_ending_at(trial.state_keys[epoch])
            if shorter_trial.scorer_key == trial.scorer_key
        }
        if trial.target_epoch == trial.recipe.epochs:
            result_recipes[trial.target_epoch] = trial.recipe
        checkpoints = self._plan_checkpoints(trial, start_epoch)
        start_key = trial.state_keys[start_epoch]
        start_type = self.checkpoints.get(start_key)
        return Job(
            recipe=trial.recipe,
            split=trial.split,
            fingerprint=trial.planned_fingerprint,
            state_keys=trial.target_state_keys,
            scorer_key=trial.scorer_key,
            start_epoch=start_epoch,
            start_checkpoint_type=start_type,
            deletes_start_checkpoint=start_type == CheckpointType.RESUME and not self.has_result(start_key),
            checkpoints=checkpoints,
            awaited_epochs=frozenset(epoch for epoch in checkpoints if trial.state_keys[epoch] in self._waiting_counts),
            result_recipes=result_recipes,
        )

    def _plan_checkpoints(self, trial: Trial, start_epoch: int) -> dict[int, CheckpointType]:
        """Plan a checkpoint where a waiting trial forks from `trial`, before each decay, and at `target_epoch`."""
        keys, target_epoch, count_waiting = trial.state_keys, trial.target_epoch, self._waiting_counts.get
        if start_epoch == trial.recipe.epochs and self.checkpoints.get(keys[start_epoch]) == CheckpointType.RESUME:
            return {start_epoch: CheckpointType.END}  # The longer trial that wrote this checkpoint will delete it.
        if trial.recipe.epochs == 0 and keys[0] not in self.checkpoints:
            return {0: CheckpointType.END}  # An export reads the initial weights from it, as it does trained ones.
        fork_epochs = [
            epoch
            for epoch in range(start_epoch + 1, target_epoch)
            if count_waiting(keys[epoch], 0) > count_waiting(keys[epoch + 1], 0)
        ]
        decay_epochs = trial.recipe.decay_epochs if trial.saves_decay_checkpoints else ()
        checkpoints = {}
        for epoch in (*fork_epochs, *decay_epochs, target_epoch):
            if start_epoch < epoch <= target_epoch:
                is_final = epoch == trial.recipe.epochs or self._trials_by_final_state.get(keys[epoch])
                checkpoints[epoch] = CheckpointType.END if is_final else CheckpointType.FORK
        return checkpoints
