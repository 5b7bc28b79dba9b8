"""Waiting for nodes, and the shipped cluster.yaml. tests/integration/test_cluster.py runs a real cluster."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.autoscaler._private.util import prepare_config, validate_config

from mdfe.errors import InputError
from mdfe.io.yaml_file import read_yaml
from search.backends import ray_cluster
from search.backends.ray_cluster import NodeLaunchMonitor, RayClusterBackend, read_join_timeout
from tests.support.commands import ROOT


@pytest.mark.parametrize(
    ("pending_minutes", "launch_failures", "timeout_minutes", "expected_cause"),
    [
        (0, [], 21, "none was launched"),
        (0, ["launch failed with VcpuLimitExceeded"], 21, "VcpuLimitExceeded.*GPU quota"),
        (40, [], 60, "setup did not finish"),
        (10**6, [], 111, "setup did not finish"),
    ],
)
def test_waiting_for_a_node_times_out_with_its_cause(pending_minutes, launch_failures, timeout_minutes, expected_cause):
    messages = []
    monitor = NodeLaunchMonitor("1 GPU", 0, messages.append)
    for minute in range(timeout_minutes):
        monitor.check_timeout(60 * minute, minute < pending_minutes, launch_failures)
    assert len(messages) == bool(pending_minutes or launch_failures)
    with pytest.raises(OSError, match=f"1 GPU joined in {timeout_minutes} minutes.*{expected_cause}"):
        monitor.check_timeout(60 * timeout_minutes, timeout_minutes < pending_minutes, launch_failures)


@pytest.mark.parametrize("method", [RayClusterBackend._wait_for_first_node, RayClusterBackend.count_slots])
def test_failing_launches_end_the_run_at_its_start_and_during_training(monkeypatch, method):
    status = SimpleNamespace(
        pending_nodes=[], failed_launches=[SimpleNamespace(details="MaxSpotInstanceCountExceeded")]
    )
    monkeypatch.setattr(ray_cluster, "get_cluster_status", lambda address: status)
    monkeypatch.setattr(ray_cluster.ray, "nodes", list)
    monkeypatch.setattr(ray_cluster.ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address=""))
    monkeypatch.setattr(ray_cluster, "LAUNCH_TIMEOUT_MINUTES", 0)
    backend = object.__new__(RayClusterBackend)
    backend.trial_resources, backend._node_types = {"GPU": 1}, [({"GPU": 1}, 8)]
    backend._launch_monitor, backend._next_poll_at = None, 0.0
    with pytest.raises(OSError, match=r"no node with 1 GPU joined.*MaxSpotInstanceCountExceeded"):
        method(backend)


def test_workers_that_die_at_start_are_reported_with_rays_error(monkeypatch):
    def raise_start_error(task):
        raise ray_cluster.ray.exceptions.RaySystemError("Failed to startup worker after retrying 5 times.")

    monkeypatch.setattr(ray_cluster.ray, "get", raise_start_error)
    with pytest.raises(OSError, match=r"die at start.*after retrying 5 times.*raylet\.err"):
        ray_cluster._get_task_result(None)


def test_the_join_timeout_defaults_to_a_minute_and_rejects_invalid_values(monkeypatch):
    for text, expected_seconds in (("", 60), ("0", 0), (" 900 ", 900)):
        monkeypatch.setenv("MDFE_JOIN_TIMEOUT", text)
        assert read_join_timeout() == expected_seconds
    for text in ("-1", "5m", "nan", "9" * 5000):
        monkeypatch.setenv("MDFE_JOIN_TIMEOUT", text)
        with pytest.raises(InputError, match=f"MDFE_JOIN_TIMEOUT is '{text}'"):
            read_join_timeout()


def test_cluster_yaml_mounts_only_the_package_and_has_the_same_setup_timeout():
    config = read_yaml(ROOT / "cluster.yaml")
    mounted = {Path(source).name for source in config["file_mounts"].values()} - {"auth_token"}
    assert mounted == {"mdfe", "reports", "search", "spaces", "pyproject.toml", "README.md", "LICENSE"}
    timeout_seconds = 60 * ray_cluster.SETUP_TIMEOUT_MINUTES
    assert f"RAY_INSTALL_STATUS_TIMEOUT_S={timeout_seconds} " in config["head_start_ray_commands"][-1]


def test_cluster_yaml_passes_rays_validation_and_opens_no_port(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    config = prepare_config(read_yaml(ROOT / "cluster.yaml"))
    validate_config(config)
    assert "0.0.0.0" not in json.dumps(config)
    assert all(node_type["node_config"]["SecurityGroupIds"] for node_type in config["available_node_types"].values())
    starts = [line for role in ("head", "worker") for line in config[f"{role}_start_ray_commands"] if " start" in line]
    assert ["RAY_AUTH_MODE=token" in line for line in starts] == [True, True]
    with pytest.raises(Exception, match="awz"):
        validate_config(prepare_config(config | {"provider": {"type": "awz"}}))


def test_cluster_yaml_pins_workers_to_the_versions_on_the_head():
    config = prepare_config(read_yaml(ROOT / "cluster.yaml"))
    (constraints_path,) = config["cluster_synced_files"]
    head_commands, worker_commands = (
        [command for command in config[f"{role}_setup_commands"] if "/pip " in command] for role in ("head", "worker")
    )
    assert [re.search(r"/pip (\w+)", command)[1] for command in head_commands] == ["install", "freeze"]
    assert head_commands[-1].endswith(f"--exclude-editable > {constraints_path}")
    assert [f"install -c {constraints_path} " in command for command in worker_commands] == [True]
