"""Move whole values as bytes: one transfer for CPU data and one for device data, at most."""

import functools
import itertools
import json
import math
import struct
from array import array
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._cache import size_bounded_cache
from .._errors import ArgumentError
from .._protocol import handshake
from .._protocol.call import Call
from .._protocol.signature import nesting_digest
from .._transport.base import Completion
from .._values import skeleton
from .._values.leaves import Spec
from .._values.raw import CPU, as_bytes, carrier, empty_bytes, from_bytes, join, move, read, wrap
from .._values.value import Value
from .base import Shapes

EVERYONE = -1
# Who gets messages: everyone the same one, a few pairs of ranks each their own, or every pair.
Pattern = Literal["shared", "few pairs", "all pairs"]
# How much of every message fits in the handshake.
_NOTHING, _SIZES, _LABELS, _EVERYTHING = range(4)
# A note starts with: what fits, what is asked of the devices, whether there is a refusal, and the
# number of messages. Then come, as far as they fit, three sizes for each, the labels and the data.
_START = struct.Struct("<BB?I")
_SIZES_BYTES = 24
# What a rank's messages ask of the devices: nothing, to know them, or to carry bytes.
_UNUSED, _KNOWN, _CARRYING = range(3)
# The three sizes of a message, and its label and CPU data if they came in the handshake.
_Part = tuple[Sequence[int], bytes, bytes]
_NO_MESSAGE: _Part = (0, 0, 0), b"", b""
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Message(NamedTuple):
    """A label in JSON, and the bytes of the CPU leaves and of the device leaves.

    With `needs_device`, the receiver makes device tensors from the CPU bytes.
    `refusal` says why a rank without such a nesting could not rebuild the value, if that is so.
    """

    label: bytes
    host: Sequence[Tensor]
    device: Sequence[Tensor] = ()
    needs_device: bool = False
    refusal: str = ""


class Received:
    """What arrived. `host` and `device` hold each rank's bytes end to end."""

    def __init__(
        self,
        labels: Sequence[bytes],
        host: Tensor,
        host_counts: Sequence[int],
        device: Tensor,
        device_counts: Sequence[int],
    ) -> None:
        self.labels, self.host, self.device = labels, host, device
        self.host_counts, self._device_counts = host_counts, device_counts

    @functools.cached_property
    def starts(self) -> list[tuple[int, ...]]:
        """Where each rank's bytes start in the two."""
        counts = self.host_counts, self._device_counts
        return list(zip(*[itertools.accumulate(each, initial=0) for each in counts], strict=True))


def pack(value: Value, recording: Sequence[int] | None = None) -> Message:
    """The value's bytes, labelled with its shapes; given `recording`, with its form and that."""
    host: list[Tensor] = []
    device: list[Tensor] = []
    for tensor, spec in zip(value.tensors, value.specs, strict=True):
        (host if spec[2] == "cpu" else device).append(as_bytes(tensor))
    shapes = tuple([tensor.shape for tensor in value.tensors]) if value.has_text else value.shapes
    if recording is None:
        return Message(_label(shapes), host, device)
    description, refusal = skeleton.describe(value)
    label = _encode([shapes, description, recording, nesting_digest(value.form)]).encode()
    return Message(label, host, device, refusal=refusal)


@size_bounded_cache
def _label(shapes: Shapes) -> bytes:
    return _encode(shapes).encode()


@size_bounded_cache
def read_label(label: bytes) -> Any:
    """A label's contents, which callers must not change."""
    return json.loads(label)


def _count(pieces: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, pieces))


def transfer(
    call: Call,
    to_host: bool,
    data: Mapping[int, Sequence[Tensor]],
    counts: Sequence[int],
    pattern: Pattern,
    done: Completion | None = None,
) -> Tensor:
    """Send `data`, keyed as `send` keys messages, and receive `counts[r]` bytes from rank r."""
    done = done or call.completion
    transport = call.transport("cpu" if to_host else "device")
    outgoing = join([piece for pieces in data.values() for piece in pieces], transport.device)
    recv = empty_bytes(sum(counts), transport.device)
    if pattern != "shared":
        send_counts = [_count(data.get(rank, ())) for rank in range(call.size)]
        move_bytes = transport.exchange if pattern == "all pairs" else transport.send_receive
        move_bytes(outgoing, send_counts, recv, counts, done)
    elif any(counts):
        transport.gather(outgoing, recv, counts, done)
    return recv


