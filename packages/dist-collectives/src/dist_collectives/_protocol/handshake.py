"""The packets that open every checked call.

The header, and the second round in which ranks of different versions say so, never change: they
are how any two versions of this package understand each other.
"""

import json
import struct
from collections.abc import Sequence

from .._errors import MismatchError
from .._transport.base import PACKET_BYTES, Completion
from .._transport.negotiation import OFFER_BYTES
from .._values.raw import empty_bytes, read, wrap
from . import mismatch, signature
from .state import GroupState

# The digest of the call, the digest of the value, the length of the note, and the version.
_HEADER = struct.Struct("<8s8sII")
_HEADER_BYTES = _HEADER.size
NOTE_BYTES = PACKET_BYTES - OFFER_BYTES - _HEADER_BYTES
ANY_VALUE = bytes(8)
INVALID = b"\xff" * 8


def meet(state: GroupState, digests: bytes, note: bytes, timeout: float) -> list[bytes]:
    """Every rank's first packet of a call, which starts with its two digests."""
    return _meet(state, digests, note, signature.PROTOCOL_VERSION, timeout)


def _meet(
    state: GroupState, digests: bytes, note: bytes, version: int, timeout: float
) -> list[bytes]:
    header = _HEADER.pack(digests[:8], digests[8:], len(note), version)
    return state.routes.meet(header + note if len(note) <= NOTE_BYTES else header, timeout)


def equal_notes(packets: Sequence[bytes], length: int) -> list[bytes] | None:
    """The notes, in the usual case that all headers are equal and the notes are in the packets."""
    if length > NOTE_BYTES or len({packet[:_HEADER_BYTES] for packet in packets}) > 1:
        return None
    return [packet[_HEADER_BYTES : _HEADER_BYTES + length] for packet in packets]


def notes(state: GroupState, packets: Sequence[bytes], mine: bytes, timeout: float) -> list[bytes]:
    """Every rank's note. If one did not fit in its packet, they are all gathered."""
    lengths = [_HEADER.unpack_from(packet)[2] for packet in packets]
    start = _HEADER_BYTES
    if max(lengths) <= NOTE_BYTES:
        return [p[start : start + length] for p, length in zip(packets, lengths, strict=True)]
    host = state.routes.host
    everything = empty_bytes(sum(lengths), host.device)
    host.gather(wrap(mine).to(host.device), everything, lengths, Completion(timeout))
    return [read(note) for note in everything.cpu().split_with_sizes(lengths)]


def share(state: GroupState, note: bytes, timeout: float) -> list[bytes]:
    """Every rank's note, in a later round of a call."""
    return notes(state, _meet(state, INVALID + ANY_VALUE, note, 0, timeout), note, timeout)


def version_error(
    state: GroupState, packets: Sequence[bytes], function: str, timeout: float
) -> MismatchError | None:
    """The error for ranks of different versions, if they are."""
    versions = [_HEADER.unpack_from(packet)[3] for packet in packets]
    if len(set(versions)) == 1:
        return None
    error = mismatch.versions_differ(state.ranks, versions)
    # Version 0 knows no versions. It prints the call, the line and the error in this list.
    share(state, json.dumps([function, signature.call_site(), str(error), []]).encode(), timeout)
    return error
