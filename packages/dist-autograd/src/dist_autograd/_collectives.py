"""The public differentiable collectives: their arguments are checked here."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Group, Scope, Timeout, eager, op_name
from dist_collectives.operations import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Operation,
    Reduce,
    ReduceScatter,
    RingShift,
    Scatter,
    together,
)

from . import _composites
from ._graph import apply

T = TypeVar("T")
Grad = Literal["sum", "local"]
Tag = str | int | None

_REDUCTIONS = ("sum", "mean", "min", "max")
_uncompiled = eager(together)


def _call(name: str, scope: Scope, body: Callable[..., Any], *args: Any) -> Any:
    """`body(scope, *args)`. A checked call stays out of a compiled graph as a whole."""
    if not scope.check and torch.compiler.is_compiling():
        return body(scope, *args)
    return _uncompiled(name, scope, body, scope, *args)


def _linear(scope: Scope, operation: Operation, x: Any) -> Any:
    return apply(operation, x, scope).result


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
    """Concatenate each tensor over the ranks along `dim`, whose lengths may differ or be 0.

    Backward gives each rank the sum of all ranks' gradients for its own part. `grad="local"` keeps
    only this rank's and communicates nothing. `stack=True` joins along a new dim, and a 0-d tensor
    gives shape `(world_size,)`. `pad=VALUE` lets the other dims differ, and fills their ends. With
    `check=False`, `sizes` gives the lengths if they differ.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)  # on 2 ranks
        >>> all_gather(x).sum().backward()
        >>> x.grad.tolist() == [2.0] * (rank + 1)  # both ranks' losses used each element
        True
    """
    scope, operation = Scope(group, timeout, check, tag), AllGather(dim, stack, pad, sizes)
    result: T = _call("all_gather", scope, _all_gather, operation, x, grad)
    return result


def _all_gather(scope: Scope, operation: AllGather, x: Any, grad: Any) -> Any:
    if _choice("all_gather", "grad", grad, ("sum", "local")) == "local":
        return _composites.local_gather(operation, x, scope)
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
    """`all_gather` to one rank, by default the group's first. Backward scatters its gradient.

    The other ranks get tensors of length 0 along `dim`. They must join backward, by `attach`.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)  # on 2 ranks
        >>> rows = gather(x)
        >>> attach(3 * rows.sum() if rank == 0 else torch.zeros(()), rows).backward()
        >>> (len(rows), x.grad.tolist()) == [(3, [3.0]), (0, [3.0, 3.0])][rank]
        True
    """
    scope = Scope(group, timeout, check, tag)
    result: T = _call("gather", scope, _linear, Gather(dst, group_dst, dim), x)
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
    """Sum or average each tensor over the ranks, and give each rank its part along `dim`.

    The parts have lengths `sizes`, or those of torch.tensor_split. Backward is `all_gather`.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)  # on 2 ranks
        >>> (reduce_scatter(x).sum() * (rank + 1)).backward()
        >>> x.grad
        tensor([1., 1., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    result: T = _call("reduce_scatter", scope, _reduce_scatter, x, op, dim, sizes)
    return result


def _reduce_scatter(scope: Scope, x: Any, op: Any, dim: int, sizes: Sequence[int] | None) -> Any:
    op = _choice("reduce_scatter", "op", op, ("sum", "mean"))
    return apply(ReduceScatter(op, dim, sizes), x, scope).result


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

    `weight` is this rank's weight in a mean, such as its number of samples. `grad="local"` keeps
    only this rank's gradient and communicates nothing in backward.

    Examples:
        >>> x = torch.tensor([1.0, 5.0][rank], requires_grad=True)  # on 2 ranks
        >>> mean = all_reduce(x, "mean", weight=[3, 1][rank])
        >>> mean.backward()
        >>> mean.item(), x.grad.item() == [1.5, 0.5][rank]
        (2.0, True)
    """
    scope = Scope(group, timeout, check, tag)
    result: T = _call("all_reduce", scope, _all_reduce, x, op, weight, grad)
    return result


def _all_reduce(scope: Scope, x: Any, op: Any, weight: Any, grad: Any) -> Any:
    op = _choice("all_reduce", "op", op, _REDUCTIONS)
    grad = _choice("all_reduce", "grad", grad, ("sum", "local"))
    if weight is None:
        return _composites.reduction(AllReduce(op), x, scope, grad)
    return _composites.weighted_mean(x, op, weight, scope, grad)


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
    """`all_reduce` to one rank, by default the group's first. Backward broadcasts its gradient.

    The other ranks get tensors of shape `(0, *shape)`. They must join backward, by `attach`.

    Examples:
        >>> x = torch.tensor(1.0 + rank, requires_grad=True)  # on 2 ranks
        >>> total = reduce(x)
        >>> attach(total**2 if rank == 0 else torch.zeros(()), total).backward()
        >>> x.grad
        tensor(6.)
    """
    result: T = _call("reduce", Scope(group, timeout, check, tag), _reduce, x, op, dst, group_dst)
    return result


def _reduce(scope: Scope, x: Any, op: Any, dst: int | None, group_dst: int | None) -> Any:
    operation = Reduce(_choice("reduce", "op", op, _REDUCTIONS), dst, group_dst)
    return _composites.reduction(operation, x, scope, "sum")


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

    Examples:
        >>> x = torch.ones(2, requires_grad=True)  # on 2 ranks
        >>> (sum(all_to_all(x.unbind())) * (rank + 1)).backward()
        >>> x.grad
        tensor([1., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    result: list[T] = _call("all_to_all", scope, _linear, AllToAll(), chunks)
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
    """The `x` of one rank, by default the group's first, which gets the sum of all gradients.

    Other ranks pass None, or a value of the same form whose gradient is zero. They must pass one
    that has the source's derivatives to take part in anything but `backward()`, such as
    `torch.autograd.grad`, a second derivative, forward mode or torch.func.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)  # on 2 ranks
        >>> broadcast(x).backward()
        >>> x.grad.item() == [2.0, 0.0][rank]
        True
    """
    scope = Scope(group, timeout, check, tag)
    result: T = _call("broadcast", scope, _linear, Broadcast(src, group_src), x)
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
    """Give rank r `chunks[r]` of one rank, by default the group's first, which gets the gradients.

    The other ranks pass None or chunks of the same form, by the rules of `broadcast`.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)  # on 2 ranks
        >>> (scatter(x.split([1, 2]) if rank == 0 else None).sum() * (rank + 1)).backward()
        >>> x.grad is None if rank else x.grad.tolist() == [1.0, 2.0, 2.0]
        True
    """
    scope = Scope(group, timeout, check, tag)
    result: T = _call("scatter", scope, _linear, Scatter(src, group_src), chunks)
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

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)  # on 2 ranks
        >>> (ring_shift(x).sum() * rank).backward()
        >>> x.grad.tolist() == [[1.0], [0.0, 0.0]][rank]
        True
    """
    result: T = _call("ring_shift", Scope(group, timeout, check, tag), _linear, RingShift(shift), x)
    return result
