"""What the processes of a launch tell each other, and the channel that they tell it on.

The caller sends a `Plan` to the supervisor, which starts the ranks and sends each a `Start`. A rank
answers with a `Returned` or a `Failure`, and the supervisor with all results or one `Failure`.
"""

import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from .._errors import LaunchError, LaunchTimeout, RankDied, RankFailed

NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_LENGTH = struct.Struct("!Q")
_DESCRIPTOR = struct.Struct("i")


@dataclass(frozen=True)
class Nodes:
    """This node's place in the job."""

    nprocs: int
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    join_timeout: float | None = None


@dataclass(frozen=True)
class Plan:
    """One launch on one node. Each rank calls ``task``, which gives its pickled result."""

    task: Callable[[], bytes]
    nodes: Nodes
    env: dict[str, str]
    overrides: dict[str, str]  # these win over the variables that a launch sets itself
    cwd: str
    path: list[str]
    argv: list[str]
    relayed: tuple[int, ...] = ()  # the descriptors whose output the caller wants as `Output`
    prefix: bool = False
    timeout: float | None = None
    grace: float = 3.0  # from SIGTERM to SIGKILL
    program: bool = False  # a rank is done when it exits, not when its task returns
    descriptors: tuple[int, ...] = ()  # open files for the ranks; the channel passes them on

    @property
    def rank_env(self) -> dict[str, str]:
        return {**self.env, **self.overrides}


@dataclass(frozen=True)
class Start:
    variables: dict[str, str]


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Output:
    fd: int
    text: str


@dataclass(frozen=True)
class Returned:
    value: bytes
    preload: tuple[str, ...] = ()  # slow imports that the fork server can do for the next launch


@dataclass(frozen=True)
class Failure:
    kind: Literal["raised", "died", "timeout", "launch"]
    message: str
    rank: int | None = None
    exitcode: int | None = None
    secondary: bool = False  # looks like a consequence of another rank's failure
    pickles: tuple[bytes, ...] = ()  # of the exception, the most faithful first
    stacks: dict[int, str] = field(default_factory=dict)

    def error(self) -> LaunchError:
        if self.kind == "raised":
            return RankFailed(self.message, self.rank)
        if self.kind == "died":
            return RankDied(self.message, self.rank, self.exitcode)
        if self.kind == "timeout":
            return LaunchTimeout(self.message, self.stacks)
        return LaunchError(self.message)


class Channel:
    """Pickles of any size over one end of a socket pair.

    A pair has no address, so only the processes that were handed an end can write to it.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self.socket = sock
        self._sending = threading.RLock()  # signal handlers send too, and they can nest

    def send(self, *messages: object) -> None:
        """Send, unless the other end has gone: `receive` is where that is noticed."""
        for message in messages:
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            header = _LENGTH.pack(len(data))
            with self._sending, suppress(ConnectionError):
                for part in [header + data] if len(data) < 1 << 16 else [header, data]:
                    self.socket.sendall(part, NO_SIGPIPE)
                for fd in message.descriptors if isinstance(message, Plan) else ():
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(fd)
                    self.socket.sendmsg([b"!"], [rights], NO_SIGPIPE)

    def receive(self) -> object:
        """The next message, or None when the other end has gone."""
        try:
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            data = self._read(length)
        except (EOFError, ConnectionError):
            return None
        message = pickle.loads(data)
        return self._with_descriptors(message) if isinstance(message, Plan) else message

    def _with_descriptors(self, plan: Plan) -> Plan | None:
        ours = []
        for _ in plan.descriptors:
            try:
                mark, fds, _, _ = socket.recv_fds(self.socket, 1, 1)
            except ConnectionError:
                return None
            if not mark:
                return None
            if not fds:
                raise LaunchError("The ranks would share too many open files. Raise `ulimit -n`.")
            os.set_inheritable(fds[0], False)
            ours += fds
        return replace(plan, descriptors=tuple(ours))

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            count = self.socket.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
