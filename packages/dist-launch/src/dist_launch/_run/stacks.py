"""The stacks of a launch's ranks, for the error after a timeout."""

import re
import time
from collections.abc import Mapping, Sequence

from .._watch.report import name_ranks
from .rank_process import RankProcess
from .signals import DUMP_STACK

_GIL_WAIT = 1.0


def dump_stacks(ranks: Sequence[RankProcess]) -> dict[int, str]:
    """Of the ranks that are still running. One that holds the GIL answers only the signal."""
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
