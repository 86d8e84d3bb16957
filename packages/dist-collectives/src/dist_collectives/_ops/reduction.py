"""The work behind every reduction: pack buckets, fold them over the ranks, and unpack them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._protocol.call import Call
from .._protocol.handshake import NOTE_BYTES
from .._transport.backend import as_real
from .._transport.base import Completion, fold
from .._values.leaves import LeafRefused, to_int
from .._values.raw import as_bytes, flat, move, read
from .._values.value import Value
from . import metrics
from .buckets import Bucket, Limits, padded, plan
from .dtypes import needs_narrow_mean
from .weights import equal_share, headroom, weight_for, weight_scale, weighted_share

# Python ints are folded as Python ints, so that a sum or a product cannot overflow.
_EXACT: dict[str, Callable[[Iterable[int]], int]] = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
}
_WEIGHT_BYTES = padded(8)


def reduce_leaves(
    call: Call,
    value: Value,
    op: str,
    weight: Any = None,
    targets: Sequence[Tensor | None] | None = None,
) -> list[Any]:
    """Each leaf reduced over the ranks; or, given `targets`, written into those not None.

    The list is filled when the call completes.
    """
    if call.check and weight is None and targets is None and metrics.applies(value, op):
        return list(metrics.reduce(call, value, op))
    weights = {} if weight is None else _weights_by_place(call, weight, op, value)
    call.expect(value, value.shapes)
    buckets, notes, weight_offset = _agree_on_buckets(call, value, op, weights.get("cpu"), targets)

    equal, shares = equal_share(call, op), {}
    for place, own in weights.items():
        if place == "cpu" and call.check:
            total = _in_notes(notes, torch.float64, 1, weight_offset)[0]
        else:  # the terms depend on it, so even an async call waits
            total = _all_reduce(call, place, own.reshape(1), "sum", None, Completion(call.timeout))
        shares[place] = weighted_share(own, total[0].to(own.device))

    results: list[Any] = [None] * len(value.tensors)
    for bucket in buckets:
        if bucket.conversion.python_int and op in _EXACT:
            _fold_ints(call, bucket, value, notes, results)
            continue
        dtype, (factor, divisor) = bucket.conversion.result, shares.get(bucket.place, equal)
        for leaf, where, _ in () if targets or bucket.all_scalars else bucket.pieces:
            if where and results[leaf] is None:  # it spans buckets, which fill it in turn
                results[leaf] = value.tensors[leaf].new_empty(value.shapes[leaf], dtype=dtype)
        if bucket.offset is not None:
            parts = _in_notes(notes, bucket.conversion.wire, sum(bucket.counts), bucket.offset)
            total = fold(parts, bucket.conversion.fold)
        else:
            total = _fold_bucket(call, bucket, value, factor, targets or results)
        call.completion.then(_store, bucket, total, divisor, value, results, targets)
        del total  # before the next bucket is packed
    return results


def _weights_by_place(call: Call, weight: Any, op: str, value: Value) -> dict[str, Tensor]:
    """A copy of the weight beside the leaves of each device type, with room for their sum."""
    leaves: dict[str, list[Tensor]] = {} if value.specs else {"cpu": []}
    for tensor, (_, _, place) in zip(value.tensors, value.specs, strict=True):
        leaves.setdefault(place, []).append(tensor)
    factor = 0 if call.rank in call.idle else headroom(call.size)
    return {place: weight_for(weight, op, each).detach() * factor for place, each in leaves.items()}


def is_narrow(value: Value, op: str) -> bool:
    return value.device is not None and any(needs_narrow_mean(op, t) for t in value.tensors)


def _agree_on_buckets(
    call: Call,
    value: Value,
    op: str,
    weight: Tensor | None,
    targets: Sequence[Tensor | None] | None,
) -> tuple[Sequence[Bucket], list[bytearray], int]:
    """The buckets, and notes to fold. They have those that fit, and at the offset a CPU weight."""
    in_place = targets is not None
    limits = Limits(NOTE_BYTES - _WEIGHT_BYTES if call.check else 0, False, in_place)
    if value.device is not None:
        stays_on_device = call.state.routes.device.device.type != "cpu"
        limits = Limits(limits.room, stays_on_device, in_place, not in_place, is_narrow(value, op))
    try:
        buckets = plan(value.specs, value.shapes, op, limits)
    except LeafRefused as reason:
        raise value.error(reason.leaf, str(reason)) from None
    note = b""
    factor = (equal_share(call, op) if weight is None else weighted_share(weight, weight)).factor
    for bucket in buckets:
        if bucket.offset is not None:
            note = note.ljust(bucket.offset, b"\0") + _operand_bytes(bucket, value, factor)
    weight_offset = padded(len(note))
    if weight is not None and call.check:
        note = note.ljust(weight_offset, b"\0") + read(weight)
    # Strides may differ between ranks, so only a handshake can show that none needs a copy.
    asks = targets is not None and limits.stays_on_device and call.check
    if asks:
        note += bytes([_are_contiguous(call, value, targets or (), limits)])
    # A product of Python ints outgrows its place, so it needs every rank's note.
    foldable = op != "prod" or not any(bucket.conversion.python_int for bucket in buckets)
    weight_at = None if weight is None else weight_offset
    folder = functools.partial(_fold_notes, buckets, weight_at, asks) if foldable else None
    agreed = call.agree(note, folder)
    if folder and weight is not None and len(agreed) > 1:  # each has its own scale until then
        agreed = [folder(agreed)]
    notes = [bytearray(note) for note in agreed]
    if asks and all(note[-1] for note in notes):
        buckets = plan(value.specs, value.shapes, op, limits._replace(contiguous=True))
    return buckets, notes, weight_offset


def _fold_notes(
    buckets: Sequence[Bucket], weight_at: int | None, asks: bool, notes: list[bytes]
) -> bytes:
    """The terms in a note are scaled to suit the weight in it, so each fold scales them anew."""
    parts, total = [bytearray(note) for note in notes], bytearray(notes[0])
    ratios: list[float] = []
    if weight_at is not None:
        *weights, out = _in_notes([*parts, total], torch.float64, 1, weight_at)
        scales = weight_scale(torch.cat([*weights, fold(weights, "sum", out)]))
        ratios = (scales[-1] / scales[:-1]).tolist()
    for conversion, _, _, counts, _, offset in buckets:
        if offset is not None:
            *rows, out = _in_notes([*parts, total], conversion.wire, sum(counts), offset)
            for row, ratio in zip(rows, ratios, strict=False):
                if ratio != 1:
                    as_real(row).mul_(ratio)
            if conversion.python_int and conversion.op in ("min", "max"):
                columns = zip(*[row.tolist() for row in rows], strict=True)
                pick = min if conversion.op == "min" else max
                out.copy_(out.new_tensor([pick(column, key=to_int) for column in columns]))
            else:  # the halves of Python ints add up exactly
                fold(rows, conversion.fold, out)
    if asks:
        total[-1] = all(note[-1] for note in notes)
    return bytes(total)


def _are_contiguous(
    call: Call, value: Value, targets: Sequence[Tensor | None], limits: Limits
) -> bool:
    """Whether the backend can work on each device leaf that exceeds a bucket where it lies."""
    return all(
        target is not None
        and target.is_contiguous()
        and target.device == call.state.routes.device.device
        for tensor, target, (_, _, place) in zip(value.tensors, targets, value.specs, strict=True)
        if place != "cpu" and tensor.nbytes > limits.bucket_bytes(place)
    )


def _pack(bucket: Bucket, tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensors[leaf][where] if where else tensors[leaf] for leaf, where, _ in bucket.pieces]
    if len(parts) == 1:
        return flat(parts[0])
    if bucket.place != "cpu":
        parts = [part.to(parts[0].device) for part in parts]
    packed = parts[0].new_empty(sum(bucket.counts))  # out= also keeps autocast away
    if bucket.all_scalars:
        return torch.stack(parts, out=packed)
    return torch.cat([part.reshape(-1) for part in parts], out=packed)


def _operand_bytes(bucket: Bucket, value: Value, factor: float | Tensor) -> bytes:
    leaf, where, _ = bucket.pieces[0]
    only = value.tensors[leaf]
    whole = len(bucket.pieces) == 1 and not where and only.is_contiguous()
    whole &= not isinstance(factor, Tensor)  # a 0-d leaf would take the factor's dtype
    return read(bucket.conversion.load(only if whole else _pack(bucket, value.tensors), factor))


def _in_notes(notes: Sequence[bytearray], dtype: torch.dtype, count: int, at: int) -> list[Tensor]:
    return [torch.frombuffer(note, dtype=dtype, count=count, offset=at) for note in notes]


def _all_reduce(
    call: Call, place: str, operands: Tensor, how: str, out: Tensor | None, done: Completion
) -> Tensor:
    """Fold over the ranks, into `out` if the transport can reach it, else on its own device."""
    transport = call.transport(place)
    send = move(operands, transport.device)
    if out is None or out.device != send.device:
        out = torch.empty_like(send)
    if send.numel():
        transport.all_reduce(send, out, how, done)
    return out


def _fold_bucket(
    call: Call,
    bucket: Bucket,
    value: Value,
    factor: float | Tensor,
    targets: Sequence[Tensor | None],
) -> Tensor:
    conversion, packed = bucket.conversion, _pack(bucket, value.tensors)
    leaf, where, _ = bucket.pieces[0]
    source, target = value.tensors[leaf], targets[leaf] if len(bucket.pieces) == 1 else None
    address = (source[where] if where else source).data_ptr()
    operands = conversion.load(packed, factor, target is source or packed.data_ptr() != address)
    out: Tensor | None = None
    if target is not None and target.dtype == operands.dtype and target[where].is_contiguous():
        out = flat(target[where])
    elif operands.data_ptr() != address:  # a packed or converted copy is ours to overwrite
        out = operands.detach()
    return _all_reduce(call, bucket.place, operands, conversion.fold, out, call.completion)


def _store(
    bucket: Bucket,
    total: Tensor,
    divisor: float | Tensor,
    value: Value,
    results: list[Any],
    targets: Sequence[Tensor | None] | None,
) -> None:
    device = value.tensors[bucket.pieces[0].leaf].device
    total = bucket.conversion.finish(move(total, device), divisor)
    if targets is None:
        _unpack(bucket, total, value, results)
    else:
        _write(bucket, total, targets)


def _write(bucket: Bucket, total: Tensor, targets: Sequence[Tensor | None]) -> None:
    parts = total.split_with_sizes(bucket.counts)
    for (leaf, where, shape), part in zip(bucket.pieces, parts, strict=True):
        target = targets[leaf]
        if target is not None and target[where].data_ptr() != part.data_ptr():
            target[where].copy_(part.view(shape))


def _unpack(bucket: Bucket, total: Tensor, value: Value, results: list[Any]) -> None:
    """Give each result memory of its own, so that keeping or saving one does not keep them all."""
    parts: Any = [total]
    if len(bucket.pieces) > 1 and bucket.all_scalars:
        parts = torch.unbind_copy(total)  # type: ignore[func-returns-value]
        if bucket.place == "cpu":
            for piece, part in zip(bucket.pieces, parts, strict=True):
                results[piece[0]] = part
            return
    elif len(bucket.pieces) > 1:
        parts = torch.split_with_sizes_copy(total, bucket.counts)  # type: ignore[func-returns-value]
    for (leaf, where, shape), part in zip(bucket.pieces, parts, strict=True):
        if where:
            if results[leaf][where].data_ptr() != part.data_ptr():
                results[leaf][where].copy_(part.view(shape))
            continue
        if part.ndim != len(shape):
            part.resize_(shape)  # unlike a view, this may be edited in any autograd mode
        results[leaf] = move(part, value.tensors[leaf].device)


def _fold_ints(
    call: Call, bucket: Bucket, value: Value, notes: Sequence[bytearray], results: list[Any]
) -> None:
    count = len(bucket.pieces)
    if bucket.offset is not None:
        rows = _in_notes(notes, bucket.conversion.wire, count, bucket.offset)
    else:
        host = call.transport("cpu")
        mine = _pack(bucket, value.tensors).to(host.device)
        table = mine.new_empty((call.size, count))
        host.gather(as_bytes(mine), as_bytes(table), [mine.nbytes] * call.size, call.completion)
        rows = list(table)

    def store() -> None:
        columns = zip(*[row.tolist() for row in rows], strict=True)
        for piece, column in zip(bucket.pieces, columns, strict=True):
            results[piece.leaf] = _EXACT[bucket.conversion.op](map(to_int, column))

    call.completion.then(store)
