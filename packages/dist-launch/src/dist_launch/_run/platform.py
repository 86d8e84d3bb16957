"""Asking the operating system to start, watch and end processes."""

import ctypes
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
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
