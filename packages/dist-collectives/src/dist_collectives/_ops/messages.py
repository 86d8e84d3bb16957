"""Move whole values as bytes: one transfer for CPU data and one for device data, at most."""

import functools
import json
import math
import operator
import struct
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.handshake import NOTE_BYTES, Agreement
from .._protocol.request import nesting_digest
from .._protocol.turn import Turn
from .._transport.base import Completion
from .._values import skeleton
from .._values.memory import CPU, carrier, empty_bytes, from_bytes, join, move, read, wrap
from .._values.nesting import Value
from . import arguments
from .base import Shapes

EVERYONE = -1
# Who gets messages: everyone the same one; one rank for each sender, all of one form; a few pairs
# of ranks each their own; or every pair.
Pattern = Literal["shared", "one each", "few pairs", "all pairs"]
# How much of every message fits in the handshake.
_NOTHING, _SIZES, _LABELS, _EVERYTHING = range(4)
# A note starts with: what fits, what is asked of the devices, whether there is a refusal, and the
# number of messages. Then come, as far as they fit, the sizes of each, and each one's label and
# CPU data. The sizes are those of its label, its CPU data and its device data.
_START, _COUNTS = struct.Struct("<BB?I"), struct.Struct("<qqq")
# What a rank's messages ask of the devices: nothing, to know them, or to carry bytes.
_UNUSED, _KNOWN, _CARRYING = range(3)
_USUAL_START = bytes([_EVERYTHING, _UNUSED, False])
_NBYTES = operator.attrgetter("nbytes")


class Message(NamedTuple):
    """A label, the CPU leaves and the device leaves.

    With `needs_device`, the receiver makes device tensors from the CPU bytes.
    `refusal` says why a rank without such a nesting could not rebuild the value, if that is so.
    """

    label: bytes
    host: Sequence[Tensor]
    device: Sequence[Tensor] = ()
    needs_device: bool = False
    refusal: str = ""


class Received(NamedTuple):
    """Each rank's label, which may be empty even with a message, and their bytes end to end."""

    labels: Sequence[bytes]
    host: Tensor
    host_counts: Sequence[int]
    device: Tensor


def pack(value: Value, label: bytes = b"", refusal: str = "") -> Message:
    if value.device is None:
        return Message(label, value.tensors, (), False, refusal)
    host: list[Tensor] = []
    device: list[Tensor] = []
    for tensor, spec in zip(value.tensors, value.specs, strict=True):
        (host if spec[2] == "cpu" else device).append(tensor)
    return Message(label, host, device, False, refusal)


def sent_shapes(value: Value) -> Shapes:
    """Unlike the value's own shapes, these have the length of a text."""
    return [tensor.shape for tensor in value.tensors] if value.has_text else value.shapes


def transfer(
    turn: Turn,
    to_host: bool,
    data: Mapping[int, Sequence[Tensor]],
    counts: Sequence[int],
    pattern: Pattern,
    done: Completion | None = None,
) -> Tensor:
    """Send `data`, keyed as `send` keys messages, and receive `counts[r]` bytes from rank r."""
    done = done or turn.completion
    transport = turn.transport("cpu" if to_host else "device")
    outgoing = join([piece for pieces in data.values() for piece in pieces], transport.device)
    recv = empty_bytes(sum(counts), transport.device)
    if pattern != "shared":
        send_counts = [sum(map(_NBYTES, data.get(rank, ()))) for rank in range(turn.size)]
        move_bytes = transport.exchange if pattern == "all pairs" else transport.send_receive
        move_bytes(outgoing, send_counts, recv, counts, done)
    elif any(counts):
        transport.gather(outgoing, recv, counts, done)
    return recv


