"""The work behind every reduction: pack buckets, fold them over the ranks, and unpack them."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._protocol.handshake import NOTE_BYTES, merging
from .._protocol.turn import Turn
from .._transport.base import Completion
from .._transport.spanning_tree import Merge
from .._values.leaves import Spec
from .._values.memory import flat, move
from .._values.nesting import Value
from .arguments import part_shape
from .arithmetic import (
    Conversion,
    Share,
    equal_share,
    needs_narrow_mean,
    weight_scale,
    weighted_share,
    weights_by_place,
)
from .base import Axis, Shapes
from .buckets import Bucket, Limits, buckets_of, by_conversion, pack, store
from .segments import Integers, Notes, Ratios, Segment, Targets, is_exact, segment_for

# A note has the segments, and then any weight on the CPU or any answer to `_are_contiguous`.
_WEIGHT = struct.Struct("<d")
_ROOM = NOTE_BYTES - _WEIGHT.size
_NO_RATIOS: Sequence[float] = ()


class _Layout(NamedTuple):
    """How a reduction travels.

    Attributes:
        cut: The result's dtype for each leaf that spans buckets, which fill it in turn.
        weight_at: Where the note has the weight of the CPU's leaves, if it does.
        share: This rank's in a mean without weights.
    """

    segments: Sequence[Segment]
    transfers: Sequence[Bucket]
    cut: dict[int, torch.dtype]
    limits: Limits
    weight_at: int | None
    asks_for_strides: bool
    merge: Merge | None
    share: Share


def _lay_out(
    specs: Sequence[Spec],
    shapes: Shapes,
    op: str,
    is_weighted: bool,
    size: int,
    idle: int,
    is_checked: bool,
    has_note: bool,
    in_place: bool,
    stays_on_device: bool = False,
    narrow: bool = False,
    contiguous: bool = False,
) -> _Layout:
    """CPU buckets go in the note while there is room."""
    room = _ROOM if has_note else 0
    limits = Limits(stays_on_device, in_place, contiguous or not in_place, narrow)
    segments, transfers, cut, used = [], [], dict[int, torch.dtype](), 0
    kinds, places = [spec[0] for spec in specs], {spec[2] for spec in specs}
    for bucket in buckets_of(specs, shapes, op, limits):
        nbytes = sum(bucket.counts) * bucket.conversion.wire.itemsize
        for leaf, where, _ in () if in_place else bucket.pieces:
            cut |= {leaf: bucket.conversion.result} if where else {}
        if bucket.place == "cpu" and 0 < nbytes <= room - used:
            segments.append(segment_for(bucket, used, kinds, in_place))
            used += nbytes
        else:
            transfers.append(bucket)
    has_weight = is_weighted and room and ("cpu" in places or not places)
    weight_at = used if has_weight else None
    # Strides may differ between ranks, so only a handshake can show that none needs a copy.
    asks = in_place and stays_on_device and is_checked
    merge: Merge | None = None
    if op != "prod" or "int" not in kinds:  # a product of Python's integers outgrows its place
        fold = functools.partial(_fold_notes, segments, weight_at, asks)
        merge = merging(fold) if is_checked else fold
    share = equal_share(op, size, idle)
    return _Layout(segments, transfers, cut, limits, weight_at, asks, merge, share)


def reduce_leaves(
    turn: Turn, value: Value, op: str, weight: Any = None, targets: Targets = None
) -> list[Any]:
    """Each leaf reduced over the ranks; or, given `targets`, written into those not None.

    The list is filled when the call completes.
    """
    weights = {} if weight is None else weights_by_place(turn, weight, op, value)
    has_note, in_place = turn.check or turn.state.routes.meets_unchecked(), targets is not None
    facts: tuple[Any, ...]
    facts = op, weight is not None, turn.size, len(turn.idle), turn.check, has_note, in_place
    if value.device is not None:
        turn.state.routes.adopt(value.device)
        facts += turn.state.routes.device.device.type != "cpu", is_narrow(value, op)
    layout: _Layout = turn.expect(value, value.shapes, _lay_out, facts)
    segments, transfers, _, _, weight_at, asks, merge, (factor, divisor) = layout

    note = end = b""
    if weight_at is not None:
        factor, end = weights["cpu"] * weight_scale(weights["cpu"]), _WEIGHT.pack(weights["cpu"])
    elif asks:
        end = bytes([_are_contiguous(turn, value, targets or (), layout.limits)])
    for segment in segments:
        note += segment.operands(value, factor)
    notes = turn.agree(note + end, merge).notes
    if not notes and (note or end):  # other transfers may need the weights, so that one waits
        done = turn.completion if weight_at is None else Completion(turn.timeout)
        notes = turn.share_unchecked(note + end, done, merge)

    total, ratios = 0.0, _NO_RATIOS
    if weight_at is not None:
        total, scale, ratios = _total_weight(notes, weight_at)
        divisor = total * scale
    results: list[Any] = [None] * len(value.specs)
    if transfers:
        if asks and all(note[-1] for note in notes):
            layout = turn.expect(value, value.shapes, _lay_out, (*facts, True))
        _transfer(turn, layout, value, weights, total, results, targets)
    # Last, as they may write into leaves that are tied to others.
    turn.completion.then(_store_segments, segments, notes, ratios, divisor, value, results, targets)
    return results


def _store_segments(
    segments: Sequence[Segment],
    notes: Notes,
    ratios: Ratios,
    divisor: float,
    value: Value,
    results: list[Any],
    targets: Targets,
) -> None:
    for segment in segments:
        segment.store(segment.total(notes, ratios), divisor, value, results, targets)


def is_narrow(value: Value, op: str) -> bool:
    return value.device is not None and any(needs_narrow_mean(op, t) for t in value.tensors)


def _total_weight(notes: Sequence[bytes], at: int) -> tuple[float, float, Sequence[float]]:
    """The total and its scale. A note's terms have its own weight's scale, until times a ratio."""
    total, weights = 0.0, []
    for note in notes:
        weights.append(_WEIGHT.unpack_from(note, at)[0])
        total += weights[-1]  # `sum` rounds in another way from Python 3.12 on
    scale = weight_scale(total)
    return total, scale, [scale / weight_scale(weight) for weight in weights]


def _fold_notes(
    segments: Sequence[Segment], weight_at: int | None, asks: bool, notes: Sequence[bytes]
) -> bytes:
    weight, _, ratios = (0, 0, ()) if weight_at is None else _total_weight(notes, weight_at)
    parts = [segment.as_operands(segment.total(notes, ratios)) for segment in segments]
    if weight_at is not None:
        parts.append(_WEIGHT.pack(weight))
    if asks:
        parts.append(bytes([all(note[-1] for note in notes)]))
    return b"".join(parts)


def _sum(turn: Turn, place: str, weight: float | Tensor) -> float | Tensor:
    """The terms depend on it, so even an async call waits."""
    if isinstance(weight, Tensor):
        total = _all_reduce(turn, place, weight.reshape(1), "sum", None, Completion(turn.timeout))
        return total[0].to(weight.device)
    return float(_sum(turn, place, torch.full((), weight, dtype=torch.float64, device="cpu")))


def _transfer(
    turn: Turn,
    layout: _Layout,
    value: Value,
    weights: dict[str, Any],
    total_in_notes: float,
    results: list[Any],
    targets: Targets,
) -> None:
    """The buckets that are not in the note."""
    shares = {}
    for place, own in weights.items():
        is_known = place == "cpu" and layout.weight_at is not None
        shares[place] = weighted_share(own, total_in_notes if is_known else _sum(turn, place, own))
    for leaf, dtype in layout.cut.items():
        results[leaf] = value.tensors[leaf].new_empty(value.shapes[leaf], dtype=dtype)
    for bucket in layout.transfers:
        factor, divisor = shares.get(bucket.place, layout.share)
        if is_exact(bucket):
            exact = Integers(bucket, 0)
            notes = turn.transport("cpu").gather_bytes(exact.operands(value, 1), turn.completion)
            turn.completion.then(_store_segments, [exact], notes, (), 1, value, results, targets)
        else:
            total = _fold_bucket(turn, bucket, value, factor, targets or results)
            turn.completion.then(store, bucket, total, divisor, value, results, targets)
            del total  # before the next bucket is packed


def _are_contiguous(
    turn: Turn, value: Value, targets: Sequence[Tensor | None], limits: Limits
) -> bool:
    """Whether the backend can work on each device leaf that exceeds a bucket where it lies."""
    return all(
        target is not None
        and target.is_contiguous()
        and target.device == turn.state.routes.device.device
        for tensor, target, (_, _, place) in zip(value.tensors, targets, value.specs, strict=True)
        if place != "cpu" and tensor.nbytes > limits.bucket_bytes(place)
    )


def _all_reduce(
    turn: Turn, place: str, operands: Tensor, how: str, out: Tensor | None, done: Completion
) -> Tensor:
    """Fold over the ranks, into `out` if the transport can reach it, else on its own device."""
    transport = turn.transport(place)
    send = move(operands, transport.device)
    if out is None or out.device != send.device:
        out = torch.empty_like(send)
    if send.numel():
        transport.all_reduce(send, out, how, done)
    return out


def _fold_bucket(
    turn: Turn,
    bucket: Bucket,
    value: Value,
    factor: float | Tensor,
    targets: Sequence[Tensor | None],
) -> Tensor:
    conversion, packed = bucket.conversion, pack(bucket, value.tensors)
    leaf, where, _ = bucket.pieces[0]
    source, target = value.tensors[leaf], targets[leaf] if len(bucket.pieces) == 1 else None
    address = (source[where] if where else source).data_ptr()
    operands = conversion.load(packed, factor, target is source or packed.data_ptr() != address)
    out: Tensor | None = None
    if target is not None and target.dtype == operands.dtype and target[where].is_contiguous():
        out = flat(target[where])
    elif operands.data_ptr() != address:  # a packed or converted copy is ours to overwrite
        out = operands.detach()
    return _all_reduce(turn, bucket.place, operands, conversion.fold, out, turn.completion)


class _Scattered(NamedTuple):
    """Leaves that are scattered as one tensor: each rank's count of it, and this rank's shapes."""

    conversion: Conversion
    place: str
    leaves: Sequence[int]
    counts: Sequence[int]
    shapes: Sequence[tuple[int, ...]]


def _lay_out_parts(
    specs: Sequence[Spec], cuts: Sequence[Any], op: str, narrow: bool, rank: int
) -> list[_Scattered]:
    groups = []
    for (conversion, place), leaves in by_conversion(specs, op, narrow).items():
        counts, shapes = [], []
        for shape, dim, sizes, is_new in map(cuts.__getitem__, leaves):
            row = math.prod(shape[:dim]) * math.prod(shape[dim + 1 :])
            counts.append([row * length for length in sizes])
            shapes.append(part_shape(shape, Axis(dim, sizes, is_new), rank))
        totals = list(map(sum, zip(*counts, strict=True)))
        groups.append(_Scattered(conversion, place, leaves, totals, shapes))
    return groups


def reduce_scatter_leaves(turn: Turn, value: Value, op: str, axes: Sequence[Axis]) -> list[Any]:
    """This rank's part of each reduced leaf, once the call completes. It receives no other."""
    cuts = [
        (tuple(shape), dim, tuple(sizes), is_new)
        for shape, (dim, sizes, is_new) in zip(value.shapes, axes, strict=True)
    ]
    fix = "Pass the same nesting, dtypes, shapes, dim and sizes on every rank."
    facts = op, is_narrow(value, op), turn.rank
    # The axes stand for the other options.
    layout = turn.expect(value, tuple(cuts), _lay_out_parts, facts, {"op": op}, fix=fix)
    turn.agree()
    factor, divisor = equal_share(op, turn.size, len(turn.idle))
    results: list[Any] = [None] * len(axes)
    for group in layout:
        conversion, place, leaves, counts, _ = group
        transport = turn.transport(place)
        packed = _by_rank(value.tensors, axes, leaves)
        send = move(conversion.load(packed, factor, len(leaves) > 1), transport.device)
        total = send.new_empty(counts[turn.rank])
        if any(counts):
            transport.reduce_scatter(send, total, counts, conversion.fold, turn.completion)
        turn.completion.then(_store_parts, group, total, divisor, value, results)
    return results


