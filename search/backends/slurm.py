"""Runs a search as a Slurm batch job: Ray on the job's nodes, and a requeue before the time limit.

The job's Ray shares no port, directory or token with any other Ray on a node, and kills only its own processes.
`srun` executes this module on every node but the first.
"""

import contextlib
import math
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mdfe.cli.console import print_message
from mdfe.cli.signals import STOP_SIGNALS
from mdfe.device.mig import expose_mig_devices
from mdfe.device.resources import count_usable_cores
from search.backends.base import MEMORY_SLOT_RESOURCE, count_memory_slots
from search.backends.process_reaper import reap_processes_on_exit
from search.backends.ray_session import OBJECT_STORE_BYTES, RAY_ENVIRONMENT, create_private_home

INTERRUPTED_EXIT_CODE = 130
MAX_REQUEUES = 50  # Bounds a job whose time limit is too short for one epoch.
REQUEUE_MARGIN_SECONDS = 20.0  # Slurm does not requeue a job that has reached its time limit.
JOINED_MESSAGE = "joined"


def run_slurm_job(command: list[str], cache_directory: Path) -> int:
    """Run the search `command` on this job's nodes, and return its exit code."""
    job_id, received_signals = os.environ["SLURM_JOB_ID"], list[int]()
    for signal_number in STOP_SIGNALS:  # `install_interrupt_handlers` delivers SIGUSR1 as SIGINT.
        signal.signal(signal_number, lambda number, frame: received_signals.append(number))
    os.environ.pop("RAY_ADDRESS", None)  # Inherited from the submitting shell, and unrelated to this job.
    os.environ["MDFE_CACHE"] = str(cache_directory)
    with _start_job_cluster() as options, subprocess.Popen([*command, *options]) as process:
        while process.poll() is None and not received_signals:
            time.sleep(0.1)
        if process.returncode is None:
            process.send_signal(received_signals[0])
            if received_signals[0] != signal.SIGTERM:
                _wait_or_kill_before_time_limit(process, job_id)
    if not received_signals or not (process.returncode == INTERRUPTED_EXIT_CODE or process.returncode < 0):
        return abs(process.returncode)
    if signal.SIGTERM not in received_signals:  # SIGTERM is `scancel`, or a preemption that Slurm itself requeues.
        _requeue_job(job_id)
    return INTERRUPTED_EXIT_CODE


def _wait_or_kill_before_time_limit(process: subprocess.Popen[bytes], job_id: str) -> None:
    print_message("The time limit is near; the job stops at the end of the epoch.")
    try:
        process.wait(_query_job_end_time(job_id) - time.time() - REQUEUE_MARGIN_SECONDS)
    except subprocess.TimeoutExpired:
        print_message("The epoch cannot finish in time, so it will be trained again; send --signal earlier.")
        process.kill()


def _requeue_job(job_id: str) -> None:
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= MAX_REQUEUES:
        print_message(f"This job was requeued {MAX_REQUEUES} times; submit it again to resume.")
        return
    print_message("Requeueing the job.")
    if subprocess.call(["scontrol", "requeue", job_id]):
        print_message("This cluster does not requeue the job; submit it again to resume.")


def _query_job_end_time(job_id: str) -> float:
    """Return the job's time limit as Unix time; infinity if `scontrol` fails, which must not abort the epoch."""
    try:
        return float(re.findall(r"\bEndTime=(\d+)", _run_scontrol_show("job", job_id))[0])
    except OSError, IndexError:
        return math.inf


def _run_scontrol_show(*arguments: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    result = subprocess.run(["scontrol", "show", *arguments], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"scontrol show {' '.join(arguments)}: {(result.stderr or result.stdout).strip()}")
    return result.stdout


@contextlib.contextmanager
def _start_job_cluster() -> Iterator[list[str]]:
    """Yield the options that connect `search.run` to the job's nodes. On one node, it starts its own private Ray."""
    head_name = os.environ["SLURMD_NODENAME"]
    node_names = _run_scontrol_show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    worker_names = [name for name in node_names if name != head_name]
    if not worker_names:
        yield []
        return
    # The other nodes inherit the token. It is never on a command line, which other users can read.
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    peer_address = re.findall(r"\bNodeAddr=(\S+)", _run_scontrol_show("node", worker_names[0]))[0]
    host, port, worker_count = _find_local_ip_address_for_peer(peer_address), _find_free_port(), len(worker_names)
    head_options = ["--head", f"--port={port}", f"--ray-client-server-port={_find_free_port()}"]
    srun = ["srun", f"--nodes={worker_count}", f"--ntasks={worker_count}", "--ntasks-per-node=1"]
    srun += [f"--exclude={head_name}", "--whole", "--export=ALL", "--kill-on-bad-exit", "--quiet"]
    srun += [sys.executable, "-m", __name__, f"{host}:{port}"]
    print_message(f"Starting Ray on {worker_count + 1} nodes.")
    with (
        _start_ray_node(host, *head_options, "--include-dashboard=false"),
        subprocess.Popen(srun, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as workers,
    ):
        confirmations = (line for line in workers.stdout or () if line.strip() == JOINED_MESSAGE)
        if not all(next(confirmations, None) for _ in worker_names):
            raise OSError(f"a node of this job could not join the head on {head_name}; its error is printed above")
        yield [f"--address={host}:{port}"]


def _find_local_ip_address_for_peer(peer_address: str) -> str:
    """Return the local IP that routes to `peer_address`, sending no packet. Ray's default needs an internet route."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((peer_address, 9))
        return udp_socket.getsockname()[0]


def _find_free_port() -> int:
    with socket.socket() as tcp_socket:
        tcp_socket.bind(("", 0))
        return tcp_socket.getsockname()[1]


@contextlib.contextmanager
def _start_ray_node(ip_address: str, *role_options: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="mdfe-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        home, log_path = Path(directory), Path(directory, "start.log")
        options = {
            "node-ip-address": ip_address,
            "num-cpus": count_usable_cores(),  # Ray takes the job's GPUs from $CUDA_VISIBLE_DEVICES.
            "resources": f'{{"{MEMORY_SLOT_RESOURCE}": {count_memory_slots()}}}',
            "object-store-memory": OBJECT_STORE_BYTES,
            "temp-dir": home / "ray",
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": 0,
        }
        if mig_count := expose_mig_devices():
            options["num-gpus"] = mig_count
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *role_options]
        command += [f"--{option}={value}" for option, value in options.items()]
        environment = os.environ | RAY_ENVIRONMENT | create_private_home(home)
        with reap_processes_on_exit(home), log_path.open("w") as log:  # Ray's daemons would keep a pipe open.
            if subprocess.call(command, cwd=home, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log):
                last_line = log_path.read_text().strip().rpartition("\n")[2]
                raise OSError(f"Ray did not start on {socket.gethostname()}: {last_line}")
            yield


def _run_worker_node(head_address: str) -> None:
    try:
        with _start_ray_node(
            _find_local_ip_address_for_peer(head_address.rpartition(":")[0]), f"--address={head_address}"
        ):
            print(JOINED_MESSAGE, flush=True)
            sys.stdin.read()  # Until the head closes the pipe or exits.
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _run_worker_node(sys.argv[1])
