"""The epoch loop of search trials and final training. On a GPU, ranking and writing overlap with the next epoch."""

import functools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from mdfe.inference.evaluation import Evaluation
from mdfe.training.checkpoint import CheckpointType, History
from mdfe.training.session import DivergenceError, TrainingSession, explain_out_of_memory

# On a CPU, a background thread would only compete with the training for cores.
OVERLAPPING_DEVICES = ("cuda",)


class BackgroundExecutor[Result]:
    """Runs tasks in order: in one thread on `OVERLAPPING_DEVICES`, else synchronously."""

    def __init__(self, device: str) -> None:
        self._pool = ThreadPoolExecutor(1) if device in OVERLAPPING_DEVICES else None
        self._futures: deque[Future[Result]] = deque()

    def submit(self, task: Callable[[], Result]) -> None:
        if self._pool:
            self._futures.append(self._pool.submit(task))
        else:
            future: Future[Result] = Future()
            future.set_result(task())
            self._futures.append(future)

    def collect_results(self, *, wait: bool) -> Iterator[Result]:
        """Yield the results of completed tasks, or with `wait` of all tasks. A task's exception is raised here."""
        while self._futures and (wait or self._futures[0].done()):
            yield self._futures.popleft().result()

    def close(self) -> None:
        """Wait for the running task, and cancel the queued ones."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, kw_only=True)
class EpochSchedule:
    target_epoch: int
    evaluation_epochs: Collection[int]
    checkpoint_types: Mapping[int, CheckpointType]  # By epoch. The loop adds periodic `RESUME` checkpoints.
    awaited_epochs: Collection[int] = ()  # Their results are collected before the next epoch starts.


class EpochLoop[Result](ABC):
    """Call `run_epoch` inside `with` until `is_finished`. A subclass decides where checkpoints and scores go.

    `save_checkpoint` and `report_epoch` may run in the background thread. They return a `Result`, which
    `on_result` receives in the training thread.
    """

    def __init__(self, session: TrainingSession, schedule: EpochSchedule, device: str) -> None:
        self.session, self.schedule = session, schedule
        self.is_finished = False
        self._saved_epoch = session.epoch
        self._executor = BackgroundExecutor[Result](device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.close()

    @abstractmethod
    def warn(self, message: str) -> None:
        """Report that the step runs without one of its optimisations."""

    @abstractmethod
    def save_checkpoint(self, epoch: int, checkpoint_type: CheckpointType, content: bytes) -> Result: ...

    @abstractmethod
    def report_epoch(self, history: History, evaluation: Evaluation | None, save_result: Result | None) -> Result:
        """Handle the last epoch of `history`. `evaluation` is None if it was not due or features were not finite."""

    def measure_model(self) -> None:  # noqa: B027
        """Called in the training thread after each epoch, before the weights change again."""

    def on_result(self, result: Result) -> None:  # noqa: B027
        """May set `is_finished`. The results of later epochs are then discarded."""

    def run_epoch(self) -> None:
        """Train one epoch unless the target is reached; then evaluate, save and report. May raise `DivergenceError`."""
        session, schedule = self.session, self.schedule
        should_train = session.epoch < schedule.target_epoch
        if should_train:
            try:
                with explain_out_of_memory(session):
                    self._train_epoch_with_initial_evaluation()
            except DivergenceError:
                self._dispatch_background_results(wait=True)
                if self.is_finished:
                    return
                raise
        checkpoint_type = schedule.checkpoint_types.get(session.epoch)
        if not checkpoint_type and should_train and session.is_checkpoint_due():
            checkpoint_type = CheckpointType.RESUME
        try:
            self._submit_evaluation_and_checkpoint(checkpoint_type)
        except Exception:  # A failed evaluation must not lose the trained epochs.
            self._save_checkpoint_if_unsaved(checkpoint_type or CheckpointType.RESUME)
            raise

    def save_and_stop(self) -> bool:
        """End the loop at the current epoch. Return False if a pending result had already ended it."""
        self._dispatch_background_results(wait=True)
        if self.is_finished:
            return False
        if (result := self._save_checkpoint_if_unsaved(CheckpointType.RESUME)) is not None:
            self.on_result(result)
        self.is_finished = True
        return True

    def _train_epoch_with_initial_evaluation(self) -> None:
        """Evaluate pretrained weights before epoch 1, so that a report can show whether training lowered the score."""
        session, start_time = self.session, time.monotonic()
        should_evaluate = session.epoch == 0 and session.recipe.pretrained and self.schedule.evaluation_epochs
        initial_evaluation = session.evaluate_model() if should_evaluate else None
        evaluation_seconds = time.monotonic() - start_time
        session.train_epoch(self.warn)
        if initial_evaluation:
            session.history[0]["initial_scores"] = initial_evaluation["scores"]
            session.history[0]["seconds"] += evaluation_seconds

    def _submit_evaluation_and_checkpoint(self, checkpoint_type: CheckpointType | None) -> None:
        session, epoch = self.session, self.session.epoch
        should_evaluate, is_last = epoch in self.schedule.evaluation_epochs, epoch == self.schedule.target_epoch
        self._dispatch_background_results(
            wait=should_evaluate or bool(checkpoint_type)
        )  # At most one state copy is in memory.
        if self.is_finished:
            return
        rank = session.begin_evaluation() if should_evaluate else None
        self.measure_model()
        save = None
        if checkpoint_type:
            save = functools.partial(self._save_snapshot, epoch, checkpoint_type, session.capture_snapshot())
        self._executor.submit(
            functools.partial(self._evaluate_save_and_report_epoch, list(session.history), rank, save)
        )
        self._dispatch_background_results(wait=is_last or epoch in self.schedule.awaited_epochs)
        self.is_finished |= is_last

    def _evaluate_save_and_report_epoch(
        self, history: History, rank: Callable[[], Evaluation | None] | None, save: Callable[[], Result] | None
    ) -> Result:
        evaluation = rank() if rank else None  # Before saving, so that the checkpoint's history has the scores.
        return self.report_epoch(history, evaluation, save() if save else None)

    def _save_checkpoint_if_unsaved(self, checkpoint_type: CheckpointType) -> Result | None:
        if self._saved_epoch == self.session.epoch:
            return None
        return self._save_snapshot(self.session.epoch, checkpoint_type, self.session.capture_snapshot())

    def _save_snapshot(self, epoch: int, checkpoint_type: CheckpointType, serialize: Callable[[], bytes]) -> Result:
        self._saved_epoch = epoch
        return self.save_checkpoint(epoch, checkpoint_type, serialize())

    def _dispatch_background_results(self, *, wait: bool) -> None:
        for result in self._executor.collect_results(wait=wait):
            if not self.is_finished:
                self.on_result(result)
