"""File and directory locks that are released when their process exits, and the location of the cache directory."""

import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from mdfe.errors import InputError

LEASE_SECONDS = 30.0
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # Lustre, FUSE, NFS without lockd.


@contextmanager
def lock_file(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold `flock` on `path`; on a file system without it, a lease that a thread renews."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
            lease = filelock.SoftFileLease(
                f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=lambda _: _exit_on_lost_lease(path)
            )
            # A dead holder on another node can be detected only by waiting for longer than `LEASE_SECONDS`.
            stack.enter_context(lease.acquire(timeout=-1 if blocking else 1.2 * LEASE_SECONDS))
        yield


def _exit_on_lost_lease(path: Path) -> None:
    """Exit without cleanup: every write survives a kill, but not a concurrent writer."""
    message = f"the lock lease on {path} expired after {LEASE_SECONDS:g} s and another process acquired it"
    print(f"error: {message}; run the command again", file=sys.stderr, flush=True)
    os._exit(1)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. Raise InputError if another process holds the lock."""
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_file(directory / ".lock", blocking=False))
        except (BlockingIOError, filelock.Timeout):
            raise InputError(
                f"{directory} is busy: another command is using it; wait, or pass another --output"
            ) from None
        except OSError as error:
            raise InputError(f"--output {directory}: {error.strerror}") from None
        yield


def get_cache_directory(workspace: Path) -> Path:
    """Return the directory of decoded images and file hashes."""
    return Path(os.environ.get("MDFE_CACHE") or workspace / "cache").resolve()
