"""One driver serving many logical GPUs with simulated trials that sleep: their utilisation, and the cost per trial."""

import argparse
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.checkouts import TASK_ARGUMENTS, THIS_CHECKOUT, add_baseline_option, run_python
from mdfe.training.checkpoint import EpochRecord, History
from reports.schema import METRICS, RemainingWork
from search.execution.events import EpochTrained, Event, EventStream, StateScored
from search.execution.worker_process import JobRunner
from search.storage.result_store import ResultStore
from search.study.execution_plan import Job
from search.study.trial import ResultKey, TrialResult

# A real epoch on VeRi-776 takes 13 s or more, and sends one batch of events. Simulated trials have fewer epochs.
EPOCH_SECONDS = 13.0
IDENTITY_COUNT = 86
TRIAL_WINDOWS = ((100, 300), (400, 600), (700, 900))


@dataclass(frozen=True)
class SimulatedWorker:
    store: ResultStore
    epoch_seconds: float

    def __call__(self) -> JobRunner:
        return self.run_job

    def run_job(self, job: Job) -> EventStream:
        history: History = []
        scores = dict.fromkeys(METRICS, 50.0)
        # Trials differ in length, so that they end at different times.
        seconds = self.epoch_seconds * np.random.default_rng(job.recipe.seed).uniform(0.7, 1.3)
        for epoch in range(1, job.recipe.epochs + 1):
            time.sleep(seconds)
            device, losses = f"process {os.getpid()}", {"loss": 1.0}
            history.append(
                EpochRecord(
                    epoch=epoch, rate=1, losses=losses, seconds=seconds, time=time.time(), device=device, scores=scores
                )
            )
            events: list[Event] = [EpochTrained(history[-1])]
            if epoch == job.recipe.epochs:
                events.append(StateScored(job.state_keys[-1], self._store_result(job, history)))
            yield events

    def _store_result(self, job: Job, history: History) -> TrialResult:
        identities = {"queries": [1] * IDENTITY_COUNT} | dict.fromkeys(METRICS, [50.0] * IDENTITY_COUNT)
        evaluation = {"scores": history[-1]["scores"], "unmatched": 0, "identities": identities}
        result = TrialResult(recipe={}, evaluation=evaluation, history=history, share=1, parameters=1, software="")
        return self.store.put_result(ResultKey.from_parts(job.state_keys[-1], job.scorer_key), result)


def run_simulated_study(
    workspace: Path, trial_count: int, epoch_count: int, epoch_seconds: float, gpu_count: int
) -> tuple[list[History], list[tuple[float, int]]]:
    """Return each trial's history, and the driver's CPU seconds and resident bytes at the end of each trial."""
    from mdfe.device.hardware import Hardware
    from search.backends.ray_session import create_scratch_directory, start_local_ray
    from search.execution.planning import plan_studies
    from search.execution.recorder import StudyRecorder
    from search.execution.request import RunOptions, create_request

    os.environ["PYTHONPATH"] = str(THIS_CHECKOUT)
    os.environ |= {"RAY_worker_register_timeout_seconds": "600"}  # Many processes start on a few cores.
    (space := workspace / "scale.yaml").write_text(f"base: {{epochs: {epoch_count}}}\nseeds: {trial_count}")
    request = create_request(RunOptions(space=[str(space)], output=workspace))
    (store := ResultStore(f"{workspace}/store")).initialize()
    controller = plan_studies(request, request.load_splits(), store, Hardware("cuda", "bfloat16"))
    recorder = StudyRecorder(store, controller.studies.values(), workspace, None)
    driver, usage_samples = psutil.Process(), []
    controller.trial_manager.on_trial_end = lambda trial: usage_samples.append(
        (time.process_time(), driver.memory_info().rss)
    )
    with create_scratch_directory(workspace) as scratch_directory, start_local_ray(scratch_directory, 2, gpu_count):
        from search.execution.tune_adapter import run_jobs

        recorder.start(remaining_work := RemainingWork(epochs_left=trial_count * epoch_count, seconds_left=None))
        run_jobs(
            controller,
            SimulatedWorker(store, epoch_seconds),
            {"GPU": 1},
            lambda: gpu_count,
            scratch_directory,
            workspace,
            on_poll=lambda: recorder.update(controller.change_count, remaining_work),
        )
    recorder.finish(is_interrupted=True)
    return list(map(controller.get_history, controller.trials)), usage_samples


def compute_utilization(histories: list[History], gpu_count: int) -> float:
    """Return the busy fraction of GPU time, from the end of the ramp-up until the last trial starts."""
    spans = np.array([(epoch["time"] - epoch["seconds"], epoch["time"]) for history in histories for epoch in history])
    starts = sorted(history[0]["time"] - history[0]["seconds"] for history in histories)
    window_start, window_end = starts[min(2 * gpu_count, len(histories) // 2)], starts[-1]
    return np.diff(spans.clip(window_start, window_end)).sum() / gpu_count / (window_end - window_start)


def measure_driver(trial_count: int, epoch_count: int, epoch_seconds: float, gpu_count: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        histories, samples = run_simulated_study(Path(directory), trial_count, epoch_count, epoch_seconds, gpu_count)
    utilization = compute_utilization(histories, gpu_count)
    lines = [f"{trial_count} trials of {epoch_count} epochs of {epoch_seconds:g} s: {utilization:.1%} busy"]
    lines.append(f"  {len({history[0]['device'] for history in histories})} worker processes were used")
    for first, last in TRIAL_WINDOWS:
        if last <= trial_count - gpu_count:
            cpu_seconds, byte_count = np.subtract(samples[last], samples[first]) / (last - first)
            cost = f"{1000 * cpu_seconds:.0f} ms of driver CPU and {byte_count / 1000:.0f} kB each"
            lines.append(f"  trials {first} to {last}: {cost}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trials", type=int, default=1000, help="at least 300 more than --gpus, for the cost per trial"
    )
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--epoch-seconds", type=float, default=EPOCH_SECONDS)
    parser.add_argument("--gpus", type=int, default=64)
    add_baseline_option(parser)
    arguments = parser.parse_args()
    sizes = arguments.trials, arguments.epochs, arguments.epoch_seconds, arguments.gpus
    for checkout in filter(None, [THIS_CHECKOUT, arguments.baseline]):
        with tempfile.TemporaryDirectory() as directory:
            output = run_python(checkout, Path(directory), *TASK_ARGUMENTS, "measure_scale", *sizes)
        # Ray also prints its own warnings.
        print(f"{checkout}:", *(line for line in output.splitlines() if "(raylet)" not in line), sep="\n", flush=True)


if __name__ == "__main__":
    main()
