"""The transport interface, and the transport of a world of one."""

import functools
import os
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import ParamSpec

import torch
from torch import Tensor

from .._values.memory import CPU, as_bytes, empty_bytes, read, wrap

P = ParamSpec("P")

PACKET_BYTES = 1088
LONGEST_TIMEOUT = 1e8  # backends overflow on infinity
GRACE = 10.0  # seconds by which a transfer outlasts our wait for it, so that ours ends first
# Ctrl-C cannot interrupt a backend's wait, so waits are cut into slices of this many seconds.
SLICE = 0.05
# Sleeping and being woken costs as much as a small call, so a wait first polls this long.
SPIN = 0.0005 if hasattr(os, "sched_yield") else 0.0
# Up to so many ranks, a transfer may cost a message or a backend call for each of them.
FEW_RANKS = 8
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Stalled(Exception):
    """A wait ran out. `absent` holds the late ranks of the group, if the transport knows them."""

    def __init__(self, absent: Sequence[int] | None = None) -> None:
        self.absent = absent


class Disconnected(Exception):
    """A connection broke. `peer` is the rank of the group at its other end, if known.

    `reason` is what the peer said before it hung up.
    """

    def __init__(self, peer: int | None = None, reason: bytes = b"") -> None:
        self.peer, self.reason = peer, reason


def slow_slice(timeout: float) -> float:
    """The seconds between two calls of `on_slow`, in a wait that Ctrl-C can interrupt."""
    return min(timeout / 4, 0.5)


class Completion:
    """The work that follows a call's transfers: waiting for them, and using what they brought.

    A blocking call does each step at once, and a deferred one in `finish`. No step may
    communicate, since ranks finish at different times. `timeout` bounds each wait.
    """

    def __init__(self, timeout: float, deferred: bool = False) -> None:
        self.timeout, self.is_deferred = timeout, deferred
        self._steps: deque[Callable[[], object]] | None = deque() if deferred else None

    def then(self, step: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if self._steps is None:
            step(*args, **kwargs)
        else:
            self._steps.append(functools.partial(step, *args, **kwargs))

    def snapshot(self, send: Tensor) -> Tensor:
        """`send` for a backend to read later, when the caller may have changed its input."""
        return send if self._steps is None else send.clone()

    def steps(self) -> list[Callable[[], object]]:
        """Those that are left, which hold the buffers that they use."""
        return list(self._steps or ())

    def finish(self) -> None:
        while self._steps:
            self._steps.popleft()()


class Transport(ABC):
    """Every rank calls the same method, with counts that agree. Only `meet` always blocks."""

    device: torch.device = CPU

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        """Every rank's packet of at most PACKET_BYTES, perhaps with padding at its end."""

    @abstractmethod
    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        """Fill `recv` with `counts[r]` bytes from each rank r."""

    def gather_bytes(self, data: bytes, done: Completion) -> list[bytes]:
        """Every rank's data of one length, perhaps padded. The list fills when `done` completes."""
        recv, parts = empty_bytes(len(data) * self.size, self.device), list[bytes]()
        self.gather(wrap(data).to(self.device), recv, [len(data)] * self.size, done)
        done.then(lambda: parts.extend(cut(read(recv.cpu()), len(data))))
        return parts

    @abstractmethod
    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        """Send the next `send_counts[r]` bytes to each rank r, and receive likewise."""

    def send_receive(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        """An `exchange` in which most pairs of ranks have nothing for one another."""
        self.exchange(send, send_counts, recv, recv_counts, done)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, done: Completion
    ) -> None:
        """Fold `send` over the ranks, and leave the next `counts[r]` elements on each rank r."""
        parts = send.new_empty((self.size, recv.numel()))
        send_counts = [count * send.itemsize for count in counts]
        self.exchange(as_bytes(send), send_counts, as_bytes(parts), [recv.nbytes] * self.size, done)
        done.then(fold, parts.unbind(), how, recv)

    @abstractmethod
    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        """Fold `send` over the ranks into `recv`, which may be the same memory."""

    @abstractmethod
    def abort(self) -> None:
        """Give up for good, so that neither the peers nor this process's exit wait for us."""


def fold(parts: Sequence[Tensor], how: str, out: Tensor | None = None) -> Tensor:
    """Combine one part per rank in rank order, so that every rank computes the same bits."""
    if len(parts) == 1:
        return parts[0].clone() if out is None else out.copy_(parts[0])
    combine = _COMBINE[how]
    out = combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)
    return out


def cut(data: bytes | bytearray, length: int) -> list[bytes]:
    return list(struct.unpack(f"{length}s" * (len(data) // length), data))


def even_split(total: int, parts: int) -> list[int]:
    """The lengths that torch.tensor_split gives."""
    return [(total + parts - 1 - part) // parts for part in range(parts)]


class Solo(Transport):
    """One rank talking to itself, so that a world of one runs the same code as any other."""

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__(0, 1)
        self.device = device

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        return [packet]

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        recv.copy_(send)

    def gather_bytes(self, data: bytes, done: Completion) -> list[bytes]:
        return [data]

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        recv.copy_(send)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, done: Completion
    ) -> None:
        recv.copy_(send)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        recv.copy_(send)

    def abort(self) -> None:
        pass
