"""MIG instances count as GPUs. `nvidia-smi` and CUDA are mocks."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

from mdfe.device.hardware import Hardware
from search.backends import base, local, slurm
from tests.support.commands import write_file

PARTITIONED = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-00)
  MIG 3g.20gb     Device  0: (UUID: MIG-a)
  MIG 1g.5gb      Device  1: (UUID: MIG-b)
  MIG 1g.5gb      Device  2: (UUID: MIG-GPU-00/9/0)
"""
OTHER_CARDS = """GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-11)
GPU 2: NVIDIA A100-SXM4-40GB (UUID: GPU-22)
GPU 3: NVIDIA DGX Display (UUID: GPU-33)
"""
MIG_MODES = {"GPU-00": "Enabled", "GPU-11": "Disabled", "GPU-22": "Enabled", "GPU-33": "[N/A]"}
CASES = pytest.mark.parametrize(
    ("listing", "variable", "expected_variable", "expected_count"),
    [
        (PARTITIONED, None, "MIG-a,MIG-b,MIG-GPU-00/9/0", 3),
        (PARTITIONED + OTHER_CARDS, None, "MIG-a,MIG-b,MIG-GPU-00/9/0,GPU-11", 4),
        (PARTITIONED, "MIG-b, MIG-a,", "MIG-b,MIG-a", 2),
        (PARTITIONED + OTHER_CARDS, "1", "1", None),
        (OTHER_CARDS, None, None, None),
    ],
    ids=["one card", "mixed cards", "selected instances", "a selected card", "no instance"],
)


@pytest.fixture(autouse=True)
def mock_nvidia_driver(monkeypatch, listing, variable):
    write_file("listing", listing)
    write_file("modes", "".join(f"{uuid}, {mode}\n" for uuid, mode in MIG_MODES.items() if uuid in listing))
    (
        program := write_file("bin/nvidia-smi", '#!/bin/sh\nif [ "$1" = -L ]; then cat listing; else cat modes; fi\n')
    ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable or "")
    if variable is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


@CASES
def test_a_machine_runs_one_trial_per_instance(monkeypatch, expected_variable, expected_count):
    monkeypatch.setattr(local, "get_local_node_info", lambda _: base.NodeInfo(Hardware("cuda", "bfloat16"), "A100", 16))
    monkeypatch.setattr(base, "get_memory_limit", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # A CUDA process sees one instance.
    assert local.LocalBackend(Path(), Path(), None, []).count_slots() == (expected_count or 1)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == expected_variable  # Ray gives each worker one of its entries.


@CASES
def test_a_slurm_node_declares_each_instance_to_ray(monkeypatch, expected_variable, expected_count):
    calls = []
    monkeypatch.setattr(slurm, "reap_processes_on_exit", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(slurm.subprocess, "call", lambda command, env, **_: calls.append((command, env)))
    with slurm._start_ray_node("127.0.0.1", "--head"):
        ((command, environment),) = calls
    expected_options = [f"--num-gpus={expected_count}"] if expected_count else []
    assert [option for option in command if "gpus" in option] == expected_options
    assert environment.get("CUDA_VISIBLE_DEVICES") == expected_variable
