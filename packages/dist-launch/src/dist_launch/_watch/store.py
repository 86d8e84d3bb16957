"""The keys of the job's store through which the ranks' watchers talk.

One key has the number of the latest inquiry, and the places that have been reported. Each rank
answers an inquiry under a key with its number, so nothing of an earlier job is taken for an answer.
"""

from __future__ import annotations

import json
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dist_world.lowlevel import BackgroundCall

T = TypeVar("T")

_PATIENCE = 5.0


class StoreSilent(Exception):
    """The store has gone, or its host is stopped."""


class Notice(NamedTuple):
    inquiry: int = 0
    reported: Sequence[str] = ()
    asker: int | None = None  # the rank that is collecting the answers


class WatchStore:
    """`find_store` gives the group's store. Holding that would keep its server alive."""

    def __init__(self, find_store: Callable[[], Any], size: int) -> None:
        self._find_store, self._prefix = find_store, f"dist_launch/watch/{size}/"
        self._own_client: Any = None
        self._calls: list[BackgroundCall[Any]] = []  # those that have not returned
        self._is_closed = False

    def read(self) -> Notice:
        key = self._prefix + "notice"
        return Notice(*json.loads(self._ask(lambda s: s.get(key) if s.check([key]) else "[]")))

    def replace(self, old: Notice, new: Notice) -> bool:
        """False if another rank has changed the notice since `old` was read."""
        key, before, after = self._prefix + "notice", json.dumps(old), json.dumps(new)
        now = self._ask(lambda store: store.compare_set(key, before if old.inquiry else "", after))
        return bool(now == after.encode())

    def answer(self, inquiry: int, rank: int, answer: object) -> None:
        self._ask(lambda store: store.set(f"{self._prefix}{inquiry}/{rank}", json.dumps(answer)))

    def answers(self, inquiry: int, ranks: Sequence[int], *, only_all: bool) -> dict[int, bytes]:
        keys = {rank: f"{self._prefix}{inquiry}/{rank}" for rank in ranks}

        def read(store: Any) -> dict[int, bytes]:
            present = list(keys)
            if not store.check(list(keys.values())):
                present = [] if only_all else [r for r in keys if store.check([keys[r]])]
            values = store.multi_get([keys[rank] for rank in present]) if present else []
            return dict(zip(present, values, strict=True))

        return self._ask(read)

    def _ask(self, question: Callable[[Any], T]) -> T:
        """If the group's connection is busy, the second attempt goes over one of our own."""
        self._calls = [call for call in self._calls if not call.wait(0)]
        while len(self._calls) < 2 and not self._is_closed:
            call = BackgroundCall(partial(self._put, question, is_blocked=bool(self._calls)))
            self._calls.append(call)
            if call.wait(_PATIENCE):
                with suppress(Exception):
                    return call.result()
                break
        raise StoreSilent

    def _put(self, question: Callable[[Any], T], is_blocked: bool) -> T:
        return question(self._client(is_blocked))

    def _client(self, is_blocked: bool) -> Any:
        """The group's connection, unless the rank itself is waiting on that, as in `new_group`."""
        from .._torch_private import without_prefixes

        store: Any = without_prefixes(self._find_store())
        if not hasattr(store, "port"):
            return store
        # torch would print a long warning if the host has simply finished first.
        socket.create_connection((store.host, store.port), _PATIENCE).close()
        if is_blocked and self._own_client is None:
            patience = timedelta(seconds=_PATIENCE)
            self._own_client = type(store)(store.host, store.port, timeout=patience)
        return self._own_client or store

    def close(self, seconds: float) -> None:
        """A thread that returned from torch while the process exits would crash it."""
        self._is_closed = True
        for call in list(self._calls):
            call.wait(seconds)
