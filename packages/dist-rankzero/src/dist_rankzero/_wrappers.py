"""What a decorator keeps of a function: its name, its type, and whether it is async or a generator.

Frameworks such as pytest and asyncio choose how to call a function by inspecting its kind.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

Function = Callable[..., Any]
Kind = Literal["function", "coroutine", "generator", "async generator"]


def kind_of(fn: Function) -> Kind:
    import inspect  # slow to import, and only decorators need it

    for target in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(target):
            return "coroutine"
        if inspect.isgeneratorfunction(target):
            return "generator"
        if inspect.isasyncgenfunction(target):
            return "async generator"
    return "function"


def decorate(fn: object, wrap: Callable[[Function], Function]) -> Any:
    """``wrap(fn)``, with the name and signature of ``fn``, also above ``@classmethod``."""
    if isinstance(fn, (classmethod, staticmethod)):
        return type(fn)(decorate(fn.__func__, wrap))
    if not callable(fn):
        raise TypeError(
            f"{fn!r} cannot be called, so it cannot be decorated. "
            "Put the decorator directly above the def, and pass its options by keyword."
        )
    return functools.wraps(fn)(wrap(fn))


def asend(items: AsyncGenerator[Any, Any], value: object) -> Awaitable[Any]:
    """``items.asend(value)``, without the event loop learning of ``items``.

    At its end the loop would close ``items`` and its wrapper at once, and one would fail.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return items.asend(value)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def wrapper_of_kind(kind: Kind, select: Callable[[], Function | None], default: object) -> Function:
    """A function of this kind that calls what ``select()`` gives, or else returns ``default``."""

    def function(*args: Any, **kwargs: Any) -> Any:
        fn = select()
        return default if fn is None else fn(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        fn = select()
        return default if fn is None else await fn(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        fn = select()
        return default if fn is None else (yield from fn(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        fn = select()
        if fn is None:
            return
        items = fn(*args, **kwargs)
        step = asend(items, None)
        while True:  # async generators have no "yield from"
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                step = asend(items, (yield item))
            except GeneratorExit:
                await items.aclose()
                raise
            except BaseException as error:
                step = items.athrow(error)

    wrappers: dict[Kind, Function] = {
        "function": function,
        "coroutine": coroutine,
        "generator": generator,
        "async generator": async_generator,
    }
    return wrappers[kind]


if TYPE_CHECKING:  # what the decorators do to a function's type
    _P = ParamSpec("_P")
    _T = TypeVar("_T")
    _Y = TypeVar("_Y")
    _S = TypeVar("_S")
    _D = TypeVar("_D")
    _D_co = TypeVar("_D_co", covariant=True)

    class Decorator(Protocol[_D_co]):
        """Keeps a function's parameters, and adds the value of a skipped call to its result."""

        @overload
        def __call__(
            self, fn: Callable[_P, Coroutine[Any, Any, _T]], /
        ) -> Callable[_P, Coroutine[Any, Any, _T | _D_co]]: ...
        @overload
        def __call__(
            self, fn: Callable[_P, Generator[_Y, _S, _T]], /
        ) -> Callable[_P, Generator[_Y, _S, _T | _D_co]]: ...
        @overload
        def __call__(
            self, fn: Callable[_P, AsyncGenerator[_Y, _S]], /
        ) -> Callable[_P, AsyncGenerator[_Y, _S]]: ...
        @overload
        def __call__(self, fn: Callable[_P, _T], /) -> Callable[_P, _T | _D_co]: ...

    class OptionalDefault(Protocol):
        """A `Decorator` that is used bare, or called with ``default=`` first."""

        @overload
        def __call__(
            self, fn: Callable[_P, Coroutine[Any, Any, _T]], /
        ) -> Callable[_P, Coroutine[Any, Any, _T | None]]: ...
        @overload
        def __call__(
            self, fn: Callable[_P, Generator[_Y, _S, _T]], /
        ) -> Callable[_P, Generator[_Y, _S, _T | None]]: ...
        @overload
        def __call__(
            self, fn: Callable[_P, AsyncGenerator[_Y, _S]], /
        ) -> Callable[_P, AsyncGenerator[_Y, _S]]: ...
        @overload
        def __call__(self, fn: Callable[_P, _T], /) -> Callable[_P, _T | None]: ...
        @overload
        def __call__(self, fn: Callable[_P, _T], /, *, default: _D) -> Callable[_P, _T | _D]: ...
        @overload
        def __call__(self, /) -> Decorator[None]: ...
        @overload
        def __call__(self, /, *, default: _D) -> Decorator[_D]: ...
