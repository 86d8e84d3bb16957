"""How the ranks agree on the step at which they stop.

A step only counts. Each rank has a thread that polls the store, and once any rank has asked to
stop, it reports how many steps its rank has been told to go on from. That rank's next step waits
until all have reported, and the stop is at the step after the furthest rank's. Since the threads do
the reporting, no rank waits for another's main thread, which may be in a collective.
"""

import hashlib
import json
import os
import sys
import threading
import traceback
import uuid
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from .._errors import LaunchError, LaunchTimeout
from .._join import rendezvous, teardown
from .._torch_private import default_store, without_prefixes

_KEPT = 16  # stretches: a rank may be so many behind another
_GAVE_UP = (
    "stop_on_signal gave up waiting for {awaited} to enter the block. Enter it on every rank of "
    "the group, or pass a longer timeout."
)


def _own_connection(store: Store, seconds: float) -> Store:
    """A TCPStore serves one call at a time, and the main thread's may wait for a stopping rank."""
    store = without_prefixes(store)
    if isinstance(store, TCPStore):
        return TCPStore(store.host, store.port, timeout=timedelta(seconds=seconds))
    return store


class Agreement:
    """One rank's part in one block. Making it waits for the other ``members``, by global rank."""

    def __init__(
        self, members: Sequence[int], index: int, wanted: Callable[[], bool], seconds: float
    ) -> None:
        self._members, self._rank = members, members[index]
        self._wanted, self._seconds = wanted, seconds
        # Held, since a store that this rank hosts would end with a group destroyed in the block.
        self._shared = default_store()
        connection = _own_connection(self._shared, max(seconds, 60))
        # A random name, since the store outlives earlier blocks and a restarted job.
        self._store = PrefixStore(f"dist_launch/stop/{self._choose_name(index)}", connection)
        self._pause = min(max(len(members) / 1000, 0.05), 2.0)  # spares a large job's store

        self._lock = threading.Lock()  # no step is counted once the count has been reported
        self._steps = _Steps()
        self._reported = self._leaving = self._abandoned = False
        self._stop_step: int | None = None
        self._error: Exception | None = None
        self._wake, self._decided = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="dist-launch-stop", daemon=True)
        self._thread.start()

    def _choose_name(self, index: int) -> str:
        digest = hashlib.sha256(repr(self._members).encode()).hexdigest()[:24]
        store = PrefixStore(f"dist_launch/stop/{digest}", self._shared)
        size, poller = len(self._members), rendezvous.Poller(self._seconds, _GAVE_UP)
        proposal = None if index else uuid.uuid4().hex
        meeting, names = rendezvous.exchange(store, "rank", index, size, proposal, poller)
        # A slow rank would take the next block's meeting for this one, if that could open yet.
        meeting.add("entered", 1)
        while index == 0 and meeting.add("entered", 0) < size:
            poller.sleep(lambda: "the other ranks")
        return str(names[0])

    def step(self) -> bool:
        """Count a step, and say whether it is the one to stop at."""
        with self._lock:
            if not self._reported and not self._wanted():
                self._steps.count(sys._getframe())
                return False
        self._wake.set()
        if not self._decided.wait(self._seconds):
            silent = [rank for rank in self._members if not self._store.check([f"steps/{rank}"])]
            raise LaunchTimeout(
                f"The ranks did not agree on a step to stop at within {self._seconds:g} s: ranks "
                f"{silent} have not answered. They may be dead, suspended or holding the GIL. See "
                "their output, or pass a longer timeout."
            )
        if self._stop_step is None:
            raise LaunchError(
                "The ranks cannot agree on a step to stop at, since the group's store does not "
                "answer. Keep the process that hosts it, usually rank 0, alive until every rank "
                "has left the block."
            ) from self._error
        self._steps.total += 1
        return self._steps.total >= self._stop_step

    def leave(self, *, failed: bool) -> None:
        """Report the final count, so that the others can agree without this rank."""
        self._leaving = True
        self._wake.set()
        try:
            self._thread.join(teardown.TIMEOUT if failed else max(self._seconds, teardown.TIMEOUT))
        finally:
            self._abandoned = True

    def _run(self) -> None:
        store, size = self._store, len(self._members)
        try:
            self._poll(lambda: self._leaving or self._wanted() or store.check(["asked"]))
            if self._wanted():
                store.set("asked", "")
            self._report()
            self._poll(lambda: self._leaving or store.check(["stop"]))
            if not self._leaving:
                self._stop_step = json.loads(store.get("stop"))[self._members.index(self._rank)]
        except Exception as error:
            self._error = error  # it matters only to a rank that has to stop
            return
        finally:
            self._decided.set()
        with suppress(RuntimeError):
            store.add("done", 1)
            # The store may go with rank 0, so that waits until the others have read the step.
            if self._rank == 0 and store.check(["asked"]):
                self._poll(lambda: self._abandoned or store.add("done", 0) == size)

    def _report(self) -> None:
        store = self._store
        with self._lock:
            self._reported, steps = True, (self._steps.total, self._steps.stretches())
        store.set(f"steps/{self._rank}", json.dumps(steps))
        if store.add("reported", 1) == len(self._members):
            reports = store.multi_get([f"steps/{rank}" for rank in self._members])
            totals, rows = zip(*map(json.loads, reports), strict=True)
            histories = [[_Stretch(*row) for row in own] for own in rows]
            store.set("stop", json.dumps(_stopping_calls(totals, histories)))

    def _poll(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self._wake.wait(self._pause)
            self._wake.clear()


class _Stretch(NamedTuple):
    """Calls in a row from one place: its `first` to `last`, after `others` from elsewhere."""

    place: str
    first: int
    last: int
    others: int


class _Steps:
    """Counts a rank's calls of `requested`, and remembers where the latest came from."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[object] = Counter()
        self._starts: deque[tuple[tuple[tuple[str, int], ...], int, int]] = deque(maxlen=_KEPT)

    def count(self, frame: FrameType) -> None:
        """The place is the whole stack, since the calls may all go through one helper."""
        place = tuple([(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)])
        if not self._starts or self._starts[-1][0] != place:
            self._starts.append((place, self._counts[place], self.total))
        self._counts[place] += 1
        self.total += 1

    def stretches(self) -> list[_Stretch]:
        ends = [*(total for _, _, total in self._starts), self.total][1:]
        return [
            _Stretch(_name(place), before + 1, before + end - total, total - before)
            for (place, before, total), end in zip(self._starts, ends, strict=False)
        ]


def _name(place: Sequence[tuple[str, int]]) -> str:
    """Without folders, which may differ between hosts."""
    lines = [(os.path.basename(path), line) for path, line in place]
    return hashlib.blake2b(repr(lines).encode(), digest_size=6).hexdigest()


def _stopping_calls(totals: Sequence[int], histories: Sequence[Sequence[_Stretch]]) -> list[int]:
    """For each rank, the number of its call that follows the furthest rank's latest.

    A rank may make more calls than another in some loop, such as an evaluation. Their totals then
    no longer mean the same step. So the ranks are lined up at a recent call that all of them have
    made: the nth from one place in the program.
    """
    offsets = _offsets(histories)
    furthest = max(total - offset for total, offset in zip(totals, offsets, strict=True))
    return [furthest + offset + 1 for offset in offsets]


def _offsets(histories: Sequence[Sequence[_Stretch]]) -> list[int]:
    """Each rank's calls from other places, up to a call that they share; or else zeros."""
    for place in dict.fromkeys(stretch.place for stretch in reversed(histories[0])):
        number = min(max((s.last for s in h if s.place == place), default=0) for h in histories)
        found = [_others_before(history, place, number) for history in histories]
        if None not in found:
            return [others or 0 for others in found]
    return [0] * len(histories)


def _others_before(history: Sequence[_Stretch], place: str, number: int) -> int | None:
    return next(
        (s.others for s in history if s.place == place and s.first <= number <= s.last), None
    )
