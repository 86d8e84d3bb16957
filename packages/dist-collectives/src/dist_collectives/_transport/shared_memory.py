"""The transport between ranks of one host: a mapped buffer, and sockets to signal with.

Each rank owns two slots and writes them in turn. A round is: write my slot, signal every peer,
wait for every peer's signal, read their slots. A slot is written again two rounds later, and the
round between shows that all peers have finished reading it. The system calls order the memory.
Every transfer is complete when its method returns.
"""

import ctypes
import itertools
import mmap
import os
import select
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .. import _clock
from .._values.memory import as_bytes
from .base import (
    PACKET_BYTES,
    SPIN,
    Completion,
    Disconnected,
    Stalled,
    Transport,
    even_split,
    fold,
    slow_slice,
)
from .spanning_tree import FRAME_BYTES, Wire

SLOT_BYTES = 1 << 20
_LAST, _MORE = b"\xfe", b"\xff"
# Above this many bytes, more than two ranks do better to fold one share each.
_FOLD_EVERYWHERE_BYTES = 128 << 10
_live: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()


def _after_fork() -> None:
    """A forked DataLoader worker that kept the sockets would hide its parent's death."""
    for transport in _live:
        transport.abort()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def buffer_bytes(size: int) -> int:
    return 2 * size * SLOT_BYTES


