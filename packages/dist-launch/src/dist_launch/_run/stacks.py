"""The stacks of a launch's ranks, for the error after a timeout."""

import inspect
import re
import threading
import time
from collections.abc import Mapping, Sequence

from .._stop.agreement import Agreement
from .._watch.board import Board
from .._watch.report import name_ranks
from .._watch.watcher import Watcher
from .rank_process import RankProcess
from .signals import DUMP_STACK


def dump_stacks(ranks: Sequence[RankProcess]) -> dict[int, str]:
    """Of the ranks that are still running. A signal handler writes them, so no GIL is needed."""
    working = [rank for rank in ranks if rank.working]
    for rank in working:
        rank.signal(DUMP_STACK)
    stacks: dict[int, str] = {}
    for _ in range(60):
        time.sleep(0.05)
        previous, stacks = stacks, {rank.number: rank.stack() for rank in working}
        if stacks == previous and all(stacks.values()):
            break
    return {number: _own_threads(stack) or "It did not answer." for number, stack in stacks.items()}


def _own_threads(stack: str) -> str:
    return "\n\n".join(thread for thread in stack.split("\n\n") if not _is_started_by_us(thread))


def _is_started_by_us(thread: str) -> bool:
    """faulthandler gives only text, in which a thread's target is its last frame but Thread's."""

    def is_in(line: str, cls: type) -> bool:
        return inspect.getfile(cls).encode("ascii", "backslashreplace").decode() in line

    lines = [line for line in thread.splitlines() if not is_in(line, threading.Thread)]
    return any(is_in(last, cls) for last in lines[-1:] for cls in (Watcher, Board, Agreement))


def merge_stacks(stacks: Mapping[int, str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        ranks.setdefault(re.sub(r"(?:Current t|T)hread 0x\w+", "Thread", stack), []).append(rank)
    return "\n\n".join(
        f"At the timeout, {name_ranks(same)} had this stack:\n{stack}"
        for stack, same in ranks.items()
    )
