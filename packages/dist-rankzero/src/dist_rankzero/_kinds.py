"""Wrappers that stay the kind of function they wrap: plain, async, generator or async generator.

Frameworks such as pytest and asyncio choose how to call a function by inspecting its kind.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Literal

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
