"""Keep communication out of torch.compile and torch.func."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ._internals import set_compiler_hook, transforms_active, without_transforms

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` a graph break. Disabling it up front would import all of Dynamo.

    Args:
        function: A function that communicates.

    Examples:
        >>> eager(all_reduce)(1 + rank, "sum", Scope())
        rank 0: 3
        rank 1: 3
    """
    return _wrap(function, function)


def untransformed(function: Callable[P, T]) -> Callable[P, T]:
    """`eager`, and also hidden from torch.func, whose tensors have no memory to send."""

    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        with without_transforms():
            return function(*args, **kwargs)

    return _wrap(function, hidden)


def _wrap(function: Callable[P, T], in_transform: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            result: T = torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-untyped-call]
            return result
        # Once Dynamo has given up on this frame, it would still compile those below it.
        hook = set_compiler_hook(None)
        try:
            return (in_transform if transforms_active() else function)(*args, **kwargs)
        finally:
            set_compiler_hook(hook)

    return wrapper