def send(
    turn: Turn,
    messages: Mapping[int, Message],
    pattern: Pattern,
    senders: Container[int],
    any_form: bool = False,
) -> tuple[Agreement, Callable[[], Received]]:
    """Shake hands and issue `messages`: one, or one for each rank in order.

    They are keyed by rank, or by EVERYONE if shared. Of the ranks that have any, only `senders`
    have one for us. Once the call is complete, the returned function gives what arrived.
    """
    note, sizes, refusal = _note(messages)
    agreement = turn.agree(note, None, any_form)
    fits, on_device, refused, ours, last = _EVERYTHING, _UNUSED, False, [], None
    for rank, note in enumerate(agreement.notes):
        if note is not last:  # a tree gives equal notes as one object
            part, last = _part_for(turn.rank, note), note
            if not note.startswith(_USUAL_START):
                its_fit, use, refuses, _ = _START.unpack_from(note)
                fits, on_device = min(fits, its_fit), max(on_device, use)
                refused |= refuses
        ours.append(part if rank in senders else _NO_MESSAGE)
    if refused and agreement.unlike:
        raise ArgumentError(max(turn.share(refusal.encode())).decode())
    counts, labels, in_notes = zip(*ours, strict=True)
    if fits == _NOTHING:
        counts = _exchange_sizes(turn, dict(zip(messages, sizes, strict=True)), ours, pattern)
    _, host_counts, device_counts = zip(*counts, strict=True)
    if fits == _EVERYTHING:
        host = wrap(b"".join(in_notes))
    elif fits == _LABELS:
        data = {rank: message.host for rank, message in messages.items()}
        host = transfer(turn, True, data, host_counts, pattern)
    else:
        data = {rank: [wrap(message.label), *message.host] for rank, message in messages.items()}
        host = transfer(turn, True, data, [label + size for label, size, _ in counts], pattern)
    device = host
    if on_device == _CARRYING:
        data = {rank: message.device for rank, message in messages.items()}
        device = transfer(turn, False, data, device_counts, pattern)
    elif on_device == _KNOWN:
        device = empty_bytes(0, turn.transport("device").device)

    def received() -> Received:
        if fits >= _LABELS:
            return Received(labels, move(host, CPU), host_counts, device)
        pieces = move(host, CPU).split_with_sizes([n for count in counts for n in count[:2]])
        return Received(list(map(read, pieces[0::2])), torch.cat(pieces[1::2]), host_counts, device)

    return agreement, received


# The sizes of a message, and its label and CPU data if they came in the handshake.
_Part = tuple[Sequence[int], bytes, bytes]
_NO_MESSAGE: _Part = (0, 0, 0), b"", b""
_UNKNOWN_SIZES: _Part = (-1, -1, -1), b"", b""


def _note(messages: Mapping[int, Message]) -> tuple[bytes, list[bytes], str]:
    """The note, each message's sizes, and any refusal.

    The note names no rank, so equal shapes give notes that travel as one.
    """
    refusal, use, labels, sizes, room = "", _UNUSED, [], [], NOTE_BYTES - _START.size
    left = room
    for label, host, device, needs_device, reason in messages.values():
        host_bytes, device_bytes = sum(map(_NBYTES, host)), sum(map(_NBYTES, device))
        labels.append(label)
        sizes.append(_COUNTS.pack(len(label), host_bytes, device_bytes))
        left -= _COUNTS.size + len(label) + host_bytes
        refusal = refusal or reason
        if device or needs_device:
            use = max(use, _CARRYING if device_bytes else _KNOWN)
    number, parts = len(sizes), list(sizes)
    if left >= 0:
        fits = _EVERYTHING
        for message in messages.values():
            parts += message.label, *map(read, message.host)
    else:
        if len(set(sizes)) == len(set(labels)) == 1:
            number, labels, parts = 1, labels[:1], parts[:1]  # it stands for all
        room -= _COUNTS.size * number
        fits = _NOTHING if room < 0 else _SIZES if room < sum(map(len, labels)) else _LABELS
        parts = [] if fits == _NOTHING else parts if fits == _SIZES else parts + labels
    return _START.pack(fits, use, bool(refusal), number) + b"".join(parts), sizes, refusal


def _part_for(rank: int, note: bytes) -> _Part:
    """What a note has of its message for `rank`."""
    fits, _, _, number = _START.unpack_from(note)
    if not number or fits == _NOTHING:
        return _UNKNOWN_SIZES if number else _NO_MESSAGE
    label, at = _START.size + _COUNTS.size * number, _START.size
    if number > 1:
        at += _COUNTS.size * rank
        for label_bytes, host_bytes, _ in _COUNTS.iter_unpack(note[_START.size : at]):
            label += label_bytes + (host_bytes if fits == _EVERYTHING else 0)
    counts = _COUNTS.unpack_from(note, at)
    data = label + counts[0]
    return counts, note[label:data], note[data : data + counts[1]]


