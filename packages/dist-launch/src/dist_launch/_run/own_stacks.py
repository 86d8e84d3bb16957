"""A rank writes its own stacks, when its supervisor asks for them.

A thread does that, with the GIL. faulthandler needs no GIL, but crashes the process if it reads a
thread that is running. So it is only the fallback, and gives only the main thread.
"""

import _thread
import faulthandler
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

from .signals import DUMP_STACK

_MOST_FRAMES = 100


def serve_stacks(request_fd: int, stack_fd: int) -> None:
    """Write to `stack_fd` for each byte on `request_fd`, and at a crash."""

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):
            while os.read(request_fd, 1):
                stacks = map(_describe, *zip(*sys._current_frames().items(), strict=True))
                os.write(stack_fd, "".join(stacks).encode(errors="backslashreplace"))

    faulthandler.enable(stack_fd)
    faulthandler.register(DUMP_STACK, stack_fd, all_threads=False)
    _thread.start_new_thread(serve, ())  # the program's `threading` does not list it


def _describe(ident: int, innermost: FrameType) -> str:
    """A thread's stack in faulthandler's form, or nothing if this package started the thread."""
    frames = list(traceback.walk_stack(innermost))
    starts = (f.f_globals for f, _ in reversed(frames) if f.f_globals is not vars(threading))
    if str(next(starts, {}).get("__name__")).partition(".")[0] == __name__.partition(".")[0]:
        return ""
    lines = [f'  File "{f.f_code.co_filename}", line {n} in {f.f_code.co_name}' for f, n in frames]
    return "\n".join([f"Thread {ident:#x} (most recent call first):", *lines[:_MOST_FRAMES], "\n"])
