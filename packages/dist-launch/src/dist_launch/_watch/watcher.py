"""The thread that watches one rank. It hooks no call, so a healthy step pays nothing for it.

A rank that has been waiting for long opens an inquiry. Every watcher looks for one at each tick,
and answers with its rank's stack. The rank that asked prints the report.
"""

from __future__ import annotations

import atexit
import json
import math
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dist_world import timeout_seconds
from dist_world.lowlevel import BackgroundCall

from .. import _clock
from . import report
from .position import Answer, Position, parse_answer

T = TypeVar("T")

_VARIABLE = "DIST_LAUNCH_WATCH"
_DEFAULT_SECONDS = 60.0
_STORE_TIMEOUT = 5.0
_LONGEST_TICK, _SHORTEST_TICK, _TICKS_PER_WAIT = 5.0, 0.05, 12
_TICK_WITHOUT_GROUP = 0.25
_LEAST_ANSWER_SECONDS = 3.0
_LATE = 0.8  # of the group's timeout


class _StoreSilent(Exception):
    """The store has gone, or its host is stopped."""


class _Notice(NamedTuple):
    inquiry: int = 0
    reported: Sequence[str] = ()
    asker: int | None = None  # the rank that is collecting the answers


class _WatchStore:
    """The watchers' keys in the default group's store. Holding that would keep its server alive.

    One key has the number of the latest inquiry, and the places that have been reported. Each rank
    answers under a key with that number, so nothing of an earlier job is taken for an answer.
    """

    def __init__(self, size: int) -> None:
        self._prefix = f"dist_launch/watch/{size}/"
        self._own_client: Any = None
        self._calls: list[BackgroundCall[Any]] = []  # those that have not returned
        self._is_closed = False

    def read(self) -> _Notice:
        key = self._prefix + "notice"
        return _Notice(*json.loads(self._call(lambda s: s.get(key) if s.check([key]) else "[]")))

    def replace(self, old: _Notice, new: _Notice) -> bool:
        """False if another rank has changed the notice since `old` was read."""
        key, before, after = self._prefix + "notice", json.dumps(old), json.dumps(new)
        now = self._call(lambda store: store.compare_set(key, before if old.inquiry else "", after))
        return bool(now == after.encode())

    def answer(self, inquiry: int, rank: int, answer: object) -> None:
        self._call(lambda store: store.set(f"{self._prefix}{inquiry}/{rank}", json.dumps(answer)))

    def answers(self, inquiry: int, ranks: Sequence[int], *, only_all: bool) -> dict[int, bytes]:
        keys = {rank: f"{self._prefix}{inquiry}/{rank}" for rank in ranks}

        def read(store: Any) -> dict[int, bytes]:
            present = list(keys)
            if not store.check(list(keys.values())):
                present = [] if only_all else [r for r in keys if store.check([keys[r]])]
            values = store.multi_get([keys[rank] for rank in present]) if present else []
            return dict(zip(present, values, strict=True))

        return self._call(read)

    def _call(self, action: Callable[[Any], T]) -> T:
        """If the group's connection is busy, the second attempt goes over one of our own."""

        def run(is_blocked: bool) -> T:
            return action(self._client(is_blocked))

        self._calls = [call for call in self._calls if not call.wait(0)]
        while len(self._calls) < 2 and not self._is_closed:
            call = BackgroundCall(partial(run, is_blocked=bool(self._calls)))
            self._calls.append(call)
            if call.wait(_STORE_TIMEOUT):
                with suppress(Exception):
                    return call.result()
                break
        raise _StoreSilent

    def _client(self, is_blocked: bool) -> Any:
        """The group's connection, unless the rank itself is waiting on that, as in `new_group`."""
        from .._torch_private import default_store, without_prefixes

        store: Any = without_prefixes(default_store())
        if not hasattr(store, "port"):
            return store
        # torch would print a long warning if the host has simply finished first.
        socket.create_connection((store.host, store.port), _STORE_TIMEOUT).close()
        if is_blocked and self._own_client is None:
            timeout = timedelta(seconds=_STORE_TIMEOUT)
            self._own_client = type(store)(store.host, store.port, timeout=timeout)
        return self._own_client or store

    def close(self, seconds: float) -> None:
        """A thread that returned from torch while the process exits would crash it."""
        self._is_closed = True
        for call in list(self._calls):
            call.wait(seconds)


