"""Set up shared memory on each host of a group, or agree on every rank to do without.

The buffer is an anonymous memory file, handed over Unix sockets with abstract names. So it has no
path to open or to leave behind, and the size of /dev/shm does not limit it.
"""

import contextlib
import mmap
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .._values.spelling import digest
from .shared_memory import SharedMemory, buffer_bytes
from .spanning_tree import Hosts, host_of

_OFFER = struct.Struct("<8s12sI")  # host, socket name, process id
OFFER_BYTES = _OFFER.size
_REFUSAL = bytes(OFFER_BYTES)
# Every rank holds a socket to every other, so a host with more counts as several.
_MOST_RANKS = 128


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("0", "false", "no", "off")


def host_identity() -> bytes:
    """Equal for processes that can reach each other's sockets and verify each other's ids."""
    facts: list[object]
    try:
        facts = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid()]
        facts += [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid", "user")]
    except OSError:
        facts = [socket.gethostname()]
    return digest(facts)


def separate_hosts(size: int) -> list[list[int]]:
    """Each rank as a host of its own."""
    return [[rank] for rank in range(size)]


def hosts_of(offers: Sequence[bytes]) -> list[list[int]]:
    """The ranks that could share memory, in sets that are ordered by their first ranks."""
    hosts, _, pids = zip(*map(_OFFER.unpack, offers), strict=True)
    if _REFUSAL in offers or len(set(zip(hosts, pids, strict=True))) < len(offers):
        return separate_hosts(len(offers))
    by_host: dict[bytes, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    step = _MOST_RANKS
    return sorted(r[i : i + step] for r in by_host.values() for i in range(0, len(r), step))


def _address(name: bytes) -> bytes:
    return b"\0dist-collectives-" + name.hex().encode()


def _process_of(connection: socket.socket) -> int | None:
    """The process at the other end as the kernel knows it, or None if it is another user's."""
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", answer)
    return pid if uid == os.geteuid() else None


class Negotiation(contextlib.ExitStack):
    """One rank's side. Its `offer` travels with the first handshake; then call `share_memory`."""

    def __init__(self, rank: int, on_slow: Callable[[], None]) -> None:
        super().__init__()
        self._group_rank, self._on_slow = rank, on_slow
        self._rank = self._size = 0  # among the ranks of this host
        self._peers: dict[int, socket.socket] = {}
        self._file = -1
        self.offer = _REFUSAL
        self.memory: SharedMemory | None = None
        is_possible = sys.platform == "linux" and hasattr(os, "memfd_create")
        if is_possible and is_on("DIST_COLLECTIVES_SHM"):
            with contextlib.suppress(OSError):
                name = os.urandom(12)
                self._listener = self._socket()
                self._listener.bind(_address(name))
                self._listener.listen(2 * _MOST_RANKS)
                self.offer = _OFFER.pack(host_identity(), name, os.getpid())

    def share_memory(
        self, offers: Sequence[bytes], hosts: Hosts, all_say: Callable[[bool], bool]
    ) -> bool:
        """Whether every step worked on every rank. `all_say` votes over the backend.

        If so, `memory` joins the ranks of this host, unless it has only one.
        """
        if len(hosts) == len(offers):
            return True
        members = hosts[host_of(self._group_rank, hosts)]
        self._rank, self._size = members.index(self._group_rank), len(members)
        _, names, pids = zip(*[_OFFER.unpack(offers[rank]) for rank in members], strict=True)
        memory = None
        # No step blocks: a vote comes between connecting and accepting.
        try:
            if self._size > 1:
                self._connect(names, pids)
            worked = True
        except OSError:
            worked = False
        if not all_say(worked):
            return False
        try:
            memory = self._open(pids) if self._size > 1 else None
        except (OSError, ValueError):
            worked = False
        if all_say(worked):
            self.memory = memory
            return True
        return False

    def _open(self, pids: Sequence[int]) -> SharedMemory:
        self._accept(pids)
        buffer = mmap.mmap(self._file, buffer_bytes(self._size))
        peers = {rank: connection.dup() for rank, connection in self._peers.items()}
        memory = SharedMemory(self._rank, peers, buffer, self._on_slow)
        # After our vote the peers may wait on these sockets, which a traceback would keep open.
        self.push(lambda error, *_: memory.abort() if error else None)
        return memory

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
