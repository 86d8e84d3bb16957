"""What each reduction means for each dtype, the same on every transport."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import ArgumentError
from .._values.devices import has_float64
from .._values.leaves import INT_RADIX, Refused, dtype_name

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
        if isinstance(factor, Tensor):
            factor = factor.to(flat.device)
            # A rank without samples has a mean of NaN and must not count.
            return (flat * factor).masked_fill_(factor == 0, 0)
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
