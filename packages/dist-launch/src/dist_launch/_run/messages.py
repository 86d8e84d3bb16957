"""What the processes of a launch tell each other, by signals and on a channel.

The caller sends a `Plan` and a payload to the supervisor, which starts the ranks and passes both
on, with each rank's variables added. A rank answers with a `Returned` or a `Failure`, and the
supervisor with all results or one `Failure`.
"""

import os
import pickle
import signal
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

from .. import _clock
from .._errors import LaunchError, LaunchTimeout, RankDied, RankFailed

_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_HEADER = struct.Struct("!Q?")  # the length, and whether the bytes are the message itself


def _existing(*names: str) -> tuple[int, ...]:
    """Windows lacks most, and must get as far as being told that it is not supported."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


STOP_SIGNALS = _existing("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
USER_SIGNALS = _existing("SIGUSR1", "SIGUSR2")
# Signals that programs have no use for, where there are any.
DUMP_STACK = (*_existing("SIGRTMAX", "SIGUSR2"), 0)[0]
ASK_HANDLING = (*_existing("SIGURG"), 0)[0]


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
    path: list[str]
    argv: list[str]
    relayed: tuple[int, ...] = ()  # the descriptors whose output the caller wants as `Output`
    prefix: bool = False
    timeout: float | None = None
    grace: float = 3.0  # from SIGTERM to SIGKILL, after a failure
    shutdown_timeout: float = 3.0  # the same, when the caller is told to stop
    forwards_sigterm: bool = True  # if not, the caller's death may be how the ranks are told
    program: bool = False  # a rank is done when it exits, not when its task returns
    descriptors: tuple[int, ...] = ()  # open files for the ranks; the channel passes them on
    cwd: str = field(default_factory=os.getcwd)
    caller_pid: int = field(default_factory=os.getpid)
    clock: _clock.Clock = field(default_factory=lambda: _clock.current)

    @property
    def rank_env(self) -> dict[str, str]:
        return {**self.env, **self.overrides}


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Output:
    fd: int
    text: str


@dataclass(frozen=True)
class Logged:
    record: bytes


@dataclass(frozen=True)
class Handling:
    """A rank's answer when it is asked whether it is cleaning up after an exception of its own."""

    traceback: str  # empty if it is not


class Secondary(IntEnum):
    """How much an error looks like a consequence of another rank's. The lowest is reported."""

    NO = 0
    AFTER_OWN_ERROR = 1  # as from a collective in a `finally` block
    MISMATCH = 2
    TIMEOUT = 3
    YES = 4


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
    secondary: Secondary = Secondary.NO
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


def send_descriptors(sock: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    """Like ``socket.send_fds``, which ignores its flags and so may raise SIGPIPE."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
    sock.sendmsg([data], [rights], _NO_SIGPIPE)


class Channel:
    """Pickles of any size over one end of a socket pair.

    A pair has no address, so only the processes that were handed an end can write to it.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self.socket = sock
        self.ended = False
        self._lock = threading.RLock()  # signal handlers send too, and they can nest
        self._sending = False
        self._unsent: deque[memoryview] = deque()
        self._expect(_HEADER.size, None)

    def send(self, *messages: object) -> None:
        """Send, unless the other end has gone: `receive` is where that is noticed."""
        for message in messages:
            if isinstance(message, bytes | bytearray):
                data = message
            else:
                data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            header = _HEADER.pack(len(data), data is message)
            parts = [header + data] if len(data) < 1 << 16 else [header, data]
            with self._lock, suppress(ConnectionError):
                self._unsent.extend(map(memoryview, parts))
                self._flush()
                for fd in message.descriptors if isinstance(message, Plan) else ():
                    send_descriptors(self.socket, b"!", [fd])

    def _flush(self) -> None:
        """A signal handler's message waits for the end of the one that it has interrupted."""
        while self._unsent and not self._sending:
            try:
                self._sending = True
                self.socket.sendall(self._unsent.popleft(), _NO_SIGPIPE)
            except ConnectionError:
                self._unsent.clear()
                raise
            finally:
                self._sending = False

    def receive(self) -> object:
        """The next message, or None when the other end has gone."""
        return next(self._messages(0), None)

    def arrived(self) -> Iterator[object]:
        """The messages that are here in full. The sender may have been stopped within the next."""
        with suppress(BlockingIOError):
            yield from self._messages(socket.MSG_DONTWAIT)

    def _messages(self, flags: int) -> Iterator[object]:
        while not self.ended:
            if self._filled < len(self._buffer):
                count = 0
                with suppress(ConnectionError):
                    count = self.socket.recv_into(
                        memoryview(self._buffer)[self._filled :], 0, flags
                    )
                self._filled += count
                self.ended = not count
            elif self._is_raw is None:
                self._expect(*_HEADER.unpack(self._buffer))
            else:
                message = self._buffer if self._is_raw else pickle.loads(self._buffer)
                self._expect(_HEADER.size, None)
                yield self._with_descriptors(message) if isinstance(message, Plan) else message

    def _expect(self, length: int, is_raw: bool | None) -> None:
        """Begin a message's body, or with None its header."""
        self._buffer, self._filled, self._is_raw = bytearray(length), 0, is_raw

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
