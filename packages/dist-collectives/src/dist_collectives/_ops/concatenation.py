"""The work behind every gather that joins the ranks' leaves along a dim."""

import importlib
import itertools
import json
import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.handshake import Agreement
from .._protocol.turn import Turn
from .._values import skeleton
from .._values.leaves import STRINGS, TEXT, LeafRefused, dtype_name, restore
from .._values.memory import CPU, carrier, from_bytes, move
from .._values.value import Value
from . import messages
from .arguments import gather_axes
from .base import Axis, Shapes
from .messages import EVERYONE, Received

_FIX = "Pass the same nesting, dtypes and dim on every rank, and pad= if other dims differ."

_NOBODY: Sequence[int] = ()

# A value of the result's form, the axes with every rank's length, and the joined leaves. Each text
# gives a list, and a rank that gets no result has None.
Joined = tuple[Value, Sequence[Axis], list[Any] | None]


# For each dim of one leaf, with any new dim, its extent on each rank. A rank without a value has 0.
_Extents = list[Sequence[int]]


def concatenate(
    turn: Turn, value: Value, axes: Sequence[Axis], dst: int = EVERYONE
) -> Callable[[], Joined]:
    """Start a gather whose options are declared. Call the result once the call is complete."""
    # dim=1 and dim=-1 may mean the same, so the ranks compare each leaf's dim instead.
    compared = turn.options.copy()
    del compared["dim"]
    agreed = _agreed_shapes(turn, value, axes) if turn.size > 1 else None
    turn.expect(value, agreed, compared=compared, optional="stack" not in compared, fix=_FIX)
    pattern, senders = messages.route_to(turn, dst)
    own, absent = messages.sent_shapes(value), _NOBODY
    if turn.check:
        label = array("q", itertools.chain(*own)).tobytes()
        outgoing = {} if value.x is None else {dst: messages.pack(value, label)}
        agreement, arrived = messages.send(turn, outgoing, pattern, senders)
        if absent := agreement.without_value:
            value, own, axes = _learn_form(turn, agreement, value, axes)
    else:
        promised, counts = list[_Extents](), []
        for shape, (dim, sizes, is_new), (_, dtype, place) in zip(
            own, axes, value.specs, strict=True
        ):
            promised.append([(extent,) * turn.size for extent in shape])
            promised[-1][dim : dim + (not is_new)] = [tuple(sizes)]
            counts.append((place, _byte_counts(promised[-1], dtype) if senders else ()))
        arrived = messages.send_unchecked(turn, {dst: messages.pack(value)}, pattern, counts)

    def finish() -> Joined:
        if not senders:
            return value, axes, None
        received = arrived()
        extents = _read_labels(received.labels, absent, own, axes) if turn.check else promised
        return value, *_join(turn, value, axes, extents, absent, received)

    return finish


def _agreed_shapes(turn: Turn, value: Value, axes: Sequence[Axis]) -> tuple[Hashable, ...]:
    """The part of each shape that must be the same on all ranks, and the dim."""
    shapes: list[Hashable] = []
    for shape, (dim, _, is_new) in zip(value.shapes, axes, strict=True):
        extents = [*shape, is_new]
        extents[dim : dim + (not is_new)] = (-1,)
        shapes.append((len(shape), dim) if "pad" in turn.options else tuple(extents))
    for leaf, (kind, _, _) in enumerate(value.specs) if value.has_text else ():
        if kind == STRINGS:  # it travels as one text, which has no axis
            shapes[leaf] = turn.options["dim"]
    return tuple(shapes)


def _learn_form(
    turn: Turn, agreement: Agreement, value: Value, axes: Sequence[Axis]
) -> tuple[Value, Shapes, Sequence[Axis]]:
    """One more round, in which a rank that has a value describes it to those without."""
    first = min(set(range(turn.size)).difference(agreement.without_value))
    form = []
    if turn.rank == first:
        form = [*skeleton.describe(value), value.shapes, messages.sent_shapes(value)]
    notes = turn.share(json.dumps([turn.options["dim"], *form]).encode())
    dim, description, refusal, shapes, sent = json.loads(notes[first])
    if refusal:
        raise ArgumentError(refusal)
    try:
        theirs, *others = [
            gather_axes(shapes, given, False, None, turn.rank, turn.size)
            for given in [dim, *{json.loads(notes[rank])[0] for rank in agreement.without_value}]
        ]
    except LeafRefused:
        raise turn.explain(agreement.headers) from None
    if any(other != theirs for other in others):
        raise turn.explain(agreement.headers)
    if value.x is None:
        return skeleton.Described(description), sent, theirs
    return value, sent, axes


def _read_labels(
    labels: Sequence[bytes], absent: Sequence[int], like: Shapes, axes: Sequence[Axis]
) -> list[_Extents]:
    """A label has the extents of all leaves, which have as many dims as `like`."""
    ones = [1] * len(labels)
    if absent:
        labels = list(labels)
        for rank in absent:
            labels[rank], ones[rank] = bytes(8 * sum(map(len, like))), 0
    table, width, start, leaves = array("q", b"".join(labels)), len(labels[0]) // 8, 0, []
    for shape, (dim, _, is_new) in zip(like, axes, strict=True):
        extents: _Extents = []
        for column in range(start, start + len(shape)):
            extents.append(table[column::width])
        start += len(shape)
        if is_new:
            extents.insert(dim, ones)
        leaves.append(extents)
    return leaves


