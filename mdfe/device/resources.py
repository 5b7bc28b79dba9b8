"""The CPU and memory limits of this process, from Slurm and cgroups, and a thread pool that respects them."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_UNLIMITED_BYTES = 2**60  # cgroup v1 represents "no limit" by a value above this.

# Called with (items, total, label); returns the items and displays progress.
ProgressWrapper = Callable[[Iterable[Any], int, str], Iterable[Any]]


def hide_progress[T](items: Iterable[T], total: int, label: str) -> Iterable[T]:
    return items


def count_usable_cores() -> int:
    visible_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible_count, *get_cpu_limits()])


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Yield results in order. Prefetching is bounded, which limits memory and the latency of Ctrl-C."""
    thread_count = thread_count or count_usable_cores()
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def split_range(count: int, chunk_size: int) -> list[range]:
    return [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def get_cpu_limits() -> list[int]:
    """Return each limit in whole cores. Exceeding a cgroup's quota throttles all threads of the process."""
    limits = [_read_slurm_integer("CPUS_ON_NODE")]
    for cgroup in _iterate_cgroups("cpu"):
        quota_and_period = _read_integers(cgroup / "cpu.max") or _read_integers(
            cgroup / "cpu.cfs_quota_us", cgroup / "cpu.cfs_period_us"
        )
        if quota_and_period and quota_and_period[0] > 0:
            limits.append(max(1, quota_and_period[0] // quota_and_period[1]))
    return [limit for limit in limits if limit]


def get_memory_limit() -> int | None:
    """Return the lowest limit in bytes, or None if there is none."""
    slurm_mebibytes = _read_slurm_integer("MEM_PER_NODE") or (
        _read_slurm_integer("MEM_PER_CPU") * _read_slurm_integer("CPUS_ON_NODE")
    )
    limits = [slurm_mebibytes * 2**20]
    for cgroup in _iterate_cgroups("memory"):
        limits += _read_integers(cgroup / "memory.max") + _read_integers(cgroup / "memory.limit_in_bytes")
    return min((limit for limit in limits if 0 < limit < _UNLIMITED_BYTES), default=None)


def _read_slurm_integer(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups and of their ancestors, whose limits also apply."""
    with contextlib.suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(name.lstrip("/"))
                yield from (CGROUP_ROOT / (controllers and controller) / path for path in (cgroup, *cgroup.parents))


def _read_integers(*paths: Path) -> list[int]:
    """Return an empty list if a file is missing or contains "max"."""
    try:
        return [int(token) for path in paths for token in path.read_text().split()]
    except (OSError, ValueError):
        return []