class _Watcher:
    """Watches the thread that makes it, on whichever default group is live."""

    def __init__(self, seconds: float | None) -> None:
        """With None, the limit is the default, which follows the group's timeout."""
        from .. import _torch_private  # noqa: F401 - two threads cannot import torch at once

        self._seconds = seconds
        self._watched = threading.current_thread()
        self._stopped = threading.Event()
        self._group: weakref.ref[Any] | None = None
        self._store: _WatchStore | None = None
        self._limit = self._timeout = seconds or _DEFAULT_SECONDS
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

        from .._torch_private import default_timeout

        group = dist.group.WORLD
        if group is None or group.size() == 1:
            self._group = self._store = None
            return False
        self._timeout = default_timeout()  # a program may change it at any time
        self._limit = self._seconds or min(_DEFAULT_SECONDS, self._timeout / 2)
        if self._group is None or self._group() is not group:
            self._rank, self._size = group.rank(), group.size()
            self._position = Position(self._watched.ident or 0)
            self._store, self._group = _WatchStore(self._size), weakref.ref(group)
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
        except _StoreSilent:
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
            self._mark_answered(notice, own)
        elif self._is_long() and (notice.asker is None or position.looked > self._next_inquiry):
            own = self._answer(notice)
            asked = _Notice(notice.inquiry + 1, notice.reported, self._rank)
            if own.is_reportable and store.replace(notice, asked):
                self._mark_answered(asked, own)
                places = self._inquire(store, asked, own)
                store.replace(asked, _Notice(asked.inquiry, [*asked.reported, *places]))

    def _is_long(self) -> bool:
        position = self._position
        return position.waited >= self._limit and not position.is_answered and position.may_wait()

    def _answer(self, notice: _Notice) -> Answer:
        """A place is reported once; and once more if a later wait there nears the timeout."""
        own = self._position.answer()
        start = self._before_wait if own.waited > _LATE * self._timeout else self._before_job
        is_new = own.place not in notice.reported[start:]
        return own._replace(is_reportable=self._is_long() and is_new)

    def _answer_timeout(self) -> float:
        return max(3 * self._tick(), _LEAST_ANSWER_SECONDS)

    def _mark_answered(self, notice: _Notice, own: Answer) -> None:
        self._answered = notice.inquiry
        self._position.is_answered |= own.is_reportable
        # A second inquiry would draw the answers away from this one, unless its asker has gone.
        self._next_inquiry = _clock.current.now() + 2 * self._answer_timeout()

    def _inquire(self, store: _WatchStore, asked: _Notice, own: Answer) -> set[str]:
        """Print the report if there is one, and give its places."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        deadline, is_last = _clock.current.now() + self._answer_timeout(), False
        found: dict[int, bytes] = {}
        while not (found or is_last):
            if self._is_stopped_within(self._tick() / 4):
                return set()
            is_last = _clock.current.now() > deadline
            found = store.answers(asked.inquiry, others, only_all=not is_last)
        answers = {rank: parse_answer(text) for rank, text in found.items()} | {self._rank: own}
        waiters = [answers[rank] for rank in report.waiting(answers)]
        has_ended = self._position.look()
        if has_ended or not any(answer.is_reportable for answer in waiters):
            return set()
        self._print(report.text(answers, self._size))
        return {answer.place for answer in waiters}

    def _print(self, text: str) -> None:
        sys.stderr.write("\n" + text)
        sys.stderr.flush()


_Start = Callable[[], _Watcher | None]
# By the id of the process, since a fork has none of its parent's threads.
_current: dict[int, tuple[_Start, _Watcher | None]] = {}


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
    block = ExitStack()
    block.callback(_switch, _switch(lambda: None if given == 0 else _Watcher(given)))
    return block


def ensure_watching(world_size: int) -> None:
    """Start the report, unless the program has made its own choice."""
    _from_variable()  # a world of one refuses what a larger one would
    if world_size > 1 and os.getpid() not in _current:
        watch()


def _switch(start: _Start | None) -> _Start | None:
    """Replace the watcher. It gives the means to start the old one again."""
    global _current
    previous = _stop()
    _current = {os.getpid(): (start, start())} if start else {}
    atexit.unregister(_stop)
    atexit.register(_stop)
    return previous


def _stop() -> _Start | None:
    start, running = _current.get(os.getpid(), (None, None))
    if running:
        running.stop()
    return start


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
