"""Multi-Instance GPUs. They are enumerated here, because CUDA exposes one per process and Ray counts whole GPUs."""

import os
import re
import shutil
import subprocess

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_INSTANCE_UUID = re.compile(r"\(UUID: (MIG-\S+)\)")


def expose_mig_devices() -> int | None:
    """List the usable devices by UUID in $CUDA_VISIBLE_DEVICES, and return their count. None if no MIG is in use.

    Ray gives each worker one entry of that variable. A selection that the user or a scheduler made is never extended.
    """
    if VISIBLE_DEVICES in os.environ:
        devices = list(dict.fromkeys(os.environ[VISIBLE_DEVICES].replace(",", " ").split()))
    else:
        devices = _list_mig_device_uuids()
    if not any(device.startswith("MIG-") for device in devices):
        return None
    os.environ[VISIBLE_DEVICES] = ",".join(devices)
    return len(devices)


def _list_mig_device_uuids() -> list[str]:
    """Return the UUIDs of all MIG instances, then those of the cards whose MIG mode is disabled."""
    if not (instances := _INSTANCE_UUID.findall(_run_nvidia_smi("-L"))):
        return []
    mode_lines = _run_nvidia_smi("--query-gpu=uuid,mig.mode.current", "--format=csv,noheader").splitlines()
    # A card that cannot be partitioned, such as a workstation's display adapter, reports "[N/A]".
    return instances + [line.partition(",")[0] for line in mode_lines if line.endswith("Disabled")]


def _run_nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False).stdout
