"""Unusable GPUs are refused. `nvidia-smi` and `torch.cuda` are mocks."""

import os

import pytest
import torch

from mdfe.device.detection import detect_hardware
from mdfe.device.hardware import Hardware
from mdfe.errors import InputError
from tests.support.commands import write_file
from tests.support.sessions import mock_cuda


@pytest.mark.parametrize(
    ("cuda_version", "driver_output", "expected_message"),
    [
        ("13.0", "Tesla T4, 535.104.05", r"T4: CUDA 13\.0 .* driver 535\.104.*CUDA_VISIBLE_DEVICES.*update the driver"),
        (None, "Tesla T4, 580.65", r"T4: it was built without CUDA \(driver 580\.65\).*Install a PyTorch build"),
        ("13.0", "Failed to initialize NVML: Driver/library version mismatch", "Restart the machine"),
    ],
)
def test_a_gpu_that_does_not_initialize_is_refused(monkeypatch, cuda_version, driver_output, expected_message):
    (program := write_file("bin/nvidia-smi", f"#!/bin/sh\necho {driver_output}\n")).chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    mock_cuda(monkeypatch, is_available=False)
    with pytest.raises(InputError, match=f"(?s){expected_message}.*--gpus-per-trial 0"):
        detect_hardware()
    assert detect_hardware("cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_hardware().device == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    program.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert detect_hardware().device == "cpu"


def test_a_gpu_without_kernels_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    mock_cuda(monkeypatch, is_available=True, device_count=1, get_device_name="V100", is_bf16_supported=True)
    mock_cuda(monkeypatch, get_arch_list=["sm_75", "sm_80", "sm_90a", "compute_120"], get_device_capability=(7, 0))
    with pytest.raises(InputError, match=r"(?s)V100.*7\.0, only for sm_75.*Install a PyTorch build"):
        detect_hardware()
    for capability in ((7, 5), (8, 9), (13, 0)):
        mock_cuda(monkeypatch, get_device_capability=capability)
        assert detect_hardware().device == "cuda"


@pytest.mark.parametrize(
    ("hardware", "precision"), [(Hardware("cpu", "bfloat16"), "float16"), (Hardware("cuda", "float16"), "bfloat16")]
)
def test_an_unsupported_precision_is_refused(hardware, precision):
    with pytest.raises(InputError, match="precision"):
        hardware.require_precision(precision)
