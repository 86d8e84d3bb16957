"""The work behind a reduction of which each rank gets only its own part."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._protocol.call import Call
from .._values.leaves import LeafRefused
from .._values.raw import flat, move
from .._values.value import Value
from .arguments import part_shape
from .base import Axis
from .buckets import by_conversion
from .dtypes import Conversion
from .reduction import is_narrow
from .weights import equal_share


def reduce_scatter_leaves(call: Call, value: Value, op: str, axes: Sequence[Axis]) -> list[Any]:
    """This rank's part of each reduced leaf, once the call completes. It receives no other."""
    try:
        groups = by_conversion(value.specs, op, is_narrow(value, op))
    except LeafRefused as reason:
        raise value.error(reason.leaf, str(reason)) from None
    agreed = [
        (*shape, dim, *sizes) for shape, (dim, sizes, _) in zip(value.shapes, axes, strict=True)
    ]
    fix = "Pass the same nesting, dtypes, shapes, dim and sizes on every rank."
    call.expect(value, tuple(agreed), fix=fix)
    call.agree()
    factor, divisor = equal_share(call, op)
    results: list[Any] = [None] * len(axes)

    def store(conversion: Conversion, total: Tensor, leaves: Sequence[int]) -> None:
        shapes = [part_shape(value.shapes[leaf], axes[leaf], call.rank) for leaf in leaves]
        parts: Any = [conversion.finish(total, divisor)]
        if len(leaves) > 1:
            parts = torch.split_with_sizes_copy(parts[0], list(map(math.prod, shapes)))  # type: ignore[func-returns-value]
        for leaf, shape, part in zip(leaves, shapes, parts, strict=True):
            results[leaf] = move(part.resize_(shape), value.tensors[leaf].device)

    for (conversion, place), leaves in groups.items():
        transport = call.transport(place)
        counts = [0] * call.size
        for leaf in leaves:
            shape, (dim, sizes, _) = value.shapes[leaf], axes[leaf]
            row = math.prod(shape[:dim]) * math.prod(shape[dim + 1 :])
            counts = [count + row * length for count, length in zip(counts, sizes, strict=True)]
        packed = _by_rank([value.tensors[i] for i in leaves], [axes[i] for i in leaves])
        send = move(
            conversion.load(packed, factor, may_overwrite=len(leaves) > 1), transport.device
        )
        total = send.new_empty(counts[call.rank])
        if send.numel():
            transport.reduce_scatter(send, total, counts, conversion.fold, call.completion)
        call.completion.then(store, conversion, total, leaves)
    return results


def _by_rank(tensors: Sequence[Tensor], axes: Sequence[Axis]) -> Tensor:
    """Rank 0's part of every tensor, then rank 1's, and so on."""
    first = tensors[0]
    if len(tensors) == 1 and math.prod(first.shape[: axes[0].dim]) == 1:
        return flat(first)
    parts = [
        t.split_with_sizes(sizes, dim) for t, (dim, sizes, _) in zip(tensors, axes, strict=True)
    ]
    ordered = [part for of_rank in zip(*parts, strict=True) for part in of_rank]
    packed = first.new_empty(sum(tensor.numel() for tensor in tensors))
    if all(part.is_contiguous() and part.device == first.device for part in ordered):
        return torch.cat([part.view(-1) for part in ordered], out=packed)  # one kernel on a device
    slots = packed.split_with_sizes([part.numel() for part in ordered])
    for slot, part in zip(slots, ordered, strict=True):
        slot.view(part.shape).copy_(part)
    return packed
