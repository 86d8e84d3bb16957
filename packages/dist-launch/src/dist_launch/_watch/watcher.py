"""The thread that watches one rank. It hooks no call, so a healthy step pays nothing for it.

A rank that has been waiting for long opens an inquiry. Every watcher looks for one at each tick,
and answers with its rank's stack. The rank that asked prints the report.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta
from typing import Any

from dist_world import timeout_seconds

from .. import _clock
from . import records, report, stacks
from .report import Answer
from .store import Notice, StoreSilent, WatchStore

_LONGEST_TICK, _SHORTEST_TICK, _TICKS_PER_WAIT = 5.0, 0.05, 12
_TICK_WITHOUT_GROUP = 0.25
_LEAST_ANSWER_SECONDS = 3.0
_LATE = 0.8  # of the group's timeout
_IDLE_SHARE = 0.02  # of a core: a thread that uses less is not computing


class _Position:
    """Where the watched thread is, and since when."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._progress: object = None
        self._cpu = self.looked = self._since = 0.0
        self.waits = self.is_answered = self._is_idle = False
        self._kind: stacks.Kind = "other"
        self._has_pending: bool | None = None  # None until the records have been read here
        self.issued: dict[str, int] = {}
        self.waited = 0.0

    def look(self) -> bool:
        """Whether the rank has moved since the last look."""
        from .._torch_private import collective_counts

        frames, now = stacks.frames_of(self._thread), _clock.current.now()
        kind, frame = stacks.classify(frames)
        on_host, self.issued = collective_counts()
        cpu = stacks.cpu_seconds(self._thread)
        self._is_idle = cpu - self._cpu <= _IDLE_SHARE * (now - self.looked)
        self._kind = kind = "other" if kind == "backward" and not self._is_idle else kind
        progress = (kind,) if kind == "call" else (kind, on_host, self.issued)
        is_new_call = kind in ("call", "backward") and not stacks.was_seen(frame)
        if has_moved := is_new_call or progress != self._progress:
            self._since, self.is_answered, self._has_pending = now, False, None
        self._progress, self._cpu, self.looked, self.waited = progress, cpu, now, now - self._since
        # On an accelerator, the counts tell a backward that waits from one that computes.
        uses_gloo = bool(on_host) and not any(self.issued.values())
        self.waits = kind == "call" or (kind != "other" and uses_gloo)
        return has_moved

    def may_wait(self) -> bool:
        """Ask only after a long stay. The records are then read once, since none can be added."""
        if self.waits or any(self.issued.values()):
            return True
        if self._is_idle and self._has_pending is None:
            self._has_pending = self.answer().waits
        return self._is_idle and bool(self._has_pending)

    def answer(self) -> Answer:
        stack, history = stacks.describe(stacks.frames_of(self._thread)), records.read()
        if history is None:
            return Answer(stack, self.waited, self.waits, self.issued)
        # A backward that waits for other ranks has an incomplete call.
        waits = history.pending is not None or (self.waits and self._kind != "backward")
        return Answer(stack, self.waited, waits, self.issued, history=history)


