"""A client and a server for the part of TCPStore's protocol that messages need.

A launcher's store is up before the program has imported torch, which this package avoids.
A request is a byte for its kind, then its fields. Numbers are in the machine's byte order.
"""

from __future__ import annotations

import socket
import struct
import threading
import weakref
from contextlib import suppress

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
