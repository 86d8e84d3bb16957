"""Collectives that combine the ranks' values element by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from .._internals import untransformed
from .._ops.arithmetic import Op
from .._ops.collectives import AllReduce, Reduce, ReduceScatter
from .._ops.compile import result
from .._ops.in_place import reduce_in_place
from .._ops.running import Pending
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.turn import Turn
from .types import K, Keywords, Number, T, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SameKind = Literal["sum", "prod", "min", "max"]


class _AllReduce(Keywords, total=False):
    weight: float | Tensor | None


class _Reduce(Keywords, total=False):
    group_dst: int | None


class _ReduceScatter(Keywords, total=False):
    dim: int
    sizes: Sequence[int] | None


@overload
def all_reduce(x: Tensor, op: Op = "sum", **options: Unpack[_AllReduce]) -> Tensor: ...
@overload
def all_reduce(x: complex, op: Literal["any", "all"], **options: Unpack[_AllReduce]) -> bool: ...
@overload
def all_reduce(x: Number, op: _SameKind = "sum", **options: Unpack[_AllReduce]) -> Number: ...
@overload
def all_reduce(x: float, op: Op, **options: Unpack[_AllReduce]) -> float: ...
@overload
def all_reduce(x: Tensors, op: Op = "sum", **options: Unpack[_AllReduce]) -> Tensors: ...
@overload
def all_reduce(
    x: dict[K, Number], op: _SameKind = "sum", **options: Unpack[_AllReduce]
) -> dict[K, Number]: ...
@overload
def all_reduce(x: dict[K, float], op: Op, **options: Unpack[_AllReduce]) -> dict[K, float]: ...
@overload
def all_reduce(
    x: Tensor, op: Op = "sum", *, async_op: Literal[True], **options: Unpack[_AllReduce]
) -> Pending[Tensor]: ...
@overload
def all_reduce(
    x: object, op: Op = "sum", *, async_op: Literal[True], **options: Unpack[_AllReduce]
) -> Pending[Any]: ...
@overload
def all_reduce(
    x: object, op: Op = "sum", *, async_op: bool = False, **options: Unpack[_AllReduce]
) -> Any: ...
def all_reduce(
    x: Any,
    op: Op = "sum",
    *,
    weight: float | Tensor | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
    async_op: bool = False,
) -> Any:
    """Combine each leaf over the ranks, and give every rank the result.

    Args:
        x: The same shapes on every rank. Numbers of different kinds combine in the wider type. A
            rank with nothing may pass None, and then does not count.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        weight: This rank's weight in a mean, such as its number of samples. A rank of weight 0
            does not count, even if its value is NaN.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.
        async_op: Do not wait for the transfer. Return a `Pending`, whose `wait()` gives the result.

    Returns:
        The nesting, shapes and dtypes of `x`. But a mean of integers is float64, a sum or product
        of bools is int64, and any and all give bools.

    Examples:
        >>> all_reduce({"loss": torch.tensor(1.0 + rank), "step": 7}, "mean")
        rank 0: {'loss': tensor(1.5000), 'step': 7.0}
        rank 1: {'loss': tensor(1.5000), 'step': 7.0}
        >>> all_reduce([1.0, 5.0][rank], "mean", weight=[3, 1][rank])
        rank 0: 2.0
        rank 1: 2.0
        >>> all_reduce([0, 2.5][rank]), all_reduce([None, 2.5][rank], "mean")
        rank 0: (2.5, 2.5)
        rank 1: (2.5, 2.5)
    """
    return result(AllReduce(op=op, weight=weight), x, Scope(group, timeout, check, tag), async_op)


@untransformed
def all_reduce_(
    x: T,
    op: Op = "sum",
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`all_reduce` in place, for tensors and arrays, a bucket at a time. Returns `x`.

    Leaves that overlap in memory, but are not the same view of it, are copied first.

    Args:
        x: Tensors or arrays, or a nesting of them, with the same shapes on every rank.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> gradients = [torch.full((2,), 1.0 + rank), None]
        >>> all_reduce_(gradients, "mean")
        rank 0: [tensor([1.5000, 1.5000]), None]
        rank 1: [tensor([1.5000, 1.5000]), None]
    """
    Turn("all_reduce_", Scope(group, timeout, check, tag)).run(reduce_in_place, x, op)
    return x


@overload
def reduce(
    x: Tensor, op: Op = "sum", dst: int | None = None, **options: Unpack[_Reduce]
) -> Tensor | None: ...
@overload
def reduce(
    x: Number, op: _SameKind = "sum", dst: int | None = None, **options: Unpack[_Reduce]
) -> Number | None: ...
@overload
def reduce(
    x: float, op: Op, dst: int | None = None, **options: Unpack[_Reduce]
) -> float | None: ...
@overload
def reduce(
    x: Tensors, op: Op = "sum", dst: int | None = None, **options: Unpack[_Reduce]
) -> Tensors | None: ...
@overload
def reduce(
    x: object, op: Op = "sum", dst: int | None = None, **options: Unpack[_Reduce]
) -> Any: ...
def reduce(
    x: Any,
    op: Op = "sum",
    dst: int | None = None,
    *,
    group_dst: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> Any:
    """`all_reduce` to one rank. The others get None.

    Args:
        x: The same shapes on every rank, or None.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        dst: The global rank that gets the result; by default the group's first.
        group_dst: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> reduce(1 + rank, "max")
        rank 0: 2
        rank 1: None
    """
    return result(Reduce(op, dst, group_dst), x, Scope(group, timeout, check, tag))


@overload
def reduce_scatter(x: Tensor, op: Op = "sum", **options: Unpack[_ReduceScatter]) -> Tensor: ...
@overload
def reduce_scatter(x: T, op: Op = "sum", **options: Unpack[_ReduceScatter]) -> T: ...
@overload
def reduce_scatter(
    x: T, op: Op = "sum", *, async_op: Literal[True], **options: Unpack[_ReduceScatter]
) -> Pending[T]: ...
@overload
def reduce_scatter(
    x: object, op: Op = "sum", *, async_op: bool, **options: Unpack[_ReduceScatter]
) -> Any: ...
def reduce_scatter(
    x: Any,
    op: Op = "sum",
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
    async_op: bool = False,
) -> Any:
    """Reduce each leaf as `all_reduce` does, and give each rank its part.

    Args:
        x: The same shapes on every rank, or None.
        op: sum, mean, min, max, prod, any, all or a ReduceOp.
        dim: The dim to cut along.
        sizes: The length of each rank's part; by default those of torch.tensor_split.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.
        async_op: Do not wait for the transfer. Return a `Pending`, whose `wait()` gives the result.

    Examples:
        >>> reduce_scatter(torch.tensor([1, 2, 3]))
        rank 0: tensor([2, 4])
        rank 1: tensor([6])
    """
    scope = Scope(group, timeout, check, tag)
    return result(ReduceScatter(op=op, dim=dim, sizes=sizes), x, scope, async_op)
