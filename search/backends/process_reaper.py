"""Kills the remaining processes of a private Ray when its driver exits, also after SIGKILL.

Ray's agents outlive a killed driver, by minutes if they were still starting. The reaper is a separate process that
waits for the end of a pipe whose only writer is the driver.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def reap_processes_on_exit(directory: Path) -> Iterator[None]:
    """On exit, kill this session's processes whose working directory is `directory`, which must be private."""
    command = [sys.executable, "-P", __file__, str(directory.resolve()), str(os.getsid(0)), str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def _find_orphans(directory: str, session_id: int, driver_pid: int) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != driver_pid and os.getsid(process.pid) == session_id and process.cwd() == directory:
                yield process


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job.
    sys.stdin.read()
    # Repeat until none is left, since an orphan may have started another process meanwhile.
    while orphans := list(_find_orphans(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))):
        for orphan in orphans:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
