"""The backend that runs trials on an existing Ray cluster, which may have an autoscaler."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status  # Developer API: `ray.nodes` omits pending and failed launches.
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mdfe.cli.console import print_message
from mdfe.cli.formatting import format_count
from mdfe.datasets.cache import load_cached_pixels
from mdfe.datasets.geometry import ImageSize
from mdfe.errors import InputError
from mdfe.io.yaml_file import read_yaml
from mdfe.recipe import Recipe
from search.backends.base import (
    MEMORY_SLOT_RESOURCE,
    ImageCacheRequirement,
    NodeInfo,
    count_node_slots,
    get_local_node_info,
)
from search.backends.worker_config import WorkerConfig
from search.storage.result_store import ResultStore
from search.study.trial import SplitKey

JOIN_TIMEOUT_VARIABLE = "MDFE_JOIN_TIMEOUT"
DEFAULT_JOIN_TIMEOUT_SECONDS = 60
SLOT_POLL_SECONDS = 2.0
LAUNCH_TIMEOUT_MINUTES = 20
SETUP_TIMEOUT_MINUTES = 90  # As in cluster.yaml.
LAUNCH_FAILURE_ADVICE = (
    "on AWS, check for a GPU quota of 0, a missing spot service role, no spot capacity, or an image or security group "
    "of another region; `ray monitor cluster.yaml` shows the provider's error"
)


class RayClusterBackend:
    """Runs trials on an existing Ray cluster. It requires a connection from `connect_to_cluster`."""

    cache_directory: Path | None = None

    def __init__(self, gpus_per_trial: float | None, recipes: list[Recipe], max_concurrent: int | None = None) -> None:
        """Wait for a node that can run a trial. A `max_concurrent` above the current slots makes it scale up."""
        gpu_share = 1 if gpus_per_trial is None else gpus_per_trial
        self.trial_resources: dict[str, float] = {"GPU": gpu_share} if gpu_share else {"CPU": 1}
        self._max_concurrent = max_concurrent
        self._slot_count, self._next_poll_at = 0, 0.0
        self._launch_monitor: NodeLaunchMonitor | None = None
        heads = [node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"]]
        self._node_types = _get_task_result(_submit_to_node(heads[0], _read_autoscaler_node_types)) if heads else []
        # This pending task makes an autoscaler add the first node.
        probe = ray.remote(_detect_node_hardware).options(num_cpus=0 if gpu_share else 1, num_gpus=gpu_share)
        probe_task = probe.remote(bool(gpu_share))
        self._wait_for_first_node()
        self.node_info = _get_task_result(probe_task)
        if not gpu_share:
            max_cpus = max(node["Resources"].get("CPU", 0) for node in self._list_worker_nodes())
            self.trial_resources = {"CPU": min(self.node_info.count_trial_cpus(recipes), int(max_cpus))}
        elif self.node_info.hardware.device == "cpu":
            print_message("The workers declare GPUs to Ray but have none, so trials use the workers' CPUs.")
        if MEMORY_SLOT_RESOURCE in ray.cluster_resources():
            self.trial_resources[MEMORY_SLOT_RESOURCE] = 1

    def count_slots(self) -> int:
        """Return the slot count, including the autoscaler's possible nodes: only pending trials make it scale up."""
        if time.monotonic() > self._next_poll_at:
            nodes = self._list_worker_nodes()
            current_slots = sum(count_node_slots(node["Resources"], self.trial_resources) for node in nodes)
            self._slot_count = max(current_slots, self._count_autoscaler_slots(), 1)
            self._next_poll_at = time.monotonic() + SLOT_POLL_SECONDS
            if current_slots:
                self._launch_monitor = None
            else:
                self._check_node_launch_timeout("No worker is left; waiting for one to join")
        return self._max_concurrent or self._slot_count

    @contextlib.contextmanager
    def prepare_workers(
        self, config: WorkerConfig, store: ResultStore, images: Sequence[ImageCacheRequirement]
    ) -> Iterator[None]:
        config.upload_weights(store)
        sizes = [(required.split, required.size) for required in images]
        with store.create_marker_file() as marker_file:
            nodes = self._list_worker_nodes()
            print_message(f"Checking the storage and caching the images on {format_count(len(nodes), 'node')}.")
            # The nodes of a Slurm job share one cache, on a disk whose locks may hold only within a node.
            for group in (nodes[:1], nodes[1:]) if MEMORY_SLOT_RESOURCE in self.trial_resources else (nodes,):
                for task in [
                    _submit_to_node(node, _check_store_and_cache_images, config, marker_file, sizes) for node in group
                ]:
                    # A node that is lost meanwhile trains nothing. One that joins later is checked by its first trial.
                    with contextlib.suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
                        _get_task_result(task)
        yield

    def _list_worker_nodes(self) -> list[dict[str, Any]]:
        live_nodes = (node for node in ray.nodes() if node["Alive"])
        return [node for node in live_nodes if count_node_slots(node["Resources"], self.trial_resources)]

    def _count_autoscaler_slots(self) -> int:
        return sum(count * count_node_slots(resources, self.trial_resources) for resources, count in self._node_types)

    def _wait_for_first_node(self) -> None:
        """The head's CPU is never used in place of a missing GPU."""
        timeout_seconds, resources = read_join_timeout(), self._format_trial_resources()
        deadline, is_first_poll = time.monotonic() + timeout_seconds, True
        while not self._list_worker_nodes():
            if self._launch_monitor or self._count_autoscaler_slots() or _has_pending_nodes():
                self._check_node_launch_timeout(f"No node has {resources} yet; waiting for the autoscaler to add one")
            elif self._node_types or time.monotonic() > deadline:
                raise InputError(
                    f"a trial needs {resources}, which no node of this cluster has and no autoscaler can add; "
                    "add such a node, or pass --gpus-per-trial 0 to train on CPUs"
                )
            elif is_first_poll:
                print_message(f"No node has {resources}; waiting {timeout_seconds} s for one to join.")
            is_first_poll = False
            time.sleep(1)
        self._launch_monitor = None

    def _format_trial_resources(self) -> str:
        amounts = self.trial_resources.items()
        return " and ".join(f"{amount:g} {name}" for name, amount in amounts if name != MEMORY_SLOT_RESOURCE)

    def _check_node_launch_timeout(self, first_message: str) -> None:
        if self._launch_monitor is None:
            print_message(f"{first_message}. The run stops if none is launched in {LAUNCH_TIMEOUT_MINUTES} minutes.")
            self._launch_monitor = NodeLaunchMonitor(self._format_trial_resources(), time.monotonic(), print_message)
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        failures = [launch.details or "a launch failed" for launch in status.failed_launches]
        self._launch_monitor.check_timeout(time.monotonic(), bool(status.pending_nodes), failures)


