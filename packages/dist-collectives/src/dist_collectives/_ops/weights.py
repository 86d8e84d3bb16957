"""The `weight` of a mean. It travels with the leaves that it weighs, so no device is waited for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, GroupError
from .._internals import transforms_active
from .._values.devices import has_float64, is_capturing
from .._values.raw import CPU


def as_weight(weight: Any, op: str, device: torch.device = CPU) -> Tensor:
    """A mean's `weight` as a 0-d tensor: float64, or float32 on a device that has none.

    A plain number is placed on `device`.
    """
    device = weight.device if isinstance(weight, Tensor) else device
    return _placed(weight, op, device, device.type == "cpu" or has_float64(device))


def weight_for(weight: Any, op: str, leaves: Sequence[Tensor]) -> Tensor:
    """A mean's `weight` as a 0-d tensor on the device of `leaves`, with its gradient.

    On an accelerator it is float32, unless the mean of one of `leaves` is float64.
    """
    device = leaves[0].device if leaves else CPU
    wide = device.type == "cpu" or (any(map(_has_wide_mean, leaves)) and has_float64(device))
    return _placed(weight, op, device, wide)


def _has_wide_mean(leaf: Tensor) -> bool:
    exact = not (leaf.is_floating_point() or leaf.is_complex())
    return exact or leaf.dtype in (torch.float64, torch.complex128)


def _placed(weight: Any, op: str, device: torch.device, wide: bool) -> Tensor:
    _require_valid(weight, op)
    dtype = torch.float64 if wide else torch.float32
    if not isinstance(weight, Tensor):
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


def _require_valid(weight: Any, op: str) -> None:
    if op != "mean":
        raise ArgumentError(f'weight= has no meaning for op="{op}". Pass op="mean", or no weight.')
    if isinstance(weight, Tensor):
        # Reading the value would wait for the device, break the compiled graph, or fail in vmap.
        unread = not weight.is_cpu or torch.compiler.is_compiling() or transforms_active()
        valid = weight.layout is torch.strided and weight.numel() == 1 and not weight.is_complex()
        valid = valid and (unread or 0 <= weight.item() < float("inf"))
    else:
        valid = isinstance(weight, (int, float)) or getattr(weight, "shape", None) == ()
        valid = valid and 0 <= weight < float("inf")
    if not valid:
        raise ArgumentError(
            f"weight={weight!r} cannot weigh a mean. "
            "Pass one finite number, 0 or more, such as this rank's number of samples."
        )
