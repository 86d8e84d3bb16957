"""Waiting for another rank's message in a key-value store.

Each wait obeys a timeout, Ctrl-C and a task's cancellation, whatever the store does.
"""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, TypeVar, cast

from dist_world import DistributedError
from dist_world.lowlevel import BackgroundCall

from ._outcome import secondary_error

_T = TypeVar("_T")

_LONGEST_PAUSE = 0.1
_SLOWEST_ANSWER = 2.0  # a call gets this long, even if the timeout runs out meanwhile
_PARTING_WAIT = 0.5  # what a rank that gives up still spends on the store
_CHUNK = 4 << 20  # a value above 8 MiB breaks a TCPStore's connection for good

_thread = threading.local()  # one that waits for a task has an event, `cancelled`


class WaitTimeout(DistributedError, TimeoutError):
    """A rank waited for others for longer than ``timeout``."""


async def on_own_thread(wait: Callable[[], _T]) -> _T:
    """Not `asyncio.to_thread`, whose few threads could all be waiting for one that is queued."""
    import asyncio  # slow to import, and loaded already if this runs

    cancelled = threading.Event()

    def run() -> _T | None:
        _thread.cancelled = cancelled
        with suppress(CancelledError):
            return wait()
        return None

    pool = ThreadPoolExecutor(1)
    try:  # shielded, since even a cancelled wait has to tell the others that it has left
        return cast(_T, await asyncio.shield(asyncio.wrap_future(pool.submit(run))))
    finally:
        cancelled.set()
        pool.shutdown(wait=False)


class Store(Protocol):
    """The part of ``torch.distributed.Store`` that messages need."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


class RankLocation(NamedTuple):
    """Where a rank runs. ``node`` is empty if its launcher does not say."""

    local_rank: int
    node: str
    host: str


class StoreState:
    """This process's use of one store.

    A store that is ``reused`` may hold what an earlier attempt of the job left, and no variable
    tells attempts apart on all nodes. So a sender's keys begin with a random token. A receiver
    draws a ticket from a counter, and believes a token only if its sender saw that ticket: the
    sender then lived after the receiver had started.

    Args:
        connect: Gives the store, or None while it is not up.
    """

    store: Store

    def __init__(
        self, name: str, rank: int, connect: Callable[[], Store | None], *, reused: bool
    ) -> None:
        self.name = name
        self.rank = rank
        self.reused = reused
        self.pid = os.getpid()
        self.sent: Counter[str] = Counter()
        self.locations: dict[int, RankLocation] = {}
        self.tokens: dict[int, str] = {}
        self._connect: Callable[[], Store | None] | None = connect
        self._lock = threading.Lock()
        self._ticket = 0
        self._offering = False
        self._announced: set[int] = set()

    def start_call(self, function: Callable[[], _T]) -> BackgroundCall[_T]:
        """Use the store on a thread that can be left behind, one call at a time."""

        def locked() -> _T:
            with self._lock:
                return function()

        return BackgroundCall(locked)

    def try_to_reach(self, sender: int) -> bool:
        """Try to connect, and to learn the sender's token. The sender offers it by this call."""
        if self._connect is not None:
            store = self._connect()
            if store is None:
                return False
            self.store, self._connect = store, None
        store, key = self.store, f"token/{sender}"
        if not self.reused:
            self.tokens[sender] = ""
        elif sender == self.rank:
            token = self.tokens.setdefault(sender, os.urandom(8).hex())
            store.set(key, f"{store.add('tickets', 0)} {token}".encode())
        elif sender not in self.tokens:
            self._ticket = self._ticket or store.add("tickets", 1)
            seen, token = store.get(key).decode().split() if store.check([key]) else ("0", "")
            # If this rank has followed the sender before, that was in an earlier program.
            if int(seen) >= self._ticket and store.add(f"{token}/claims/{self.rank}", 1) == 1:
                self.tokens[sender] = token
        return sender in self.tokens

    def keep_offering(self) -> None:
        """Go on offering the token in the background, to ranks that the sender has not awaited."""
        if not self._offering and threading.main_thread().is_alive():
            self._offering = True
            # Not a daemon: one that returns from torch during shutdown aborts the process.
            threading.Thread(target=_offer, args=(weakref.ref(self),), daemon=False).start()

    def exchange_locations(
        self, location: RankLocation, ranks: frozenset[int], timeout: float | None
    ) -> bool:
        """Fill ``locations`` for each of ``ranks``. They stay known."""
        first = min(ranks) if self.reused else 0

        def complete() -> bool:
            if not self.try_to_reach(first):
                return False
            key = f"{self.tokens[first]}nodes"
            if first not in self._announced:
                self.store.append(key, "\t".join(map(str, (self.rank, *location))).encode() + b"\n")
                self._announced.add(first)
            for line in self.store.get(key).decode().splitlines():
                rank, local_rank, node, host = line.split("\t")
                self.locations[int(rank)] = RankLocation(int(local_rank), node, host)
            return ranks <= self.locations.keys()

        if first in self._announced and ranks <= self.locations.keys():
            return True
        return _Waiter(self, timeout).until(complete)


