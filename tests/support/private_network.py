"""A network namespace with only loopback, and a Ray cluster in it. Its processes are killed when it ends."""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.commands import ROOT, wait_until

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
HEAD_ADDRESS = "127.0.0.1:6379"


class PrivateNetwork:
    def __init__(self, init_pid):
        self.init_pid = init_pid

    def get_command_prefix(self):
        return ["nsenter", f"--target={self.init_pid}", "--net", "--pid", "--mount", f"--wd={Path.cwd()}"]

    def run_shell(self, script, check=True, **options):
        result = subprocess.run(
            [*self.get_command_prefix(), "sh", "-c", script], capture_output=True, text=True, **options
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start_service(self, script, log, env=None):
        """Run `script` in its own PID and mount namespaces, and return a function that kills all its processes."""
        unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script]
        with Path(log).open("ab") as output:
            launcher = psutil.Popen(
                [*self.get_command_prefix(), *unshare], env=os.environ | (env or {}), stdout=output, stderr=output
            )

        def list_service_processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # A short-lived process, such as `mount`, has just ended.
                children = launcher.children(recursive=True)
                return [child for child in children if child.name() in ("sh", "ray") or "python" in child.name()]

        init_process = wait_until(list_service_processes, 10)[0]

        def kill_service():
            with contextlib.suppress(psutil.NoSuchProcess):
                init_process.kill()
            launcher.wait()

        return kill_service

    def wait_for_port(self, port):
        wait_until(lambda: self.run_shell(f"ss -Hltn sport = :{port}").stdout)


@contextlib.contextmanager
def create_private_network():
    script = "ip link set lo up && echo up && while :; do sleep 1000 & wait; done"
    command = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script]
    with psutil.Popen(command, stdout=subprocess.PIPE) as namespace_process:
        try:
            assert namespace_process.stdout.readline() == b"up\n"
            yield PrivateNetwork(namespace_process.children()[0].pid)
        finally:
            namespace_process.kill()


@contextlib.contextmanager
def create_private_home(autoscaling):
    """Yield a directory with a path short enough for sockets, and the file that stops Ray's cloud metadata queries."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="c", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text(json.dumps(autoscaling))
        yield Path(home)


def get_ray_environment(home):
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_failure_threshold": "3",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_TMPDIR": str(home),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "PYTHONPATH": "",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }


class RayTestCluster:
    """A head, and workers with one logical GPU each that cannot read the project's code or `hidden` directories."""

    def __init__(self, network, home, autoscaling):
        self.network, self.home, self.workers = network, home, {}
        self.env = get_ray_environment(home) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._worker_count = 0
        options = "--head --port=6379 --node-ip-address=127.0.0.1 --num-cpus=1"
        options += f" --autoscaling-config={home}/ray_bootstrap_config.yaml" if autoscaling else ""
        self._start_node("head", "", options, self.env | ({"RAY_FAKE_CLUSTER": "1"} if autoscaling else {}))

    def _start_node(self, name, mount_commands, options, env):
        log = self.home / f"{name}.log"
        ray = f"{RAY_EXECUTABLE} start --block --disable-usage-stats --object-store-memory=100000000 {options}"
        kill = self.network.start_service(f"cd /; {mount_commands} {ray}", log, env)
        wait_until(lambda: "will now block" in log.read_text() or "Error" in log.read_text())
        assert "will now block" in log.read_text(), log.read_text()
        return kill

    def add_worker(self, hidden=(), replaced=None):
        self._worker_count += 1
        # Nodes on one disk would share the directory that Ray unpacks uploaded code into.
        unpacked = self.home / "ray" / "session_latest" / "runtime_resources"
        unpacked.mkdir(exist_ok=True)
        hidden = [*hidden, unpacked]
        name, number = f"worker{self._worker_count}", self._worker_count
        masks = [
            f"mount -t tmpfs tmpfs {shlex.quote(str(path))};"
            for path in (*hidden, ROOT / "mdfe", ROOT / "search", ROOT / "reports")
        ]
        masks += [f"mount --bind {copy} {path};" for path, copy in (replaced or {}).items()]
        options = f"--address={HEAD_ADDRESS} --node-ip-address=127.0.0.{number + 1} --num-cpus=1 --num-gpus=1"
        options += f" --min-worker-port={20000 + 500 * number} --max-worker-port={20400 + 500 * number}"
        options += " --dashboard-agent-listen-port=0"
        self.workers[name] = self._start_node(
            name, " ".join(masks), options, self.env | {"MDFE_CACHE": str(self.home / name)}
        )
        return name

    def kill_worker(self, name):
        self.workers.pop(name)()

    def remove_workers(self):
        """Kill all workers, and wait until the head has marked their nodes as dead."""
        if not self.workers:
            return
        for name in list(self.workers):
            self.kill_worker(name)
        listing = f"{RAY_EXECUTABLE} list nodes --address={HEAD_ADDRESS} --filter state=ALIVE --format json"
        wait_until(lambda: len(json.loads(self.network.run_shell(listing, env=os.environ | self.env).stdout)) == 1)

    def find_actors(self):
        """Return the trial process of each worker node, by the node's name."""
        actors = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(process.cmdline()[:1]).startswith(("ray::_Actor", "ray::_Inner", "ray::ResourceTrainable")):
                    cache = next(
                        Path(parent.environ()["MDFE_CACHE"])
                        for parent in process.parents()
                        if parent.name() == "raylet"
                    )
                    if cache.parent == self.home:
                        actors[cache.name] = process
        return actors


@contextlib.contextmanager
def start_cluster(autoscaling=None):
    with create_private_home(autoscaling or {}) as home, create_private_network() as network:
        yield RayTestCluster(network, home, autoscaling)