def _store_parts(
    group: _Scattered, total: Tensor, divisor: float, value: Value, results: list[Any]
) -> None:
    parts: Any = [group.conversion.finish(total, divisor)]
    if len(group.leaves) > 1:
        parts = torch.split_with_sizes_copy(parts[0], list(map(math.prod, group.shapes)))  # type: ignore[func-returns-value]
    for leaf, shape, part in zip(group.leaves, group.shapes, parts, strict=True):
        results[leaf] = move(part.resize_(shape), value.tensors[leaf].device)


def _by_rank(tensors: Sequence[Tensor], axes: Sequence[Axis], leaves: Sequence[int]) -> Tensor:
    """Rank 0's part of each of these leaves, then rank 1's, and so on."""
    first, dim = tensors[leaves[0]], axes[leaves[0]].dim
    if len(leaves) == 1 and (not dim or math.prod(first.shape[:dim]) == 1):
        return flat(first)
    parts = [tensors[leaf].split_with_sizes(axes[leaf].sizes, axes[leaf].dim) for leaf in leaves]
    ordered = [part for of_rank in zip(*parts, strict=True) for part in of_rank]
    packed = first.new_empty(sum(tensors[leaf].numel() for leaf in leaves))
    if all(part.is_contiguous() and part.device == first.device for part in ordered):
        return torch.cat([part.view(-1) for part in ordered], out=packed)  # one kernel on a device
    slots = packed.split_with_sizes([part.numel() for part in ordered])
    for slot, part in zip(slots, ordered, strict=True):
        slot.view(part.shape).copy_(part)
    return packed
