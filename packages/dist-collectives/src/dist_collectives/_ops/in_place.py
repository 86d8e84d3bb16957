"""Calls that write into their own leaves, which may share memory or be saved for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._internals import is_zero_tensor
from .._protocol.turn import Turn
from .._values.leaves import Refused, dtype_name
from .._values.memory import carrier, from_bytes, overlapping
from .._values.nesting import Value, flatten
from .arithmetic import Op, op_name, result_dtype
from .buckets import Limits, batches
from .messages import EVERYONE, transfer
from .reduction import reduce_leaves

_FIX = "Use {}, which returns a new value."
_REDUCE_FIX = _FIX.format("all_reduce")


def reduce_in_place(turn: Turn, x: Any, op: Op) -> None:
    name = op_name(op)
    turn.declare({"op": name})
    value = Value(x, in_place=True)
    _require_writable(value, flatten(x), "all_reduce")
    for index, tensor in enumerate(value.tensors):
        try:
            dtype = result_dtype(name, tensor)
        except Refused as reason:
            raise value.error(index, str(reason)) from None
        if dtype not in (tensor.dtype, torch.bool):
            change = f"is {dtype_name(tensor.dtype)}, but its {name} is {dtype_name(dtype)}"
            raise value.error(index, f"{change}. {_REDUCE_FIX}")
    targets = _separate_targets(value)
    reduce_leaves(turn, value, name, targets=targets)
    _mark_changed(value)


def broadcast_in_place(turn: Turn, read_leaves: Callable[[], Any], source: int) -> None:
    value = Value(read_leaves(), "", in_place=True)
    _require_writable(value, flatten(read_leaves()), "broadcast")
    turn.expect(value, value.shapes)
    turn.agree()
    kinds: dict[tuple[torch.dtype, str], list[int]] = {}
    for index, (_, dtype, place) in enumerate(value.specs):
        if value.tensors[index].numel() and turn.size > 1:
            kinds.setdefault((carrier(dtype), place), []).append(index)
    limits = Limits(turn.state.routes.device.device.type != "cpu", in_place=True)
    for (dtype, place), leaves in kinds.items():
        for pieces in batches(leaves, value.shapes, limits.bucket_bytes(place) // dtype.itemsize):
            parts = [value.tensors[leaf].view(dtype)[where] for leaf, where, _ in pieces]
            _copy_from(turn, source, parts, to_host=place == "cpu")
    if turn.rank != source:
        _mark_changed(value)


def _copy_from(turn: Turn, source: int, parts: Sequence[Tensor], to_host: bool) -> None:
    sizes = [part.nbytes for part in parts]
    counts = [sum(sizes) * (rank == source) for rank in range(turn.size)]
    data = {EVERYONE: parts} if turn.rank == source else {}
    received = transfer(turn, to_host, data, counts, "shared")
    if turn.rank != source:
        for part, piece in zip(parts, received.split_with_sizes(sizes), strict=True):
            part.copy_(from_bytes(piece, part.dtype, part.shape))


def _mark_changed(value: Value) -> None:
    """The transports write past autograd, which must notice if it has saved one of the leaves."""
    for tensor in value.leaves:
        if isinstance(tensor, Tensor) and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _require_writable(value: Value, read_again: Sequence[Any], function: str) -> None:
    fix = _FIX.format(function)
    for index, (leaf, tensor) in enumerate(zip(value.leaves, value.tensors, strict=True)):
        if read_again[index] is not leaf:
            raise value.error(index, f"is made anew each time that it is read. {fix}")
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None and torch.is_grad_enabled():
            reason = f"is part of an autograd graph. Use {function}, or dist_autograd's."
            raise value.error(index, reason)
        if not _is_writable(leaf, tensor):
            raise value.error(index, f"cannot be changed in place. {fix}")


def _is_writable(leaf: Any, tensor: Tensor) -> bool:
    """Whether a write to each element of `tensor` changes that element of `leaf`."""
    if isinstance(leaf, Tensor):
        shared = not (leaf.is_conj() or leaf.is_neg() or is_zero_tensor(leaf))
        shared &= torch.is_inference_mode_enabled() or not leaf.is_inference()
    else:
        address, read_only = getattr(leaf, "__array_interface__", {}).get("data", (0, True))
        is_array = hasattr(leaf, "__setitem__")
        shared = is_array and not read_only and (address == tensor.data_ptr() or not leaf.size)
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return shared and not (repeats and tensor.numel())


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
            raise value.error(other, f"shares memory with a leaf of another dtype. {_REDUCE_FIX}")
        copies |= {i: value.tensors[i].clone() for i in {one, other} if i not in copies}
    tensors = list(value.tensors)
    value.tensors[:] = [copies.get(last[place], tensors[i]) for i, place in enumerate(places)]
    return [tensors[i] if last[place] == i else None for i, place in enumerate(places)]
