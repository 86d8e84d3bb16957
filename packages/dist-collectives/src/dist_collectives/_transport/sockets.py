"""Packets over the Unix sockets of one host, which keep their boundaries and never block."""

import os
import select
import socket
import time

from .base import SPIN, Disconnected, Stalled
from .spanning_tree import FRAME_BYTES, Wire


def poll(poller: "select.poll", timeout: float, spins: bool) -> list[tuple[int, int]]:
    if not spins:
        return poller.poll(1000 * timeout)
    until = time.monotonic() + SPIN
    while not (ready := poller.poll(0)):
        if time.monotonic() >= until:
            return poller.poll(1000 * timeout)
        os.sched_yield()
    return ready


def send(connection: socket.socket, packet: bytes, timeout: float) -> None:
    """A peer that has hung up shows in `receive` instead, after what it had sent."""
    try:
        connection.send(packet, socket.MSG_NOSIGNAL)
    except BlockingIOError:
        poller = select.poll()
        poller.register(connection, select.POLLOUT)
        if poller.poll(1000 * min(timeout, 3600)):
            send(connection, packet, timeout)
        elif timeout:
            raise Stalled from None
    except ConnectionError:
        pass


def new_inbox() -> memoryview:
    """Allocating one per packet makes malloc give back the pages that large results would reuse."""
    return memoryview(bytearray(FRAME_BYTES))


def receive(connection: socket.socket, peer: int, inbox: memoryview) -> bytes:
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
        self._poller, self._inbox = select.poll(), new_inbox()
        self._poller.register(connection, select.POLLIN)

    def send(self, frame: bytes, timeout: float) -> None:
        if self._connection.fileno() >= 0:
            send(self._connection, frame, timeout)

    def receive(self, timeout: float) -> bytes | None:
        if not poll(self._poller, timeout, self._spins):
            return None
        return receive(self._connection, self.peer, self._inbox)
