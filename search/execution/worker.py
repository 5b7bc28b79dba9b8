"""Executes jobs, in a process that is reused from one trial to the next."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mdfe.datasets.split_data import SplitData
from mdfe.fingerprint.keys import compute_data_key, compute_fingerprint, compute_scorer_key
from mdfe.inference.embedder import InferenceCost
from mdfe.inference.evaluation import Evaluation
from mdfe.inference.model_file import compute_probe_vectors
from mdfe.io.tensor_file import CorruptFileError
from mdfe.models.network import load_parts_file
from mdfe.training.checkpoint import CheckpointType, History
from mdfe.training.loader import DeviceData
from mdfe.training.loop import EpochLoop, EpochSchedule
from mdfe.training.lr_schedule import get_evaluation_epochs
from mdfe.training.session import DivergenceError, TrainingSession
from search.backends.worker_config import WorkerConfig
from search.execution.events import (
    CheckpointDeleted,
    CheckpointSaved,
    EpochTrained,
    Event,
    EventStream,
    JobPaused,
    JobRequeued,
    JobStarted,
    LossDiverged,
    StateScored,
    WorkerMessage,
)
from search.storage.result_store import ResultStore
from search.study.execution_plan import Job
from search.study.trial import Divergence, ResultKey, SplitKey, TrialResult

# Each batch of events blocks training for a round trip to the driver.
EVENT_INTERVAL_SECONDS = 2.0


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self.config, self.store = config, config.open_store()
        self.device_data: dict[SplitKey, DeviceData] = {}

    def run_job(self, job: Job) -> EventStream:
        try:
            session = self._create_session(job)
        except CorruptFileError:
            state_key, checkpoint_type = job.state_keys[job.start_epoch], job.start_checkpoint_type
            deleted = CheckpointDeleted(state_key, checkpoint_type or CheckpointType.RESUME)
            self.store.states.delete_checkpoint(deleted.state_key, deleted.checkpoint_type)
            reason = f"the checkpoint of epoch {job.start_epoch} is corrupt or missing; resuming from an earlier one"
            yield [deleted, JobRequeued(reason)]
            return
        with JobExecutor(job, session, self.store, self.config, self._store_probe_vectors) as executor:
            reported_at, should_stop = time.monotonic(), False
            while not executor.is_finished:
                if should_stop:
                    executor.stop_job()
                else:
                    executor.run_epoch()
                is_overdue = time.monotonic() - reported_at > EVENT_INTERVAL_SECONDS
                if executor.is_finished or session.epoch in job.awaited_epochs or is_overdue:
                    should_stop = bool((yield executor.events))
                    executor.events, reported_at = [], time.monotonic()

    def _store_probe_vectors(self, state_key: str, session: TrainingSession) -> None:
        """Compute and store the probe vectors now, because the network's code may change before an export."""
        vectors = compute_probe_vectors(session.recipe, session.trainer.inference_network.state_dict())
        self.store.put_probe_vectors(state_key, session.history, vectors)

    def _create_session(self, job: Job) -> TrainingSession:
        device_data = self._load_device_data(job.split)
        self._verify_fingerprint_and_scorer_keys(job, device_data.data)
        load_parts_file(job.recipe)
        if not job.start_checkpoint_type:
            weights_file = self.config.get_weights_file(job.fingerprint.weights, self.store)
            return TrainingSession(job.recipe, device_data, weights_file)
        checkpoint = self.store.states.read_checkpoint(job.state_keys[job.start_epoch], job.start_checkpoint_type)
        return TrainingSession(job.recipe, device_data, None, checkpoint or b"")

    def _load_device_data(self, split: SplitKey) -> DeviceData:
        """Return the images of `split`, and free the device memory of the other splits."""
        config = self.config
        if split not in self.device_data:
            data = config.load_split(split)
            self.device_data[split] = DeviceData(
                data, config.hardware, config.node_cache, config.threads, config.device_share
            )
        for loaded_split, device_data in self.device_data.items():
            device_data.release_memory(keep_small=loaded_split == split)
        return self.device_data[split]

    def _verify_fingerprint_and_scorer_keys(self, job: Job, data: SplitData) -> None:
        """Raise unless this process's code gives the keys that the driver planned."""
        data_key = compute_data_key(job.recipe, data)
        # A plugin loads its weights on this node, so they are hashed again here.
        weights_name = None if job.recipe.has_plugin_weights else job.fingerprint.weights
        fingerprint = compute_fingerprint(job.recipe, data_key, self.config.hardware, weights_name)
        actual_keys = fingerprint.key, compute_scorer_key(job.recipe, data.scored_key)
        if actual_keys != (expected_keys := (job.fingerprint.key, job.scorer_key)):
            raise RuntimeError(
                f"fingerprint mismatch on {socket.gethostname()}: expected training and scorer keys {expected_keys}, "
                f"got {actual_keys}; this worker's code or backbone weights differ from the driver's"
            )


