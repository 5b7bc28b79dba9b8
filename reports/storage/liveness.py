"""Whether the process that recorded an unfinished study is still running. After `kill -9` its record cannot say."""

import os
import time
from dataclasses import replace
from pathlib import Path

from reports.schema import RemainingWork, StudyRecord, TrialOutcome, TrialRecord, TrialState

_CREATE_TIME_TOLERANCE_SECONDS = 2


def add_heartbeat(remaining_work: RemainingWork, timeout_seconds: float) -> RemainingWork:
    """Return `remaining_work` with this process's ID, and the time by which the process will have written it again."""
    expires_at = time.time() + timeout_seconds
    return replace(remaining_work, pid=os.getpid(), pid_scope=_get_pid_namespace_id(), expires_at=expires_at)


def is_writer_running(heartbeat: RemainingWork | None, written_at: float) -> bool:
    """Look the process up if it is visible from here; else check whether its heartbeat has expired."""
    if heartbeat is None:
        return False
    if not heartbeat.pid_scope or heartbeat.pid_scope != _get_pid_namespace_id():
        return time.time() < (heartbeat.expires_at or 0)
    import psutil

    try:
        process = psutil.Process(heartbeat.pid)
        is_pid_reused = process.create_time() > written_at + _CREATE_TIME_TOLERANCE_SECONDS
        return not is_pid_reused and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def mark_as_stopped(record: StudyRecord) -> StudyRecord:
    """Return `record` without a heartbeat, and with its running trials as planned."""

    def reset_if_running(trial: TrialRecord) -> TrialRecord:
        is_running = trial.outcome.status is TrialState.RUNNING
        return replace(trial, outcome=TrialOutcome(), own_epochs=0) if is_running else trial

    rows = [replace(row, trials=list(map(reset_if_running, row.trials))) for row in record.rows]
    return replace(record, rows=rows, under_way=None)


def _get_pid_namespace_id() -> str | None:
    """Return an ID that is equal for processes that can look each other up: one boot, PID namespace and user."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}:{Path('/proc/self/ns/pid').stat().st_ino}:{os.getuid()}"
    except OSError:  # Not Linux.
        return None
