"""Set up shared memory for a group, or agree on every rank to do without.

The buffer is an anonymous memory file, handed over Unix sockets with abstract names. So it has no
path to open or to leave behind, and the size of /dev/shm does not limit it.
"""

import contextlib
import hashlib
import mmap
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .shared_memory import SharedMemory, buffer_bytes

_OFFER = struct.Struct("<8s12sI")  # host, socket name, process id
OFFER_BYTES = _OFFER.size
_REFUSAL = bytes(OFFER_BYTES)
# Every rank holds a socket to every other.
_MOST_RANKS = 128


def _wanted(size: int) -> bool:
    setting = os.environ.get("DIST_COLLECTIVES_SHM", "").strip().lower()
    off = setting in ("0", "false", "no", "off")
    return (
        sys.platform == "linux" and hasattr(os, "memfd_create") and size <= _MOST_RANKS and not off
    )


def host_identity() -> bytes:
    """Equal for processes that can reach each other's sockets and verify each other's ids."""
    facts = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid()]
    facts += [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid", "user")]
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()


def _address(name: bytes) -> bytes:
    return b"\0dist-collectives-" + name.hex().encode()


def _process_of(connection: socket.socket) -> int | None:
    """The process at the other end as the kernel knows it, or None if it is another user's."""
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", answer)
    return pid if uid == os.geteuid() else None


class Negotiation(contextlib.ExitStack):
    """One rank's side. Its `offer` travels with the group's first handshake; then call `settle`."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self._rank, self._size = rank, size
        self._peers: dict[int, socket.socket] = {}
        self._file = -1
        self.offer = _REFUSAL
        if _wanted(size):
            with contextlib.suppress(OSError):
                name = os.urandom(12)
                self._listener = self._socket()
                self._listener.bind(_address(name))
                self._listener.listen(2 * size)
                self.offer = _OFFER.pack(host_identity(), name, os.getpid())

    def settle(
        self, offers: Sequence[bytes], all_say: Callable[[bool], bool]
    ) -> SharedMemory | None:
        """The transport, if every step works on every rank. `all_say` votes over the backend."""
        hosts, names, pids = zip(*map(_OFFER.unpack, offers), strict=True)
        if _REFUSAL in offers or len(set(hosts)) > 1 or len(set(pids)) < self._size:
            return None
        # No step blocks: a vote comes between connecting and accepting.
        try:
            self._connect(names, pids)
            connected = True
        except OSError:
            connected = False
        if not all_say(connected):
            return None
        try:
            self._accept(pids)
            memory = mmap.mmap(self._file, buffer_bytes(self._size))
            peers = {rank: connection.dup() for rank, connection in self._peers.items()}
            transport = made = SharedMemory(self._rank, peers, memory)
            # After our vote the peers may wait on these sockets, which a traceback would keep open.
            self.push(lambda error, *_: made.abort() if error else None)
        except (OSError, ValueError):
            transport = None
        return transport if all_say(transport is not None) else None

    def _socket(self) -> socket.socket:
        connection = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.setblocking(False)
        return connection

    def _keep_file(self, descriptor: int) -> None:
        self._file = descriptor
        self.callback(os.close, descriptor)

    def _connect(self, names: Sequence[bytes], pids: Sequence[int]) -> None:
        if self._rank == 0:
            self._keep_file(os.memfd_create("dist-collectives"))
            os.fchmod(self._file, 0o600)
            # Claim the pages now: a shortage at first touch would be a SIGBUS.
            os.posix_fallocate(self._file, 0, buffer_bytes(self._size))
        for peer in range(self._rank + 1, self._size):
            connection = self._peers[peer] = self._socket()
            connection.connect(_address(names[peer]))
            if _process_of(connection) != pids[peer]:
                raise PermissionError(f"the socket of rank {peer} is another process's")
            if self._rank == 0:
                socket.send_fds(connection, [b"\0"], [self._file])

    def _accept(self, pids: Sequence[int]) -> None:
        while len(self._peers) < self._size - 1:
            connection = self.enter_context(self._listener.accept()[0])
            connection.setblocking(False)
            pid = _process_of(connection)
            if pid in pids[: self._rank]:
                self._peers[pids.index(pid)] = connection
        if self._rank != 0:
            for descriptor in socket.recv_fds(self._peers[0], 1, 1)[1]:
                self._keep_file(descriptor)
            if self._file < 0:  # mmap would take -1 as a request for private memory
                raise OSError("no descriptor was left for the memory file")
