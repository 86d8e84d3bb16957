"""The transport between ranks of one host: a mapped buffer, and sockets as doorbells.

Each rank owns two slots and writes them in turn. A round is: write my slot, ring every peer, wait
for every peer's ring, read their slots. A slot is written again two rounds later, and the round
between shows that all peers have finished reading it. The system calls order the memory.
"""

import itertools
import mmap
import os
import select
import socket
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._ops import fold
from .base import PACKET_BYTES, Disconnected, Stalled, Transport

SLOT_BYTES = 1 << 20
_LAST, _MORE = b"\xfe", b"\xff"
_LONGEST_POLL = 3600.0
# Above this many bytes, more than two ranks do better to fold one share each.
_FOLD_EVERYWHERE_BYTES = 128 << 10


def buffer_bytes(size: int) -> int:
    return 2 * size * SLOT_BYTES


class SharedMemory(Transport):
    """`peers` maps each other rank to a connected socket that keeps message boundaries."""

    _live: "weakref.WeakSet[SharedMemory] | None" = None

    def __init__(self, rank: int, peers: Mapping[int, socket.socket], memory: mmap.mmap) -> None:
        super().__init__(rank, len(peers) + 1)
        self._peers = dict(peers)
        self._ranks = {connection.fileno(): peer for peer, connection in peers.items()}
        self._close = weakref.finalize(self, _close_all, list(peers.values()))
        self._close.atexit = False  # the program's own exit handlers may still make calls
        with torch.inference_mode(False):  # or it could be written in that mode only
            whole = torch.frombuffer(memory, dtype=torch.uint8).view(2, self.size, SLOT_BYTES)
            self._slots = [half.unbind() for half in whole.unbind()]
        if SharedMemory._live is None:
            SharedMemory._live = weakref.WeakSet()
            os.register_at_fork(after_in_child=SharedMemory._leave_all)
        SharedMemory._live.add(self)

    @staticmethod
    def _leave_all() -> None:
        # A forked DataLoader worker that kept the sockets would hide its parent's death.
        for transport in SharedMemory._live or ():
            transport.abort()

    def abort(self) -> None:
        self._close()
        self._slots = []

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        packets = [packet] * self.size
        poller = select.poll()
        peer = None
        try:
            for peer, connection in self._peers.items():  # noqa: B007 - the error names the peer
                connection.send(packet, socket.MSG_NOSIGNAL)
                poller.register(connection, select.POLLIN)
            waiting = set(self._peers)
            deadline = time.monotonic() + timeout
            while waiting:
                ready = poller.poll(1000 * min(max(timeout, 0), _LONGEST_POLL))
                for descriptor, _ in ready:
                    peer = self._ranks[descriptor]
                    packets[peer] = self._peers[peer].recv(PACKET_BYTES)
                    if not packets[peer]:
                        raise Disconnected(peer)
                    poller.unregister(descriptor)
                    waiting.remove(peer)
                timeout = deadline - time.monotonic()
                if not ready and timeout <= 0:
                    raise Stalled(sorted(waiting))
        except ConnectionError as error:
            raise Disconnected(peer) from error
        return packets

    def _next_slots(self) -> Sequence[Tensor]:
        self._slots.reverse()
        return self._slots[0]

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], timeout: float) -> None:
        targets = recv.split_with_sizes(counts)
        for start in range(0, max(counts), SLOT_BYTES):
            slots = self._next_slots()
            mine = send[start : start + SLOT_BYTES]
            slots[self.rank][: mine.numel()].copy_(mine)
            self.meet(_LAST, timeout)
            for slot, target, count in zip(slots, targets, counts, strict=True):
                if count > start:
                    target[start : start + SLOT_BYTES].copy_(slot[: count - start])

    def _stream(
        self, send: Tensor, send_counts: Sequence[int], timeout: float
    ) -> Iterator[tuple[int, int, list[Tensor]]]:
        """Round by round: a range of bytes, and where that range of each rank's message lies."""
        width = SLOT_BYTES // (self.size - 1) // 64 * 64
        messages = send.split_with_sizes(send_counts)
        longest = max(send_counts)
        for start in itertools.count(0, width):
            slots = self._next_slots()
            for peer in self._peers:
                if send_counts[peer] > start:
                    piece = messages[peer][start : start + width]
                    lane = (peer - (peer > self.rank)) * width
                    slots[self.rank][lane : lane + piece.numel()].copy_(piece)
            # Only the two ends of a message know its length, so the rings say when all are done.
            rings = self.meet(_MORE if longest > start + width else _LAST, timeout)
            lanes = [
                messages[rank][start:]
                if rank == self.rank
                else slot[(self.rank - (self.rank > rank)) * width :]
                for rank, slot in enumerate(slots)
            ]
            yield start, start + width, lanes
            if _MORE not in rings:
                return

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        timeout: float,
    ) -> None:
        targets = recv.split_with_sizes(recv_counts)
        for start, stop, lanes in self._stream(send, send_counts, timeout):
            for target, lane in zip(targets, lanes, strict=True):
                piece = target[start:stop]
                piece.copy_(lane[: piece.numel()])

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, timeout: float
    ) -> None:
        width = send.itemsize
        send_counts = [count * width for count in counts]
        for start, stop, lanes in self._stream(send.view(torch.uint8), send_counts, timeout):
            piece = recv[start // width : stop // width]
            if piece.numel():
                fold([lane[: piece.nbytes].view(send.dtype) for lane in lanes], how, piece)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, timeout: float) -> None:
        if self.size > 2 and send.nbytes > _FOLD_EVERYWHERE_BYTES:
            super().all_reduce(send, recv, how, timeout)
            return
        step = SLOT_BYTES // send.itemsize
        for start in range(0, send.numel(), step):
            mine = send[start : start + step]
            parts = [slot[: mine.nbytes].view(send.dtype) for slot in self._next_slots()]
            parts[self.rank].copy_(mine)
            self.meet(_LAST, timeout)
            fold(parts, how, recv[start : start + step])


def _close_all(connections: Sequence[socket.socket]) -> None:
    for connection in connections:
        connection.close()
