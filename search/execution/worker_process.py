"""The life cycle of a worker process: its start, which jobs may share it, and the detection of failed starts."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from mdfe.components.dependencies import mutates_process_state
from mdfe.components.plugins import PartsFile
from search.backends.ray_session import restore_user_home
from search.backends.worker_config import WorkerConfig
from search.execution.events import EventStream
from search.study.execution_plan import Job

JobRunner = Callable[[Job], EventStream]

POLL_SECONDS = 1.0
MAX_START_FAILURES = 3
MAX_OUTPUT_LINES = 12

# Ray has no API for a process that never connected to it. These match the logs of the pinned version.
_STARTED_PID = re.compile(r"Started worker process with pid (\d+)")
_RAY_MESSAGE = re.compile(r"\[[^]]*\] \(raylet\)|:(job_id|task_name|actor_name|task_attempt_\w+):")
_REGISTRATION_TIMEOUT = "The process is still alive"


def start_worker(config: WorkerConfig) -> JobRunner:
    restore_user_home()
    from search.execution.worker import Worker  # Only a worker process needs torch.

    return PartsIsolatingJobRunner(Worker(config).run_job)


class FreshProcessRequired(Exception):
    """The job has not started, and must be sent to another process."""


class PartsIsolatingJobRunner:
    """Runs a job only if this process has loaded no user parts, or exactly those of the job.

    What a parts file patches or sets lasts until the process exits.
    """

    def __init__(self, run_job: JobRunner) -> None:
        self._run_job = run_job
        self._loaded_parts: set[tuple[PartsFile, str]] = set()

    def __call__(self, job: Job) -> EventStream:
        components = job.recipe.selected_parts.values()
        parts = {(spec.parts_file, spec.name) for spec in components if isinstance(spec.parts_file, PartsFile)}
        if self._loaded_parts and (parts != self._loaded_parts or any(mutates_process_state(*part) for part in parts)):
            raise FreshProcessRequired
        self._loaded_parts = parts
        return self._run_job(job)


class WorkerStartupMonitor:
    """Ends a run whose worker processes die at start. Ray would replace them indefinitely, and report nothing."""

    def __init__(self, log_directory: Path) -> None:
        """`log_directory` is that of a private Ray. For a cluster it does not exist."""
        self._log_directory = log_directory
        self._has_worker_started = False
        self._crash_count = 0  # Of workers that had connected to Ray.
        self._exit_count = 0  # Of consecutive processes that had not.
        self._connecting_pids: list[int] = []
        self._log_offset = 0
        self._next_poll_at = 0.0

    def on_worker_started(self) -> None:
        """A worker has imported torch and opened the store, so a later failure may be that of one trial or node."""
        self._has_worker_started = True

    def on_worker_exception(self, cause: str) -> None:
        if not self._has_worker_started:
            raise OSError(f"a worker failed at start: {cause}")

    def on_worker_crash(self, cause: str) -> None:
        self._crash_count += 1
        if not self._has_worker_started and self._crash_count >= MAX_START_FAILURES:
            paths = sorted(self._log_directory.glob("worker-*.err"), key=lambda path: path.stat().st_mtime)
            outputs = [output for path in paths if (output := _extract_worker_output_tail(_read_log(path)))]
            raise OSError(f"{self._crash_count} workers died at start:\n{outputs[-1] if outputs else cause}")

    def check_for_exits_before_connection(self) -> None:
        """Raise OSError if worker processes exit before they connect to Ray."""
        if time.monotonic() < self._next_poll_at:
            return
        self._next_poll_at = time.monotonic() + POLL_SECONDS
        self._connecting_pids += self._read_started_pids()
        for pid in list(self._connecting_pids):
            has_exited = not _is_running(pid)  # Before the next line: it may connect and exit in between.
            has_connected = any(self._log_directory.glob(f"python-core-worker-*_{pid}.log"))
            if has_connected or has_exited:
                self._connecting_pids.remove(pid)
                self._exit_count = 0 if has_connected else self._exit_count + 1
        if self._exit_count:
            self._raise_if_start_failure_persists(_read_log(self._log_directory / "raylet.err"))

    def _raise_if_start_failure_persists(self, error_log: str) -> None:
        output = _extract_worker_output_tail(error_log)
        # Ray retries only after 60 s, so the first error is final. A timeout or a silent kill may not recur.
        is_deterministic = output and not self._has_worker_started and _REGISTRATION_TIMEOUT not in error_log
        if is_deterministic or self._exit_count >= MAX_START_FAILURES:
            cause = output or error_log.strip().rpartition("\n")[2] or "they printed no error"
            raise OSError(f"worker processes exit before they connect to Ray:\n{cause}")

    def _read_started_pids(self) -> list[int]:
        try:
            with (self._log_directory / "raylet.out").open("rb") as file:
                file.seek(self._log_offset)
                complete_lines = b"".join(line for line in file if line.endswith(b"\n"))
        except FileNotFoundError:
            return []
        self._log_offset += len(complete_lines)
        return [int(pid) for pid in _STARTED_PID.findall(complete_lines.decode(errors="replace"))]


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _read_log(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _extract_worker_output_tail(log: str) -> str:
    """Return the last lines that a worker process printed itself, without stack frames."""
    lines = [line for line in log.splitlines() if line[:1].strip() and not _RAY_MESSAGE.match(line)]
    lines = [line for line in dict.fromkeys(lines) if not line.startswith("Traceback (most")]
    return "\n".join(f"  {line[:300]}" for line in lines[-MAX_OUTPUT_LINES:])
