"""The public differentiable collectives: their arguments are checked here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ReduceOp

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import (
    Group,
    Scope,
    Timeout,
    eager,
    fail_together,
    flatten,
    op_name,
    weight_for,
)

from . import _adjoints
from ._graph import Site

T = TypeVar("T")
Grad = Literal["sum", "local"]


@eager
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _run(function: Callable[..., Any], check: bool, *args: Any) -> Any:
    """Checked calls stay out of a compiled graph as a whole, together with their node."""
    return _uncompiled(function, *args) if check else function(*args)


def _require(name: str, scope: Scope, option: str, given: Any, allowed: Sequence[str]) -> str:
    try:
        choice = given if isinstance(given, str) or option != "op" else op_name(given)
    except ArgumentError:
        choice = None
    if not isinstance(choice, str) or choice not in allowed:
        fix = f"Use one of {', '.join(allowed)}"
        fix += ", or dist_collectives for a result without gradients." if option == "op" else "."
        fail_together(name, ArgumentError(f"{name} has no {option}={given!r}. {fix}"), scope)
    return choice


def all_gather(
    x: T,
    *,
    dim: int = 0,
    stack: bool = False,
    sizes: Sequence[int] | None = None,
    grad: Grad = "sum",
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
) -> T:
    """Concatenate each tensor over the ranks along `dim`, whose lengths may differ or be 0.

    Backward gives each rank the sum of all ranks' gradients for its own part. `grad="local"` keeps
    only this rank's and communicates nothing. `stack=True` joins along a new dim, and a 0-d tensor
    gives shape `(world_size,)`. With `check=False`, `sizes` gives the lengths if they differ.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)  # on 2 ranks
        >>> all_gather(x).sum().backward()
        >>> x.grad.tolist() == [2.0] * (rank + 1)  # both ranks' losses used each element
        True
    """
    site = Site(Scope(group, timeout, check))
    _require("all_gather", site.scope, "grad", grad, ("sum", "local"))
    result: T = _run(_adjoints.all_gather, check, x, site, dim, stack, sizes, grad)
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
) -> T:
    """Sum or average each tensor over the ranks, and give each rank its part along `dim`.

    The parts have lengths `sizes`, or those of torch.tensor_split. Backward is `all_gather`.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)  # on 2 ranks
        >>> (reduce_scatter(x).sum() * (rank + 1)).backward()
        >>> x.grad
        tensor([1., 1., 2.])
    """
    site = Site(Scope(group, timeout, check))
    name = _require("reduce_scatter", site.scope, "op", op, ("sum", "mean"))
    result: T = _run(_adjoints.reduce_scatter, check, x, name, site, dim, sizes)
    return result


def all_reduce(
    x: T,
    op: "Literal['sum', 'mean', 'min', 'max'] | ReduceOp | ReduceOp.RedOpType" = "sum",
    *,
    weight: float | Tensor | None = None,
    grad: Grad = "sum",
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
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
    site = Site(Scope(group, timeout, check))
    name = _require("all_reduce", site.scope, "op", op, ("sum", "mean", "min", "max"))
    _require("all_reduce", site.scope, "grad", grad, ("sum", "local"))
    if weight is None:
        result: T = _run(_adjoints.all_reduce, check, x, name, site, grad)
    else:
        result = _run(_weighted, check, x, name, weight, site, grad)
    return result


def _weighted(x: Any, op: str, weight: Any, site: Site, grad: Grad) -> Any:
    leaves = flatten(x)
    try:
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise ArgumentError("x holds more than tensors. Use dist_collectives for the others.")
        by_place: dict[str, list[Tensor]] = {} if leaves else {"cpu": []}
        for leaf in leaves:
            by_place.setdefault(leaf.device.type, []).append(leaf)
        weights = {place: weight_for(weight, op, group) for place, group in by_place.items()}
    except ArgumentError as error:
        fail_together("all_reduce", error, site.scope)
    return _adjoints.weighted_mean(x, weights, site, grad)


def all_to_all(
    chunks: Sequence[T], *, group: Group = None, timeout: Timeout = None, check: bool = True
) -> list[T]:
    """Send `chunks[r]` to rank r, and return one chunk from each rank. Shapes may differ.

    Backward sends each gradient back the way its chunk came.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)  # on 2 ranks
        >>> (sum(all_to_all(x.unbind())) * (rank + 1)).backward()
        >>> x.grad
        tensor([1., 2.])
    """
    result: list[T] = _run(_adjoints.all_to_all, check, chunks, Site(Scope(group, timeout, check)))
    return result


@eager
def broadcast(
    x: T | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
) -> T:
    """The `x` of one rank, by default the group's first, which gets the sum of all gradients.

    Other ranks pass None, or a value of the same form whose gradient is zero. They must pass one
    that requires gradients to take part in `torch.autograd.grad` or a second derivative.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)  # on 2 ranks
        >>> broadcast(x).backward()
        >>> x.grad.item() == [2.0, 0.0][rank]
        True
    """
    result: T = _adjoints.broadcast(x, src, group_src, Site(Scope(group, timeout, check)))
    return result


@eager
def ring_shift(
    x: T, shift: int = 1, *, group: Group = None, timeout: Timeout = None, check: bool = True
) -> T:
    """The `x` of rank `rank - shift`, round a ring. Backward shifts the other way.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)  # on 2 ranks
        >>> (ring_shift(x).sum() * rank).backward()
        >>> x.grad.tolist() == [[1.0], [0.0, 0.0]][rank]
        True
    """
    result: T = _adjoints.ring_shift(x, shift, Site(Scope(group, timeout, check)))
    return result


def attach(loss: Tensor, *tensors: Tensor | Sequence[Any] | Mapping[Any, Any] | None) -> Tensor:
    """`loss` unchanged, but its backward also reaches `tensors`, with a gradient of zero.

    A rank that does not use a collective's result must still join its backward: attach it.

    Examples:
        >>> x = torch.ones(1, requires_grad=True)  # on 2 ranks
        >>> gathered = all_gather(x)
        >>> loss = gathered.sum() if rank == 0 else torch.zeros(())
        >>> attach(loss, gathered).backward()
        >>> x.grad
        tensor([1.])
    """
    if not isinstance(loss, Tensor):
        raise ArgumentError(
            f"loss is a {type(loss).__name__}. Pass a tensor, such as torch.zeros(())."
        )
    result = loss.clone()
    for leaf in flatten(tensors):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            # The sum of no elements is zero even if the tensor holds inf or NaN.
            nothing = leaf.unsqueeze(0)[:0].sum().real
            if nothing.device != loss.device:
                nothing = _ZeroOn.apply(nothing, loss.device)  # type: ignore[no-untyped-call]
            result = result + (nothing.to(loss.dtype) if loss.is_floating_point() else nothing)
    return result


class _ZeroOn(Function):
    """A zero on another device. Copying it there, or its gradient back, would wait for a GPU."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, device: torch.device) -> Tensor:
        ctx.dtype, ctx.device = zero.dtype, zero.device
        return torch.zeros((), dtype=torch.float32, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.zeros((), dtype=ctx.dtype, device=ctx.device), None
