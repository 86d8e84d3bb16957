"""Meetings along a tree, whose number of hops grows with the logarithm of the world.

     host 0  <->  host 1       The two at the top exchange what they have.
       |            |          Each host's first rank leads the other ranks of its host,
    hosts 2-5    hosts 6-9     and up to four more hosts.

Packets go up and the outcome comes down. On the way, equal packets become one.
"""

import itertools
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from .. import _clock
from .base import GRACE, Completion, Disconnected, Stalled, slow_slice

FRAME_BYTES = 60_000
# A frame's first byte, which is never 0. A message ends with a LAST frame.
LAST, MORE, ABORT = b"\x01", b"\x02", b"\x03"
_FAN_OUT = 4
SENT_AT_ONCE_BYTES = 4096  # any socket has room for so many
_RUN = struct.Struct("<II")  # how many ranks in a row have a packet, and its length

Hosts = Sequence[Sequence[int]]
# Several packets as one that stands for all of them, or None if they cannot be.
Merge = Callable[[Sequence[bytes]], bytes | None]
_Runs = list[tuple[int, bytes]]


class Wire(ABC):
    """An ordered connection to the rank `peer`."""

    peer: int

    @abstractmethod
    def send(self, frame: bytes, timeout: float) -> None:
        """A broken connection shows in `receive` instead, after the frames that came before."""

    @abstractmethod
    def receive(self, timeout: float) -> bytes | None:
        """The next frame, or None if it has not come yet."""

    def flush(self, timeout: float) -> None:  # noqa: B027 - most send at once
        """Wait until the frames have left this process."""


class Neighbours(NamedTuple):
    """A rank's neighbours. At the top, `parent` is the other rank there."""

    parent: int
    children: Sequence[int]
    is_top: bool


def _hosts_below(host: int, count: int) -> range:
    first = 2 + _FAN_OUT * host
    return range(first, min(first + _FAN_OUT, count))


def host_of(rank: int, hosts: Hosts) -> int:
    return next(index for index, members in enumerate(hosts) if rank in members)


def neighbours_of(rank: int, hosts: Hosts) -> Neighbours:
    """`hosts` has the ranks of two or more hosts, and each one's first rank leads it."""
    host = host_of(rank, hosts)
    leader, *others = hosts[host]
    if rank != leader:
        return Neighbours(leader, (), False)
    parent = 1 - host if host < 2 else (host - 2) // _FAN_OUT
    below = [hosts[index][0] for index in _hosts_below(host, len(hosts))]
    return Neighbours(hosts[parent][0], others + below, host < 2)


def _in_order(host: int, hosts: Hosts) -> list[int]:
    below = _hosts_below(host, len(hosts))
    return [*hosts[host], *(rank for index in below for rank in _in_order(index, hosts))]


