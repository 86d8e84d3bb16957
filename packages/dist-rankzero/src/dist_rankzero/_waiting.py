"""Waits that obey a timeout and Ctrl-C, whatever the store does.

A store's own calls obey neither while its host is stopped, so each runs on a thread that can be
left behind. A wait is a generator of pauses, so that plain and async callers can each sleep in
their own way.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from dist_world import DistributedError

from ._errors import following

_T = TypeVar("_T")
Wait = Generator[float, None, _T]

_LONGEST_PAUSE = 0.1
_USUAL_ANSWER = 0.005
_SLOWEST_ANSWER = 2.0  # a call gets this long, even if the timeout runs out meanwhile


class WaitTimeout(DistributedError, TimeoutError):
    """A rank waited for others for longer than ``timeout``."""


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


def in_background(call: Callable[[], object], seconds: float) -> None:
    """Start the call, and give it this long to end."""
    thread = threading.Thread(target=call, name="dist_rankzero", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        call()
    else:
        thread.join(seconds)


class Waiter:
    """Makes the calls of one wait, one at a time under the store's ``lock``."""

    def __init__(self, store_name: str, lock: threading.Lock, timeout: float | None) -> None:
        self._store_name = store_name
        self._lock = lock
        self._timeout = math.inf if timeout is None else timeout
        self._start = time.monotonic()

    def ask(self, call: Callable[[], _T]) -> Wait[_T]:
        """The result of a call to the store."""
        results: list[_T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                with self._lock:
                    results.append(call())
            except Exception as error:
                errors.append(error)

        asked = time.monotonic()
        in_background(run, _USUAL_ANSWER)
        while not results and not errors:
            now = time.monotonic()
            if now >= max(self._start + self._timeout, asked + _SLOWEST_ANSWER):
                raise WaitTimeout(
                    f"The wait timed out after {self._timeout:g} s, because {self._store_name} is "
                    "silent. Check that the process that hosts it is not stopped or out of reach."
                )
            yield _pause(now - asked)
        if results:
            return results[0]
        error = errors[0]
        if isinstance(error, DistributedError) or not isinstance(error, (RuntimeError, OSError)):
            raise error
        raise following(
            "another rank",
            f"{self._store_name.capitalize()} does not answer ({error}). The process that hosts "
            "it, usually rank 0, has probably died: look for the cause in its output.",
        ) from error

    def until(self, ready: Callable[[], bool]) -> Wait[bool]:
        """Poll the store. False if the time runs out."""
        while not (yield from self.ask(ready)):
            waited = time.monotonic() - self._start
            if waited >= self._timeout:
                return False
            yield _pause(waited)
        return True


def _pause(waited: float) -> float:
    return min(max(waited / 10, 1e-4), _LONGEST_PAUSE)
