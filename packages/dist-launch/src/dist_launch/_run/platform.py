"""Asking the operating system to start, watch and end processes, and about processor time."""

import ctypes
import gc
import io
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_P = ParamSpec("_P")

# The exit handler is registered before any import, so that it runs after all others.
_BOOTSTRAP = """\
import atexit, sys
sys.path[:] = sys.argv[2:]
atexit.register(lambda: _dist_launch_exit())
_dist_launch_exit = lambda: None
from {handler.__module__} import {handler.__qualname__} as _dist_launch_exit
from {entry.__module__} import {entry.__qualname__} as _dist_launch_entry
_dist_launch_entry(*{args!r}, **{kwargs!r})
"""

quick_exit: int | None = None


def _exit_quickly() -> None:
    """Skip the rest of Python's shutdown, if asked to: with torch loaded it outlasts a launch."""
    if quick_exit is not None:
        for obj in gc.get_objects():  # in a fork, only those made since
            if type(obj) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):
                    obj.flush()
        flush()
        os._exit(quick_exit)


def skip_inherited_destructors() -> None:
    """End the exit where the C exit handlers that were registered before now would begin.

    In a fork those are torch's, which copy most of its memory only to free it. They run in reverse
    order, so those of libraries that are loaded later still do.
    """
    libc = ctypes.CDLL(None)
    with suppress(AttributeError):  # not glibc
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def flush() -> None:
    """Write out what Python and C have buffered."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def release_memory() -> None:
    """Give back the memory that has been freed between blocks that are still in use."""
    with suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def python_command(entry: Callable[_P, None], *args: _P.args, **kwargs: _P.kwargs) -> list[str]:
    """The command for an interpreter like this one that calls ``entry``, with literal arguments."""
    flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
    flags += ["-B"] * sys.flags.dont_write_bytecode + ["-Xutf8"] * sys.flags.utf8_mode
    code = _BOOTSTRAP.format(handler=_exit_quickly, entry=entry, args=args, kwargs=kwargs)
    title = f"dist-launch:{entry.__name__}"  # only for those who read the list of processes
    return [sys.executable, *flags, "-c", code, title, *map(str, sys.path)]


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, even of a daemon."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def reap() -> dict[int, int]:
    """The exit code of each child that has ended since the last call, by process id."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def end_descendants(known: Iterable[psutil.Process]) -> None:
    """End every descendant, and these processes, which may have been orphaned already."""
    start = time.monotonic()
    left, asked = set(known), set()
    while left := {process for process in (*left, *descendants()) if is_alive(process)}:
        waited = time.monotonic() - start
        if waited > 10:
            break  # stuck in the kernel, or no longer ours to kill
        for process in left:
            with suppress(psutil.Error):
                if waited > 1:
                    process.kill()
                # Helpers that tidy shared memory when their rank has gone get a moment to.
                elif waited > 0.1 and process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(0.01)
    reap()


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
