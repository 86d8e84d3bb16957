"""Work out, through the group's store, whom a long wait is for, and why a group has ended."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from dist_world.lowlevel import BackgroundCall

from .. import _clock
from .._errors import CollectiveTimeout, GroupError, name_ranks
from .._internals import Store
from .._transport.base import SLICE, Disconnected, Stalled
from .sites import call_site

T = TypeVar("T")

_PREFIX = "dist_collectives/"
_CAUSE, _SURVIVORS, _TIMED_OUT = (_PREFIX + key for key in ("cause", "survivors", "timed_out"))
_STORE_SECONDS = 3.0
_SURVIVOR_SECONDS = 2.0
# A waiting rank asks the store ever less often, since a thousand may be waiting.
_FIRST_LOOK_SECONDS, _LONGEST_GAP_SECONDS = 1.0, 30.0
_ONE_SURVIVOR = 1 << 40  # the counter holds their number, and below that the sum of their ranks
_ENDED = "The group has ended: restart the job, or destroy the group and make a new one."
FORKED = (
    "A collective was called in a forked process, such as a DataLoader worker, which is not a "
    "rank of the group. Call it in the rank's main process, or use "
    "`with dist_world.standalone():` to act alone."
)


def require_all_in(active: frozenset[int], ranks: Sequence[int], function: str) -> None:
    """`active` are the ranks that run this code."""
    if excluded := [rank for rank in ranks if rank not in active]:
        raise GroupError(
            f"{function} would wait for ever for {name_ranks(excluded)}: it is inside "
            f"code that only {name_ranks(active)} run. Move it out of that code, or use "
            "`with dist_world.standalone():` to act alone."
        )


class Cause(NamedTuple):
    """Why a group has ended. `absent` is None unless that was a timeout."""

    text: str
    absent: list[int] | None = None
    lost_rank: int | None = None

    def error(self) -> CollectiveTimeout | GroupError:
        if self.absent is None:
            return self.group_error(self.text)
        timeout = CollectiveTimeout(self.text)
        timeout.absent = self.absent
        return timeout

    def group_error(self, text: str) -> GroupError:
        error = GroupError(text)
        error.lost_rank = self.lost_rank
        vars(error)["_origin"] = "another rank" if self.absent is None else "disagreement"
        return error


def _pauses(seconds: float) -> Iterator[None]:
    """Turns of a loop, with ever longer sleeps before them, until the time is up."""
    pause, deadline = SLICE / 4, _clock.now() + seconds
    while _clock.now() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 10 * SLICE)
        yield


class CauseFinder:
    """It only improves errors, so a store that is missing, gone or frozen is never an error."""

    def __init__(self, store: Callable[[], Store | None], rank: int, ranks: Sequence[int]) -> None:
        self._store, self._rank, self._ranks = store, rank, ranks
        self.calls = 0  # how many calls this rank has begun
        self._marked = 0
        self._waiting_since = self._next_look = 0.0
        self._long_waits = LongWaits()
        self._old_cause = self._announced()  # perhaps of an earlier group of the same name

    def on_slow(self) -> None:
        """Say that this rank is waiting in its latest call, and stop if the group has ended.

        NCCL never tells a rank that a peer has given up, and Gloo sometimes misses it.
        """
        now = _clock.now()
        if self._long_waits.is_due(self.calls, now):
            self._log_wait(now)
        if self._marked != self.calls:
            number = self._marked = self.calls
            self._waiting_since, self._next_look = now, now + _FIRST_LOOK_SECONDS
            self._ask(lambda store: store.set(f"{_PREFIX}at/{self._rank}", str(number)))
        elif now >= self._next_look:
            self._next_look = now + min(now - self._waiting_since, _LONGEST_GAP_SECONDS)
            if self._announced() not in (None, self._old_cause):
                raise Disconnected

    def _log_wait(self, now: float) -> None:
        """Of the ranks that wait at one line, the first logs it."""
        key = f"{_PREFIX}logged/{call_site()}"
        if self._ask(lambda store: store.add(key, 1)) in (1, None):
            absent = [1 - self._rank] if len(self._ranks) == 2 else self._absent()
            self._long_waits.log(self._ranks[self._rank], [self._ranks[r] for r in absent], now)

    def left(self, error: BaseException, call: str) -> Cause:
        """The cause, if this rank gives up a call."""
        me = self._ranks[self._rank]
        return Cause(f"Rank {me} left {call}, with {error!r}. {_ENDED}", lost_rank=me)

    def find(self, error: Stalled | Disconnected, call: str, timeout: float) -> Cause:
        """The cause of a failed wait. A peer may have hung up because of a third rank."""
        if isinstance(error, Disconnected) and error.reason:
            return Cause(*json.loads(error.reason))
        if announced := self._announced():
            return announced
        if isinstance(error, Disconnected):
            return self._lost(error.peer, call)
        absent = [1 - self._rank] if len(self._ranks) == 2 else error.absent
        # Only the first rank to time out reads every rank's mark.
        if not absent and (self._ask(lambda store: store.add(_TIMED_OUT, 1)) or 0) > 1:
            for _ in _pauses(2 * _STORE_SECONDS):
                if announced := self._announced():
                    return announced
        ranks = [self._ranks[rank] for rank in absent or self._absent()]
        return Cause(
            f"Timed out after {timeout:g} s waiting for "
            f"{name_ranks(ranks) if ranks else 'the other ranks'} in {call}. {_ENDED} "
            "Make every rank reach this call, or pass a longer timeout= if they are only slow.",
            absent=ranks,
        )

    def busy(self, call: str, timeout: float) -> Cause:
        """The cause, if another thread's call outlasts this one's timeout."""
        return Cause(
            f"Timed out after {timeout:g} s in {call}, while another thread of rank "
            f"{self._ranks[self._rank]} was using the group. {_ENDED} "
            "Give each thread a group, or pass a longer timeout=.",
            absent=[],
        )

    def _lost(self, peer: int | None, call: str) -> Cause:
        peer = 1 - self._rank if len(self._ranks) == 2 else peer
        if peer is None:
            peer = self._only_silent_rank()
            if announced := self._announced():  # by a neighbour of the lost rank
                return announced
        lost = None if peer is None else self._ranks[peer]
        return Cause(
            f"Lost the connection to {'another rank' if lost is None else f'rank {lost}'} in "
            f"{call}: it has exited, crashed or been killed. {_ENDED} "
            "Look for the cause in that rank's output.",
            lost_rank=lost,
        )

    def _only_silent_rank(self) -> int | None:
        """Gloo does not say whose connection broke. The others all notice, and count themselves."""
        size = len(self._ranks)
        self._ask(lambda store: store.add(_SURVIVORS, _ONE_SURVIVOR + self._rank))
        for _ in _pauses(_SURVIVOR_SECONDS):
            counter = self._ask(lambda store: store.add(_SURVIVORS, 0))
            if counter is None or self._announced():
                break
            count, total = divmod(counter, _ONE_SURVIVOR)
            if count >= size - 1:
                return sum(range(size)) - total if count < size else None
        return None

    def _absent(self) -> list[int]:
        """The ranks that have not said that they reached our latest call."""
        keys = [f"{_PREFIX}at/{rank}" for rank in range(len(self._ranks))]

        def read(store: Store) -> list[int]:
            if store.check(keys):
                return list(map(int, store.multi_get(keys)))
            return [store.add(key, 0) for key in keys]  # some have never made a call

        marks = enumerate(self._ask(read) or [])
        return [rank for rank, mark in marks if mark < self.calls and rank != self._rank]

    def _announced(self) -> Cause | None:
        data = self._ask(lambda store: store.get(_CAUSE) if store.check([_CAUSE]) else None)
        return Cause(*json.loads(data)) if data else None

    def announce(self, cause: Cause) -> None:
        """Leave the cause for the others, unless one is there already."""
        self._ask(lambda store: store.compare_set(_CAUSE, "", json.dumps(cause)))

    def reset(self) -> None:
        """Forget an earlier group of the same name, since a launcher's store outlives groups."""
        self._marked = 0

        def clear(store: Store) -> None:
            store.set(f"{_PREFIX}at/{self._rank}", "0")
            for key in (_CAUSE, _SURVIVORS, _TIMED_OUT) if self._rank == 0 else ():
                store.delete_key(key)

        self._ask(clear)

    def _ask(self, question: Callable[[Store], T]) -> T | None:
        store = self._store()
        if store is None:
            return None
        # The absent rank may be the one that hosts the store.
        call = BackgroundCall(lambda: question(store))
        with contextlib.suppress(RuntimeError):
            return call.result() if call.wait(_STORE_SECONDS) else None
        return None


