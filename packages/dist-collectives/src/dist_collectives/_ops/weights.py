"""A mean's weights, and how its terms are kept from overflowing.

Before the sum, each term is scaled down by a power of two, which changes none of its digits.
A weight travels with the leaves that it weighs, so no device is waited for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, GroupError
from .._internals import transforms_active
from .._protocol.call import Call
from .._values.devices import has_float64, is_capturing
from .._values.leaves import FREED
from .._values.memory import is_allocated
from .._values.raw import CPU


class Share(NamedTuple):
    """This rank multiplies its terms by `factor`, and the total is divided by `divisor`."""

    factor: float | Tensor = 1.0
    divisor: float | Tensor = 1.0


_UNSCALED = Share()


def headroom(size: int) -> float:
    """A power of two that is at most 1 / size."""
    return 0.5 ** (size - 1).bit_length()


def equal_share(call: Call, op: str) -> Share:
    if op != "mean":
        return _UNSCALED
    factor = headroom(call.size)
    return Share(factor, factor * (call.size - len(call.idle)))


def weight_scale(total: Tensor) -> Tensor:
    """The power of two that brings a sum of weights to between a half and one."""
    return (-1 - total.detach().clamp_min(torch.finfo(total.dtype).tiny).log2().floor()).exp2()


def weighted_share(own: Tensor, total: Tensor) -> Share:
    scale = weight_scale(total)
    return Share(own * scale, total * scale)


def as_weight(weight: Any, op: str, device: torch.device = CPU) -> Tensor:
    """A mean's `weight` as a 0-d tensor: float64, or float32 on a device that has none.

    A plain number is placed on `device`.

    Args:
        weight: This rank's weight in a mean.
        op: Anything but "mean" is refused.
        device: Where a plain number is placed.

    Examples:
        >>> as_weight(1 + rank, "mean")
        rank 0: tensor(1., dtype=torch.float64)
        rank 1: tensor(2., dtype=torch.float64)
    """
    return _placed(weight, op, weight.device if isinstance(weight, Tensor) else device)


def weight_for(weight: Any, op: str, leaves: Sequence[Tensor]) -> Tensor:
    """`as_weight` on the device of `leaves`, with its gradient.

    Args:
        weight: This rank's weight in a mean.
        op: Anything but "mean" is refused.
        leaves: The tensors that the weight applies to.

    Examples:
        >>> weight_for(1 + rank, "mean", [torch.ones(3)])
        rank 0: tensor(1., dtype=torch.float64)
        rank 1: tensor(2., dtype=torch.float64)
    """
    return _placed(weight, op, leaves[0].device if leaves else CPU)


def _placed(weight: Any, op: str, device: torch.device) -> Tensor:
    require_valid_weight(weight, op)
    dtype = torch.float64 if device.type == "cpu" or has_float64(device) else torch.float32
    if not isinstance(weight, Tensor):
        if weight > torch.finfo(dtype).max:
            raise ArgumentError(f"weight={weight} is too large. Scale it down on every rank.")
        return torch.full((), float(weight), dtype=dtype, device=device)
    if not weight.is_cpu or device.type == "cpu":
        return weight.reshape(()).to(device).to(dtype)
    if not torch.compiler.is_compiling() and is_capturing(device.type):
        raise GroupError(
            "weight is a tensor on the CPU, so a replay of this graph would not read it again. "
            "Pass a number, or a tensor on the device."
        )
    # A kernel takes a 0-d CPU tensor by value, where a copy would wait for the device.
    return torch.zeros((), dtype=dtype, device=device) + weight.reshape(()).to(dtype)


def require_valid_weight(weight: Any, op: str) -> None:
    if op != "mean":
        raise ArgumentError(f'weight= has no meaning for op="{op}". Pass op="mean", or no weight.')
    if isinstance(weight, Tensor):
        # Reading the value would wait for the device, break the compiled graph, or fail in vmap.
        unread = not weight.is_cpu or torch.compiler.is_compiling() or transforms_active()
        valid = weight.layout is torch.strided and weight.numel() == 1 and not weight.is_complex()
        if valid and not unread and not is_allocated(weight):
            raise ArgumentError(f"weight {FREED}")
        valid = valid and (unread or 0 <= weight.item() < float("inf"))
    else:
        valid = isinstance(weight, (int, float)) or getattr(weight, "shape", None) == ()
        valid = valid and 0 <= weight < float("inf")
    if not valid:
        raise ArgumentError(
            f"weight={weight!r} cannot weigh a mean. "
            "Pass one finite number, 0 or more, such as this rank's number of samples."
        )
