"""CPU and memory limits from cgroups and Slurm, and the trial slots that follow from them."""

import os

import pytest

from mdfe.device import resources
from search.backends.base import MEMORY_SLOT_RESOURCE, count_memory_slots, count_node_slots
from tests.support.commands import write_file

GIB = 2**30
CGROUP_V1 = "3:cpu,cpuacct:/job/step\n2:memory:/job/step\n0::/"


@pytest.fixture(autouse=True)
def unlimited_machine(monkeypatch, tmp_path):
    """64 cores, an empty environment, and cgroup files in the working directory."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("files", "variables", "expected_cores", "expected_bytes"),
    [
        ({}, {}, 64, None),
        ({"self": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, {}, 64, None),
        ({"self": "0::/", "cpu.max": "250000 100000", "memory.max": str(GIB)}, {}, 2, GIB),
        ({"self": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, {}, 1, None),
        ({"self": CGROUP_V1, "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, {}, 3, None),
        ({"self": CGROUP_V1, "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, {}, 64, None),
        ({"self": CGROUP_V1, "memory/job/memory.limit_in_bytes": str(GIB)}, {}, 64, GIB),
        ({"self": CGROUP_V1, "memory/memory.limit_in_bytes": str(2**63 - 4096)}, {}, 64, None),
        ({}, {"SLURM_CPUS_ON_NODE": "6", "SLURM_MEM_PER_CPU": "1024"}, 6, 6 * GIB),
        ({}, {"SLURM_CPUS_ON_NODE": "128", "SLURM_MEM_PER_NODE": "0"}, 64, None),
    ],
)
def test_the_limits_of_a_container_or_a_job_are_detected(files, variables, expected_cores, expected_bytes):
    for name, text in files.items():
        write_file(name, text)
    os.environ |= variables
    assert (resources.count_usable_cores(), resources.get_memory_limit()) == (expected_cores, expected_bytes)


@pytest.mark.parametrize(("megabytes", "expected_slots"), [(1000, 1), (8192, 3), (64000, 8)])
def test_the_memory_limit_caps_the_slots(megabytes, expected_slots):
    os.environ["SLURM_MEM_PER_NODE"] = str(megabytes)
    assert count_node_slots({"GPU": 4, MEMORY_SLOT_RESOURCE: count_memory_slots()}, {"GPU": 0.5}) == expected_slots


@pytest.mark.parametrize(("gpu_share", "expected_slots"), [(1, 2), (0.5, 4), (0.4, 4), (0.1, 20)])
def test_a_fraction_of_a_gpu_does_not_span_two_gpus(gpu_share, expected_slots):
    assert count_node_slots({"GPU": 2, "CPU": 1}, {"GPU": gpu_share}) == expected_slots
