"""Move whole values as bytes: one transfer for CPU data and one for device data, at most."""

import functools
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _sketch
from ._call import NOTE_BYTES, Call
from ._leaves import Spec
from ._memory import CPU, as_bytes, carrier, empty_bytes, from_bytes, join, move, read, wrap
from ._value import Value

EVERYONE = -1
Shapes = Sequence[Sequence[int]]
# Who gets parcels: everyone the same one, a few pairs of ranks each their own, or every pair.
Pattern = Literal["shared", "few pairs", "all pairs"]
# How much of every parcel fits in the handshake.
_NOTHING, _LABELS, _EVERYTHING = range(3)
# What a rank's parcels ask of the devices: nothing, to know them, or to carry bytes.
_UNUSED, _KNOWN, _CARRYING = range(3)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Parcel(NamedTuple):
    """A label in JSON, and the bytes of the CPU leaves and of the device leaves.

    With `lands_on_device`, the receiver makes device tensors from the CPU bytes.
    """

    label: bytes
    host: Sequence[Tensor]
    device: Sequence[Tensor] = ()
    lands_on_device: bool = False


class Delivery(NamedTuple):
    """What arrived. `host` and `device` hold each rank's bytes end to end."""

    labels: Sequence[bytes]
    host: Tensor
    host_counts: Sequence[int]
    device: Tensor
    device_counts: Sequence[int]


def pack(value: Value, *, describe: bool = False) -> Parcel:
    """The value's bytes, labelled with its shapes and, for ranks that passed None, its form."""
    host: list[Tensor] = []
    device: list[Tensor] = []
    for tensor, spec in zip(value.tensors, value.specs, strict=True):
        (host if spec[2] == "cpu" else device).append(as_bytes(tensor))
    if describe:
        return Parcel(_encode([value.shapes, _sketch.sketch(value)]).encode(), host, device)
    return Parcel(_label(value.shapes), host, device)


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
    cargo: Mapping[int, Sequence[Tensor]],
    counts: Sequence[int],
    pattern: Pattern,
) -> Tensor:
    transport = call.transport("cpu" if to_host else "device")
    send = join([piece for pieces in cargo.values() for piece in pieces], transport.device)
    recv = empty_bytes(sum(counts), transport.device)
    if pattern != "shared":
        send_counts = [_count(cargo.get(rank, ())) for rank in range(call.size)]
        move_bytes = transport.exchange if pattern == "all pairs" else transport.send_receive
        move_bytes(send, send_counts, recv, counts, call.timeout)
    elif any(counts):
        transport.gather(send, recv, counts, call.timeout)
    return move(recv, CPU) if to_host else recv


def deliver(call: Call, parcels: Mapping[int, Parcel], pattern: Pattern) -> Delivery:
    """Shake hands and move `parcels`, keyed by rising rank, or by EVERYONE if shared."""
    # The note is: what fits, what is asked of the devices, the number of parcels, their ranks,
    # three sizes for each, and then what fits.
    table = array("q", [_NOTHING, _UNUSED, len(parcels), *parcels])
    for parcel in parcels.values():
        table.extend((len(parcel.label), _count(parcel.host), _count(parcel.device)))
        if parcel.device or parcel.lands_on_device:
            table[1] = _KNOWN
    sizes = table[3 + len(parcels) :]
    if any(sizes[2::3]):
        table[1] = _CARRYING
    room = NOTE_BYTES - 8 * len(table) - sum(sizes[0::3])
    table[0] = _NOTHING if room < 0 else _LABELS if room < sum(sizes[1::3]) else _EVERYTHING
    note = [table.tobytes()]
    if table[0] >= _LABELS:
        note += [parcel.label for parcel in parcels.values()]
    if table[0] == _EVERYTHING:
        note += [read(piece) for parcel in parcels.values() for piece in parcel.host]

    notes = call.agree(b"".join(note))
    address = EVERYONE if pattern == "shared" else call.rank
    fits, on_device, counts, labels, data = zip(*[_find(n, address) for n in notes], strict=True)
    _, host_counts, device_counts = zip(*counts, strict=True)
    if min(fits) == _EVERYTHING:
        host = wrap(b"".join(data))
    elif min(fits) == _LABELS:
        cargo = {rank: parcel.host for rank, parcel in parcels.items()}
        host = _transfer(call, True, cargo, host_counts, pattern)
    else:
        cargo = {rank: [wrap(parcel.label), *parcel.host] for rank, parcel in parcels.items()}
        totals = [label + host for label, host, _ in counts]
        both = _transfer(call, True, cargo, totals, pattern)
        pieces = both.split_with_sizes([n for count in counts for n in count[:2]])
        labels, host = tuple(map(read, pieces[0::2])), torch.cat(pieces[1::2])
    device = host
    if _CARRYING in on_device:
        cargo = {rank: parcel.device for rank, parcel in parcels.items()}
        device = _transfer(call, False, cargo, device_counts, pattern)
    elif _KNOWN in on_device:
        device = empty_bytes(0, call.transport("device").device)
    return Delivery(labels, host, host_counts, device, device_counts)


