"""Runs jobs as Ray Tune trials on reused actors.

All use of Tune's developer API is here. Delaying a trial until another has written a checkpoint requires a `Searcher`.
Receiving a trial's error before the next trial is requested requires a `TrialScheduler`. Keeping more than one idle
actor alive requires the private actor cache of Tune's controller.
"""

import errno
import logging
import os
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ray import cloudpickle, tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from mdfe.cli.signals import StopRequest
from mdfe.errors import CudaContextError, InputError, redact_credentials
from mdfe.io.atomic_write import write_atomically
from search.execution.events import Event, EventStream, JobRequeued
from search.execution.worker_process import FreshProcessRequired, JobRunner, WorkerStartupMonitor
from search.study.execution_plan import Job

WorkerFactory = Callable[[], JobRunner]

# Tune immediately fills the concurrency limit that it is given, so the searcher enforces the real, variable one.
UNLIMITED_CONCURRENCY = 100_000
# A new worker imports torch, initialises CUDA and loads images. So an idle worker is kept this long before its node may
# scale down, and a starting worker gets at least this long before its job is moved to another.
WORKER_GRACE_SECONDS = 60.0


class Dispatcher(Protocol):
    def start_next_job(self) -> Job | None:
        """Return None if no job can start now. If no job is running either, the run is complete."""

    def on_job_events(self, job: Job, batch: list[Event]) -> bool:
        """Return whether `job` has ended."""

    def on_job_error(self, job: Job, cause: str, *, worker_lost: bool = False) -> None: ...

    def get_job_name(self, job: Job) -> str: ...


@dataclass
class _SharedTuneState:
    """What the searcher and the trial scheduler share."""

    dispatcher: Dispatcher
    startup_monitor: WorkerStartupMonitor
    stop_request: StopRequest = field(default_factory=StopRequest)
    jobs: dict[str, Job] = field(default_factory=dict)  # Pending or running, by Tune's trial id.
    tune_trials: dict[str, Any] = field(default_factory=dict)  # By trial id.
    rejected_jobs: list[Job] = field(default_factory=list)  # By `FreshProcessRequired`. They are dispatched first.
    worker_environment: dict[str, str] = field(default_factory=dict)  # Disables what has broken a CUDA context.


class _JobError(Exception):
    """Its arguments are the cause, the traceback and whether the disk is full: values that always unpickle."""


class _WorkerActor(tune.Trainable):
    def setup(self, config: dict[str, Any], create_worker: WorkerFactory) -> None:  # type: ignore[override]
        self._create_worker = create_worker
        self._run_job: JobRunner | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job = new_config["job"]
        os.environ.update(new_config["environment"])
        self._event_stream: EventStream | None = None
        self._should_stop: bool | None = None  # A generator that has not started accepts only None.
        return True

    def save_and_stop(self) -> None:
        self._should_stop = True

    def step(self) -> dict[str, Any]:
        try:
            if self._run_job is None:  # A separate step, so that the driver can tell a failed start from a failed job.
                self._run_job = self._create_worker()
                return {"worker_started": True}
            self._event_stream = self._event_stream or self._run_job(self._job)
            return {"events": self._event_stream.send(self._should_stop)}
        except CudaContextError, FreshProcessRequired:
            raise
        except Exception as error:
            # Raising makes Tune replace this process, whose CUDA context may be unusable.
            message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            cause = redact_credentials(" ".join(message.split()))[:600]
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise _JobError(cause, redact_credentials(traceback.format_exc()), is_disk_full) from None


class _JobSearcher(Searcher):
    """Suggests the dispatcher's jobs. Tune calls `suggest` in every iteration of its event loop."""

    def __init__(self, state: _SharedTuneState, count_slots: Callable[[], int], on_poll: Callable[[], None]) -> None:
        super().__init__()
        self._state, self._count_slots, self._on_poll = state, count_slots, on_poll

    def suggest(self, trial_id: str) -> Any:
        """Return the next job's config, `FINISHED`, or None, which makes Tune poll again."""
        state = self._state
        state.stop_request.install_handlers()  # Tune installs its own handler for SIGUSR1.
        self._on_poll()
        if state.stop_request.is_requested:
            for pending_id in [key for key in state.jobs if state.tune_trials[key].status != "RUNNING"]:
                del state.jobs[pending_id]  # It has nothing to save, and its node may never start.
            if not state.jobs:
                raise KeyboardInterrupt
            return None
        state.startup_monitor.check_for_exits_before_connection()
        if len(state.jobs) >= self._count_slots():
            return None
        if job := state.rejected_jobs.pop(0) if state.rejected_jobs else state.dispatcher.start_next_job():
            state.jobs[trial_id] = job
            return {"job": job, "environment": dict(state.worker_environment)}
        return None if state.jobs else Searcher.FINISHED

    def on_trial_complete(self, *arguments: Any, **options: Any) -> None:
        """`_EventForwardingScheduler` has already handled the trial's end."""

    def __getstate__(self) -> dict[str, Any]:
        """`Tuner` pickles its arguments for `Tuner.restore`, which is never used."""
        return {}

    def save_to_dir(self, *arguments: Any, **options: Any) -> None:
        """The store holds all state, so Tune has nothing to restore."""


