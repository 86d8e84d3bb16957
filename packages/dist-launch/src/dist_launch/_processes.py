"""Starting interpreters, and making sure that no process is left."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

# The exit handler is registered before any import, so that it runs after all others.
_BOOTSTRAP = """\
import sys
sys.path[:] = sys.argv[3:]
import atexit
atexit.register(lambda: last_words())
last_words = lambda: None
from dist_launch._processes import last_words
from dist_launch import {module} as module
module.{function}(*map(int, sys.argv[2].split()))
"""

quick_exit: int | None = None


def last_words() -> None:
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


def interpreter_flags() -> list[str]:
    """The options of this interpreter that change what a program does."""
    flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
    switches = {"-B": sys.flags.dont_write_bytecode, "-Xutf8": sys.flags.utf8_mode}
    return flags + [flag for flag, on in switches.items() if on]


def start_interpreter(
    entry: str, fds: Sequence[int], env: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Call ``entry``, a function of this package, with these descriptors in a new interpreter."""
    module, function = entry.split(".")
    code = _BOOTSTRAP.format(module=module, function=function)
    # The name, which the code ignores, is for those who read the list of processes.
    arguments = [f"dist-launch:{function}", " ".join(map(str, fds)), *map(str, sys.path)]
    command = [sys.executable, *interpreter_flags(), "-c", code, *arguments]
    return subprocess.Popen(command, env=env, pass_fds=fds, **options)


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


def sweep(known: Iterable[psutil.Process]) -> None:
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
