"""Independent random streams per seed, purpose and epoch, so that no draw depends on earlier draws."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def create_generator(seed: int, purpose: str, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), epoch])


@contextmanager
def seed_torch(seed: int, purpose: str, epoch: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, which initialisers and dropout use, and restore their states on exit."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch_seed = int(create_generator(seed, purpose, epoch).integers(2**63))
        torch.default_generator.manual_seed(torch_seed)
        if gpus:
            torch.cuda.manual_seed(torch_seed)
        yield
