"""Per-thread marks that change what a stretch of code sees of the world."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from types import coroutine
from typing import Any, TypeVar, cast

from ._arguments import whole

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

# torch.compile guards on a plain threading.local read by getattr. It cannot trace a ContextVar,
# and a subclass with class-level defaults goes stale without any error.
_state = threading.local()
_state.standalone, _state.ranks = False, None  # every collective reads them, and a miss is slow


def is_standalone() -> bool:
    """Whether this thread is inside `standalone`.

    Examples:
        >>> with standalone():
        ...     inside = is_standalone()
        >>> inside, is_standalone()
        (True, False)
    """
    return getattr(_state, "standalone", False)


def active_ranks() -> frozenset[int] | None:
    """The global ranks that run the current code, or ``None`` if `only_ranks` sets no limit.

    Examples:
        >>> with only_ranks([0, 1]):
        ...     inside = active_ranks()
        >>> inside, active_ranks()
        (frozenset({0, 1}), None)
    """
    return getattr(_state, "ranks", None)


def standalone(enabled: bool = True) -> Scope:
    """Make this thread rank 0 of a world of one, in a ``with`` block or a decorated function.

    Our queries, decorators and collectives follow it, and so involve no other rank. torch's own
    functions and ``dist_launch.init`` do not.

    Args:
        enabled: ``False`` suspends an enclosing ``standalone()``.

    Examples:
        >>> get_rank(), get_world_size()
        rank 0: (0, 2)
        rank 1: (1, 2)
        >>> with standalone():
        ...     print((get_rank(), get_world_size()))
        (0, 1)
    """
    if not isinstance(enabled, bool):
        raise TypeError(
            f"standalone() takes True or False, not {enabled!r}. "
            "As a decorator, write @standalone() with the parentheses."
        )
    return Scope(enabled)


def only_ranks(ranks: Iterable[int]) -> Scope:
    """Mark a ``with`` block or a decorated function as run by only these global ranks.

    It skips nothing: it lets a collective that needs another rank raise instead of hanging.
    Nested marks intersect, and `active_ranks` reads the result.

    Args:
        ranks: The global ranks that run the code.

    Examples:
        >>> with only_ranks([0, 1]), only_ranks([rank]):
        ...     print(active_ranks())
        rank 0: frozenset({0})
        rank 1: frozenset({1})
    """
    ranks = whole("ranks", ranks)
    fix = "Pass a collection of global ranks, such as [0]."
    try:
        given = list(ranks)
        marked = frozenset(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{ranks!r} is not a collection of integers. {fix}") from None
    if bool in map(type, given):
        raise TypeError(f"{given!r} holds a bool where a rank belongs. {fix}")
    if marked and min(marked) < 0:
        raise ValueError(f"Ranks start at 0, but {min(marked)} was given. {fix}")
    return Scope(marked)


class Scope:
    """A context manager and decorator. It holds no state, so it can be shared and re-entered."""

    def __init__(self, mark: bool | frozenset[int]) -> None:
        self._mark = mark

    def __enter__(self) -> None:
        _set_open_scopes((*_open_scopes(), self))

    def __exit__(self, *exc_info: object) -> None:
        # Generators and tasks leave their blocks in any order, so restoring a saved value could
        # bring back a mark whose block has already ended.
        scopes = _open_scopes()
        for index in reversed(range(len(scopes))):
            if scopes[index] is self:
                _set_open_scopes(scopes[:index] + scopes[index + 1 :])
                return

    def __call__(self, fn: _F) -> _F:
        """Apply the mark whenever ``fn`` is running, but not while it is suspended."""
        import inspect  # slow to import, and only decorators need it

        def function(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from _Suspendable(self).drive(fn(*args, **kwargs)))

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            return await _Suspendable(self).wait(fn(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            body, items = _Suspendable(self), fn(*args, **kwargs)
            # Hidden from the event loop, which at its end would close both generators at once.
            hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(None, lambda _: None)
            step = items.asend(None)
            sys.set_asyncgen_hooks(*hooks)
            while True:
                try:
                    item = await body.wait(step)
                except StopAsyncIteration:
                    return
                try:
                    step = items.asend((yield item))
                except GeneratorExit:
                    await body.wait(items.aclose())
                    raise
                except BaseException as error:
                    step = items.athrow(error)

        wrapper: Callable[..., Any] = function
        for target in (fn, type(fn).__call__):
            if inspect.isgeneratorfunction(target):
                wrapper = generator
            elif inspect.iscoroutinefunction(target):
                wrapper = awaitable
            elif inspect.isasyncgenfunction(target):
                wrapper = async_generator
        return cast(_F, functools.wraps(fn)(wrapper))


class _Suspendable:
    """Takes a generator's or coroutine's open scopes off the thread each time it is suspended."""

    def __init__(self, scope: Scope) -> None:
        self._scopes: tuple[Scope, ...] = (scope,)

    def drive(self, steps: Generator[Any, Any, _T]) -> Generator[Any, Any, _T]:
        resume: Callable[[Any], Any] = steps.send
        value = None
        while True:
            callers = _open_scopes()
            _set_open_scopes(callers + self._scopes)
            try:
                item = resume(value)
            except StopIteration as stop:
                return cast(_T, stop.value)
            finally:
                self._scopes = _open_scopes()[len(callers) :]
                _set_open_scopes(callers)
            try:
                resume, value = steps.send, (yield item)
            except BaseException as error:  # GeneratorExit too: clean-up code keeps the mark
                resume, value = steps.throw, error

    @coroutine
    def wait(self, awaitable: Awaitable[_T]) -> Generator[Any, Any, _T]:
        return (yield from self.drive(awaitable.__await__()))


def _open_scopes() -> tuple[Scope, ...]:
    return getattr(_state, "scopes", ())


def _set_open_scopes(scopes: tuple[Scope, ...]) -> None:
    alone = False
    ranks: frozenset[int] | None = None
    for scope in scopes:
        if isinstance(scope._mark, bool):
            alone = scope._mark
        elif not alone:  # a mark made inside standalone() is about that world of one
            ranks = scope._mark if ranks is None else ranks & scope._mark
    _state.scopes = scopes
    _state.standalone = alone
    _state.ranks = None if alone else ranks
    _set_multithreading()


def keep_backward_on_this_thread(reason: str, wanted: bool) -> None:
    """Turn autograd's multithreading off on this thread, until no reason for that is left.

    `standalone` and `only_ranks` are such reasons, since a device's own thread would not see them.

    Args:
        reason: A name for the caller's need, such as that of its package.
        wanted: Whether that need holds now.

    Examples:
        >>> keep_backward_on_this_thread("my_package", True)
        >>> keep_backward_on_this_thread("my_package", False)
    """
    reasons: frozenset[str] = getattr(_state, "reasons", frozenset())
    _state.reasons = reasons | {reason} if wanted else reasons - {reason}
    _set_multithreading()


def _set_multithreading() -> None:
    compiler = sys.modules.get("torch.compiler")
    # The function is missing during torch's import. Compiled code cannot change the setting.
    if compiler is None or not hasattr(compiler, "is_compiling") or compiler.is_compiling():
        return
    autograd = sys.modules["torch"].autograd
    if is_standalone() or active_ranks() is not None or getattr(_state, "reasons", None):
        if autograd.is_multithreading_enabled():
            autograd.set_multithreading_enabled(False)
            _state.turned_off = True
    elif vars(_state).pop("turned_off", False):
        autograd.set_multithreading_enabled(True)
