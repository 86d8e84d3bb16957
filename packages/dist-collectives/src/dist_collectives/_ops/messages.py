"""Move whole values as bytes: one transfer for CPU data and one for device data, at most."""

import functools
import json
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol import handshake
from .._protocol.call import Call
from .._values import skeleton
from .._values.leaves import Spec
from .._values.raw import CPU, as_bytes, carrier, empty_bytes, from_bytes, join, move, read, wrap
from .._values.value import Value
from .base import Shapes

EVERYONE = -1
# Who gets messages: everyone the same one, a few pairs of ranks each their own, or every pair.
Pattern = Literal["shared", "few pairs", "all pairs"]
# How much of every message fits in the handshake.
_NOTHING, _LABELS, _EVERYTHING = range(3)
# What a rank's messages ask of the devices: nothing, to know them, or to carry bytes.
_UNUSED, _KNOWN, _CARRYING = range(3)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Message(NamedTuple):
    """A label in JSON, and the bytes of the CPU leaves and of the device leaves.

    With `needs_device`, the receiver makes device tensors from the CPU bytes.
    `refusal` says why a rank that passed None could not rebuild the value, if that is so.
    """

    label: bytes
    host: Sequence[Tensor]
    device: Sequence[Tensor] = ()
    needs_device: bool = False
    refusal: str = ""


class Received(NamedTuple):
    """What arrived. `host` and `device` hold each rank's bytes end to end."""

    labels: Sequence[bytes]
    host: Tensor
    host_counts: Sequence[int]
    device: Tensor
    device_counts: Sequence[int]


def pack(value: Value, recording: Sequence[int] | None = None) -> Message:
    """The value's bytes, labelled with its shapes; given `recording`, with its form and that."""
    host: list[Tensor] = []
    device: list[Tensor] = []
    for tensor, spec in zip(value.tensors, value.specs, strict=True):
        (host if spec[2] == "cpu" else device).append(as_bytes(tensor))
    if recording is None:
        return Message(_label(value.shapes), host, device)
    label = _encode([value.shapes, skeleton.describe(value), recording]).encode()
    return Message(label, host, device, refusal=skeleton.refusal(value))


@functools.lru_cache(maxsize=64)
def _label(shapes: Shapes) -> bytes:
    return _encode(shapes).encode()


@functools.lru_cache(maxsize=64)
def read_label(label: bytes) -> Any:
    """A label's contents, which callers must not change."""
    return json.loads(label)


def _count(pieces: Sequence[Tensor]) -> int:
    return sum([piece.numel() for piece in pieces])


def _transfer(
    call: Call,
    to_host: bool,
    data: Mapping[int, Sequence[Tensor]],
    counts: Sequence[int],
    pattern: Pattern,
) -> Tensor:
    transport = call.transport("cpu" if to_host else "device")
    outgoing = join([piece for pieces in data.values() for piece in pieces], transport.device)
    recv = empty_bytes(sum(counts), transport.device)
    if pattern != "shared":
        send_counts = [_count(data.get(rank, ())) for rank in range(call.size)]
        move_bytes = transport.exchange if pattern == "all pairs" else transport.send_receive
        move_bytes(outgoing, send_counts, recv, counts, call.completion)
    elif any(counts):
        transport.gather(outgoing, recv, counts, call.completion)
    return recv


