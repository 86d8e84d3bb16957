"""Helpers for libraries that add to the collectives: nestings, groups, weights and errors.

The collectives here are those of `dist_collectives`, except that they accept tensors that are
recording gradients (and drop them), and report or accept what an adjoint has to know. New code
should use `dist_collectives.operations`, on which they are written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ._eager import eager, untransformed
from ._ops import arguments
from ._ops.base import Axis, Operation
from ._ops.bulk import AllGather, AllReduce, ReduceScatter
from ._ops.dispatch import dispatch
from ._ops.dtypes import Op, op_name
from ._ops.move import AllToAll, RingShift
from ._ops.rooted import Broadcast
from ._ops.weights import as_weight, weight_for
from ._protocol.call import Call
from ._protocol.group import Group, Pinned, Scope, Timeout, pin
from ._values.tree import flatten, leaf_paths, unflatten
from ._values.value import recording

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


class Split(NamedTuple):
    """How one tensor is divided among the ranks: along `dim`, rank r has length `sizes[r]`."""

    dim: int
    sizes: Sequence[int]


@untransformed
def fail_together(name: str, error: Exception, scope: Scope) -> NoReturn:
    """Raise `error` in place of the checked call `name`, and make the other ranks raise too.

    If every rank has the same error it is raised as it is; otherwise all get a MismatchError.
    """

    def fail(call: Call) -> NoReturn:
        raise error

    Call(name, scope).run(fail)


def _with_splits(operation: Operation, x: Any, scope: Scope) -> tuple[Any, Sequence[Split]]:
    with torch.no_grad():
        outcome = dispatch(operation, x, scope)
    return outcome.result, [Split(axis.dim, list(axis.sizes)) for axis in outcome.axes]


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
    axes = None
    if splits:
        is_new = [stack or not getattr(leaf, "ndim", 0) for leaf in flatten(x)]
        axes = [Axis(split.dim, split.sizes, is_new[i]) for i, split in enumerate(splits)]
    return _with_splits(AllGather(dim=dim, stack=stack, sizes=sizes, axes=axes), x, scope)


def all_reduce(x: Any, op: Op, scope: Scope, *, weight: Any = None) -> Any:
    """The reduced value."""
    return dispatch(AllReduce(op=op, weight=weight), x, scope).result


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
    axes = [Axis(split.dim, split.sizes, False) for split in splits or ()]
    return _with_splits(ReduceScatter(op=op, dim=dim, sizes=sizes, axes=axes), x, scope)


def all_to_all(chunks: Any, scope: Scope, *, like: Sequence[Any] | None = None) -> list[Any]:
    """One chunk from each rank. With `check=False`, `like` gives the shapes that will arrive."""
    received: list[Any] = dispatch(AllToAll(like=like), chunks, scope).result
    return received


@untransformed
def broadcast(
    x: Any, scope: Scope, src: int | None = None, group_src: int | None = None
) -> tuple[Any, list[int], bool]:
    """The source's value, which of its leaves record gradients there, and if we are the source."""
    call = Call(Broadcast.name, scope)
    outcome = call.run(
        lambda call: Broadcast(src, group_src, recording(flatten(x)))._start(call, x)
    )()
    is_source = arguments.root(call, "src", src, group_src) == call.rank
    return outcome.result, list(outcome.recording), is_source


def ring_shift(x: Any, shift: int, scope: Scope) -> Any:
    """The value of rank `rank - shift`."""
    return dispatch(RingShift(shift), x, scope).result
