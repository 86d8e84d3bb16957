"""Waits that obey a timeout, Ctrl-C and a task's cancellation, whatever the store does."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, cast

from dist_world import DistributedError
from dist_world.lowlevel import BackgroundCall

from ._outcome import following

_T = TypeVar("_T")

_LONGEST_PAUSE = 0.1
_SLOWEST_ANSWER = 2.0  # a call gets this long, even if the timeout runs out meanwhile

_thread = threading.local()  # one that waits for a task has an event, `cancelled`


class WaitTimeout(DistributedError, TimeoutError):
    """A rank waited for others for longer than ``timeout``."""


async def in_thread(wait: Callable[[], _T]) -> _T:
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


class Waiter:
    """Makes the calls of one wait, one at a time under the store's ``lock``."""

    def __init__(self, store_name: str, lock: threading.Lock, timeout: float | None) -> None:
        self._store_name = store_name
        self._lock = lock
        self._timeout = math.inf if timeout is None else timeout
        self._start = time.monotonic()

    def ask(self, question: Callable[[], _T]) -> _T:
        """The result of a call to the store."""

        def locked() -> _T:
            with self._lock:
                return question()

        deadline = max(self._start + self._timeout, time.monotonic() + _SLOWEST_ANSWER)
        call = BackgroundCall(locked)
        while not call.wait(_LONGEST_PAUSE):
            _pause(0)
            if time.monotonic() >= deadline:
                raise WaitTimeout(
                    f"The wait timed out after {self._timeout:g} s, because {self._store_name} is "
                    "silent. Check that the process that hosts it is not stopped or out of reach."
                )
        try:
            return call.result()
        except DistributedError:
            raise
        except (RuntimeError, OSError) as error:
            raise following(
                "another rank",
                f"{self._store_name.capitalize()} does not answer ({error}). The process that "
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
