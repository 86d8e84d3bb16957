"""Helpers for libraries that add to the collectives: nestings, groups, weights and errors.

The collectives here are those of `dist_collectives`, except that they accept tensors that are
recording gradients (and drop them), and report or accept what an adjoint has to know. New code
should use `dist_collectives.operations`, on which they are written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ._internals import eager, untransformed
from ._ops import arguments
from ._ops.arithmetic import Op, as_weight, op_name, weight_for
from ._ops.base import Axis, Operation
from ._ops.collectives import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, RingShift
from ._ops.compile import dispatch
from ._protocol.group import Group, Pinned, Scope, Timeout, pin
from ._protocol.turn import Turn
from ._values.nesting import flatten, leaf_paths, recording, unflatten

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

    Args:
        name: The name that messages use.
        error: What this rank has raised.
        scope: The group, timeout, check and tag of the call.

    Examples:
        >>> try:
        ...     fail_together("load", KeyError(rank), Scope())
        ... except Exception as error:
        ...     print([call.error for call in error.calls.values()])
        rank 0: ['KeyError: 0', 'KeyError: 1']
        rank 1: ['KeyError: 0', 'KeyError: 1']
    """

    def fail(turn: Turn) -> NoReturn:
        raise error

    Turn(name, scope).run(fail)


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
    """The gathered value and each leaf's Split. Given `splits` replace `dim` and `sizes`.

    Args:
        x: A tensor or a nesting.
        scope: The group, timeout, check and tag of the call.
        dim: The dim to join or cut along.
        stack: Join along a new dim instead.
        sizes: Each rank's length along `dim`.
        splits: Each leaf's dim and lengths, in place of `dim` and `sizes`.

    Examples:
        >>> all_gather(torch.arange(rank + 1), Scope())
        rank 0: (tensor([0, 0, 1]), [Split(dim=0, sizes=[1, 2])])
        rank 1: (tensor([0, 0, 1]), [Split(dim=0, sizes=[1, 2])])
    """
    axes = None
    if splits:
        is_new = [stack or not getattr(leaf, "ndim", 0) for leaf in flatten(x)]
        axes = [Axis(split.dim, split.sizes, is_new[i]) for i, split in enumerate(splits)]
    return _with_splits(AllGather(dim=dim, stack=stack, sizes=sizes, axes=axes), x, scope)


def all_reduce(x: Any, op: Op, scope: Scope, *, weight: Any = None) -> Any:
    """The reduced value.

    Args:
        x: A tensor or a nesting.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        scope: The group, timeout, check and tag of the call.
        weight: This rank's weight in a mean.

    Examples:
        >>> all_reduce(1 + rank, "sum", Scope())
        rank 0: 3
        rank 1: 3
    """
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
    """This rank's part and each leaf's Split. Given `splits` replace `dim` and `sizes`.

    Args:
        x: A tensor or a nesting.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        scope: The group, timeout, check and tag of the call.
        dim: The dim to join or cut along.
        sizes: Each rank's length along `dim`.
        splits: Each leaf's dim and lengths, in place of `dim` and `sizes`.

    Examples:
        >>> reduce_scatter(torch.tensor([1, 2, 3]), "sum", Scope())[0]
        rank 0: tensor([2, 4])
        rank 1: tensor([6])
    """
    axes = [Axis(split.dim, split.sizes, False) for split in splits or ()]
    return _with_splits(ReduceScatter(op=op, dim=dim, sizes=sizes, axes=axes), x, scope)


def all_to_all(chunks: Any, scope: Scope, *, like: Sequence[Any] | None = None) -> list[Any]:
    """One chunk from each rank. With `check=False`, `like` gives the shapes that will arrive.

    Args:
        chunks: One value for each rank, in rank order.
        scope: The group, timeout, check and tag of the call.
        like: Values with the forms that will arrive.

    Examples:
        >>> all_to_all([10 * rank, 10 * rank + 1], Scope())
        rank 0: [0, 10]
        rank 1: [1, 11]
    """
    received: list[Any] = dispatch(AllToAll(like=like), chunks, scope).result
    return received


@untransformed
def broadcast(
    x: Any, scope: Scope, src: int | None = None, group_src: int | None = None
) -> tuple[Any, list[int], bool]:
    """The source's value, which of its leaves record gradients there, and if we are the source.

    Args:
        x: A tensor or a nesting.
        scope: The group, timeout, check and tag of the call.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.

    Examples:
        >>> broadcast(7 + rank, Scope())
        rank 0: (7, [], True)
        rank 1: (7, [], False)
    """
    turn = Turn(Broadcast.name, scope)
    outcome = turn.run(
        lambda turn: Broadcast(src, group_src, recording(flatten(x)))._start(turn, x)
    )()
    is_source = arguments.root(turn, "src", src, group_src) == turn.rank
    return outcome.result, list(outcome.recording), is_source


def ring_shift(x: Any, shift: int, scope: Scope) -> Any:
    """The value of rank `rank - shift`.

    Args:
        x: A tensor or a nesting.
        shift: How many ranks further each value goes. It may be negative.
        scope: The group, timeout, check and tag of the call.

    Examples:
        >>> ring_shift(10 * rank, 1, Scope())
        rank 0: 10
        rank 1: 0
    """
    return dispatch(RingShift(shift), x, scope).result
