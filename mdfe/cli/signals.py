"""Handling of SIGINT, SIGTERM and SIGUSR1, which job schedulers send before a time limit. All three request a stop."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# A wrapper may forward a signal that this process also received, so a repeat within this interval is ignored.
DEBOUNCE_SECONDS = 0.5


def install_interrupt_handlers() -> None:
    """Make `STOP_SIGNALS` raise `KeyboardInterrupt`. Call this before starting any thread or child process."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    # Slurm may send SIGUSR1 to every process of a job, which would kill Ray's. They inherit this signal mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    threading.Thread(target=_forward_sigusr1, daemon=True).start()


def _forward_sigusr1() -> None:
    while signal.sigwait({signal.SIGUSR1}):
        os.kill(os.getpid(), signal.SIGINT)


class StopRequest:
    """Within `with`, the first signal sets `is_requested`, so work can be saved. A second raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self._requested_at: float | None = None

    @property
    def is_requested(self) -> bool:
        return self._requested_at is not None

    def __enter__(self) -> "StopRequest":
        self._previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS}
        self.install_handlers()
        return self

    def __exit__(self, *exception_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)

    def install_handlers(self) -> None:
        """Install this object's handlers. Call it again after a library has replaced them."""
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
            with contextlib.suppress(OSError):  # Unbuffered, since the signal may have interrupted a `print`.
                os.write(2, b"\nStopping once the running epoch is saved. Press Ctrl-C again to abort.\n")
        elif time.monotonic() - self._requested_at > DEBOUNCE_SECONDS:
            raise KeyboardInterrupt
