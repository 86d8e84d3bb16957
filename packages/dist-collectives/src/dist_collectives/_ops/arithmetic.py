"""What each reduction means for each dtype and with weights, the same on every transport.

Before the sum of a mean, each term is scaled down by a power of two, which changes none of its
digits. A weight travels with the leaves that it weighs, so no device is waited for.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import ArgumentError, GroupError
from .._internals import transforms_active
from .._protocol.turn import Turn
from .._values.leaves import FREED, INT_RADIX, Refused, dtype_name, plain_argument
from .._values.memory import CPU, has_float64, is_allocated, is_capturing
from .._values.nesting import Value

OpName: TypeAlias = Literal["sum", "mean", "min", "max", "prod", "any", "all"]
Op: TypeAlias = "OpName | ReduceOp | ReduceOp.RedOpType"

# Which of the transports' four ways of combining ranks is behind each op.
_FOLDS = {name: name for name in ("sum", "prod", "min", "max")}
_FOLDS |= {"mean": "sum", "any": "max", "all": "min"}
_TORCH_OPS = (
    (ReduceOp.SUM, "sum"),
    (ReduceOp.AVG, "mean"),
    (ReduceOp.MIN, "min"),
    (ReduceOp.MAX, "max"),
    (ReduceOp.PRODUCT, "prod"),
)
# Integers as a dtype that both Gloo and NCCL reduce. Sums wrap alike in the wider type.
_INTEGER_WIRES = {
    torch.uint8: torch.uint8,
    torch.int8: torch.int8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.int32: torch.int32,
    torch.uint32: torch.int64,
    torch.int64: torch.int64,
    torch.uint64: torch.int64,
}
_SIGN_BIT = -(2**63)


def op_name(op: object) -> str:
    """The name of a reduction given by name or as a ReduceOp; an ArgumentError if unknown.

    Args:
        op: sum, mean, min, max, prod, any, all or a ReduceOp.

    Examples:
        >>> op_name(torch.distributed.ReduceOp.AVG)
        rank 0: 'mean'
        rank 1: 'mean'
    """
    if isinstance(op, str):
        if op in _FOLDS:
            return op
    elif isinstance(op, (ReduceOp, ReduceOp.RedOpType)):
        for known, name in _TORCH_OPS:
            if op == known:
                return name
    raise ArgumentError(
        f"Unknown op {op!r}. Use one of sum, mean, min, max, prod, any and all, "
        "or ReduceOp.SUM, AVG, MIN, MAX or PRODUCT."
    )


class Conversion(NamedTuple):
    """How leaves of one dtype become operands of a fold, and its outcome the result."""

    op: str
    fold: str
    source: torch.dtype
    wire: torch.dtype
    result: torch.dtype
    python_int: bool

    @property
    def is_native(self) -> bool:
        """Whether a backend can fold the leaves as they are."""
        as_integers = self.source.is_floating_point and self.fold in ("min", "max")
        by_gather = self.source.is_complex and self.fold == "prod"
        converted = self.source != self.wire or self.op in ("any", "all")
        return not (converted or as_integers or by_gather)

    def load(self, flat: Tensor, factor: float | Tensor, may_overwrite: bool = False) -> Tensor:
        """The operands for `flat`, which is returned itself if it needs no change."""
        if self.op in ("any", "all"):
            if flat.is_floating_point() and flat.itemsize == 1:
                flat = flat.float()
            return flat.to(torch.bool).view(torch.uint8)
        if self.python_int and self.op == "mean":
            flat = flat.real * INT_RADIX + flat.imag
        elif self.source == torch.uint64 and self.op != "mean":
            flat = flat.view(torch.int64)
            return flat ^ _SIGN_BIT if self.op in ("min", "max") else flat
        if flat.dtype != self.wire:
            flat, may_overwrite = flat.to(self.wire), True
        # A rank without samples has a mean of NaN and must not count.
        if isinstance(factor, Tensor):
            factor = factor.to(flat.device)
            return (flat * factor).masked_fill_(factor == 0, 0)
        if factor == 0:
            return torch.zeros_like(flat)
        return flat if factor == 1 else flat.mul_(factor) if may_overwrite else flat * factor

    def finish(self, total: Tensor, divisor: float | Tensor) -> Tensor:
        """The result from the folded operands, which it may overwrite."""
        if isinstance(divisor, Tensor):
            total /= divisor.to(total.device)
        elif divisor != 1:
            total /= divisor
        elif self.result == torch.uint64:
            return (total ^ _SIGN_BIT if self.op in ("min", "max") else total).view(torch.uint64)
        return total if total.dtype == self.result else total.to(self.result)


def needs_narrow_mean(op: str, leaf: Tensor) -> bool:
    """Whether this is a mean of integers on a device without float64, which makes it float32."""
    if op != "mean" or leaf.is_cpu or leaf.is_floating_point() or leaf.is_complex():
        return False
    return not has_float64(leaf.device)


def result_dtype(op: str, leaf: Tensor) -> torch.dtype:
    return conversion_for(op, leaf.dtype, narrow=needs_narrow_mean(op, leaf)).result


def conversion_for(
    op: str, dtype: torch.dtype, python_int: bool = False, narrow: bool = False
) -> Conversion:
    """The conversion for leaves of `dtype`; raises `Refused` where the op has no meaning."""
    integer = python_int or dtype == torch.bool or dtype in _INTEGER_WIRES
    if not (integer or dtype.is_floating_point or dtype.is_complex) or "x2" in str(dtype):
        raise Refused(f"is {dtype_name(dtype)}, which has no arithmetic. Use all_gather instead.")
    if op in ("any", "all"):
        wire, result = torch.uint8, torch.bool
    elif integer and op == "mean":
        wire = result = torch.float32 if narrow else torch.float64
    elif python_int:
        wire = result = dtype
    elif dtype == torch.bool:
        wire, result = (torch.uint8, dtype) if op in ("min", "max") else (torch.int64, torch.int64)
    elif integer:
        wire, result = _INTEGER_WIRES[dtype], dtype
    elif dtype.is_complex:
        if op in ("min", "max"):
            raise Refused(f"is complex, so it has no {op}. Reduce its .abs() or .real instead.")
        wire, result = torch.complex64 if dtype.itemsize < 8 else dtype, dtype
    else:
        wire, result = torch.float32 if dtype.itemsize < 4 else dtype, dtype
    return Conversion(op, _FOLDS[op], dtype, wire, result, python_int)


class Share(NamedTuple):
    """This rank multiplies its terms by `factor`, and the total is divided by `divisor`.

    Both are floats, or tensors for a weighted mean on a device.
    """

    factor: Any = 1.0
    divisor: Any = 1.0


_TINY, _HUGE = sys.float_info.min, sys.float_info.max


def headroom(size: int) -> float:
    """A power of two that is at most 1 / size."""
    return 0.5 ** (size - 1).bit_length()


def equal_share(op: str, size: int, idle: int) -> Share:
    """For so many ranks, of which `idle` do not count."""
    return Share(headroom(size), headroom(size) * (size - idle)) if op == "mean" else Share()


def weight_scale(total: Any) -> Any:
    """The power of two that brings a sum of weights, a float or a tensor, to a half or more."""
    if type(total) is float:
        return math.ldexp(1, -math.frexp(total if total > _TINY else _TINY)[1])
    return (-1 - total.detach().clamp_min(torch.finfo(total.dtype).tiny).log2().floor()).exp2()


def weighted_share(own: Any, total: Any) -> Share:
    scale = weight_scale(total)
    return Share(own * scale, total * scale)


def weights_by_place(turn: Turn, weight: Any, op: str, value: Value) -> dict[str, Any]:
    """The weight for each device type of the leaves, with room for a sum. The CPU's is a float."""
    factor = 0 if turn.rank in turn.idle else headroom(turn.size)
    weights: dict[str, Any] = {}
    for leaf, (_, _, place) in enumerate(value.specs if value.device else ()):
        if place != "cpu" and place not in weights:
            weights[place] = _placed(weight, op, value.data[leaf].device).detach() * factor
    if not weights or any(place == "cpu" for _, _, place in value.specs):
        weights["cpu"] = _as_float(valid_weight(weight, op), _HUGE) * factor
    return weights


