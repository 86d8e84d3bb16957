"""Meet through a group's store. It is slow, but needs neither a device nor a CPU backend."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from dist_world.lowlevel import BackgroundCall

from .. import _clock
from .._internals import Store
from .base import SLICE, Disconnected, Stalled, cut

_SESSION = "dist_collectives/session"
_TOKEN_BYTES = 8


class StoreMeetings:
    """Rank 0 collects the ranks' packets, which are of one length, and publishes them.

    A launcher's store outlives groups, and may hold the keys of an earlier group of this name. So
    keys start with rank 0's random token, and a rank trusts only a table that has its own token.
    """

    def __init__(self, store: Store, rank: int, size: int, on_slow: Callable[[], None]) -> None:
        self.store: Any = store  # torch's annotations leave out that values may be bytes
        self.rank, self._size, self._on_slow = rank, size, on_slow
        self._token = os.urandom(_TOKEN_BYTES)
        self._round = 0

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        entry = self._token + packet
        deadline, is_left = _clock.now() + timeout, threading.Event()
        try:  # the absent rank may be the one that hosts the store
            call = BackgroundCall(lambda: self._poll(entry, deadline, is_left))
            while not call.wait(min(SLICE, timeout / 4)):
                self._on_slow()
                if _clock.now() > deadline:
                    raise Stalled
        finally:
            is_left.set()
        return [each[_TOKEN_BYTES:] for each in cut(call.result(), len(entry))]

    def _poll(self, entry: bytes, deadline: float, is_left: threading.Event) -> bytes:
        attempt = self._collect if self.rank == 0 else self._submit
        started = time.monotonic()
        while True:
            try:
                if entries := attempt(entry):
                    return entries
            except Exception as error:
                raise Disconnected from error
            pause = min((time.monotonic() - started) / 16, 10 * SLICE)
            if is_left.wait(pause) or _clock.now() > deadline:
                raise Stalled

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
        self.store.set(self._key(session, self.rank), entry)
        key = self._key(session, "table")
        entries = self.store.get(key) if self.store.check([key]) else b""
        return entries if entries.startswith(entry, self.rank * len(entry)) else None
