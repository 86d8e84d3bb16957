"""`rank_zero_first` and `rank_zero_broadcast`: the other ranks wait for rank 0."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import dist_world

from ._outcome import decode, secondary_error
from ._sections import Section
from ._wrappers import Function, Kind, asend, decorate, kind_of, wrapper_of_kind

_F = TypeVar("_F", bound=Callable[..., Any])

_on_rank_zero = dist_world.only_ranks([0])


def rank_zero_first(
    local: bool = False, timeout: float | timedelta | None = None
) -> AbstractContextManager[None]:
    """Run a ``with`` block on rank 0, and on the other ranks once rank 0 has left it.

    If rank 0 raises, the others raise the same exception and skip the block. Every rank must
    reach the block. It needs no process group under torchrun, ``dist-launch`` or Lightning, or on
    one host. A group's timeout does not apply.

    Args:
        local: Let the first rank of each node go first, for disks that nodes do not share.
        timeout: How long a rank waits before it raises a `DistributedError` that is also a
            `TimeoutError`. None is no limit.

    Examples:
        >>> import pathlib, tempfile
        >>> cache = pathlib.Path(tempfile.gettempdir(), "vocabulary.txt")
        >>> with rank_zero_first():
        ...     was_there = cache.exists()
        ...     cache.touch()
        >>> was_there
        rank 0: False
        rank 1: True
    """
    if not isinstance(local, bool):
        raise TypeError(
            f"local={local!r} is not True or False. "
            "Write `with rank_zero_first():`, and pass timeout= by keyword."
        )
    return _first(local, dist_world.timeout_seconds(timeout), _call_site())


@contextmanager
def _first(local: bool, timeout: float | None, site: str) -> Iterator[None]:
    what = "rank_zero_first(local=True)" if local else "rank_zero_first()"
    section = Section(what, site, local, timeout)
    if not section.leads:
        outcome = section.follow()
        if outcome is not None:
            decode(outcome)  # raises what the leader raised
        with section.block():
            yield
        return
    try:
        with section.block():
            yield
    except GeneratorExit:  # the block is in a generator that was closed, which is no failure
        section.succeed(section.encode(None))
        raise
    except BaseException as error:
        section.fail(error)
        raise
    section.succeed(section.encode(None))


def rank_zero_broadcast(fn: _F) -> _F:
    """Run the function on rank 0 only, and give every rank its result or its exception.

    Every rank must make the call, but only rank 0's arguments are used. Results are pickled. The
    process group's timeout does not apply.

    Args:
        fn: A function, method, async function or generator. A generator's items are passed on one
            by one.

    Examples:
        >>> @rank_zero_broadcast
        ... def name_run(number):
        ...     return f"run-{number}"
        >>> name_run(100 + rank)
        rank 0: 'run-100'
        rank 1: 'run-100'
    """
    wrapper: _F = decorate(fn, _broadcasting)
    return wrapper


def _broadcasting(fn: Function) -> Function:
    what = f"rank_zero_broadcast of {getattr(fn, '__qualname__', type(fn).__name__)}"
    kind, marked = kind_of(fn), _on_rank_zero(fn)

    def function(*args: Any, **kwargs: Any) -> Any:
        return _share(what, lambda: marked(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _share_async(what, lambda: marked(*args, **kwargs))

    def steps(*args: Any, **kwargs: Any) -> _Steps:
        return _Steps(what, marked(*args, **kwargs))

    wrappers: dict[Kind, Function] = {"function": function, "coroutine": coroutine}
    return wrappers.get(kind) or wrapper_of_kind(kind, lambda: steps, None)


def _share(what: str, run: Callable[[], Any]) -> Any:
    """Call ``run`` on rank 0, and give every rank its outcome."""
    section = Section(what, _call_site())
    if not section.leads:
        return _received(what, section.follow())
    try:
        value = run()
    except BaseException as error:
        section.fail(error)
        raise
    section.succeed(section.encode(value))
    return value


async def _share_async(what: str, run: Callable[[], Any]) -> Any:
    section = Section(what, _call_site())
    if not section.leads:
        return _received(what, await section.without_blocking(section.follow))
    try:
        value = await run()
    except BaseException as error:
        await section.without_blocking(section.fail, error)
        raise
    await section.without_blocking(section.succeed, section.encode(value))
    return value


def _received(what: str, outcome: bytes | None) -> Any:
    if outcome is None:
        raise secondary_error(
            "disagreement",
            f"Rank 0 left the enclosing rank_zero_first block without reaching {what} at "
            f"{_call_site()}. Make the call on every rank, or move it out of the block.",
        )
    return decode(outcome)


class _Steps:
    """Stands in for a generator, plain or async, and shares each step that rank 0 takes."""

    def __init__(self, what: str, items: Any) -> None:
        self._what = what
        self._items = items

    def __iter__(self) -> _Steps:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        return _share(self._what, lambda: self._items.send(value))

    def throw(self, *error: Any) -> Any:
        return _share(self._what, lambda: self._items.throw(*error))

    def asend(self, value: object) -> Any:
        return _share_async(self._what, lambda: asend(self._items, value))

    def athrow(self, error: BaseException) -> Any:
        return _share_async(self._what, lambda: self._items.athrow(error))

    def __getattr__(self, name: str) -> Any:
        # Closing is not shared, since the garbage collector does it at no agreed time.
        return getattr(self._items, name)


def _call_site() -> str:
    """The calling line, named by its module because paths may differ between nodes."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
