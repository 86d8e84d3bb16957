"""The public collectives, each of which checks its options and runs one operation."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor
from torch.distributed import ReduceOp

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Group,
    Reduce,
    ReduceScatter,
    RingShift,
    Scatter,
    Scope,
    Timeout,
    op_name,
)

from .._graph.node import Tag, apply, call, linear
from .._nestings import without_dtensors
from . import composites

T = TypeVar("T")
Grad = Literal["sum", "local"]

_REDUCTIONS = ("sum", "mean", "min", "max")


def _choice(name: str, option: str, given: Any, allowed: Sequence[str]) -> Any:
    try:
        choice = given if isinstance(given, str) or option != "op" else op_name(given)
    except ArgumentError:
        choice = None
    if not isinstance(choice, str) or choice not in allowed:
        fix = f"Use one of {', '.join(allowed)}"
        fix += ", or dist_collectives for a result without gradients." if option == "op" else "."
        raise ArgumentError(f"{name} has no {option}={given!r}. {fix}")
    return choice


def all_gather(
    x: T,
    *,
    dim: int = 0,
    stack: bool = False,
    pad: complex | None = None,
    sizes: Sequence[int] | None = None,
    grad: Grad = "sum",
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Concatenate each tensor over the ranks. Backward sums all ranks' gradients for each part.

    Args:
        x: Lengths along `dim` may differ and may be 0. A 0-d tensor gives shape `(world_size,)`.
        dim: The dim to join along.
        stack: Join along a new dim instead.
        pad: Lets the other dims differ, and fills their ends.
        sizes: With `check=False`, each rank's length if they differ.
        grad: `"local"` keeps only this rank's gradient, and communicates nothing in backward.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)
        >>> all_gather(x).sum().backward()
        >>> x.grad  # both ranks' losses used each element
        rank 0: tensor([2.])
        rank 1: tensor([2., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    operation = AllGather(dim=dim, stack=stack, pad=pad, sizes=sizes)
    result: T = call("all_gather", scope, _all_gather, operation, x, grad)
    return result


def _all_gather(scope: Scope, operation: AllGather, x: Any, grad: Any) -> Any:
    x = without_dtensors("x", x)
    if _choice("all_gather", "grad", grad, ("sum", "local")) == "local":
        return composites.local_gather(operation, x, scope)
    return apply(operation, x, scope).result


def gather(
    x: T,
    dst: int | None = None,
    *,
    group_dst: int | None = None,
    dim: int = 0,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`all_gather` to one rank. Backward scatters its gradient.

    Args:
        x: Lengths along `dim` may differ and may be 0.
        dst: The global rank that gets the result; by default the group's first.
        group_dst: The same, counted within the group.
        dim: The dim to join along.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Returns:
        On the other ranks, tensors of length 0 along `dim`. Pass them to `attach`.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)
        >>> rows = gather(x)
        >>> attach(3 * rows.sum() if rank == 0 else torch.zeros(()), rows).backward()
        >>> len(rows), x.grad
        rank 0: (3, tensor([3.]))
        rank 1: (0, tensor([3., 3.]))
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("gather", scope, linear, Gather(dst, group_dst, dim), x)
    return result


def reduce_scatter(
    x: T,
    op: "Literal['sum', 'mean'] | ReduceOp | ReduceOp.RedOpType" = "sum",
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Sum or average each tensor over the ranks, and give each rank its part. Backward gathers.

    Args:
        x: The same shapes on every rank.
        op: sum or mean.
        dim: The dim to cut along.
        sizes: The length of each rank's part; by default those of torch.tensor_split.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)
        >>> (reduce_scatter(x).sum() * (rank + 1)).backward()
        >>> x.grad
        rank 0: tensor([1., 1., 2.])
        rank 1: tensor([1., 1., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("reduce_scatter", scope, _reduce_scatter, x, op, dim, sizes)
    return result


def _reduce_scatter(scope: Scope, x: Any, op: Any, dim: int, sizes: Sequence[int] | None) -> Any:
    op = _choice("reduce_scatter", "op", op, ("sum", "mean"))
    return apply(ReduceScatter(op=op, dim=dim, sizes=sizes), without_dtensors("x", x), scope).result


def all_reduce(
    x: T,
    op: "Literal['sum', 'mean', 'min', 'max'] | ReduceOp | ReduceOp.RedOpType" = "sum",
    *,
    weight: float | Tensor | None = None,
    grad: Grad = "sum",
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The sum, mean, min or max of each tensor over the ranks. Ranks that tie share the gradient.

    Args:
        x: The same shapes on every rank.
        op: sum, mean, min or max.
        weight: This rank's weight in a mean, such as its number of samples.
        grad: `"local"` keeps only this rank's gradient, and communicates nothing in backward.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor([1.0, 5.0][rank], requires_grad=True)
        >>> mean = all_reduce(x, "mean", weight=[3, 1][rank])
        >>> mean.backward()
        >>> mean.item(), x.grad.item()
        rank 0: (2.0, 1.5)
        rank 1: (2.0, 0.5)
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("all_reduce", scope, _all_reduce, x, op, weight, grad)
    return result


def _all_reduce(scope: Scope, x: Any, op: Any, weight: Any, grad: Any) -> Any:
    op = _choice("all_reduce", "op", op, _REDUCTIONS)
    grad = _choice("all_reduce", "grad", grad, ("sum", "local"))
    x, weight = without_dtensors("x", x), without_dtensors("weight", weight)
    if weight is None:
        return composites.reduction(AllReduce(op=op), x, scope, grad)
    return composites.weighted_mean(x, op, weight, scope, grad)


def reduce(
    x: T,
    op: "Literal['sum', 'mean', 'min', 'max'] | ReduceOp | ReduceOp.RedOpType" = "sum",
    dst: int | None = None,
    *,
    group_dst: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`all_reduce` to one rank. Backward broadcasts its gradient.

    Args:
        x: The same shapes on every rank.
        op: sum, mean, min or max.
        dst: The global rank that gets the result; by default the group's first.
        group_dst: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Returns:
        On the other ranks, tensors of shape `(0, *shape)`. Pass them to `attach`.

    Examples:
        >>> x = torch.tensor(1.0 + rank, requires_grad=True)
        >>> total = reduce(x)
        >>> attach(total**2 if rank == 0 else torch.zeros(()), total).backward()
        >>> x.grad
        rank 0: tensor(6.)
        rank 1: tensor(6.)
    """
    result: T = call("reduce", Scope(group, timeout, check, tag), _reduce, x, op, dst, group_dst)
    return result


