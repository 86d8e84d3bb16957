"""Messages from one rank to several, through the default group's key-value store.

Every wait is a poll, because the store's own waits obey the group's timeout and ignore Ctrl-C.
A wait is a generator of pauses, so that plain and async callers can each sleep in their own way.
"""

from __future__ import annotations

import sys
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from dist_world import DistributedError

_T = TypeVar("_T")
Wait = Generator[float, None, _T]

_CHUNK = 4 << 20  # a value above 8 MiB breaks a TCPStore's connection for good
_LONGEST_PAUSE = 0.1


def finish(wait: Wait[_T]) -> _T:
    try:
        while True:
            time.sleep(next(wait))
    except StopIteration as stop:
        result: _T = stop.value
        return result
    finally:
        wait.close()


async def finish_async(wait: Wait[_T]) -> _T:
    import asyncio  # slow to import, and loaded already if this runs

    try:
        while True:
            await asyncio.sleep(next(wait))
    except StopIteration as stop:
        result: _T = stop.value
        return result
    finally:
        wait.close()


def _until(ready: Callable[[], bool], timeout: float | None) -> Wait[bool]:
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return False
        yield min(max(waited / 10, 1e-4), _LONGEST_PAUSE)
    return True


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DistributedError(
            f"The process group's store does not answer ({error}). The process that hosts it, "
            "usually rank 0, has probably died: look for the cause in its output."
        ) from error


class StoreState:
    """This process's use of one default group's store."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.sent: Counter[str] = Counter()
        self.nodes: dict[int, tuple[str, int]] = {}

    def exchange_nodes(
        self, rank: int, node: str, local_rank: int, ranks: frozenset[int], timeout: float | None
    ) -> Wait[bool]:
        """Fill ``nodes`` with the node and local rank of each of ``ranks``. They stay known."""

        def complete() -> bool:
            if not ranks <= self.nodes.keys():
                for line in self.store.get("nodes").decode().splitlines():
                    other, its_local_rank, its_node = line.split(" ", 2)
                    self.nodes[int(other)] = its_node, int(its_local_rank)
            return ranks <= self.nodes.keys()

        with _connected():
            if rank not in self.nodes:
                self.store.append("nodes", f"{rank} {local_rank} {node}\n")
            return (yield from _until(complete, timeout))


_states: weakref.WeakKeyDictionary[object, StoreState] = weakref.WeakKeyDictionary()


def store_state() -> StoreState:
    """The live default group's state. A new group counts its messages from 0 again."""
    # A forked worker shares its rank's connection to the store, and would garble it.
    if sys.modules["torch.utils.data"].get_worker_info() is not None:
        raise DistributedError(
            "A DataLoader worker cannot wait for other ranks. Do this before the loader starts, "
            "or use dist_world.standalone() if each worker is meant to act alone."
        )
    dist = sys.modules["torch.distributed"]
    group = dist.group.WORLD
    if group not in _states:
        # Private, but torch 2.6 has no public way to a group's store.
        store = dist.distributed_c10d._get_default_store()
        _states[group] = StoreState(dist.PrefixStore("dist_rankzero", store))
    return _states[group]


class Message:
    """The next message from ``sender`` to ``receivers``. Each of them makes one, in the same order.

    Each then leaves exactly once, whether it succeeded or gave up, and the last to leave deletes
    the message. So the store does not grow, and a rank that is late still finds its message.
    """

    def __init__(self, sender: int, receivers: frozenset[int]) -> None:
        state = store_state()
        prefix = f"{sender}/{zlib.crc32(repr(sorted(receivers)).encode()):x}"
        state.sent[prefix] += 1
        self._store = state.store
        self._key = f"{prefix}/{state.sent[prefix]}"
        self._receivers = len(receivers)

    def send(self, data: bytes, timeout: float | None) -> Wait[None]:
        """Post the data, and wait up to ``timeout`` seconds for the receivers to take it.

        The sender waits because it may host the store, which would go when its script ends.
        """
        store, key = self._store, self._key
        starts = range(0, len(data), _CHUNK)
        try:
            with _connected():
                for index, start in enumerate(starts):
                    store.set(f"{key}/{index}", data[start : start + _CHUNK])
                store.set(key, str(len(starts)))
                yield from _until(lambda: store.add(f"{key}/left", 0) >= self._receivers, timeout)
        finally:
            self._leave()

    def receive(self, timeout: float | None) -> Wait[bytes | None]:
        """The data, or ``None`` if it was not posted in time."""
        store, key = self._store, self._key
        try:
            with _connected():
                if not (yield from _until(lambda: store.check([key]), timeout)):
                    return None
                return b"".join(store.get(f"{key}/{index}") for index in range(int(store.get(key))))
        finally:
            self._leave()

    def _leave(self) -> None:
        store, key = self._store, self._key
        # The store's host may exit as soon as it sees this rank leave, before it has replied.
        with suppress(RuntimeError):
            if store.add(f"{key}/left", 1) > self._receivers:
                store.delete_key(key)
                store.delete_key(f"{key}/left")
                index = 0
                # A FileStore's delete_key reports success even for a key that is not there.
                while store.check([f"{key}/{index}"]):
                    store.delete_key(f"{key}/{index}")
                    index += 1
