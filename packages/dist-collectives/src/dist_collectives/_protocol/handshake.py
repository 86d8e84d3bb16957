"""The packets that open every checked call.

The header, and the second round in which ranks of different versions say so, never change: they
are how any two versions of this package understand each other.
"""

import functools
import json
from collections.abc import Callable, Sequence

from .._errors import MismatchError
from .._transport.base import PACKET_BYTES, Completion
from .._transport.negotiation import OFFER_BYTES
from .._values.raw import empty_bytes, read, wrap
from . import mismatch, signature
from .signature import HEADER, version_of
from .state import GroupState

_HEADER_BYTES = HEADER.size
NOTE_BYTES = PACKET_BYTES - OFFER_BYTES - _HEADER_BYTES
ANY_VALUE = bytes(8)
INVALID = b"\xff" * 8

# Several ranks' notes of one call as one, of the same length, that has their total.
Fold = Callable[[list[bytes]], bytes]


def meet(
    state: GroupState, digests: bytes, note: bytes, timeout: float, fold: Fold | None = None
) -> list[bytes]:
    """Every rank's first packet of a call. If all headers are equal, `fold` may leave only one."""
    packet = _packet(digests, note, signature.PROTOCOL_VERSION)
    return state.routes.meet(packet, timeout, fold and functools.partial(_merge, fold))


def _packet(digests: bytes, note: bytes, version: int) -> bytes:
    header = HEADER.pack(digests[:8], digests[8:], len(note), version)
    return header + note if len(note) <= NOTE_BYTES else header


def _merge(fold: Fold, packets: list[bytes]) -> bytes | None:
    header = packets[0][:_HEADER_BYTES]
    notes = [packet[_HEADER_BYTES:] for packet in packets if packet.startswith(header)]
    return header + fold(notes) if len(notes) == len(packets) else None


def equal_notes(packets: Sequence[bytes], length: int) -> list[bytes] | None:
    """The notes, in the usual case that all headers are equal and the notes are in the packets."""
    if length > NOTE_BYTES or len({packet[:_HEADER_BYTES] for packet in packets}) > 1:
        return None
    return [packet[_HEADER_BYTES : _HEADER_BYTES + length] for packet in packets]


def notes(state: GroupState, packets: Sequence[bytes], mine: bytes, timeout: float) -> list[bytes]:
    """Every rank's note. If one did not fit in its packet, they are all gathered."""
    lengths = [HEADER.unpack_from(packet)[2] for packet in packets]
    start = _HEADER_BYTES
    if max(lengths) <= NOTE_BYTES:
        return [p[start : start + length] for p, length in zip(packets, lengths, strict=True)]
    host = state.routes.host
    everything = empty_bytes(sum(lengths), host.device)
    host.gather(wrap(mine).to(host.device), everything, lengths, Completion(timeout))
    return [read(note) for note in everything.cpu().split_with_sizes(lengths)]


def share(state: GroupState, note: bytes, timeout: float) -> list[bytes]:
    """Every rank's note, in a later round of a call."""
    packets = state.routes.meet(_packet(INVALID + ANY_VALUE, note, 0), timeout)
    return notes(state, packets, note, timeout)


def version_error(
    state: GroupState, packets: Sequence[bytes], function: str, timeout: float
) -> MismatchError | None:
    """The error for ranks of different versions, if they are."""
    versions = list(map(version_of, packets))
    if len(set(versions)) == 1:
        return None
    error = mismatch.versions_differ(state.ranks, versions)
    # Version 0 knows no versions. It prints the call, the line and the error in this list.
    share(state, json.dumps([function, signature.call_site(), str(error), []]).encode(), timeout)
    return error