class NodeLaunchMonitor:
    """Reports the autoscaler's progress while a cluster has no worker node, and enforces the timeouts."""

    def __init__(self, resources: str, started_at: float, report_message: Callable[[str], None]) -> None:
        self._resources, self._report_message = resources, report_message
        self._started_at = self._last_pending_at = started_at
        self._reported_topics: set[str] = set()
        self._cause = "none was launched"

    def check_timeout(self, now: float, has_pending_node: bool, launch_failures: Sequence[str]) -> None:
        """Raise OSError after a timeout. A pending node is launched, but still being set up."""
        if has_pending_node:
            self._last_pending_at, self._cause = now, "one was launched, but its setup did not finish"
            self._report_once("setup", f"A node is being set up; the timeout is {SETUP_TIMEOUT_MINUTES} minutes.")
        elif launch_failures:
            self._cause = f"the autoscaler reports: {' '.join(launch_failures[-1].split()).rstrip(': ')[:400]}"
            self._report_once("failure", f"A launch failed; {self._cause}; {LAUNCH_FAILURE_ADVICE}.")
        elapsed_minutes, idle_minutes = (now - self._started_at) / 60, (now - self._last_pending_at) / 60
        if elapsed_minutes > SETUP_TIMEOUT_MINUTES + LAUNCH_TIMEOUT_MINUTES or idle_minutes > LAUNCH_TIMEOUT_MINUTES:
            raise OSError(
                f"no node with {self._resources} joined in {elapsed_minutes:.0f} minutes: {self._cause}; "
                f"{LAUNCH_FAILURE_ADVICE}. Run the same command to resume"
            )

    def _report_once(self, topic: str, message: str) -> None:
        if topic not in self._reported_topics:
            self._reported_topics.add(topic)
            self._report_message(message)


def read_join_timeout() -> int:
    """Return the seconds to wait for a manually started node, on a cluster without an autoscaler."""
    text = os.environ.get(JOIN_TIMEOUT_VARIABLE, "").strip() or str(DEFAULT_JOIN_TIMEOUT_SECONDS)
    if not text.isdecimal() or len(text) > 9:
        raise InputError(f"{JOIN_TIMEOUT_VARIABLE} is '{text}'; it must be a whole number of seconds below 10^9")
    return int(text)


def _submit_to_node(node: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)


def _get_task_result(task: Any) -> Any:
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        advice = "; install the project's dependencies on every node" if isinstance(error.cause, ImportError) else ""
        raise InputError(f"on the cluster: {error.cause}{advice}") from None
    except (ray.exceptions.RaySystemError, ray.exceptions.WorkerCrashedError) as error:
        raise OSError(
            f"worker processes on the cluster die at start: {' '.join(str(error).split())[:400]}; their output is in "
            "raylet.err and worker-*.err, in /tmp/ray/session_latest/logs on their node"
        ) from None


def _read_autoscaler_node_types() -> list[tuple[dict[str, float], int]]:
    """Return the resources and the maximum count of each node type, from the file that `ray up` writes on the head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = read_yaml(path) if path.exists() else {}
    max_workers = config.get("max_workers", 0)
    return [
        (node_type.get("resources", {}), min(max_workers, node_type.get("max_workers", max_workers)))
        for node_type in config.get("available_node_types", {}).values()
    ]


def _has_pending_nodes() -> bool:
    """Detect an autoscaler that writes no configuration file, as on Kubernetes."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_nodes or status.pending_launches)


def _detect_node_hardware(uses_gpu: bool) -> NodeInfo:
    if not uses_gpu:
        return get_local_node_info("cpu")
    # A GPU that PyTorch cannot use is an error. A node without a driver has only the logical GPUs of --num-gpus.
    return get_local_node_info("cuda" if Path("/dev/nvidiactl").exists() else None)


def _check_store_and_cache_images(
    config: WorkerConfig, marker_file: str, sizes: list[tuple[SplitKey, ImageSize]]
) -> None:
    config.open_store(marker_file)
    splits = {split: config.load_split(split) for split in config.data_keys}
    for split, size in sizes:
        for image_set in (splits[split].train, splits[split].scored):
            load_cached_pixels(image_set, size, config.node_cache)
