"""Building blocks for libraries that add to the collectives, as dist-autograd does.

The collectives here are those of `dist_collectives`, except that they accept tensors that are
recording gradients (and drop them), and report or accept what an adjoint has to know.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from . import _arguments, _routing, _traced
from ._arguments import Split
from ._call import Call, Scope
from ._concatenation import Concatenation
from ._eager import eager
from ._group import Group, Pinned, Timeout, pin
from ._leaves import Refused
from ._ops import Op, op_name
from ._reduction import reduce_leaves, reduce_scatter_leaves
from ._tree import flatten, leaf_paths, unflatten
from ._value import Value
from ._weights import as_weight, weight_for

__all__ = [
    "Group",
    "Op",
    "Pinned",
    "Scope",
    "Split",
    "Timeout",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "as_weight",
    "broadcast",
    "eager",
    "fail_together",
    "flatten",
    "leaf_paths",
    "op_name",
    "pin",
    "reduce_scatter",
    "ring_shift",
    "unflatten",
    "weight_for",
]


@eager
def fail_together(name: str, error: Exception, scope: Scope) -> NoReturn:
    """Raise `error` in place of the checked call `name`, and make the other ranks raise too.

    If every rank has the same error it is raised as it is; otherwise all get a MismatchError.
    """
    with Call(name, *scope):
        raise error


def all_gather(
    x: Any,
    scope: Scope,
    *,
    dim: int = 0,
    stack: bool = False,
    sizes: Sequence[int] | None = None,
    splits: Sequence[Split] | None = None,
) -> tuple[Any, Sequence[Split]]:
    """The gathered value and each leaf's Split. Given `splits` replace `dim` and `sizes`."""
    if _traced.applies(x, scope):
        return _traced.Tracer(scope).all_gather(x, dim, stack, sizes, splits)
    return _all_gather(x, scope, dim, stack, sizes, splits)


@eager
def _all_gather(
    x: Any,
    scope: Scope,
    dim: int,
    stack: bool,
    sizes: Sequence[int] | None,
    splits: Sequence[Split] | None,
) -> tuple[Any, Sequence[Split]]:
    with Call("all_gather", *scope) as call:
        gather = Concatenation(call, x, dim, stack, sizes=sizes, splits=splits)
        return gather.result(), gather.splits


def all_reduce(x: Any, op: Op, scope: Scope, *, weight: Any = None) -> Any:
    """The reduced value."""
    if _traced.applies(x, scope):
        return _traced.Tracer(scope).all_reduce(x, op, weight)
    return _all_reduce(x, op, weight, scope)


@eager
def _all_reduce(x: Any, op: Op, weight: Any, scope: Scope) -> Any:
    with Call("all_reduce", *scope) as call:
        name, value = _arguments.reduction(call, op), Value(x)
        if weight is not None:
            call.options += ", weight=..."
        return value.rebuild(reduce_leaves(call, value, name, weight))


def reduce_scatter(
    x: Any,
    op: Op,
    scope: Scope,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    splits: Sequence[Split] | None = None,
) -> tuple[Any, Sequence[Split]]:
    """This rank's part and each leaf's Split. Given `splits` replace `dim` and `sizes`."""
    if _traced.applies(x, scope):
        return _traced.Tracer(scope).reduce_scatter(x, op, dim, sizes, splits)
    return _reduce_scatter(x, op, scope, dim, sizes, splits)


@eager
def _reduce_scatter(
    x: Any,
    op: Op,
    scope: Scope,
    dim: int,
    sizes: Sequence[int] | None,
    splits: Sequence[Split] | None,
) -> tuple[Any, Sequence[Split]]:
    with Call("reduce_scatter", *scope) as call:
        name, dim = _arguments.reduction(call, op), _arguments.integer("dim", dim)
        call.options += f", dim={dim}"
        if sizes is not None:
            sizes = _arguments.lengths(sizes, call.size)
            call.options += f", sizes={sizes}"
        value = Value(x)
        if splits is None:
            splits = []
            try:
                for shape in value.shapes:
                    splits.append(_arguments.scatter_split(shape, dim, sizes, call.size))
            except Refused as reason:
                raise value.error(len(splits), str(reason)) from None
        return value.rebuild(reduce_scatter_leaves(call, value, name, splits)), splits


def all_to_all(chunks: Any, scope: Scope, *, like: Sequence[Any] | None = None) -> list[Any]:
    """One chunk from each rank. With `check=False`, `like` gives the shapes that will arrive."""
    if _traced.applies(chunks, scope):
        return _traced.Tracer(scope).all_to_all(chunks, like)
    return _all_to_all(chunks, scope, like)


@eager
def _all_to_all(chunks: Any, scope: Scope, like: Sequence[Any] | None) -> list[Any]:
    with Call("all_to_all", *scope) as call:
        return _routing.all_to_all(call, chunks, like)


@eager
def broadcast(
    x: Any, scope: Scope, src: int | None = None, group_src: int | None = None
) -> tuple[Any, list[int], bool]:
    """The source's value, which of its leaves record gradients there, and if we are the source."""
    with Call("broadcast", *scope) as call:
        return _routing.broadcast(call, x, src, group_src)


@eager
def ring_shift(x: Any, shift: int, scope: Scope) -> Any:
    """The value of rank `rank - shift`."""
    with Call("ring_shift", *scope) as call:
        return _routing.ring_shift(call, x, shift)
