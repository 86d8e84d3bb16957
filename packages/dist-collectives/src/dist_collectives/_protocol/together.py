"""Make a function of several calls fail as one call does."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._internals import stops_recomputation
from .call import Call, counts
from .group import Scope

P = ParamSpec("P")
T = TypeVar("T")


def together(
    name: str, scope: Scope, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call a function that computes and makes collective calls, and fail as one call does.

    If it raises before its first handshake, all ranks raise. If it raises later, the group ends,
    unless that is an `ArgumentError`, which must then come on every rank.

    Args:
        name: The name that messages use.
        scope: The group, timeout, check and tag of the call.
        function: It computes, and makes collective calls.
        *args: Its arguments.
        **kwargs: Its keywords.

    Examples:
        >>> from dist_collectives.lowlevel import Scope
        >>> together("twice", Scope(), lambda: 2 * run(AllReduce(), rank, Scope()).result)
        rank 0: 2
        rank 1: 2
    """
    turns, failures = counts.turns, counts.failures
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if counts.failures == failures and not stops_recomputation(error):
            Call(name, scope).fail(error, midway=counts.turns != turns)
        raise
