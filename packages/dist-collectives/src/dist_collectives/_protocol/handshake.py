"""The packets that open every checked call.

The header, and the second round in which ranks of different versions say so, never change: they
are how any two versions of this package understand each other.
"""

import functools
import json
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .._transport.base import PACKET_BYTES, Completion
from .._transport.negotiation import OFFER_BYTES
from .._transport.spanning_tree import Merge
from .._values.memory import empty_bytes, read, wrap
from . import mismatch
from .request import ANY_VALUE, HEADER, PROTOCOL_VERSION, Header, header_of
from .routes import Routes
from .sites import NO_SITE, call_site
from .state import GroupState

_HEADER_BYTES = HEADER.size
NOTE_BYTES = PACKET_BYTES - OFFER_BYTES - _HEADER_BYTES
INVALID = b"\xff" * 8

Digests = tuple[bytes, bytes, bytes]  # of the call, the value and the caller's line
# Several ranks' notes of one call as one, of the same length, that has their total.
Fold = Callable[[Sequence[bytes]], bytes]


class Agreement(NamedTuple):
    """The result of a handshake.

    Attributes:
        notes: Each rank's. If they could be folded there may be fewer, with the same total.
        headers: Each rank's, unless all were equal and the notes fitted.
        unlike: The ranks whose value has another form than this rank's.
        without_value: The ranks that passed None, if not all did.
    """

    notes: Sequence[bytes]
    headers: Sequence[Header] = ()
    unlike: Collection[int] = ()
    without_value: Sequence[int] = ()


def meet(
    routes: Routes, digests: Digests, note: bytes, timeout: float, merge: Merge | None = None
) -> tuple[list[bytes] | None, list[bytes]]:
    """One round: the notes, or None unless all headers are equal and they fit; and the packets."""
    call, value, site = digests
    length = len(note)
    header = HEADER.pack(call, value, length, PROTOCOL_VERSION, site)
    if length > NOTE_BYTES:
        return None, routes.meet(header, timeout)
    packets = routes.meet(header + note, timeout, merge)
    return _equal_notes(packets, header, _HEADER_BYTES + length), packets


def merging(fold: Fold) -> Merge:
    """What lets a tree make one packet of several with equal headers."""
    return functools.partial(_merge, fold)


def _merge(fold: Fold, packets: Sequence[bytes]) -> bytes | None:
    header = packets[0][:_HEADER_BYTES]
    notes = _equal_notes(packets, header, len(packets[0]))
    return None if notes is None else header + fold(notes)


def _equal_notes(packets: Sequence[bytes], header: bytes, end: int) -> list[bytes] | None:
    if packets[0] is packets[-1] and packets.count(packets[0]) == len(packets):  # from a tree
        is_ours = packets[0].startswith(header)
        return [packets[0][_HEADER_BYTES:end]] * len(packets) if is_ours else None
    notes = []
    for packet in packets:
        if not packet.startswith(header):
            return None
        notes.append(packet[_HEADER_BYTES:end])
    return notes


def all_notes(routes: Routes, packets: Sequence[bytes], mine: bytes, timeout: float) -> list[bytes]:
    """Every rank's note. If one did not fit in its packet, they are all gathered."""
    lengths = [HEADER.unpack_from(packet)[2] for packet in packets]
    start = _HEADER_BYTES
    if max(lengths) <= NOTE_BYTES:
        return [p[start : start + length] for p, length in zip(packets, lengths, strict=True)]
    host = routes.host
    everything = empty_bytes(sum(lengths), host.device)
    host.gather(wrap(mine).to(host.device), everything, lengths, Completion(timeout))
    return [read(note) for note in everything.cpu().split_with_sizes(lengths)]


def share(routes: Routes, note: bytes, timeout: float) -> list[bytes]:
    """Every rank's note, in a later round of a call."""
    header = HEADER.pack(INVALID, ANY_VALUE, len(note), 0, NO_SITE)
    packets = routes.meet(header + note if len(note) <= NOTE_BYTES else header, timeout)
    return all_notes(routes, packets, note, timeout)


def read_headers(
    state: GroupState, packets: Sequence[bytes], function: str, timeout: float
) -> list[Header]:
    """If they are of different versions, all ranks raise."""
    headers = list(map(header_of, packets))
    if len({header.version for header in headers}) == 1:
        return headers
    error = mismatch.versions_differ(state.ranks, [header.version for header in headers])
    # Version 0 knows no versions. It prints the call, the line and the error in this list.
    share(state.routes, json.dumps([function, call_site(), str(error), []]).encode(), timeout)
    raise error
