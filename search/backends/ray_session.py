"""Starts a private Ray or connects to a cluster. Workers run a copy of the code that is taken at the start."""

import contextlib
import functools
import gc
import logging
import os
import re
import secrets
import shutil
import signal
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from mdfe.errors import InputError
from mdfe.fingerprint.symbol_table import ROOT
from mdfe.io.s3 import REACHED_VARIABLE
from search.backends.process_reaper import reap_processes_on_exit

PACKAGES = ("mdfe", "reports", "search")
OBJECT_STORE_BYTES = 100 * 2**20  # Ray's minimum. Only jobs and events pass through it.
CONNECT_TIMEOUT_SECONDS = 10.0
USER_HOME_VARIABLE = "MDFE_USER_HOME"
MAX_TEMP_PATH_LENGTH = 20  # Ray's socket paths, which start with it, are limited to 107 bytes.

RAY_ENVIRONMENT = {
    "grpc_proxy": "",  # Otherwise some calls between Ray's own processes go to $http_proxy.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise `ray start` reports that usage statistics are disabled.
    "RAY_AIR_NEW_OUTPUT": "0",
    # Otherwise Ray starts each worker with the driver's `uv run` command, whose relative paths do not resolve there.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # Tune's snapshots grow with the number of trials, and are never read.
}
_LOCAL_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only.
    "RAY_AUTH_MODE": "token",
    # Tune's actors have a runtime environment, so they cannot use the workers that Ray would prestart for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Only the dashboard reads metrics and task events.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
# The methods of Ray's `Node` that start the dashboard head, the autoscaler and the forwarder of worker logs.
_UNUSED_DAEMON_STARTERS = ("start_api_server", "start_monitor", "start_log_monitor")


@contextlib.contextmanager
def create_scratch_directory(workspace: Path) -> Iterator[Path]:
    """Yield a temporary directory with a copy of the code in `code/`, so that later edits cannot reach the workers.

    It is outside `workspace` because socket paths must be short. A symlink lets the next run remove it after a crash.
    """
    link = workspace / ".scratch"
    if link.is_symlink():
        if (stale := link.readlink()).name.startswith("mdfe-") and (stale / "code" / "mdfe").is_dir():
            shutil.rmtree(stale, ignore_errors=True)
        link.unlink()
    parent = "/tmp" if len(tempfile.gettempdir()) > MAX_TEMP_PATH_LENGTH else None
    with tempfile.TemporaryDirectory(prefix="mdfe-", dir=parent, ignore_cleanup_errors=True) as directory:
        link.symlink_to(directory)
        for package in PACKAGES:
            shutil.copytree(ROOT / package, Path(directory, "code", package))
        try:
            yield Path(directory)
        finally:
            link.unlink()


def create_private_home(directory: Path) -> dict[str, str]:
    """Prepare `directory` as the home of Ray's daemons, and return the environment variables that select it."""
    # Ray queries cloud metadata addresses to identify its provider, unless its daemons find this file in their home.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    with contextlib.suppress(FileExistsError):
        (directory / ".aws").symlink_to(Path.home() / ".aws")
    return {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase(), USER_HOME_VARIABLE: str(Path.home())}


def restore_user_home() -> None:
    """Undo `create_private_home` in a worker, before it imports libraries that locate their caches by $HOME."""
    if user_home := os.environ.get(USER_HOME_VARIABLE):
        os.environ["HOME"] = user_home


@contextlib.contextmanager
def start_local_ray(scratch_directory: Path, cpu_count: int, gpu_count: int) -> Iterator[None]:
    """Run a private Ray that listens on loopback, contacts no other host, and leaves no process running."""
    os.environ |= RAY_ENVIRONMENT | _LOCAL_RAY_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    import ray

    code_directory = scratch_directory / "code"
    daemon_environment = create_private_home(scratch_directory) | {REACHED_VARIABLE: "1"}
    with reap_processes_on_exit(code_directory), _shutdown_ray_on_exit():
        with (
            _override_environment_temporarily(daemon_environment),
            contextlib.chdir(code_directory),  # Workers import from the driver's working directory.
            _customize_ray_daemons(),
            _translate_start_errors(),
        ):
            ray.init(
                "local",
                num_cpus=cpu_count,
                num_gpus=gpu_count,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(scratch_directory / "ray"),
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray.init` has replaced the handler.
        yield


@contextlib.contextmanager
def connect_to_cluster(scratch_directory: Path, address: str) -> Iterator[None]:
    """Connect to the head at `address`, and upload the code in `scratch_directory` for the workers."""
    source, advice = f"--address {address}", ""
    if (inherited := os.environ.get("RAY_ADDRESS")) and address in (inherited, "auto"):  # Ray's `auto` reads it too.
        address, source, advice = inherited, f"RAY_ADDRESS={inherited}", "; to train on this machine, unset RAY_ADDRESS"
    if address.startswith(("ray://", "http")):
        raise InputError(f"{source}: give the head's HOST:PORT or `auto`; from outside, use ray job submit{advice}")
    os.environ |= RAY_ENVIRONMENT
    import ray

    variables = {name: os.environ[name] for name in ("MDFE_COMPILE", "MDFE_CUDA_GRAPH") if name in os.environ}
    runtime_environment = {
        "py_modules": [str(scratch_directory / "code" / package) for package in PACKAGES],
        "env_vars": variables | {REACHED_VARIABLE: "1"},
    }
    try:
        host, separator, port = address.rpartition(":")
        if separator:  # Ray itself would retry for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
        with contextlib.chdir(scratch_directory / "code"):
            ray.init(address, runtime_env=runtime_environment, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, ray.exceptions.RayError) as error:
        raise InputError(f"{source}: cannot join the cluster: {' '.join(str(error).split())}{advice}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _shutdown_ray_on_exit():
        yield


@contextlib.contextmanager
def _customize_ray_daemons() -> Iterator[None]:
    """Change how `ray.init` starts its daemons. It has no options for this, so private API is patched.

    Three Python processes are omitted, which take half of the start and stop time; `include_dashboard=False` still
    starts the head. The others get their own process groups: a SIGTERM to the driver's, as from `timeout`, would end
    them before the trials have saved their epochs.
    """
    from unittest import mock

    from ray._private import services
    from ray._private.node import Node

    with (
        mock.patch.multiple(Node, **dict.fromkeys(_UNUSED_DAEMON_STARTERS, mock.DEFAULT)),
        mock.patch.object(services, "ConsolePopen", functools.partial(services.ConsolePopen, process_group=0)),
    ):
        yield


@contextlib.contextmanager
def _translate_start_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray's timeout is a bare Exception.
        cause = " ".join(str(error).split())
        if not re.search("timed out|timeout", f"{type(error).__name__} {cause}", re.IGNORECASE):
            raise OSError(f"Ray did not start: {type(error).__name__}: {cause[:600]}") from None
        raise OSError(
            f"Ray did not start: {cause.partition('. ')[0][:300]}. Its timeout is 30 s, which "
            "a busy machine or a first import from a network disk can exceed; run the same command again"
        ) from None


@contextlib.contextmanager
def _shutdown_ray_on_exit() -> Iterator[None]:
    import ray

    try:
        yield
    finally:
        # Tune leaves object references in cycles. If another thread's garbage collection frees one during the
        # shutdown, Ray aborts the process.
        gc.disable()
        try:
            ray.shutdown()
        finally:
            gc.enable()


@contextlib.contextmanager
def _override_environment_temporarily(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)