def send(
    call: Call, messages: Mapping[int, Message], pattern: Pattern, senders: Container[int]
) -> Callable[[], Received]:
    """Shake hands and issue `messages`: one, or one for each rank in order.

    They are keyed by rank, or by EVERYONE if shared. Of the ranks that have any, only `senders`
    have one for us. Once the call is complete, the returned function gives what arrived.
    """
    refusal, use, own_labels, sizes = "", _UNUSED, [], []
    for label, host_pieces, device_pieces, needs_device, reason in messages.values():
        own_labels.append(label)
        sizes.append((len(label), _count(host_pieces), _count(device_pieces)))
        refusal = refusal or reason
        if device_pieces or needs_device:
            use = max(use, _CARRYING if sizes[-1][2] else _KNOWN)
    mine = _note(tuple(own_labels), tuple(sizes), use, bool(refusal))
    if mine[0] == _EVERYTHING:
        mine += b"".join([read(piece) for each in messages.values() for piece in each.host])
    notes = call.agree(mine)
    parsed = {note: _parse(note, call.rank) for note in set(notes)}
    each_fits, on_device, refused, _ = zip(*parsed.values(), strict=True)
    fits = min(each_fits)
    if call.unlike and any(refused):
        raise ArgumentError(max(call.share(refusal.encode())).decode())
    ours = [parsed[note][3] if rank in senders else None for rank, note in enumerate(notes)]
    counts, labels, in_notes = zip(*[part or _NO_MESSAGE for part in ours], strict=True)
    if fits == _NOTHING:
        counts = _exchange_sizes(call, dict(zip(messages, sizes, strict=True)), ours, pattern)
    _, host_counts, device_counts = zip(*counts, strict=True)
    if fits == _EVERYTHING:
        host = wrap(b"".join(in_notes))
    elif fits == _LABELS:
        data = {rank: message.host for rank, message in messages.items()}
        host = transfer(call, True, data, host_counts, pattern)
    else:
        data = {rank: [wrap(message.label), *message.host] for rank, message in messages.items()}
        host = transfer(call, True, data, [label + size for label, size, _ in counts], pattern)
    device = host
    if _CARRYING in on_device:
        data = {rank: message.device for rank, message in messages.items()}
        device = transfer(call, False, data, device_counts, pattern)
    elif _KNOWN in on_device:
        device = empty_bytes(0, call.transport("device").device)

    def received() -> Received:
        if fits >= _LABELS:
            return Received(labels, move(host, CPU), host_counts, device, device_counts)
        pieces = move(host, CPU).split_with_sizes([n for count in counts for n in count[:2]])
        sent_labels = list(map(read, pieces[0::2]))
        return Received(sent_labels, torch.cat(pieces[1::2]), host_counts, device, device_counts)

    return received


@size_bounded_cache
def _note(
    labels: Sequence[bytes], sizes: Sequence[tuple[int, int, int]], on_device: int, refused: bool
) -> bytes:
    """A note up to its data. It names no rank, so equal shapes give notes that travel as one."""
    room = handshake.NOTE_BYTES - _START.size
    if sum([_SIZES_BYTES + label + host for label, host, _ in sizes]) <= room:
        fits = _EVERYTHING
    else:
        if len(set(sizes)) == len(set(labels)) == 1:
            labels, sizes = labels[:1], sizes[:1]  # it stands for all
        room -= _SIZES_BYTES * len(sizes)
        fits = _NOTHING if room < 0 else _SIZES if room < sum(map(len, labels)) else _LABELS
    note = [_START.pack(fits, on_device, refused, len(sizes))]
    if fits >= _SIZES:
        note += [array("q", size).tobytes() for size in sizes]
    return b"".join([*note, *labels] if fits >= _LABELS else note)


