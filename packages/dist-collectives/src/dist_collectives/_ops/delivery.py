"""The work behind the operations that move whole values from rank to rank."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._errors import ArgumentError
from .._protocol.call import Call
from .._values import skeleton
from .._values.value import Value
from . import arguments, messages
from .messages import Pattern, Received


def deliver(
    call: Call,
    outgoing: Mapping[int, Value],
    due: Mapping[int, Value],
    every: Sequence[Value],
    pattern: Pattern = "few pairs",
    recording: Sequence[int] = (),
) -> Callable[[], tuple[list[Any], Sequence[int]]]:
    """Send each of `outgoing` to its rank, or one value to EVERYONE if the pattern is shared.

    `due` maps each rank that sends to us to a value of our own with the same form; a checked call
    may have None there. An unchecked call needs `every`: values with all the call's device types.
    The returned function gives the value from each rank of `due`, and the first one's `recording`.
    """
    if call.check:
        packed = {rank: messages.pack(value, list(recording)) for rank, value in outgoing.items()}
        arrived = messages.send(call, packed, pattern, due)
        if call.any_form and call.unlike:
            arrived = functools.cache(arrived)
            _require_equal_tensor_types(call, arrived().labels)
    else:
        packed = {rank: messages.pack(value) for rank, value in outgoing.items()}
        specs = [spec for value in every for spec in value.specs]
        expected = [
            (due[rank].specs, due[rank].shapes) if rank in due else ((), ())
            for rank in range(call.size)
        ]
        arrived = messages.send_unchecked(call, packed, pattern, specs, expected)

    def finish() -> tuple[list[Any], Sequence[int]]:
        received = arrived()
        values = [_unpack(call, received, rank, like) for rank, like in due.items()]
        if call.check and due:
            return values, messages.read_label(received.labels[next(iter(due))])[2]
        return values, recording

    return finish


def _require_equal_tensor_types(call: Call, labels: Sequence[bytes]) -> None:
    """At one place of equal nestings, tensors of different dtypes or devices are a mistake."""
    seen: dict[tuple[str, int], list[str]] = {}
    for _, (_, specs), _, nesting in map(messages.read_label, set(labels)):
        for leaf, spec in enumerate(specs):
            if spec[0] == "tensor" and seen.setdefault((nesting, leaf), spec) != spec:
                raise call.explain()


def _unpack(call: Call, received: Received, rank: int, like: Value) -> Any:
    shapes = like.shapes
    if call.check:
        shapes, description, *_ = messages.read_label(received.labels[rank])
        if (
            like.x is None
            or skeleton.is_none(description)
            or (call.any_form and rank in call.unlike)
        ):
            like = skeleton.Described(description)
    leaves = messages.views(received, rank, like.specs, shapes)
    return like.rebuild([messages.own_copy(call, like, i, leaf) for i, leaf in enumerate(leaves)])


def require_template(call: Call, name: str, x: Any, is_source: bool) -> None:
    if x is None and not is_source and not call.check:
        raise ArgumentError(
            f"{name} is None, so with check=False this rank cannot know what it will receive. "
            "Pass a value of the same form on every rank, or leave the check on."
        )


def chunk_values(call: Call, chunks: Any) -> list[Value]:
    chunks = arguments.one_per_rank(chunks, call.size)
    return [Value(chunk, f"chunks[{rank}]") for rank, chunk in enumerate(chunks)]
