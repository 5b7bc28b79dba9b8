"""CUDA graph capture: replaying launches all kernels of a function at once, without running its Python code."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def capture_cuda_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Call `function` once, capture a second call, and return the replay function, which owns the graph's memory."""
    stream, graph = _get_capture_stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # The allocator caches blocks per stream and per graph.
    with torch.cuda.stream(stream):
        # A synchronisation raises harmlessly here, whereas during capture it can leave CUDA unusable.
        with _forbid_synchronization():
            function()
        # thread_local: other threads may pin the next batches meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay


def is_cuda_usable() -> bool:
    """Whether the context, the allocator and the random generator still work, as after an aborted capture."""
    try:
        torch.rand(1, device="cuda").item()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    """One per process, because cuBLAS never frees the workspace of a stream."""
    return torch.cuda.Stream()


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    try:
        # PyTorch warns that this mode is incomplete, and that a capturable optimizer runs outside a capture.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
