"""Open MLflow's UI on this workspace, on loopback, and print the command for optuna-dashboard."""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from mdfe.cli import command_line
from mdfe.errors import InputError, redact_credentials

if TYPE_CHECKING:
    from reports.tracking.client import TrackingClient

HOST = "127.0.0.1"
DEFAULT_PORT = 5000


def serve_ui(arguments: argparse.Namespace) -> command_line.CommandResult:
    import psutil

    from mdfe.cli.console import print_message
    from reports.storage.workspace import ARTIFACTS_DIRECTORY
    from reports.tracking.client import TrackingClient

    tracking = TrackingClient(arguments.output, arguments.tracking_uri)
    if tracking.uri.startswith("http"):
        print_message(f"That server has its own UI: {tracking.describe_location()}")
        _print_links(tracking, tracking.uri.rstrip("/"))
        _print_dashboard_command(tracking.workspace)
        return {}, True
    port = _find_free_port(arguments.port)
    # More workers and the job runner would only cost start-up time and memory.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": tracking.uri}
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", (tracking.workspace / ARTIFACTS_DIRECTORY).as_uri()]
    log_path = tracking.workspace / "logs" / "ui.txt"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("wb") as log_file:
        server = psutil.Popen(command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)
    try:
        while server.poll() is None and not _is_listening(port):
            time.sleep(0.1)
        if server.poll() is None:
            print_message(f"MLflow: http://{HOST}:{port}  (Ctrl-C stops it)")
            _print_links(tracking, f"http://{HOST}:{port}")
            _print_dashboard_command(tracking.workspace)
            server.wait()
        raise OSError(f"MLflow's server stopped; see {log_path}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()


def _print_dashboard_command(workspace: Path) -> None:
    from mdfe.cli.console import print_message
    from search.storage.optuna_journal import JOURNAL_NAME, update_journal

    path = workspace / JOURNAL_NAME
    with contextlib.suppress(OSError):  # A read-only workspace keeps the journal of its last run.
        update_journal(workspace)
    if path.exists():
        print_message(f"Optuna (needs `pip install optuna-dashboard`): optuna-dashboard {shlex.quote(str(path))}")


def _print_links(tracking: TrackingClient, base_url: str) -> None:
    from mdfe.cli.console import console
    from reports.tracking.client import translate_tracking_errors
    from reports.tracking.experiments import list_ui_links

    with translate_tracking_errors():
        links = list_ui_links(tracking)
    for label, fragment in links.items():
        # `print_message` would redact the link's `viewStateShareKey` as a secret.
        console.print(f"  {label}: {redact_credentials(base_url)}/{fragment}", soft_wrap=True)


def _is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0


def _find_free_port(requested_port: int | None) -> int:
    for port in [DEFAULT_PORT, 0] if requested_port is None else [requested_port]:
        with contextlib.suppress(OSError, OverflowError), socket.create_server((HOST, port)) as listener:
            return listener.getsockname()[1]
    raise InputError(f"--port {requested_port} cannot be used; pass another")


if __name__ == "__main__":
    parser = command_line.create_parser("search.ui", __doc__)
    parser.add_argument("--port", type=int, metavar="N", help=f"the port ({DEFAULT_PORT}, or a free one)")
    command_line.add_workspace_options(parser)
    command_line.run_command(parser, serve_ui)