class _EventForwardingScheduler(FIFOScheduler):
    """Forwards results and errors to the dispatcher, and controls how long idle and starting workers are kept."""

    def __init__(self, state: _SharedTuneState, resources: tune.PlacementGroupFactory, log_directory: Path) -> None:
        super().__init__()
        self._state, self._resources, self._log_directory = state, resources, log_directory
        self._added_at: dict[str, float] = {}  # By trial id.
        self._start_deadlines: dict[str, float] = {}
        self._longest_wait_seconds = 0.0
        self._last_job_ended_at = 0.0
        self._max_idle_workers = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        trial_id, now = trial.trial_id, time.monotonic()
        self._state.tune_trials[trial_id], self._added_at[trial_id] = trial, now
        # With a fixed timeout, workers that need longer would be restarted indefinitely.
        self._start_deadlines[trial_id] = now + max(WORKER_GRACE_SECONDS, 2 * self._longest_wait_seconds)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Return a trial whose worker is overdue. Tune gives it the next idle worker, and kills the starting one."""
        now, trials = time.monotonic(), self._state.tune_trials
        if now - self._last_job_ended_at > WORKER_GRACE_SECONDS:
            self._set_max_idle_workers(tune_controller, 0)
        pending_ids = [trial_id for trial_id in self._state.jobs if trials[trial_id].status == "PENDING"]
        if pending_ids:
            self._longest_wait_seconds = max(self._longest_wait_seconds, now - self._added_at[pending_ids[0]])
        return next((trials[trial_id] for trial_id in pending_ids if self._start_deadlines[trial_id] < now), None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        state = self._state
        job = state.jobs.get(trial.trial_id)
        if "worker_started" in result:
            state.startup_monitor.on_worker_started()
            return self.STOP if job is None else self.CONTINUE
        if job is not None and not state.dispatcher.on_job_events(job, result["events"]):
            if state.stop_request.is_requested:  # The actor runs this call before its next step.
                trial.temporary_state.ray_actor.save_and_stop.remote()
            return self.CONTINUE
        state.jobs.pop(trial.trial_id, None)
        self._last_job_ended_at = time.monotonic()
        self._set_max_idle_workers(tune_controller, UNLIMITED_CONCURRENCY)
        return self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        state, error_path = self._state, trial.pickled_error_file
        error = cloudpickle.loads(Path(error_path).read_bytes()) if error_path else "it may be out of memory"
        job, cause = state.jobs.pop(trial.trial_id, None), getattr(error, "cause", None)
        if job is not None and isinstance(cause, FreshProcessRequired):
            state.rejected_jobs.append(job)
            return
        # Idle workers may have died with this one, and would each fail a job.
        self._set_max_idle_workers(tune_controller, 0)
        if job is None or state.stop_request.is_requested:
            return  # The signal may have killed the worker, which is not the trial's error.
        if isinstance(cause, CudaContextError):
            state.worker_environment[cause.variable] = "0"
            state.dispatcher.on_job_events(job, [JobRequeued(str(cause))])
        elif isinstance(cause, _JobError):
            self._on_job_exception(job, *cause.args)
        else:
            last_line = redact_credentials(str(error).strip().rpartition("\n")[2])[:300]
            state.startup_monitor.on_worker_crash(last_line)
            state.dispatcher.on_job_error(job, f"its worker died repeatedly: {last_line}", worker_lost=True)

    def _on_job_exception(self, job: Job, cause: str, traceback_text: str, is_disk_full: bool) -> None:
        if is_disk_full:  # Every other trial would train until its first checkpoint, and fail there.
            raise OSError("the disk is full; free space (python -m search.clean), then run the same command")
        self._state.startup_monitor.on_worker_exception(cause)
        log_text = f"{self._state.dispatcher.get_job_name(job)}\n{traceback_text}"
        write_atomically(self._log_directory / f"{job.state_keys[-1][:8]}.txt", log_text.encode())
        self._state.dispatcher.on_job_error(job, cause)

    def _set_max_idle_workers(self, tune_controller: Any, worker_count: int) -> None:
        tune_controller._actor_cache.increase_max(self._resources, worker_count - self._max_idle_workers)
        self._max_idle_workers = worker_count


def run_jobs(
    dispatcher: Dispatcher,
    create_worker: WorkerFactory,
    trial_resources: Mapping[str, float],
    count_slots: Callable[[], int],
    scratch_directory: Path,
    log_directory: Path,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Run until `dispatcher` has no more jobs. Tracebacks of failed jobs are written to `log_directory`.

    `on_poll` is called on this thread about ten times a second. After a stop signal, each running job writes a
    checkpoint at the end of its epoch, and then this raises KeyboardInterrupt.
    """
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    logging.getLogger("ray.air").setLevel(logging.CRITICAL)
    state = _SharedTuneState(dispatcher, WorkerStartupMonitor(scratch_directory / "ray" / "session_latest" / "logs"))
    resources = tune.PlacementGroupFactory([dict(trial_resources)])
    trainable = tune.with_resources(tune.with_parameters(_WorkerActor, create_worker=create_worker), resources)
    tune_config = tune.TuneConfig(
        search_alg=_JobSearcher(state, count_slots, on_poll),
        scheduler=_EventForwardingScheduler(state, resources, log_directory),
        num_samples=-1,
        max_concurrent_trials=UNLIMITED_CONCURRENCY,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    run_config = tune.RunConfig(
        name="trials",
        storage_path=str(scratch_directory / "tune"),
        # Otherwise Tune requests a checkpoint from each actor at its end, and replaces the process when it gets none.
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        verbose=0,
    )
    try:
        with state.stop_request:
            tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
    except tune.TuneError as error:
        # Tune wraps the exceptions of its trial scheduler.
        raise (error.__context__ if isinstance(error.__context__, OSError | InputError) else error) from None
    if state.stop_request.is_requested:
        raise KeyboardInterrupt
