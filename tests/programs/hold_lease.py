"""Lock runs/ as another node whose `flock` fails with the errno in argv[1], print a line, and keep the lock."""

import fcntl
import socket
import sys
import time
from pathlib import Path

import pytest

from mdfe.io import locking


def disable_flock(monkeypatch, error_number):
    def raise_unsupported(*arguments):
        raise OSError(error_number, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.0)


if __name__ == "__main__":
    monkeypatch = pytest.MonkeyPatch()
    disable_flock(monkeypatch, int(sys.argv[1]))
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    with locking.lock_directory(Path("runs")):
        print(flush=True)
        time.sleep(60)
