"""A reduction into its own leaves, which may share memory or be saved for backward."""

from typing import Any

import torch
from torch import Tensor

from .._internals import is_zero_tensor
from .._protocol.call import Call
from .._values.leaves import Refused, dtype_name
from .._values.memory import overlapping
from .._values.tree import flatten
from .._values.value import Value
from .dtypes import Op, op_name, result_dtype
from .reduction import reduce_leaves

_FIX = "Use all_reduce, which returns a new value."


def reduce_in_place(call: Call, x: Any, op: Op) -> None:
    name = op_name(op)
    call.options = {"op": name}
    value = Value(x, in_place=True)
    again = flatten(x)
    for index, tensor in enumerate(value.tensors):
        try:
            if again[index] is not value.leaves[index]:
                raise Refused(f"is made anew each time that it is read. {_FIX}")
            _require_writable(value.leaves[index], tensor, name)
        except Refused as reason:
            raise value.error(index, str(reason)) from None
    targets = _separate_targets(value)
    reduce_leaves(call, value, name, targets=targets)
    # The transports write past autograd, which must notice if it has saved one of them.
    for tensor in value.leaves:
        if isinstance(tensor, Tensor) and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _require_writable(leaf: Any, tensor: Tensor, op: str) -> None:
    if isinstance(leaf, Tensor):
        if leaf.grad_fn is not None and torch.is_grad_enabled():
            raise Refused("is part of an autograd graph. Use all_reduce, or dist_autograd's.")
        shared = not (leaf.is_conj() or leaf.is_neg() or is_zero_tensor(leaf))
        shared &= torch.is_inference_mode_enabled() or not leaf.is_inference()
    else:
        address, read_only = getattr(leaf, "__array_interface__", {}).get("data", (0, True))
        is_array = hasattr(leaf, "__setitem__")
        shared = is_array and not read_only and (address == tensor.data_ptr() or not leaf.size)
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if not shared or (repeats and tensor.numel()):
        raise Refused(f"cannot be changed in place. {_FIX}")
    dtype = result_dtype(op, tensor)
    if dtype not in (tensor.dtype, torch.bool):
        raise Refused(f"is {dtype_name(tensor.dtype)}, but its {op} is {dtype_name(dtype)}. {_FIX}")


def _separate_targets(value: Value) -> list[Tensor | None]:
    """Where to write each leaf. It changes `value.tensors`, so that none is read after a write.

    Every leaf keeps its place in the transfer, since other ranks' leaves may not share memory.
    """
    places = [(t.device, t.data_ptr(), t.shape, t.stride(), t.dtype) for t in value.tensors]
    last = {place: index for index, place in enumerate(places)}  # tied leaves are written once
    written = list(last.values())
    copies: dict[int, Tensor] = {}
    for pair in overlapping([value.tensors[index] for index in written]):
        one, other = (written[position] for position in pair)
        if value.tensors[one].dtype != value.tensors[other].dtype:
            raise value.error(other, f"shares memory with a leaf of another dtype. {_FIX}")
        copies |= {i: value.tensors[i].clone() for i in {one, other} if i not in copies}
    tensors = value.tensors
    value.tensors = [copies.get(last[place], tensors[i]) for i, place in enumerate(places)]
    return [tensors[i] if last[place] == i else None for i, place in enumerate(places)]