@functools.lru_cache(maxsize=64)
def _parse(note: bytes, rank: int) -> tuple[int, int, bool, _Part | None]:
    """The start of a note, and what it has of its message for `rank`, if it has one."""
    fits, on_device, refused, number = _START.unpack_from(note)
    if not number or fits == _NOTHING:
        return fits, on_device, refused, _NO_MESSAGE if number else None
    start = _START.size + _SIZES_BYTES * number
    sizes, at = array("q", note[_START.size : start]), 0 if number == 1 else 3 * rank
    label = start + sum(sizes[0:at:3])
    data = start + sum(sizes[0::3]) + sum(sizes[1:at:3])
    counts = sizes[at : at + 3]
    part = counts, note[label : label + counts[0]], note[data : data + counts[1]]
    return fits, on_device, refused, part


def _exchange_sizes(
    call: Call, sizes: Mapping[int, Sequence[int]], ours: Sequence[_Part | None], pattern: Pattern
) -> tuple[Sequence[int], ...]:
    """One more round, in which each rank gets only the sizes of its own messages."""
    data = {rank: [wrap(array("q", size).tobytes())] for rank, size in sizes.items()}
    counts = [_SIZES_BYTES if part else 0 for part in ours]
    table = transfer(call, True, data, counts, pattern, Completion(call.timeout))
    rows = iter(move(table, CPU).view(torch.int64).view(-1, 3).tolist())
    return tuple([next(rows) if part else (0, 0, 0) for part in ours])


def send_unchecked(
    call: Call,
    messages: Mapping[int, Message],
    pattern: Pattern,
    specs: Sequence[Spec],
    expected: Sequence[tuple[Sequence[Spec], Shapes]],
) -> Callable[[], Received]:
    """`send`, given the leaves to expect from each rank and all leaves of the call."""
    call.agree()
    host_counts, device_counts = [0] * call.size, [0] * call.size
    for rank, leaves in enumerate(expected):
        for (_, dtype, place), shape in zip(*leaves, strict=True):
            counts = host_counts if place == "cpu" else device_counts
            counts[rank] += math.prod(shape) * dtype.itemsize
    host = device = empty_bytes(0)
    if any(spec[2] == "cpu" for spec in specs):
        data = {rank: message.host for rank, message in messages.items()}
        host = transfer(call, True, data, host_counts, pattern)
    if any(spec[2] != "cpu" for spec in specs):
        data = {rank: message.device for rank, message in messages.items()}
        device = transfer(call, False, data, device_counts, pattern)
    return lambda: Received((), move(host, CPU), host_counts, device, device_counts)


def views(received: Received, rank: int, specs: Sequence[Spec], shapes: Shapes) -> list[Tensor]:
    """The leaves from one rank, still in the buffer and with their carrier dtypes."""
    starts = list(received.starts[rank])
    buffers = (received.host, received.device)
    leaves = []
    for (_, dtype, place), shape in zip(specs, shapes, strict=True):
        side = place != "cpu"
        stop = starts[side] + math.prod(shape) * dtype.itemsize
        leaves.append(from_bytes(buffers[side][starts[side] : stop], carrier(dtype), shape))
        starts[side] = stop
    return leaves


def senders_to(call: Call, address: int) -> range:
    """Who may have a message for this rank, if all messages go to one address."""
    return range(call.size if address in (EVERYONE, call.rank) else 0)


def pattern_for(address: int) -> Pattern:
    return "shared" if address == EVERYONE else "few pairs"


def own_device(call: Call, device_type: str) -> torch.device:
    """This rank's device of a type: the group's if it has one, else the current one."""
    wire = call.state.routes.device.device
    return wire if wire.type == device_type else torch.device(device_type)


def device_of(call: Call, like: Value, index: int) -> torch.device:
    """Where a received leaf belongs on this rank."""
    return like.tensors[index].device if like.tensors else own_device(call, like.specs[index][2])


def own_copy(call: Call, like: Value, index: int, received: Tensor) -> Tensor:
    """A received leaf as a tensor that owns its memory, with its dtype and on its device."""
    shares_buffer = received.untyped_storage().nbytes() != received.nbytes
    owned = received.to(device_of(call, like, index), copy=shares_buffer)
    return owned.view(like.specs[index][1]).detach()