_LONG_SECONDS = 60.0
_LONGEST_SLICE_SECONDS = 10.0  # between two slices of one wait


def _limit() -> float:
    with contextlib.suppress(ValueError):
        return float(os.environ.get("DIST_LAUNCH_WATCH", "")) or math.inf
    return _LONG_SECONDS


class LongWaits:
    """The waits of one rank on one group. Each calling line is due once."""

    def __init__(self) -> None:
        self._call, self._since, self._last = 0, 0.0, 0.0
        self._sites: set[str] = set()

    def is_due(self, call: int, now: float) -> bool:
        """Call it after each slice of a wait."""
        if call != self._call or now - self._last > _LONGEST_SLICE_SECONDS:
            self._call, self._since = call, now
        self._last = now
        if now - self._since < _limit() or (site := call_site()) in self._sites:
            return False
        self._sites.add(site)
        return not any(hasattr(thread, "reports_long_waits") for thread in threading.enumerate())

    def log(self, rank: int, absent: Sequence[int], now: float) -> None:
        logging.getLogger("dist_collectives").warning(
            "Rank %d has waited %.0f s for %s at %s, and goes on waiting. "
            "Call dist_launch.watch() on every rank to see where they are.",
            rank,
            now - self._since,
            name_ranks(absent) if absent else "the other ranks",
            call_site(),
        )