def _offer(reference: weakref.ref[StoreState]) -> None:
    with suppress(DistributedError):
        while threading.main_thread().is_alive() and (state := reference()):
            _Waiter(state, 0).ask(partial(state.try_to_reach, state.rank))
            del state  # or a destroyed group's store would live on
            time.sleep(0.2)


class _Waiter:
    """Makes the store calls of one wait, which share its timeout."""

    def __init__(self, state: StoreState, timeout: float | None) -> None:
        self._state = state
        self._timeout = math.inf if timeout is None else timeout
        self._start = time.monotonic()

    def ask(self, question: Callable[[], _T]) -> _T:
        """The result of a call to the store."""
        deadline = max(self._start + self._timeout, time.monotonic() + _SLOWEST_ANSWER)
        call = self._state.start_call(question)
        while not call.wait(_LONGEST_PAUSE):
            _pause(0)
            if time.monotonic() >= deadline:
                raise WaitTimeout(
                    f"The wait timed out after {self._timeout:g} s, because {self._state.name} is "
                    "silent. Check that the process that hosts it is not stopped or out of reach."
                )
        try:
            return call.result()
        except DistributedError:
            raise
        except (RuntimeError, OSError) as error:
            raise secondary_error(
                "another rank",
                f"{self._state.name.capitalize()} does not answer ({error}). The process that "
                "hosts it, usually rank 0, has probably died: look for the cause in its output.",
            ) from error

    def until(self, ready: Callable[[], bool]) -> bool:
        """Poll the store. False if the time runs out."""
        while not self.ask(ready):
            waited = time.monotonic() - self._start
            if waited >= self._timeout:
                return False
            _pause(min(max(waited / 10, 1e-4), _LONGEST_PAUSE))
        return True


def _pause(seconds: float) -> None:
    time.sleep(seconds)
    if hasattr(_thread, "cancelled") and _thread.cancelled.is_set():
        raise CancelledError


class StoreMessage:
    """The next message from ``sender`` to ``receivers``. Each of them makes one, in the same order.

    Each then leaves exactly once, whether it succeeded or gave up, and the last to leave deletes
    the message. So the store does not grow, and a rank that is late still finds its message.
    """

    def __init__(self, state: StoreState, sender: int, receivers: frozenset[int]) -> None:
        prefix = f"{sender}/{zlib.crc32(repr(sorted(receivers)).encode()):x}"
        state.sent[prefix] += 1
        self._state = state
        self._sender = sender
        self._name = f"{prefix}/{state.sent[prefix]}"
        self._receivers = len(receivers)
        self._left = False

    @property
    def _key(self) -> str:
        return self._state.tokens[self._sender] + self._name

    def send(self, data: bytes, timeout: float | None) -> None:
        """Post the data, and wait up to ``timeout`` seconds for the receivers to take it.

        The sender waits because it may host the store, which would go when its script ends.
        """
        state, waiter = self._state, _Waiter(self._state, timeout)
        starts = range(0, len(data), _CHUNK)

        def taken() -> bool:
            state.try_to_reach(self._sender)
            return state.store.add(f"{self._key}/left", 0) >= self._receivers

        try:
            waiter.ask(partial(state.try_to_reach, self._sender))
            post, key = state.store.set, self._key
            for index, start in enumerate(starts):
                waiter.ask(partial(post, f"{key}/{index}", data[start : start + _CHUNK]))
            waiter.ask(partial(post, key, str(len(starts)).encode()))
            with suppress(WaitTimeout):
                if not waiter.until(taken) and state.reused:
                    state.keep_offering()
                waiter.ask(self._leave)
        finally:
            self._leave_without_hanging()

    def receive(self, timeout: float | None) -> bytes | None:
        """The data, or ``None`` if it was not posted in time."""
        state, waiter = self._state, _Waiter(self._state, timeout)

        def posted() -> bool:
            return state.try_to_reach(self._sender) and state.store.check([self._key])

        try:
            data = None
            if waiter.until(posted):
                get, key, chunks = state.store.get, self._key, []
                for index in range(int(waiter.ask(partial(get, key)))):
                    chunks.append(waiter.ask(partial(get, f"{key}/{index}")))
                data = b"".join(chunks)
            with suppress(WaitTimeout):
                waiter.ask(self._leave)
            return data
        finally:
            self._leave_without_hanging()

    def _leave(self) -> None:
        if self._left:
            return
        self._left = True
        if self._sender not in self._state.tokens:
            return  # this rank never found the sender
        store, key = self._state.store, self._key
        # The store's host may exit as soon as it sees this rank leave, before it has replied.
        with suppress(RuntimeError, OSError):
            if store.add(f"{key}/left", 1) > self._receivers:
                store.delete_key(key)
                store.delete_key(f"{key}/left")
                index = 0
                # A FileStore's delete_key reports success even for a key that is not there.
                while store.check([f"{key}/{index}"]):
                    store.delete_key(f"{key}/{index}")
                    index += 1

    def _leave_without_hanging(self) -> None:
        """After Ctrl-C or an error, when the store may be the cause."""
        if not self._left:
            self._state.start_call(self._leave).wait(_PARTING_WAIT)
