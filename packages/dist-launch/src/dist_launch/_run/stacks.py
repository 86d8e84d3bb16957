"""The stacks of a launch's ranks, for the error after a timeout.

A thread of the rank writes them, with the GIL. faulthandler needs no GIL, but crashes the process
if it reads a thread that is running. So it is the fallback, and gives only the main thread.
"""

from __future__ import annotations

import _thread
import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING

from .._watch.report import name_ranks
from .signals import DUMP_STACK

if TYPE_CHECKING:
    from .rank_process import RankProcess

_GIL_WAIT = 1.0
_MOST_FRAMES = 100


def serve_stacks(request_fd: int, stack_fd: int) -> None:
    """In a rank: write to `stack_fd` for each byte on `request_fd`, and at a crash."""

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


def dump_stacks(ranks: Sequence[RankProcess]) -> dict[int, str]:
    """In the supervisor: those of the ranks that are still running."""
    working = [rank for rank in ranks if rank.working]
    for rank in working:
        rank.ask_for_stacks()
    _wait_for_stacks(working, _GIL_WAIT)
    for rank in working:
        if not rank.stack():
            rank.signal(DUMP_STACK)
    _wait_for_stacks(working, 3)
    return {rank.number: rank.stack() or "It did not answer." for rank in working}


def _wait_for_stacks(ranks: Sequence[RankProcess], seconds: float) -> None:
    stacks: list[str] = []
    for _ in range(round(seconds / 0.05)):
        previous, stacks = stacks, [rank.stack() for rank in ranks]
        if stacks == previous and all(stacks):
            break
        time.sleep(0.05)


def merge_stacks(stacks: Mapping[int, str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        ranks.setdefault(re.sub(r"Thread 0x\w+", "Thread", stack), []).append(rank)
    return "\n\n".join(
        f"At the timeout, {name_ranks(same)} had this stack:\n{stack}"
        for stack, same in ranks.items()
    )