def _find(note: bytes, address: int) -> tuple[int, int, Sequence[int], bytes, bytes]:
    """Read one rank's note for the parcel that it addressed to us."""
    fits, on_device, number = array("q", note[:24])
    ranks = array("q", note[24 : 24 + 8 * number])
    if address not in ranks:
        return fits, on_device, (0, 0, 0), b"", b""
    start = 24 + 32 * number
    sizes = array("q", note[24 + 8 * number : start])
    at = 3 * ranks.index(address)
    label = start + sum(sizes[0:at:3])
    data = start + sum(sizes[0::3]) + sum(sizes[1:at:3])
    counts = sizes[at : at + 3]
    return fits, on_device, counts, note[label : label + counts[0]], note[data : data + counts[1]]


def deliver_unchecked(
    call: Call,
    parcels: Mapping[int, Parcel],
    pattern: Pattern,
    specs: Sequence[Spec],
    expected: Sequence[tuple[Sequence[Spec], Shapes]],
) -> Delivery:
    """Move `parcels`, given the leaves to expect from each rank and all leaves of the call."""
    call.agree()
    host_counts, device_counts = [0] * call.size, [0] * call.size
    for rank, leaves in enumerate(expected):
        for (_, dtype, place), shape in zip(*leaves, strict=True):
            counts = host_counts if place == "cpu" else device_counts
            counts[rank] += math.prod(shape) * dtype.itemsize
    host = device = empty_bytes(0)
    if any(spec[2] == "cpu" for spec in specs):
        cargo = {rank: parcel.host for rank, parcel in parcels.items()}
        host = _transfer(call, True, cargo, host_counts, pattern)
    if any(spec[2] != "cpu" for spec in specs):
        cargo = {rank: parcel.device for rank, parcel in parcels.items()}
        device = _transfer(call, False, cargo, device_counts, pattern)
    return Delivery((), host, host_counts, device, device_counts)


def views(delivery: Delivery, rank: int, specs: Sequence[Spec], shapes: Shapes) -> list[Tensor]:
    """The leaves from one rank, still in the buffer and with their carrier dtypes."""
    starts = [sum(delivery.host_counts[:rank]), sum(delivery.device_counts[:rank])]
    buffers = (delivery.host, delivery.device)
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
    wire = call.channel.device.device
    return wire if wire.type == device_type else torch.device(device_type)


def device_of(call: Call, like: Value, index: int) -> torch.device:
    """Where a received leaf belongs on this rank."""
    return like.tensors[index].device if like.tensors else own_device(call, like.specs[index][2])


def land(call: Call, like: Value, index: int, received: Tensor) -> Tensor:
    """A received leaf as a tensor that owns its memory, with its dtype and on its device."""
    shares_buffer = received.untyped_storage().nbytes() != received.nbytes
    owned = received.to(device_of(call, like, index), copy=shares_buffer)
    return owned.view(like.specs[index][1]).detach()
