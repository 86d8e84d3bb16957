"""Start and stop this process's one watcher."""

from __future__ import annotations

import atexit
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta

from dist_world import timeout_seconds

from .watcher import Watcher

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