class SharedMemory(Transport):
    """`peers` maps each other rank to a connected socket that keeps message boundaries."""

    def __init__(
        self,
        rank: int,
        peers: Mapping[int, socket.socket],
        memory: mmap.mmap,
        on_slow: Callable[[], None],
    ) -> None:
        super().__init__(rank, len(peers) + 1)
        self._peers, self._on_slow = dict(peers), on_slow
        self._inbox = _new_inbox()
        self._ranks = {connection.fileno(): peer for peer, connection in peers.items()}
        self._close = weakref.finalize(self, _close_all, list(peers.values()))
        self._close.atexit = False  # the program's own exit handlers may still make calls
        # Copies go by address: slicing tensors would cost more than moving small data does.
        self._memory: mmap.mmap | None = memory
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._turn = 0
        _live.add(self)

    def abort(self) -> None:
        self._close()
        self._memory = None

    def wire(self, peer: int, name: int) -> Wire:
        """The socket to `peer`, as a wire of the tree to the rank `name`."""
        # Without a core for each rank, polling would hold up the leader.
        return SocketWire(self._peers[peer], name, self.size <= (os.cpu_count() or 1))

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        packets, poller, waiting = [packet] * self.size, select.poll(), self._ranks.copy()
        for connection in self._peers.values():
            _send(connection, packet, timeout)
            poller.register(connection, select.POLLIN)
        started = _clock.now()
        while waiting:
            ready = poller.poll(0) or _poll(poller, slow_slice(timeout), spins=True)
            for descriptor, _ in ready:
                peer = waiting.pop(descriptor)
                packets[peer] = _receive(self._peers[peer], peer, self._inbox)
                poller.unregister(descriptor)
            if not ready:
                self._on_slow()
                if _clock.now() - started >= timeout:
                    raise Stalled(sorted(waiting.values()))
        return packets

    def gather_bytes(self, data: bytes, done: Completion) -> list[bytes]:
        if len(data) <= PACKET_BYTES:
            return self.meet(data, done.timeout)
        return super().gather_bytes(data, done)

    def _next_slots(self) -> range:
        """The address of each rank's slot in this round."""
        if self._memory is None:
            raise Disconnected
        self._turn ^= 1
        first = self._base + self._turn * self.size * SLOT_BYTES
        return range(first, first + self.size * SLOT_BYTES, SLOT_BYTES)

    def _tensor(self, address: int, dtype: torch.dtype, count: int) -> Tensor:
        return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=address - self._base)

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        (source,), targets = _addresses(send, [counts[self.rank]]), _addresses(recv, counts)
        for start in range(0, max(counts), SLOT_BYTES):
            slots = self._next_slots()
            _copy(slots[self.rank], source + start, min(counts[self.rank] - start, SLOT_BYTES))
            self.meet(_LAST, done.timeout)
            for slot, target, count in zip(slots, targets, counts, strict=True):
                _copy(target + start, slot, min(count - start, SLOT_BYTES))

    def _stream(
        self, send: Tensor, counts: Sequence[int], timeout: float
    ) -> Iterator[tuple[int, int, dict[int, int]]]:
        """Round by round: a range of bytes, and where that range of each peer's message lies."""
        width = SLOT_BYTES // (self.size - 1) // 64 * 64
        messages = _addresses(send, counts)
        for start in itertools.count(0, width):
            slots = self._next_slots()
            for peer in self._peers:
                lane = slots[self.rank] + (peer - (peer > self.rank)) * width
                _copy(lane, messages[peer] + start, min(counts[peer] - start, width))
            # Only the two ends of a message know its length, so the signals say when all end.
            signals = self.meet(_MORE if max(counts) > start + width else _LAST, timeout)
            lanes = {p: slots[p] + (self.rank - (self.rank > p)) * width for p in self._peers}
            yield start, width, lanes
            if _MORE not in signals:
                return

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        targets, own = _addresses(recv, recv_counts), _addresses(send, send_counts)[self.rank]
        _copy(targets[self.rank], own, min(send_counts[self.rank], recv_counts[self.rank]))
        for start, width, lanes in self._stream(send, send_counts, done.timeout):
            for peer, lane in lanes.items():
                _copy(targets[peer] + start, lane, min(recv_counts[peer] - start, width))

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, done: Completion
    ) -> None:
        item, own, total = send.itemsize, sum(counts[: self.rank]), counts[self.rank]
        for start, width, lanes in self._stream(send, [n * item for n in counts], done.timeout):
            first = start // item
            count = min(total - first, width // item)
            if count > 0:
                parts = [self._tensor(lanes[peer], send.dtype, count) for peer in sorted(lanes)]
                parts.insert(self.rank, send[own + first : own + first + count])
                fold(parts, how, recv if count == total else recv[first : first + count])

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        if self.size > 2 and send.nbytes > _FOLD_EVERYWHERE_BYTES:
            counts = even_split(send.numel(), self.size)
            mine = send.new_empty(counts[self.rank])
            self.reduce_scatter(send, mine, counts, how, done)
            self.gather(as_bytes(mine), as_bytes(recv), [n * send.itemsize for n in counts], done)
            return
        item, total = send.itemsize, send.numel()
        for first in range(0, total, SLOT_BYTES // item):
            slots, count = self._next_slots(), min(total - first, SLOT_BYTES // item)
            _copy(slots[self.rank], send.data_ptr() + first * item, count * item)
            self.meet(_LAST, done.timeout)
            parts = [self._tensor(slot, send.dtype, count) for slot in slots]
            fold(parts, how, recv if count == total else recv[first : first + count])


def _addresses(tensor: Tensor, counts: Sequence[int]) -> list[int]:
    """Where each of the tensor's runs of bytes starts. No copy strays outside a run."""
    if sum(counts) != tensor.nbytes or not (tensor.is_cpu and tensor.is_contiguous()):
        raise AssertionError(f"{counts} bytes are not those of a tensor of {tensor.nbytes}")
    return list(itertools.accumulate(counts[:-1], initial=tensor.data_ptr()))


def _copy(target: int, source: int, count: int) -> None:
    if count > 0:
        ctypes.memmove(target, source, count)


def _close_all(connections: Sequence[socket.socket]) -> None:
    for connection in connections:
        connection.close()


# The sockets keep the boundaries of packets, and never block.


def _poll(poller: "select.poll", timeout: float, spins: bool) -> list[tuple[int, int]]:
    if not spins:
        return poller.poll(1000 * timeout)
    until = time.monotonic() + SPIN
    while not (ready := poller.poll(0)):
        if time.monotonic() >= until:
            return poller.poll(1000 * timeout)
        os.sched_yield()
    return ready


def _send(connection: socket.socket, packet: bytes, timeout: float) -> None:
    """A peer that has hung up shows in `_receive` instead, after what it had sent."""
    try:
        connection.send(packet, socket.MSG_NOSIGNAL)
    except BlockingIOError:
        poller = select.poll()
        poller.register(connection, select.POLLOUT)
        if poller.poll(1000 * min(timeout, 3600)):
            _send(connection, packet, timeout)
        elif timeout:
            raise Stalled from None
    except ConnectionError:
        pass


def _new_inbox() -> memoryview:
    """Allocating one per packet makes malloc give back the pages that large results would reuse."""
    return memoryview(bytearray(FRAME_BYTES))


def _receive(connection: socket.socket, peer: int, inbox: memoryview) -> bytes:
    """The packet of a connection that is ready."""
    try:
        length = connection.recv_into(inbox)
    except ConnectionResetError:  # the kernel reports this once, ahead of what is still queued
        length = connection.recv_into(inbox)
    if not length:
        raise Disconnected(peer)
    return bytes(inbox[:length])


class SocketWire(Wire):
    def __init__(self, connection: socket.socket, peer: int, spins: bool) -> None:
        self._connection, self.peer, self._spins = connection, peer, spins
        self._poller, self._inbox = select.poll(), _new_inbox()
        self._poller.register(connection, select.POLLIN)

    def send(self, frame: bytes, timeout: float) -> None:
        if self._connection.fileno() >= 0:
            _send(self._connection, frame, timeout)

    def receive(self, timeout: float) -> bytes | None:
        if not _poll(self._poller, timeout, self._spins):
            return None
        return _receive(self._connection, self.peer, self._inbox)