class Watcher:
    """Watches the thread that makes it, on whichever default group is live."""

    def __init__(self, seconds: float, may_shorten: bool) -> None:
        from .. import _torch_private  # noqa: F401 - two threads cannot import torch at once

        self._seconds, self._may_shorten = seconds, may_shorten
        self._watched = threading.current_thread()
        self._stopped = threading.Event()
        self._group: weakref.ref[Any] | None = None
        self._store: WatchStore | None = None
        self._limit = self._timeout = seconds
        self._thread = threading.Thread(target=self._run, name="dist-launch-watch", daemon=True)
        # dist-collectives then leaves long waits to the report. Its 0.2 goes by the name.
        vars(self._thread)["reports_long_waits"] = True
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._store:
            self._store.close(0.5)
        self._thread.join(0.5)

    def _is_stopped_within(self, seconds: float) -> bool:
        return self._stopped.wait(_clock.current.real_seconds(seconds))

    def _tick(self) -> float:
        return min(max(self._limit / _TICKS_PER_WAIT, _SHORTEST_TICK), _LONGEST_TICK)

    def _run(self) -> None:
        pause = _SHORTEST_TICK
        while not self._is_stopped_within(pause) and self._watched.is_alive():
            # The group may go at any moment, and a report is never worth an error.
            with suppress(Exception):
                if self._follow_group():
                    self._step()
            pause = self._tick() if self._store else min(self._tick(), _TICK_WITHOUT_GROUP)

    def _follow_group(self) -> bool:
        """Whether there is a group of several ranks. A new one starts afresh."""
        import torch.distributed as dist

        from .._torch_private import default_store, default_timeout

        group = dist.group.WORLD
        if group is None or group.size() == 1:
            self._group = self._store = None
            return False
        self._timeout = default_timeout()  # a program may change it at any time
        self._limit = min(self._seconds, self._timeout / 2 if self._may_shorten else math.inf)
        if self._group is None or self._group() is not group:
            self._rank, self._size = group.rank(), group.size()
            self._position = _Position(self._watched.ident or 0)
            self._store, self._group = (
                WatchStore(default_store, self._size),
                weakref.ref(group),
            )
            self._answered, self._next_inquiry = 0, 0.0
            self._before_job = self._before_wait = -1  # how many places had been reported then
        return True

    def _step(self) -> None:
        position, store = self._position, self._store
        assert store is not None
        if position.look():
            self._before_wait = -1
        try:
            notice = store.read()
        except StoreSilent:
            if self._rank == 1 and position.waits and self._is_long():  # none can be chosen now
                position.is_answered = True
                self._print(report.text_without_store(self._rank, position.answer()))
            return
        if self._before_job < 0:
            self._before_job = len(notice.reported)
        if self._before_wait < 0:
            self._before_wait = len(notice.reported)
        if notice.inquiry != self._answered:
            own = self._answer(notice)
            store.answer(notice.inquiry, self._rank, own)
            self._note(notice, own)
        elif self._is_long() and (notice.asker is None or position.looked > self._next_inquiry):
            own = self._answer(notice)
            asked = Notice(notice.inquiry + 1, notice.reported, self._rank)
            if own.is_due and store.replace(notice, asked):
                self._note(asked, own)
                places = self._inquire(store, asked, own)
                store.replace(asked, Notice(asked.inquiry, [*asked.reported, *places]))

    def _is_long(self) -> bool:
        position = self._position
        return position.waited >= self._limit and not position.is_answered and position.may_wait()

    def _answer(self, notice: Notice) -> Answer:
        """A place is reported once; and once more if a later wait there nears the timeout."""
        own = self._position.answer()
        start = self._before_wait if own.waited > _LATE * self._timeout else self._before_job
        return own._replace(is_due=self._is_long() and own.place not in notice.reported[start:])

    def _patience(self) -> float:
        return max(3 * self._tick(), _LEAST_ANSWER_SECONDS)

    def _note(self, notice: Notice, own: Answer) -> None:
        self._answered = notice.inquiry
        self._position.is_answered |= own.is_due
        # A second inquiry would draw the answers away from this one, unless its asker has gone.
        self._next_inquiry = _clock.current.now() + 2 * self._patience()

    def _inquire(self, store: WatchStore, asked: Notice, own: Answer) -> set[str]:
        """Print the report if there is one, and give its places."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        deadline, is_last = _clock.current.now() + self._patience(), False
        found: dict[int, bytes] = {}
        while not (found or is_last):
            if self._is_stopped_within(self._tick() / 4):
                return set()
            is_last = _clock.current.now() > deadline
            found = store.answers(asked.inquiry, others, only_all=not is_last)
        answers = {rank: report.parse(text) for rank, text in found.items()} | {self._rank: own}
        waiters = [answers[rank] for rank in report.waiting(answers)]
        has_ended = self._position.look()
        if has_ended or not any(answer.is_due for answer in waiters):
            return set()
        self._print(report.text(answers, self._size))
        return {answer.place for answer in waiters}

    def _print(self, text: str) -> None:
        sys.stderr.write("\n" + text)
        sys.stderr.flush()


_DEFAULT_SECONDS = 60.0
_VARIABLE = "DIST_LAUNCH_WATCH"

_current: tuple[int, Callable[[], Watcher | None], Watcher | None] | None = None  # with its process


def watch(seconds: float | timedelta | None = None) -> AbstractContextManager[object]:
    """Print a report when ranks have waited long for others. `init` and `spawn` start it too.

    Call it on every rank, in the thread that makes the collective calls. It lasts until the process
    ends, or to the end of its ``with`` block. It only reports, and the job goes on.

    Args:
        seconds: How long a wait may last in silence; 0 turns the report off. The default is
            ``DIST_LAUNCH_WATCH``, or else 60 or half the group's timeout, whichever is less.

    Examples:
        >>> total = torch.tensor(rank + 1)
        >>> with watch(1800):  # no report unless this takes half an hour
        ...     torch.distributed.all_reduce(total)
        >>> total
        tensor(3)
    """
    given = _from_variable() if seconds is None else timeout_seconds(seconds)

    def start() -> Watcher | None:
        return None if given == 0 else Watcher(given or _DEFAULT_SECONDS, may_shorten=given is None)

    block = ExitStack()
    block.callback(_switch, _switch(start))
    return block


def ensure_watching(world_size: int) -> None:
    """Start the report, unless the program has made its own choice."""
    _from_variable()  # a world of one refuses what a larger one would
    if world_size > 1 and not (_current and _current[0] == os.getpid()):
        watch()


def _switch(start: Callable[[], Watcher | None] | None) -> Callable[[], Watcher | None] | None:
    """Replace the watcher. It gives the means to start the old one again."""
    global _current
    previous = None
    if _current and _current[0] == os.getpid():
        _, previous, running = _current
        if running:
            running.stop()
    _current = (os.getpid(), start, start()) if start else None
    atexit.unregister(_stop)
    atexit.register(_stop)
    return previous


def _stop() -> None:
    if _current and _current[0] == os.getpid() and _current[2]:
        _current[2].stop()


def _from_variable() -> float | None:
    text = os.environ.get(_VARIABLE, "").strip()
    try:
        if not text or 0 <= float(text) <= math.inf:
            return float(text) if text else None
    except ValueError:
        pass
    raise ValueError(
        f"{_VARIABLE}={text!r} is no number of seconds. Set it to one, or to 0 for off."
    )
