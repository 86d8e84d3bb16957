"""A store without torch: a client and a server for the part of TCPStore's protocol that we need.

The client serves a program that has not imported torch. The server is rank 0's, for a job on one
host whose launcher has no store. It listens on an abstract Unix socket, which goes with its
process, so nothing of it can be stale.

A request is a byte for its kind, then its fields. Numbers are in the machine's byte order.
"""

from __future__ import annotations

import hashlib
import os
import socket
import struct
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from dist_world import DistributedError, WorldInfo
from dist_world.lowlevel import job_ids

_HELLO, _SET, _GET, _ADD, _CHECK, _DELETE, _APPEND = 0, 1, 3, 4, 5, 8, 9
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_NUMBER = struct.Struct("=q")
_PRESENT, _ABSENT = b"\0", b"\1"


def _read(peer: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(peer.recv(min(size, 1 << 20)))
        if not parts[-1]:
            raise ConnectionResetError("the connection was closed")
        size -= len(parts[-1])
    return b"".join(parts)


def _read_number(peer: socket.socket) -> int:
    return int(_NUMBER.unpack(_read(peer, _NUMBER.size))[0])


def _read_sized(peer: socket.socket) -> bytes:
    return _read(peer, _read_number(peer))


def _sized(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


def _key(key: str) -> bytes:
    return _sized(f"/dist_rankzero/{key}".encode())


class Client:
    """A `Store` on a connected socket, which it closes."""

    def __init__(self, server: socket.socket) -> None:
        self._server = server
        weakref.finalize(self, server.close)
        server.settimeout(None)  # the program may have set a default
        self._send(_HELLO, _MAGIC)

    def set(self, key: str, value: bytes) -> None:
        self._send(_SET, _key(key), _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._send(_APPEND, _key(key), _sized(value))

    def get(self, key: str) -> bytes:
        """Unlike torch's, it does not wait: the key must be there."""
        self._send(_GET, _key(key))
        return _read_sized(self._server)

    def add(self, key: str, amount: int) -> int:
        self._send(_ADD, _key(key), _NUMBER.pack(amount))
        return _read_number(self._server)

    def check(self, keys: list[str]) -> bool:
        self._send(_CHECK, _NUMBER.pack(len(keys)), *map(_key, keys))
        return _read(self._server, 1) == _PRESENT

    def delete_key(self, key: str) -> bool:
        self._send(_DELETE, _key(key))
        return _read_number(self._server) == 1

    def _send(self, kind: int, *fields: bytes) -> None:
        self._server.sendall(b"".join((bytes([kind]), *fields)))


class Server:
    """The keys and values, which `serve` shares with one client for each thread that calls it."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            client.settimeout(None)
            while True:
                client.sendall(self._answer(client, _read(client, 1)[0]))

    def _answer(self, client: socket.socket, kind: int) -> bytes:
        values = self._values
        if kind == _HELLO:
            _read(client, len(_MAGIC))
            return b""
        if kind == _CHECK:
            keys = [_read_sized(client) for _ in range(_read_number(client))]
            return _PRESENT if all(key in values for key in keys) else _ABSENT
        key = _read_sized(client)
        if kind == _GET:
            return _sized(values[key])
        if kind == _DELETE:
            return _NUMBER.pack(values.pop(key, None) is not None)
        if kind == _ADD:
            amount = _read_number(client)
            with self._lock:
                total = int(values.get(key, b"0")) + amount
                values[key] = str(total).encode()
            return _NUMBER.pack(total)
        value = _read_sized(client)
        with self._lock:
            values[key] = values.get(key, b"") + value if kind == _APPEND else value
        return b""


# These launchers name no job, but one process starts a host's ranks, and it lacks this variable.
_RANK_VARIABLES = {"mpich": "MPI_LOCALRANKID", "mvapich": "MV2_COMM_WORLD_LOCAL_RANK"}


def socket_name(world: WorldInfo) -> str | None:
    """A name that only this job's ranks arrive at, or None if they cannot meet in this way."""
    launcher, addr = world.launcher or "", world.master_addr or ""
    one_host = world.num_nodes == 1 or world.local_world_size == world.world_size
    job: list[object] = []
    if sys.platform != "linux":
        return None
    if launcher in _RANK_VARIABLES:
        job += _launcher_process(_RANK_VARIABLES[launcher])
    else:
        job += job_ids(world, on_this_host=True)
    if launcher in ("torchrun", "lightning"):  # started by hand
        one_host |= addr in ("localhost", "::1") or addr.startswith("127.")
    if not job and world.master_port:
        job += addr, world.master_port
    if not job or not one_host:
        return None
    facts = repr((os.getuid(), world.world_size, job))
    return f"\0dist_rankzero-{hashlib.sha256(facts.encode()).hexdigest()[:32]}"


def _launcher_process(variable: str) -> list[int]:
    """The nearest parent that is not a wrapper around this rank, if it is in sight."""
    pid = os.getppid()
    with suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return [pid] if pid else []


def start_server(name: str) -> None:
    """Serve for as long as this process lives."""
    listener, server = socket.socket(socket.AF_UNIX), Server()
    try:
        listener.bind(name)
    except OSError as error:
        listener.close()
        raise DistributedError(
            f"Another process is rank 0 of this job already ({error}). In a process that a rank "
            "has started, use dist_world.standalone(). Give separate jobs their own MASTER_PORT."
        ) from None
    listener.settimeout(None)
    listener.listen(socket.SOMAXCONN)
    sockets = [listener]

    def accept() -> None:
        while True:
            client = listener.accept()[0]
            if _is_ours(client):
                sockets.append(client)
                threading.Thread(target=server.serve, args=(client,), daemon=True).start()
            else:
                client.close()

    def close_all() -> None:
        for each in sockets:
            each.close()

    # A forked child's copies would hide this process's end from the other ranks.
    os.register_at_fork(after_in_child=close_all)
    threading.Thread(target=accept, name="dist_rankzero store", daemon=True).start()


def connect_to_agent(host: str, port: int) -> Client:
    """The launcher's TCPStore."""
    server = socket.create_connection((host, port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Client(server)


def connect_to_rank_zero(name: str, rank: int) -> Client | None:
    """The store, or None if this program's rank 0 does not serve yet."""
    with ExitStack() as stack, suppress(ConnectionError):
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.connect(name)
        if not _is_ours(server):
            raise DistributedError(
                "Another user's process holds the socket on which this job's ranks meet. "
                "Initialise the process group before this call."
            )
        client = Client(server)
        # If this rank has been there before, that was in the job script's previous program.
        if client.add(f"claims/{rank}", 1) == 1:
            stack.pop_all()
            return client
    return None


def _is_ours(peer: socket.socket) -> bool:
    """Any user can reach an abstract socket, and what comes through it is unpickled."""
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return bool(user == os.geteuid())