def _byte_counts(extents: _Extents, dtype: torch.dtype) -> list[int]:
    return list(map(math.prod, zip(*extents, itertools.repeat(dtype.itemsize))))


def _join(
    turn: Turn,
    like: Value,
    axes: Sequence[Axis],
    extents: Sequence[_Extents],
    absent: Sequence[int],
    received: Received,
) -> tuple[list[Axis], list[Any]]:
    """The axes with every rank's length, and the joined leaves."""
    pad, found, leaves, parts = turn.options.get("pad"), [], [], None
    for leaf, (kind, dtype, place) in enumerate(like.specs):
        (dim, _, is_new), own = axes[leaf], extents[leaf]
        found.append(Axis(dim, list(own[dim]), is_new))
        shape = list(map(max, own))
        shape[dim] = sum(own[dim])
        # Then the ranks' bytes, end to end, are the result.
        is_in_order = pad is None and kind not in TEXT and math.prod(shape[:dim]) == 1
        if is_in_order and len(axes) == 1:
            data = received.host if place == "cpu" else received.device
        else:
            parts = parts or _split(received, like, extents)
            if not is_in_order:
                shapes = list(zip(*own, strict=True))
                present = [(p, shapes[r]) for r, p in enumerate(parts[leaf]) if r not in absent]
                leaves.append(_join_by_shape(turn, like, leaf, present, dim))
                continue
            data = torch.cat(parts[leaf])
        data = data.view(dtype).resize_(shape)
        leaves.append(data if place == "cpu" else move(data, messages.device_of(turn, like, leaf)))
    return found, leaves


def _split(
    received: Received, like: Value, extents: Sequence[_Extents]
) -> list[tuple[Tensor, ...]]:
    """Each leaf's bytes from each rank. A buffer has one rank's leaves after another's."""
    parts: list[tuple[Tensor, ...]] = [()] * len(extents)
    for buffer, is_host in (received.host, True), (received.device, False):
        if leaves := [i for i, spec in enumerate(like.specs) if (spec[2] == "cpu") is is_host]:
            counts = [_byte_counts(extents[leaf], like.specs[leaf][1]) for leaf in leaves]
            pieces = buffer.split_with_sizes([*itertools.chain(*zip(*counts, strict=True))])
            for position, leaf in enumerate(leaves):
                parts[leaf] = pieces[position :: len(leaves)]
    return parts


def _join_by_shape(
    turn: Turn, like: Value, leaf: int, parts: Sequence[tuple[Tensor, Sequence[int]]], dim: int
) -> Any:
    """One leaf, from the bytes and the shape of each rank that has it."""
    (kind, dtype, _), pad = like.specs[leaf], turn.options.get("pad")
    if kind in TEXT:
        return _join_texts(turn, like, leaf, [restore(data, kind) for data, _ in parts])
    tensors = [from_bytes(data, carrier(dtype), shape) for data, shape in parts]
    joined = torch.cat(tensors, dim) if pad is None else _cat_padded(like, leaf, tensors, dim, pad)
    return messages.own_copy(turn, like, leaf, joined)


def _join_texts(turn: Turn, like: Value, leaf: int, parts: list[Any]) -> Any:
    if like.specs[leaf][0] != STRINGS:
        return parts
    numpy = importlib.import_module("numpy")
    join = numpy.stack if "stack" in turn.options or not parts[0].ndim else numpy.concatenate
    try:
        return join(parts, turn.options["dim"] if parts[0].ndim else 0)
    except ValueError as error:
        reason = f"cannot be joined ({error}). Give it the same other dims on every rank."
        raise like.error(leaf, reason) from None


def _cat_padded(like: Value, leaf: int, parts: list[Tensor], dim: int, pad: Any) -> Tensor:
    lengths = [part.shape[dim] for part in parts]
    widths = {(*part.shape[:dim], sum(lengths), *part.shape[dim + 1 :]) for part in parts}
    if len(widths) == 1:
        return torch.cat(parts, dim)
    result = parts[0].new_empty([max(extents) for extents in zip(*widths, strict=True)])
    result.fill_(_padding(like, leaf, pad))
    for block, part in zip(result.split_with_sizes(lengths, dim), parts, strict=True):
        block[tuple(map(slice, part.shape))].copy_(part)
    return result


def _padding(like: Value, leaf: int, pad: Any) -> Any:
    """`pad` in the leaf's dtype, as the number with those bits in its carrier dtype."""
    dtype = like.specs[leaf][1]
    try:
        padding = torch.tensor(pad, dtype=dtype, device=CPU)
        if dtype.is_floating_point or dtype.is_complex or padding.item() == pad:
            return padding.view(carrier(dtype)).item()
    except (RuntimeError, TypeError, ValueError, OverflowError):
        pass
    raise like.error(
        leaf,
        f"is {dtype_name(dtype)}, which cannot hold pad={pad}. "
        "Pass a pad that it can hold, or gather it in a call of its own.",
    )