def _as_float(weight: Any, most: float) -> float:
    if isinstance(weight, Tensor):
        return float(weight.item())
    if weight > most:
        raise ArgumentError(f"weight={weight} is too large. Scale it down on every rank.")
    return float(weight)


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
    weight = valid_weight(weight, op)
    dtype = torch.float64 if device.type == "cpu" or has_float64(device) else torch.float32
    if not isinstance(weight, Tensor):
        return torch.full((), _as_float(weight, torch.finfo(dtype).max), dtype=dtype, device=device)
    if not weight.is_cpu or device.type == "cpu":
        return weight.reshape(()).to(device).to(dtype)
    if not torch.compiler.is_compiling() and is_capturing(device.type):
        raise GroupError(
            "weight is a tensor on the CPU, so a replay of this graph would not read it again. "
            "Pass a number, or a tensor on the device."
        )
    # A kernel takes a 0-d CPU tensor by value, where a copy would wait for the device.
    return torch.zeros((), dtype=dtype, device=device) + weight.reshape(()).to(dtype)


def valid_weight(weight: Any, op: str) -> Any:
    if op != "mean":
        raise ArgumentError(f'weight= has no meaning for op="{op}". Pass op="mean", or no weight.')
    if isinstance(weight, Tensor):
        weight = plain_argument("weight", weight)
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
    return weight