def _reduce(scope: Scope, x: Any, op: Any, dst: int | None, group_dst: int | None) -> Any:
    operation = Reduce(_choice("reduce", "op", op, _REDUCTIONS), dst, group_dst)
    return composites.reduction(operation, without_dtensors("x", x), scope, "sum")


def all_to_all(
    chunks: Sequence[T],
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> list[T]:
    """Send `chunks[r]` to rank r, and return one chunk from each rank. Shapes may differ.

    Backward sends each gradient back the way its chunk came.

    Args:
        chunks: One value for each rank, in rank order.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)
        >>> (sum(all_to_all(x.unbind())) * (rank + 1)).backward()
        >>> x.grad
        rank 0: tensor([1., 2.])
        rank 1: tensor([1., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    result: list[T] = call("all_to_all", scope, linear, AllToAll(), chunks)
    return result


def broadcast(
    x: T | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The `x` of one rank, which gets the sum of all ranks' gradients.

    Args:
        x: On the other ranks None, or a value of the same form, whose gradient is zero. Anything
            but `backward()` needs such a value, with the derivatives that the source's has:
            `torch.autograd.grad`, a second derivative, forward mode and torch.func.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)
        >>> broadcast(x).backward()
        >>> x.grad
        rank 0: tensor(2.)
        rank 1: tensor(0.)
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("broadcast", scope, linear, Broadcast(src, group_src), x)
    return result


def scatter(
    chunks: Sequence[T] | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Give rank r `chunks[r]` of one rank, which gets the gradients.

    Args:
        chunks: On the other ranks None or chunks of the same form, by the rules of `broadcast`.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)
        >>> (scatter(x.split([1, 2]) if rank == 0 else None).sum() * (rank + 1)).backward()
        >>> x.grad
        rank 0: tensor([1., 2., 2.])
        rank 1: None
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("scatter", scope, linear, Scatter(src, group_src), chunks)
    return result


def ring_shift(
    x: T,
    shift: int = 1,
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The `x` of rank `rank - shift`, round a ring. Backward shifts the other way.

    Args:
        x: Its shapes may differ between ranks.
        shift: How many ranks further each value goes. It may be negative.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)
        >>> (ring_shift(x).sum() * rank).backward()
        >>> x.grad
        rank 0: tensor([1.])
        rank 1: tensor([0., 0.])
    """
    result: T = call("ring_shift", Scope(group, timeout, check, tag), linear, RingShift(shift), x)
    return result