class SpanningTree:
    """`wire_to` connects this rank to a neighbour."""

    def __init__(
        self, rank: int, hosts: Hosts, wire_to: Callable[[int], Wire], on_slow: Callable[[], None]
    ) -> None:
        near = neighbours_of(rank, hosts)
        self._rank, self._is_top, self._on_slow = rank, near.is_top, on_slow
        self._parent, self._children = wire_to(near.parent), list(map(wire_to, near.children))
        self._order = _in_order(0, hosts) + _in_order(1, hosts)
        # Deferred meetings run in order on its thread, which starts with the first of them.
        self._worker, self._is_aborted = ThreadPoolExecutor(1), False
        self._deferred: Future[list[bytes]] | None = None  # the latest

    def meet(self, packet: bytes, timeout: float, merge: Merge | None = None) -> list[bytes]:
        """Every rank's packet; or only one, if `merge` could make one of them all."""
        if self._deferred:
            self._await(self._deferred, timeout)
            self._deferred = None
        return self._meet(packet, timeout, merge, self._on_slow)

    def start_meeting(self, packet: bytes, done: Completion, merge: Merge | None) -> list[bytes]:
        """`meet`, whose list fills when `done` completes. Python starts no work during exit."""
        if not (done.is_deferred and threading.main_thread().is_alive()):
            return self.meet(packet, done.timeout, merge)

        def meet_after(previous: Future[list[bytes]] | None) -> list[bytes]:
            if previous:
                previous.result()  # after a failure, the next frame could be any meeting's
            self._require_open()
            return self._meet(packet, timeout + GRACE, merge, self._require_open)

        timeout, packets = done.timeout, list[bytes]()
        self._deferred = meeting = self._worker.submit(meet_after, self._deferred)
        done.then(lambda: packets.extend(self._await(meeting, timeout)))
        return packets

    def _require_open(self) -> None:
        if self._is_aborted:
            raise Disconnected

    def _await(self, meeting: Future[list[bytes]], timeout: float) -> list[bytes]:
        started = _clock.now()
        while not wait([meeting], slow_slice(timeout)).done:
            self._on_slow()
            if _clock.now() - started >= timeout:
                raise Stalled
        return meeting.result()

    def _meet(
        self, packet: bytes, timeout: float, merge: Merge | None, on_slow: Callable[[], None]
    ) -> list[bytes]:
        started, parent, runs = _clock.now(), self._parent, [(1, packet)]
        if self._children:
            below = [_decode(_receive(wire, timeout, started, on_slow)) for wire in self._children]
            runs = _join([runs, *below], merge)
        upward = _encode(runs)
        _send(parent, upward, timeout)
        message = _receive(parent, timeout, started, on_slow)
        if self._is_top:  # both join in one order, and so get the same bits
            pair = [runs, _decode(message)]
            runs = _join(pair if self._rank == self._order[0] else pair[::-1], merge)
            message = _encode(runs) if self._children else b""
        else:
            runs = _decode(message)
        for child in reversed(self._children):  # those that pass it on come first
            _send(child, message, timeout)
        if len(upward) + len(message) >= SENT_AT_ONCE_BYTES:
            for wire in (parent, *self._children):
                wire.flush(timeout)
        if len(runs) == 1:
            return [runs[0][1]] * (1 if merge else len(self._order))
        packets, ranks = [packet] * len(self._order), iter(self._order)
        for count, each in runs:
            for _ in range(count):
                packets[next(ranks)] = each
        return packets

    def abort(self, reason: bytes) -> None:
        """Tell the neighbours why this rank hangs up, or they would take it for the lost one."""
        self._is_aborted = True
        self._worker.shutdown()  # which takes one slice of its wait, and leaves the wires to us
        if len(reason) < FRAME_BYTES:
            for wire in (self._parent, *self._children):
                wire.send(ABORT + reason, 0)


def _receive(wire: Wire, timeout: float, started: float, on_slow: Callable[[], None]) -> bytes:
    frames = []
    while True:
        frame = wire.receive(slow_slice(timeout))
        if frame is None:
            on_slow()
            if _clock.now() - started >= timeout:
                raise Stalled  # the neighbour may be waiting too, so it is not named
        elif frame[:1] == ABORT:
            raise Disconnected(wire.peer, frame[1:])
        else:
            frames.append(frame[1:])
            if frame[:1] == LAST:
                return b"".join(frames)


def _send(wire: Wire, message: bytes, timeout: float) -> None:
    start, step = 0, FRAME_BYTES - 1
    while len(message) - start > step:
        wire.send(MORE + message[start : start + step], timeout)
        start += step
    wire.send(LAST + message[start:], timeout)


def _join(parts: Sequence[_Runs], merge: Merge | None) -> _Runs:
    runs = list(itertools.chain(*parts))
    if merge and len(runs) == len(parts):
        counts, packets = zip(*runs, strict=True)
        if (merged := merge(packets)) is not None:
            return [(sum(counts), merged)]
    joined = runs[:1]
    for count, packet in runs[1:]:
        if packet == joined[-1][1]:
            joined[-1] = joined[-1][0] + count, packet
        else:
            joined.append((count, packet))
    return joined


def _encode(runs: _Runs) -> bytes:
    parts: list[bytes] = []
    for count, packet in runs:
        parts += _RUN.pack(count, len(packet)), packet
    return b"".join(parts)


def _decode(message: bytes) -> _Runs:
    runs, start = [], 0
    while start < len(message):
        count, length = _RUN.unpack_from(message, start)
        start += _RUN.size + length
        runs.append((count, message[start - length : start]))
    return runs
