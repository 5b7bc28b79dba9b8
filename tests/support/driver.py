"""Runs the real plan, store and worker in one process. That saves the start of Ray and gives the same scores."""

import time
from dataclasses import dataclass

from mdfe.device.detection import detect_hardware
from mdfe.errors import InputError
from mdfe.io.tensor_file import deserialize_tensors, serialize_tensors
from mdfe.training.checkpoint_store import resolve_store_location
from mdfe.training.session import TrainingSession
from search.backends.worker_config import WorkerConfig
from search.execution.planning import build_trials_json, fetch_all_weights, plan_studies
from search.execution.request import create_request
from search.execution.worker import Worker
from search.run import create_parser
from search.storage.result_store import ResultStore


class SimulatedKill(BaseException):
    pass


class MockTrainingSession:
    """A mock of `TrainingSession` whose score is `curve(recipe, epoch)`."""

    parameter_count = 1

    def __init__(self, recipe, curve, history):
        self.recipe, self.curve, self.history = recipe, curve, history

    @property
    def epoch(self):
        return len(self.history)

    def train_epoch(self, warn):
        entry = {"epoch": self.epoch + 1, "rate": 1, "losses": {"loss": 1}, "seconds": 36, "device": "none"}
        self.history.append(entry | {"time": time.time()})
        self.curve(self.recipe, self.epoch)

    def begin_evaluation(self):
        evaluation = self.evaluate_model()
        return lambda: evaluation

    def evaluate_model(self):
        scores = dict.fromkeys(("mAP", "mPSO", "Rank1"), self.curve(self.recipe, self.epoch))
        if self.history:
            self.history[-1]["scores"] = scores
        return {
            "scores": scores,
            "unmatched": 0,
            "identities": {"queries": [1] * 30} | {metric: [score] * 30 for metric, score in scores.items()},
        }

    def capture_snapshot(self):
        history = list(self.history)
        return lambda: serialize_tensors({}, {"history": history})

    def measure_inference_cost(self):
        return {}

    def is_checkpoint_due(self):
        return False


class MockSessionWorker(Worker):
    def _store_probe_vectors(self, state_key, session):
        """A `MockTrainingSession` has no network."""

    def _create_session(self, job):
        if not job.start_epoch:
            return MockTrainingSession(job.recipe, self.curve, [])
        _, metadata = deserialize_tensors(
            self.store.states.read_checkpoint(job.state_keys[job.start_epoch], job.start_checkpoint_type) or b""
        )
        return MockTrainingSession(job.recipe, self.curve, metadata["history"])


@dataclass
class InProcessRun:
    request: object
    controller: object
    worker: object

    @property
    def trials(self):
        return self.controller.trials

    @property
    def study(self):
        return next(iter(self.controller.studies.values()))

    def create_reference_session(self, trial):
        """Return a new training of `trial`'s recipe on the worker's data, which shares no checkpoint."""
        return TrainingSession(trial.recipe, self.worker.device_data[trial.split], None)

    def run_jobs(self, slots=1, kill_after=None, on_job=None):
        """Advance the jobs in turn, as Tune does with `slots` actors. Raise `SimulatedKill` at batch `kill_after`."""
        controller, event_streams, batch_count = self.controller, {}, 0
        controller.commit()
        while True:
            while len(event_streams) < slots and (job := controller.start_next_job()):
                event_streams[job] = self.worker.run_job(job)
                if on_job:
                    on_job(self, job)
            if not event_streams:
                return self
            for job in list(event_streams):
                try:
                    batch = next(event_streams[job])
                except (RuntimeError, OSError, InputError) as error:
                    controller.on_job_error(job, str(error))
                    del event_streams[job]
                    continue
                if (batch_count := batch_count + 1) == kill_after:
                    raise SimulatedKill
                if controller.on_job_events(job, batch):
                    del event_streams[job]


def plan_run(*arguments, curve=None):
    """Plan `search.run` with `arguments`. With `curve`, trials are simulated by `MockTrainingSession`."""
    request = create_request(create_parser().parse_args(list(map(str, arguments))))
    splits, hardware = request.load_splits(), detect_hardware("cpu")
    store = ResultStore(resolve_store_location(request.workspace, None))
    store.initialize()
    store.put_hardware(hardware)
    controller = plan_studies(request, splits, store, hardware)
    config = WorkerConfig(
        storage=store.location,
        store_id=store.id,
        data=request.data,
        data_keys={split: (data.train_key, data.scored_key) for split, data in splits.items()},
        cache=request.cache_directory,
        weights={} if curve else fetch_all_weights(controller),
        hardware=hardware,
        threads=1,
        device_share=1,
    )
    worker = MockSessionWorker(config) if curve else Worker(config)
    worker.curve = curve
    return InProcessRun(request, controller, worker)


def train_in_process(*arguments, curve=None):
    """Train what `search.run` would with `arguments`, and return its `epochs_trained` and `trials` JSON fields."""
    controller = plan_run(*arguments, curve=curve).run_jobs().controller
    return {"epochs_trained": controller.epochs_trained, "trials": build_trials_json(controller)}
