"""Keep communication out of torch.compile and torch.func."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ._internals import transforms_active, without_transforms

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` a graph break. Disabling it up front would import all of Dynamo."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            result: T = torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-untyped-call]
            return result
        return function(*args, **kwargs)

    return wrapper


def untransformed(function: Callable[P, T]) -> Callable[P, T]:
    """`eager`, and also hidden from torch.func, whose tensors have no memory to send."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            result: T = torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-untyped-call]
            return result
        if transforms_active():
            with without_transforms():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper
