"""Make a rank join the backward of results that its loss does not use."""

from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives import ArgumentError
from dist_collectives.operations import flatten

from .._nestings import without_dtensors
from .derivatives import may_have_derivative


def attach(loss: Tensor, *tensors: Tensor | Sequence[Any] | Mapping[Any, Any] | None) -> Tensor:
    """`loss` unchanged, but its backward also reaches `tensors`, with a gradient of zero.

    A rank that does not use a collective's result must still join its backward: attach it.

    Args:
        loss: This rank's loss.
        *tensors: Results of collectives, or nestings of them.

    Examples:
        >>> x = torch.ones(1, requires_grad=True)
        >>> gathered = all_gather(x)
        >>> loss = gathered.sum() if rank == 0 else torch.zeros(())
        >>> attach(loss, gathered).backward()
        >>> x.grad
        rank 0: tensor([1.])
        rank 1: tensor([1.])
    """
    if not isinstance(loss, Tensor):
        raise ArgumentError(
            f"loss is a {type(loss).__name__}. Pass a tensor, such as torch.zeros(())."
        )
    result: Tensor = without_dtensors("loss", loss).clone()
    for leaf in flatten(without_dtensors("tensors", tensors)):
        if isinstance(leaf, (Iterator, Set, ValuesView, torch.nn.Module)):
            raise ArgumentError(
                f"attach would ignore a {type(leaf).__name__}. Pass a list or a dict of tensors."
            )
        if may_have_derivative(leaf):
            # The sum of no elements is zero even if the tensor holds inf or NaN.
            nothing = leaf.unsqueeze(0)[:0].sum().real
            if nothing.device != loss.device:
                zero = _ZeroOn if torch.compiler.is_compiling() else _ZeroWithTangent
                nothing = zero.apply(nothing, loss.device)  # type: ignore[no-untyped-call]
            result = result + (nothing.to(loss.dtype) if loss.is_floating_point() else nothing)
    return result


class _ZeroOn(Function):
    """A zero on another device. Copying it there, or its gradient back, would wait for a GPU."""

    generate_vmap_rule = True

    @staticmethod
    def forward(zero: Tensor, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.dtype, ctx.device, ctx.target = inputs[0].dtype, inputs[0].device, output.device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.zeros((), dtype=ctx.dtype, device=ctx.device), None


class _ZeroWithTangent(_ZeroOn):
    """Dynamo refuses a Function that has this rule."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=ctx.target)
