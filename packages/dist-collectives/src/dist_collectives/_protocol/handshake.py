"""The packets that open every checked call.

The header, and the second round in which ranks of different versions say so, never change: they
are how any two versions of this package understand each other.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._errors import MismatchError
from .._transport.base import PACKET_BYTES, Completion
from .._transport.negotiation import OFFER_BYTES
from .._transport.spanning_tree import Merge
from .._values.raw import empty_bytes, read, wrap
from . import mismatch, signature
from .signature import HEADER, version_of
from .sites import NO_SITE, call_site
from .state import GroupState

_HEADER_BYTES = HEADER.size
NOTE_BYTES = PACKET_BYTES - OFFER_BYTES - _HEADER_BYTES
ANY_VALUE = bytes(8)
INVALID = b"\xff" * 8

# Several ranks' notes of one call as one, of the same length, that has their total.
Fold = Callable[[list[bytes]], bytes]


class Opening(NamedTuple):
    """The part of a handshake that is the same in every call with one signature and form."""

    header: bytes  # up to the digest of the line
    merge: Merge | None
    note_fits: bool


def opening(digests: bytes, length: int, fold: Fold | None = None) -> Opening:
    """For notes of that length. If all headers are equal, `fold` may leave only one packet."""
    header = HEADER.pack(digests[:8], digests[8:], length, signature.PROTOCOL_VERSION, NO_SITE)
    merge = fold and functools.partial(_merge, fold)
    return Opening(header.removesuffix(NO_SITE), merge, length <= NOTE_BYTES)


def _merge(fold: Fold, packets: Sequence[bytes]) -> bytes | None:
    header = packets[0][:_HEADER_BYTES]
    notes = equal_notes(packets, header, len(packets[0]) - _HEADER_BYTES)
    return None if notes is None else header + fold(notes)


def equal_notes(packets: Sequence[bytes], header: bytes, length: int) -> list[bytes] | None:
    """The notes, in the usual case that all packets have this header."""
    notes = []
    is_one = packets.count(packets[0]) == len(packets)  # as it often is from a tree
    for packet in packets[:1] if is_one else packets:
        if not packet.startswith(header):
            return None
        notes.append(packet[_HEADER_BYTES : _HEADER_BYTES + length])
    return notes * len(packets) if is_one else notes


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
    header = HEADER.pack(INVALID, ANY_VALUE, len(note), 0, NO_SITE)
    packets = state.routes.meet(header + note if len(note) <= NOTE_BYTES else header, timeout)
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
    share(state, json.dumps([function, call_site(), str(error), []]).encode(), timeout)
    return error