@dataclass(frozen=True)
class _EpochResult:
    events: list[Event]
    ends_job: bool


class JobExecutor(EpochLoop[_EpochResult]):
    """The epoch loop of one job. An event is emitted only after the store has its data."""

    def __init__(
        self,
        job: Job,
        session: TrainingSession,
        store: ResultStore,
        config: WorkerConfig,
        store_probe_vectors: Callable[[str, TrainingSession], None],
    ) -> None:
        schedule = EpochSchedule(
            target_epoch=job.target_epoch,
            evaluation_epochs={*get_evaluation_epochs(job.recipe), *job.result_recipes, job.target_epoch},
            checkpoint_types=job.checkpoints,
            awaited_epochs=job.awaited_epochs,
        )
        super().__init__(session, schedule, config.hardware.device)
        self.job, self.store, self.device_share = job, store, config.device_share
        self.events: list[Event] = [JobStarted(list(session.history))]
        self._store_probe_vectors = store_probe_vectors
        self._inference_costs: dict[int, InferenceCost] = {}  # By epoch.
        self._resume_state_key = job.state_keys[job.start_epoch] if job.deletes_start_checkpoint else None

    def run_epoch(self) -> None:
        try:
            super().run_epoch()
        except DivergenceError as error:
            history = self.session.history
            state_key = self.job.state_keys[len(history)]
            divergence = Divergence(cause=str(error), history=history, share=self.device_share)
            stored = self.store.put_divergence(state_key, divergence)
            self.on_result(_EpochResult([EpochTrained(history[-1]), LossDiverged(state_key, stored)], ends_job=True))

    def stop_job(self) -> None:
        if self.save_and_stop():
            self.events.append(JobRequeued(f"stopped after epoch {self.session.epoch}, which is saved"))

    def warn(self, message: str) -> None:
        self.events.append(WorkerMessage(message))

    def on_result(self, result: _EpochResult) -> None:
        self.events += result.events
        self.is_finished = result.ends_job

    def measure_model(self) -> None:
        if (epoch := self.session.epoch) in self.job.result_recipes:
            self._inference_costs[epoch] = self.session.measure_inference_cost()
            self._store_probe_vectors(self.job.state_keys[epoch], self.session)

    def save_checkpoint(self, epoch: int, checkpoint_type: CheckpointType, content: bytes) -> _EpochResult:
        """Store the checkpoint and return its events. `ends_job` is set if another run has stored the state first."""
        state_key = self.job.state_keys[epoch]
        is_created = self.store.states.create_checkpoint(state_key, checkpoint_type, content)
        events: list[Event] = [CheckpointSaved(state_key, checkpoint_type)]
        if self._resume_state_key:
            self.store.states.delete_checkpoint(self._resume_state_key, CheckpointType.RESUME)
            events.append(CheckpointDeleted(self._resume_state_key, CheckpointType.RESUME))
        self._resume_state_key = state_key if checkpoint_type == CheckpointType.RESUME else None
        return _EpochResult(events, ends_job=not is_created)

    def report_epoch(
        self, history: History, evaluation: Evaluation | None, save_result: _EpochResult | None
    ) -> _EpochResult:
        job, epoch = self.job, len(history)
        events: list[Event] = [EpochTrained(history[-1])] if epoch > job.start_epoch else []
        events += save_result.events if save_result else []
        if save_result and save_result.ends_job:  # GPU training is not deterministic; scores must match the checkpoint.
            reason = f"another run has stored epoch {epoch}, so it resumes from that checkpoint"
            return _EpochResult([*events, JobRequeued(reason)], ends_job=True)
        state_key, is_last = job.state_keys[epoch], epoch == job.target_epoch
        result_key = ResultKey.from_parts(state_key, job.scorer_key)
        if evaluation is None and (is_last or epoch in job.result_recipes):
            cause = f"the features were not finite after epoch {epoch}"
            divergence = Divergence(cause=cause, history=history, share=self.device_share)
            events.append(StateScored(state_key, self.store.put_divergence(result_key, divergence)))
            return _EpochResult(events, ends_job=is_last)
        if epoch in job.result_recipes:
            result = TrialResult(
                recipe=job.result_recipes[epoch].to_dict(),
                evaluation=evaluation,
                cost=dict(self._inference_costs[epoch]),
                parameters=self.session.parameter_count,
                software=f"torch {torch.__version__}",
                history=history,
                share=self.device_share,
            )
            events.append(StateScored(state_key, self.store.put_result(result_key, result)))
        if is_last and epoch < job.recipe.epochs:
            events.append(JobPaused(history))
        return _EpochResult(events, ends_job=is_last)
