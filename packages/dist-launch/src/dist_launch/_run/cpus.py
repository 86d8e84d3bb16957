"""How much processor time there is for the ranks, and how much of it one has had."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROC = Path("/proc/self")


def cpu_count() -> int:
    """The processors that this process may use, or as many as a container's quota pays for."""
    return min([_visible(), *(math.ceil(quota) for quota in _quotas())])


def threads_per_rank(nprocs: int) -> int | None:
    """None if torch's default is right, which knows of neither other ranks nor a quota."""
    count = cpu_count()
    return max(1, count // nprocs) if nprocs > 1 or count < _visible() else None


def _visible() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas() -> Iterator[float]:
    for folder in _control_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in 1
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def _control_groups() -> Iterator[Path]:
    """The folders of this process's groups for the CPU, and of their parents, which bind it too."""
    try:
        groups, mounts = (os.fsdecode((_PROC / n).read_bytes()) for n in ("cgroup", "mountinfo"))
    except OSError:
        return
    for kind, line in (("cgroup2", r"^0::(.*)"), ("cgroup", r"^\d+:[^:]*\bcpu\b[^:]*:(.*)")):
        mounted = re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {kind} ", mounts, re.MULTILINE)
        for group in map(Path, re.findall(line, groups, re.MULTILINE)):
            for root, point in mounted:
                # A container may have its own group mounted as the top, under any name.
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                yield from (Path(point, part) for part in (below, *below.parents))


class OwnTime:
    """The seconds that a process has had since now, less those that it waited for a processor."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seconds = 0.0
        self._read_at = time.monotonic()
        self._cpu: float | None = None

    def read(self) -> float:
        """It goes by samples, so call it often."""
        now = time.monotonic()
        if (passed := now - self._read_at) < 0.25:
            return self._seconds
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            before, self._cpu = self._cpu, sum(process.cpu_times()[:2])
            if _is_runnable(process):
                passed = 0 if before is None else min(passed, self._cpu - before)
        self._seconds, self._read_at = self._seconds + passed, now
        return self._seconds


def _is_runnable(process: psutil.Process) -> bool:
    if sys.platform != "linux":
        return False  # there a process that sleeps can count as running too
    for thread in process.threads():
        with suppress(psutil.Error):
            if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                return True
    return False