def _exchange_sizes(
    turn: Turn, sizes: Mapping[int, bytes], ours: Sequence[_Part], pattern: Pattern
) -> tuple[Sequence[int], ...]:
    """One more round, in which each rank gets only the sizes of its own messages."""
    data = {rank: [wrap(size)] for rank, size in sizes.items()}
    counts = [0 if part is _NO_MESSAGE else _COUNTS.size for part in ours]
    table = transfer(turn, True, data, counts, pattern, Completion(turn.timeout))
    rows = _COUNTS.iter_unpack(read(move(table, CPU)))
    return tuple([next(rows) if count else (0, 0, 0) for count in counts])


def send_unchecked(
    turn: Turn,
    messages: Mapping[int, Message],
    pattern: Pattern,
    senders: Container[int],
    leaves: Iterable[tuple[str, Sequence[int]]],
) -> Callable[[], Received]:
    """`send`, given each leaf's device type and the bytes of it that each rank sends."""
    turn.agree()
    sent: dict[str, list[int]] = {}
    for place, sizes in leaves:
        side = "cpu" if place == "cpu" else "device"
        sent[side] = list(map(operator.add, sent[side], sizes) if side in sent else sizes)
    counts = {side: [n * (r in senders) for r, n in enumerate(sent[side])] for side in sent}
    longest = max(sent["cpu"]) if "cpu" in sent and pattern in ("shared", "one each") else 0
    buffers: dict[str, Tensor] = {}
    notes: Sequence[bytes] = ()
    if in_notes := 0 < longest <= NOTE_BYTES and turn.state.routes.meets_unchecked():
        own = b"".join([read(leaf) for message in messages.values() for leaf in message.host])
        notes = turn.share_unchecked(own.ljust(longest, b"\0"), turn.completion)
    elif "cpu" in sent:
        data = {rank: message.host for rank, message in messages.items()}
        buffers["cpu"] = transfer(turn, True, data, counts["cpu"], pattern)
    if "device" in sent:
        data = {rank: message.device for rank, message in messages.items()}
        buffers["device"] = transfer(turn, False, data, counts["device"], pattern)

    def received() -> Received:
        host_counts = counts.get("cpu", ())
        parts = [note[:count] for note, count in zip(notes, host_counts, strict=in_notes)]
        host = move(buffers["cpu"], CPU) if "cpu" in buffers else wrap(b"".join(parts))
        return Received((), host, host_counts, buffers.get("device", host))

    return received


def route_to(turn: Turn, address: int) -> tuple[Pattern, range]:
    """If all messages go to one address: their pattern, and who may have one for this rank."""
    if address == EVERYONE:
        return "shared", range(turn.size)
    return "one each", range(turn.size if address == turn.rank else 0)


def own_device(turn: Turn, device_type: str) -> torch.device:
    """This rank's device of a type: the group's if it has one, else the current one."""
    wire = turn.state.routes.device.device
    return wire if wire.type == device_type else torch.device(device_type)


def device_of(turn: Turn, like: Value, index: int) -> torch.device:
    """Where a received leaf belongs on this rank."""
    place = like.specs[index][2]
    if place == "cpu":
        return CPU
    return like.tensors[index].device if like.data else own_device(turn, place)


def own_copy(turn: Turn, like: Value, index: int, received: Tensor) -> Tensor:
    """A received leaf as a tensor that owns its memory, with its dtype and on its device."""
    shares_buffer = received.untyped_storage().nbytes() != received.nbytes
    owned = received.to(device_of(turn, like, index), copy=shares_buffer)
    return owned.view(like.specs[index][1]).detach()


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
        packed = {rank: pack(value) for rank, value in outgoing.items()}
        places = {spec[2] for value in (*every, *incoming.values()) for spec in value.specs}
        counts = {place: [0] * turn.size for place in places}
        for rank, like in incoming.items():
            for (_, _, place), count in zip(like.specs, _sizes(like, like.shapes), strict=True):
                counts[place][rank] += count
        arrived = send_unchecked(turn, packed, pattern, incoming, counts.items())
        forms = [(like, like.shapes) for like in incoming.values()]
        return lambda: (_unpack(turn, arrived(), forms), recording)

    packed = {rank: _labelled(value, recording) for rank, value in outgoing.items()}
    agreement, arrived = send(turn, packed, pattern, incoming, any_form)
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
    label = [sent_shapes(value), description, list(recording), nesting_digest(value.form)]
    return pack(value, _encode(label).encode(), refusal)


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
            leaves.append(own_copy(turn, like, index, leaf))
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
