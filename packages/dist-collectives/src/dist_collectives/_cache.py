"""A cache for what is derived from a value's form, which may have any number of leaves."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_CHARACTERS = 1 << 20


def size_bounded_cache(function: F) -> F:
    """An `lru_cache` that is emptied when the text of its keys passes a limit."""
    total = 0

    @functools.lru_cache(maxsize=128)
    @functools.wraps(function)
    def cached(*args: Any) -> Any:
        nonlocal total
        size = len(repr(args))
        total += size
        if total > _MOST_CHARACTERS:
            cached.cache_clear()
            total = size
        return function(*args)

    return cast(F, cached)
