"""The work behind the operations that move whole values from rank to rank."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._errors import ArgumentError
from .._protocol.handshake import Agreement
from .._protocol.request import nesting_digest
from .._protocol.turn import Turn
from .._values import skeleton
from .._values.memory import carrier, from_bytes
from .._values.value import Value
from . import arguments, messages
from .base import Shapes
from .messages import Message, Pattern, Received

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def deliver(
    turn: Turn,
    outgoing: Mapping[int, Value],
    incoming: Mapping[int, Value],
    every: Sequence[Value],
    pattern: Pattern = "few pairs",
    recording: Sequence[int] = (),
    any_form: bool = False,
) -> Callable[[], tuple[list[Any], Sequence[int]]]:
    """Send each of `outgoing` to its rank, or one value to EVERYONE if the pattern is shared.

    `incoming` maps each rank that sends to us, in order, to a value of our own with the same form.
    A checked call may have None there, or with `any_form` another. An unchecked call needs `every`:
    values with all the call's device types. The returned function gives the value from each rank
    of `incoming`, and the first one's `recording`.
    """
    if not turn.check:
        packed = {rank: messages.pack(value) for rank, value in outgoing.items()}
        places = {spec[2] for value in (*every, *incoming.values()) for spec in value.specs}
        counts = {place: [0] * turn.size for place in places}
        for rank, like in incoming.items():
            for (_, _, place), count in zip(like.specs, _sizes(like, like.shapes), strict=True):
                counts[place][rank] += count
        arrived = messages.send_unchecked(turn, packed, pattern, incoming, counts.items())
        forms = [(like, like.shapes) for like in incoming.values()]
        return lambda: (_unpack(turn, arrived(), forms), recording)

    packed = {rank: _labelled(value, recording) for rank, value in outgoing.items()}
    agreement, arrived = messages.send(turn, packed, pattern, incoming, any_form)
    unlike = agreement.unlike if any_form else ()
    if unlike:
        arrived = functools.cache(arrived)
        _require_equal_tensor_types(turn, agreement, arrived().labels)

    def finish() -> tuple[list[Any], Sequence[int]]:
        received, forms = arrived(), []
        labels = {label: json.loads(label) for label in set(received.labels) if label}
        for rank, like in incoming.items():
            shapes, description, *_ = labels[received.labels[rank]]
            is_other = like.x is None or skeleton.is_none(description) or rank in unlike
            forms.append((skeleton.Described(description) if is_other else like, shapes))
        first = labels[received.labels[min(incoming)]][2] if incoming else recording
        return _unpack(turn, received, forms), first

    return finish


def _labelled(value: Value, recording: Sequence[int]) -> Message:
    description, refusal = skeleton.describe(value)
    label = [messages.sent_shapes(value), description, list(recording), nesting_digest(value.form)]
    return messages.pack(value, _encode(label).encode(), refusal)


def _require_equal_tensor_types(turn: Turn, agreement: Agreement, labels: Sequence[bytes]) -> None:
    """At one place of equal nestings, tensors of different dtypes or devices are a mistake."""
    seen: dict[tuple[str, int], list[str]] = {}
    for _, (_, specs), _, nesting in map(json.loads, set(labels)):
        for leaf, spec in enumerate(specs):
            if spec[0] == "tensor" and seen.setdefault((nesting, leaf), spec) != spec:
                raise turn.explain(agreement.headers)


def _sizes(like: Value, shapes: Shapes) -> list[int]:
    pairs = zip(like.specs, shapes, strict=True)
    return [math.prod(shape) * dtype.itemsize for (_, dtype, _), shape in pairs]


def _unpack(turn: Turn, received: Received, forms: Sequence[tuple[Value, Shapes]]) -> list[Any]:
    buffers, starts, values = (received.host, received.device), [0, 0], []
    for like, shapes in forms:
        leaves = []
        for index, size in enumerate(_sizes(like, shapes)):
            _, dtype, place = like.specs[index]
            side = place != "cpu"
            data = buffers[side][starts[side] : starts[side] + size]
            starts[side] += size
            leaf = from_bytes(data, carrier(dtype), shapes[index])
            leaves.append(messages.own_copy(turn, like, index, leaf))
        values.append(like.rebuild(leaves))
    return values


def require_template(turn: Turn, name: str, x: Any, is_source: bool) -> None:
    if x is None and not is_source and not turn.check:
        raise ArgumentError(
            f"{name} is None, so with check=False this rank cannot know what it will receive. "
            "Pass a value of the same form on every rank, or leave the check on."
        )


def chunk_values(turn: Turn, chunks: Any) -> list[Value]:
    chunks = arguments.one_per_rank(chunks, turn.size)
    return [Value(chunk, f"chunks[{rank}]") for rank, chunk in enumerate(chunks)]
