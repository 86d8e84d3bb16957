"""Meet through a group's store. It is slow, but needs neither a device nor a CPU backend."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from .. import _clock, _threads
from .._internals import Store
from .base import SLICE, Disconnected, Stalled

_SESSION = "dist_collectives/session"
_TOKEN_BYTES = 8


class StoreMeetings:
    """Rank 0 collects the ranks' packets, which are of one length, and publishes them.

    A launcher's store outlives groups, and may hold the keys of an earlier group of this name. So
    keys start with rank 0's random token, and a rank trusts only a table that has its own token.
    """

    def __init__(self, store: Store, rank: int, size: int, on_slow: Callable[[], None]) -> None:
        self.store: Any = store  # torch's annotations leave out that values may be bytes
        self._rank, self._size, self._on_slow = rank, size, on_slow
        self._token = os.urandom(_TOKEN_BYTES)
        self._round = 0

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        entry = self._token + packet
        table: Future[bytes] = Future()
        # Store calls have no timeout, and the absent rank may be the one that hosts the store.
        deadline = _clock.now() + timeout
        if not _threads.started(lambda: self._poll(entry, table, table.cancelled)):
            self._poll(entry, table, lambda: _clock.now() > deadline)
        try:
            while not wait([table], min(SLICE, timeout / 4)).done:
                self._on_slow()
                if _clock.now() > deadline:
                    raise Stalled
        finally:
            table.cancel()
        entries = table.result()
        starts = range(0, len(entries), len(entry))
        return [entries[start + _TOKEN_BYTES : start + len(entry)] for start in starts]

    def _poll(self, entry: bytes, table: "Future[bytes]", is_over: Callable[[], bool]) -> None:
        attempt = self._collect if self._rank == 0 else self._submit
        started = time.monotonic()
        try:
            while (entries := attempt(entry)) is None:
                time.sleep(min((time.monotonic() - started) / 16, 10 * SLICE))
                if is_over():
                    return
        except Exception as error:
            failure = Disconnected()
            failure.__cause__ = error
            if table.set_running_or_notify_cancel():
                table.set_exception(failure)
        else:
            if table.set_running_or_notify_cancel():
                table.set_result(entries)

    def _key(self, session: bytes, name: int | str) -> str:
        return f"dist_collectives/{session.hex()}/{self._round}/{name}"

    def _collect(self, entry: bytes) -> bytes | None:
        self.store.set(_SESSION, self._token)
        keys = [self._key(self._token, rank) for rank in range(1, self._size)]
        if not self.store.check(keys):
            return None
        entries = b"".join([entry, *self.store.multi_get(keys)])
        self.store.set(self._key(self._token, "table"), entries)
        return entries

    def _submit(self, entry: bytes) -> bytes | None:
        if not self.store.check([_SESSION]):
            return None
        session = self.store.get(_SESSION)
        self.store.set(self._key(session, self._rank), entry)
        key = self._key(session, "table")
        entries = self.store.get(key) if self.store.check([key]) else b""
        return entries if entries.startswith(entry, self._rank * len(entry)) else None
