"""Detecting the training device and its native precision, and refusing a GPU that PyTorch cannot use."""

import ctypes
import os
import platform
import shutil
import subprocess

import torch

from mdfe.device.hardware import Hardware
from mdfe.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Parameters of glibc's mallopt.
_INSTALL_ADVICE = "Install a PyTorch build for this GPU and driver: https://pytorch.org/get-started/locally/"


def detect_hardware(device: str | None = None) -> Hardware:
    """Use the device type `device`; by default a GPU if there is one. Raise `InputError` for an unusable GPU."""
    if device != "cpu":
        require_usable_gpus()
    return resolve_hardware(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def resolve_hardware(device: str) -> Hardware:
    """Return the device type with its fastest native precision."""
    if device == "cpu":
        return Hardware("cpu", "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32")
    if not torch.cuda.is_available():
        raise InputError("a GPU was requested, but PyTorch finds none on this machine")
    return Hardware("cuda", "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16")


def get_device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def apply_process_performance_settings(device: str) -> None:
    """Apply process-wide performance settings for training or inference on `device`."""
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps large blocks on free, so every step would page-fault its activations again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def require_usable_gpus() -> None:
    """Raise `InputError` for a GPU that PyTorch cannot use. Pass if there is none, or if all are hidden."""
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
            _require_kernels_for_gpu(index)
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles") and shutil.which("nvidia-smi"):
        _reject_uninitialized_gpu()


def _require_kernels_for_gpu(device_index: int) -> None:
    (major, minor), architectures = torch.cuda.get_device_capability(device_index), torch.cuda.get_arch_list()
    if not any(_supports_compute_capability(architecture, 10 * major + minor) for architecture in architectures):
        cause = f"it has no kernels for compute capability {major}.{minor}, only for {', '.join(architectures)}"
        alternative = "\nOr omit this GPU from CUDA_VISIBLE_DEVICES." * (torch.cuda.device_count() > 1)
        raise _build_gpu_error(torch.cuda.get_device_name(device_index), cause, _INSTALL_ADVICE + alternative)


def _supports_compute_capability(architecture: str, capability: int) -> bool:
    """Machine code (`sm_86`) runs on later GPUs of its major version, and PTX (`compute_86`) on all later GPUs."""
    code_type, _, number = architecture.partition("_")
    built_capability = int(number.rstrip("af"))
    return built_capability <= capability and (code_type == "compute" or built_capability // 10 == capability // 10)


def _reject_uninitialized_gpu() -> None:
    """Raise if the driver lists a GPU although CUDA is unavailable to PyTorch."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    first_line = (process.stdout + process.stderr).strip().partition("\n")[0]
    if "mismatch" in first_line:
        raise _build_gpu_error("NVIDIA GPU", "the driver was updated while it was loaded", "Restart the machine.")
    gpu_name, _, driver_version = first_line.rpartition(", ")
    if process.returncode or not gpu_name:
        return
    if not torch.version.cuda:
        raise _build_gpu_error(gpu_name, f"it was built without CUDA (driver {driver_version})", _INSTALL_ADVICE)
    advice = (
        "Check CUDA_VISIBLE_DEVICES, and that this job or container was allocated the GPU. If nvidia-smi shows a CUDA "
        f"version below {torch.version.cuda}, update the driver.\n{_INSTALL_ADVICE}"
    )
    cause = f"CUDA {torch.version.cuda} does not initialise with driver {driver_version}"
    raise _build_gpu_error(gpu_name, cause, advice)


def _build_gpu_error(gpu_name: str, cause: str, advice: str) -> InputError:
    return InputError(
        f"PyTorch {torch.__version__} cannot use this machine's {gpu_name}: {cause}.\n{advice}\n"
        "To use the CPU instead, pass --gpus-per-trial 0 to search.run, or --device cpu to the other commands."
    )