def send(call: Call, messages: Mapping[int, Message], pattern: Pattern) -> Callable[[], Received]:
    """Shake hands and issue `messages`, keyed by rising rank, or by EVERYONE if shared.

    Once the call is complete, the returned function gives what arrived.
    """
    # The note is: what fits, what is asked of the devices, whether there is a refusal, the number
    # of messages, their ranks, three sizes for each, and then what fits.
    refusal = max([message.refusal for message in messages.values()], default="")
    table = array("q", [_NOTHING, _UNUSED, bool(refusal), len(messages), *messages])
    for message in messages.values():
        table.extend((len(message.label), _count(message.host), _count(message.device)))
        if message.device or message.needs_device:
            table[1] = _KNOWN
    sizes = table[4 + len(messages) :]
    if any(sizes[2::3]):
        table[1] = _CARRYING
    room = handshake.NOTE_BYTES - 8 * len(table) - sum(sizes[0::3])
    table[0] = _NOTHING if room < 0 else _LABELS if room < sum(sizes[1::3]) else _EVERYTHING
    note = [table.tobytes()]
    if table[0] >= _LABELS:
        note += [message.label for message in messages.values()]
    if table[0] == _EVERYTHING:
        note += [read(piece) for message in messages.values() for piece in message.host]

    notes = call.agree(b"".join(note))
    address = EVERYONE if pattern == "shared" else call.rank
    found = zip(*[_find(note, address) for note in notes], strict=True)
    fits, on_device, refused, counts, labels, in_notes = found
    if call.without_value and any(refused):
        raise ArgumentError(max(call.share(refusal.encode())).decode())
    _, host_counts, device_counts = zip(*counts, strict=True)
    if min(fits) == _EVERYTHING:
        host = wrap(b"".join(in_notes))
    elif min(fits) == _LABELS:
        data = {rank: message.host for rank, message in messages.items()}
        host = _transfer(call, True, data, host_counts, pattern)
    else:
        data = {rank: [wrap(message.label), *message.host] for rank, message in messages.items()}
        host = _transfer(call, True, data, [label + size for label, size, _ in counts], pattern)
    device = host
    if _CARRYING in on_device:
        data = {rank: message.device for rank, message in messages.items()}
        device = _transfer(call, False, data, device_counts, pattern)
    elif _KNOWN in on_device:
        device = empty_bytes(0, call.transport("device").device)

    def received() -> Received:
        if min(fits) > _NOTHING:
            return Received(labels, move(host, CPU), host_counts, device, device_counts)
        pieces = move(host, CPU).split_with_sizes([n for count in counts for n in count[:2]])
        sent_labels = list(map(read, pieces[0::2]))
        return Received(sent_labels, torch.cat(pieces[1::2]), host_counts, device, device_counts)

    return received


def _find(note: bytes, address: int) -> tuple[int, int, int, Sequence[int], bytes, bytes]:
    """Read one rank's note for the message that it addressed to us."""
    fits, on_device, refused, number = array("q", note[:32])
    ranks = array("q", note[32 : 32 + 8 * number])
    if address not in ranks:
        return fits, on_device, refused, (0, 0, 0), b"", b""
    start = 32 + 32 * number
    sizes = array("q", note[32 + 8 * number : start])
    at = 3 * ranks.index(address)
    label = start + sum(sizes[0:at:3])
    data = start + sum(sizes[0::3]) + sum(sizes[1:at:3])
    counts = sizes[at : at + 3]
    contents = note[label : label + counts[0]], note[data : data + counts[1]]
    return fits, on_device, refused, counts, *contents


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
        host = _transfer(call, True, data, host_counts, pattern)
    if any(spec[2] != "cpu" for spec in specs):
        data = {rank: message.device for rank, message in messages.items()}
        device = _transfer(call, False, data, device_counts, pattern)
    return lambda: Received((), move(host, CPU), host_counts, device, device_counts)


def views(received: Received, rank: int, specs: Sequence[Spec], shapes: Shapes) -> list[Tensor]:
    """The leaves from one rank, still in the buffer and with their carrier dtypes."""
    starts = [sum(received.host_counts[:rank]), sum(received.device_counts[:rank])]
    buffers = (received.host, received.device)
    leaves = []
    for (_, dtype, place), shape in zip(specs, shapes, strict=True):
        side = place != "cpu"
        stop = starts[side] + math.prod(shape) * dtype.itemsize
        leaves.append(from_bytes(buffers[side][starts[side] : stop], carrier(dtype), shape))
        starts[side] = stop
    return leaves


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
