"""The work behind every gather that joins the ranks' leaves along a dim."""

import importlib
import itertools
import json
import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.handshake import Agreement
from .._protocol.turn import Turn
from .._values import skeleton
from .._values.leaves import STRINGS, TEXT, LeafRefused, Spec, dtype_name, restore
from .._values.memory import CPU, carrier, from_bytes, move
from .._values.nesting import Value
from . import messages
from .arguments import gather_axes
from .base import Axis, Shapes
from .messages import EVERYONE, Received

_FIX = "Pass the same nesting, dtypes and dim on every rank, and pad= if other dims differ."

_NOBODY: Sequence[int] = ()

# A value of the result's form, the axes with every rank's length, and the joined leaves. Each text
# gives a list, and a rank that gets no result has None.
Joined = tuple[Value, Sequence[Axis], list[Any] | None]


# A rank's label has those extents of its leaves that may differ between ranks. For each place in
# the label, this has every rank's extent. A rank without a value has 0.
_Columns = Sequence[Sequence[int]]
_ANY = -1


class _Leaf(NamedTuple):
    """What the plan knows of one leaf.

    Attributes:
        shape: That of a rank's part, with any new dim, and with _ANY where the label tells.
        columns: The label's places for those dims. `length` is the one for the joined dim.
        unit: The bytes of a part for which the label has only ones.
        is_in_order: The ranks' bytes, end to end, are the result.
    """

    place: str
    shape: Sequence[int]
    columns: slice
    length: int
    unit: int
    is_in_order: bool


def concatenate(
    turn: Turn, value: Value, axes: Sequence[Axis], dst: int = EVERYONE
) -> Callable[[], Joined]:
    """Start a gather whose options are declared. Call the result once the call is complete."""
    # dim=1 and dim=-1 may mean the same, so the ranks compare each leaf's dim instead.
    compared = turn.options.copy()
    del compared["dim"]
    agreed, label = _split_shapes(turn, value, messages.sent_shapes(value), axes)
    layout = turn.expect(value, agreed, _lay_out, (), compared, "stack" not in compared, _FIX)
    pattern, senders = messages.route_to(turn, dst)
    absent = _NOBODY
    if turn.check:
        outgoing = {} if value.x is None else {dst: messages.pack(value, label.tobytes())}
        agreement, arrived = messages.send(turn, outgoing, pattern, senders)
        if absent := agreement.without_value:
            value, shapes, axes = _learn_form(turn, agreement, value, axes)
            agreed, label = _split_shapes(turn, value, shapes, axes)
            layout = _lay_out(value.specs, agreed)
    else:
        promised = [axis.sizes for axis in axes]
        counts = [(leaf.place, _byte_counts(leaf, promised)) for leaf in layout]
        outgoing = {dst: messages.pack(value)}
        arrived = messages.send_unchecked(turn, outgoing, pattern, senders, counts)

    def finish() -> Joined:
        if not senders:
            return value, axes, None
        received = arrived()
        columns = _read_labels(received.labels, absent, len(label)) if turn.check else promised
        return _join(turn, value, layout, axes, columns, absent, received)

    return finish


def _split_shapes(
    turn: Turn, value: Value, shapes: Shapes, axes: Sequence[Axis]
) -> "tuple[tuple[Hashable, ...], array[int]]":
    """For each leaf, its dim and the part of its shape that must agree; and the label."""
    is_padded = "pad" in turn.options and (turn.check or value.has_text)
    agreed, label = [], array("q")
    for shape, (dim, _, is_new), (kind, _, _) in zip(shapes, axes, value.specs, strict=True):
        extents = [*shape]
        if is_new:
            extents.insert(dim, 1)
        if is_padded or kind in TEXT:
            label.extend(extents)
            extents = [_ANY] * len(extents)
        else:
            label.append(extents[dim])
            extents[dim] = _ANY
        # An array of strings travels as one text, so its own dim is not that of its axis.
        agreed.append((turn.options["dim"] if kind == STRINGS else is_new, dim, *extents))
    return tuple(agreed), label


def _lay_out(specs: Sequence[Spec], shapes: Sequence[Any]) -> list[_Leaf]:
    leaves, start = [], 0
    for (_, dim, *shape), (kind, dtype, place) in zip(shapes, specs, strict=True):
        known = [extent for extent in shape if extent != _ANY]
        columns = slice(start, start := start + len(shape) - len(known))
        is_regular = len(shape) - len(known) == 1
        length = columns.start + (0 if is_regular else dim)
        is_in_order = is_regular and kind not in TEXT and math.prod(shape[:dim]) == 1
        unit = math.prod(known) * dtype.itemsize
        leaves.append(_Leaf(place, shape, columns, length, unit, is_in_order))
    return leaves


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


def _read_labels(labels: Sequence[bytes], absent: Sequence[int], width: int) -> _Columns:
    if absent:
        labels = [bytes(8 * width) if rank in absent else each for rank, each in enumerate(labels)]
    table = array("q", b"".join(labels)).tolist()
    return [table] if width == 1 else [table[column::width] for column in range(width)]


def _byte_counts(leaf: _Leaf, columns: _Columns) -> list[int]:
    return list(map(math.prod, zip(*columns[leaf.columns], itertools.repeat(leaf.unit))))


def _part_shapes(leaf: _Leaf, columns: _Columns) -> Iterator[list[int]]:
    for label in map(iter, zip(*columns[leaf.columns], strict=True)):
        yield [next(label) if extent == _ANY else extent for extent in leaf.shape]


def _join(
    turn: Turn,
    like: Value,
    layout: Sequence[_Leaf],
    axes: Sequence[Axis],
    columns: _Columns,
    absent: Sequence[int],
    received: Received,
) -> Joined:
    is_whole = len(layout) == 1 and layout[0].is_in_order  # the buffer itself is the result
    parts = () if is_whole else _split(received, like, layout, columns)
    found, results = [], []
    for index, leaf in enumerate(layout):
        (dim, _, is_new), (_, dtype, place) = axes[index], like.specs[index]
        lengths = list(columns[leaf.length])
        found.append(Axis(dim, lengths, is_new))
        if not leaf.is_in_order:
            of_ranks = enumerate(zip(parts[index], _part_shapes(leaf, columns), strict=True))
            present = [part for rank, part in of_ranks if rank not in absent]
            results.append(_join_by_shape(turn, like, index, present, dim))
            continue
        buffer = received.host if place == "cpu" else received.device
        data = (buffer if is_whole else torch.cat(parts[index])).view(dtype)
        if len(leaf.shape) > 1:
            shape = list(leaf.shape)
            shape[dim] = sum(lengths)
            data.resize_(shape)
        if place != "cpu":
            data = move(data, messages.device_of(turn, like, index))
        results.append(data)
    return like, found, results


def _split(
    received: Received, like: Value, layout: Sequence[_Leaf], columns: _Columns
) -> list[tuple[Tensor, ...]]:
    """Each leaf's bytes from each rank. A buffer has one rank's leaves after another's."""
    parts: list[tuple[Tensor, ...]] = [()] * len(layout)
    for buffer, is_host in (received.host, True), (received.device, False):
        if leaves := [i for i, spec in enumerate(like.specs) if (spec[2] == "cpu") is is_host]:
            counts = [_byte_counts(layout[leaf], columns) for leaf in leaves]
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
