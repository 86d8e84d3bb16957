"""The work behind the collectives that move whole values from rank to rank."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _arguments, _parcels, _sketch
from ._call import Call
from ._errors import ArgumentError
from ._value import Value


class Shipment:
    """Sends each of `outgoing` to its rank, or one value to EVERYONE if the pattern is shared.

    `due` maps each rank that sends to us to a value of our own with the same form; a checked call
    may have None there. An unchecked call needs `every`: values with all the call's device types.
    """

    def __init__(
        self,
        call: Call,
        outgoing: Mapping[int, Value],
        due: Mapping[int, Value],
        every: Sequence[Value],
        pattern: _parcels.Pattern = "few pairs",
    ) -> None:
        self._call, self._due = call, due
        parcels = {rank: _parcels.pack(v, describe=call.check) for rank, v in outgoing.items()}
        if call.check:
            self._delivery = _parcels.deliver(call, parcels, pattern)
            self._labels = {rank: _parcels.read_label(self._delivery.labels[rank]) for rank in due}
        else:
            specs = [spec for value in every for spec in value.specs]
            expected = [
                (due[rank].specs, due[rank].shapes) if rank in due else ((), ())
                for rank in range(call.size)
            ]
            self._delivery = _parcels.deliver_unchecked(call, parcels, pattern, specs, expected)

    def received(self) -> list[Any]:
        """The value from each rank of `due`."""
        return [self._unpack(rank, like) for rank, like in self._due.items()]

    def recording(self, rank: int) -> list[int]:
        """The leaves that were recording gradients on the sending rank."""
        if not self._call.check:
            return self._due[rank].recording()
        return _sketch.recording(self._labels[rank][1])

    def _unpack(self, rank: int, like: Value) -> Any:
        call, shapes = self._call, like.shapes
        if call.check:
            shapes, drawing = self._labels[rank]
            # Ranks with a value build it too, so that a form that cannot be sent fails on all.
            if call.without_value or like.x is None or not shapes:
                blank = _sketch.blank(drawing)
                like = blank if like.x is None or blank.x is None else like
        leaves = _parcels.views(self._delivery, rank, like.specs, shapes)
        return like.rebuild([_parcels.land(call, like, i, leaf) for i, leaf in enumerate(leaves)])


def require_template(call: Call, name: str, x: Any, is_source: bool) -> None:
    if x is None and not is_source and not call.check:
        raise ArgumentError(
            f"{name} is None, so with check=False this rank cannot know what it will receive. "
            "Pass a value of the same form on every rank, or leave the check on."
        )


def chunk_values(call: Call, chunks: Any) -> list[Value]:
    chunks = _arguments.one_per_rank(chunks, call.size)
    return [Value(chunk, f"chunks[{rank}]") for rank, chunk in enumerate(chunks)]


def broadcast(
    call: Call, x: Any, src: int | None, group_src: int | None
) -> tuple[Any, list[int], bool]:
    source = _arguments.root(call, "src", src, group_src)
    sends = call.rank == source
    require_template(call, "x", x, sends)
    value = Value(x)
    call.expect(value, value.shapes, optional=not sends)
    outgoing = {_parcels.EVERYONE: value} if sends else {}
    shipment = Shipment(call, outgoing, {source: value}, [value], "shared")
    return shipment.received()[0], shipment.recording(source), sends


def all_to_all(call: Call, chunks: Any, like: Sequence[Any] | None = None) -> list[Any]:
    """Without a check, `like` gives what each rank sends if that is not our own chunk's shape."""
    values = chunk_values(call, chunks)
    given = [value for value in values if value.x is not None] or values
    own = values[call.rank]
    if len({(value.form, value.specs) for value in given}) == 1:
        call.expect(given[0], None, optional=True)
        own = given[0] if call.check else own
    else:
        call.expect(Value(list(chunks), "chunks"), None)
    due = [own] * call.size if like is None else [Value(chunk) for chunk in like]
    outgoing = dict(enumerate(values))
    return Shipment(call, outgoing, dict(enumerate(due)), values, "all pairs").received()


def ring_shift(call: Call, x: Any, shift: int) -> Any:
    shift = _arguments.integer("shift", shift)
    call.options = f"shift={shift}"
    value = Value(x)
    call.expect(value, None, optional=True)
    after, before = (call.rank + shift) % call.size, (call.rank - shift) % call.size
    return Shipment(call, {after: value}, {before: value}, [value]).received()[0]
