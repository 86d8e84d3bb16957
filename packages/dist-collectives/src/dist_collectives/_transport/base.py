"""The transport interface, and the transport of a world of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._memory import CPU, as_bytes
from .._ops import fold

PACKET_BYTES = 1088
# Ctrl-C cannot interrupt a backend's wait, so waits are cut into slices of this many seconds.
SLICE = 0.05


class Stalled(Exception):
    """A wait ran out. `absent` holds the late ranks of the group, if the transport knows them."""

    def __init__(self, absent: Sequence[int] | None = None) -> None:
        self.absent = absent


class Disconnected(Exception):
    """A connection broke. `peer` is the rank of the group at its other end, if known."""

    def __init__(self, peer: int | None = None) -> None:
        self.peer = peer


class Transport(ABC):
    """Every rank calls the same method, with counts that agree. `timeout` bounds each wait."""

    device: torch.device = CPU

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        """Every rank's packet of at most PACKET_BYTES, perhaps with padding at its end."""

    @abstractmethod
    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], timeout: float) -> None:
        """Fill `recv` with `counts[r]` bytes from each rank r."""

    @abstractmethod
    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        timeout: float,
    ) -> None:
        """Send the next `send_counts[r]` bytes to each rank r, and receive likewise."""

    def send_receive(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        timeout: float,
    ) -> None:
        """An `exchange` in which most pairs of ranks have nothing for one another."""
        self.exchange(send, send_counts, recv, recv_counts, timeout)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, timeout: float
    ) -> None:
        """Fold `send` over the ranks, and leave the next `counts[r]` elements on each rank r."""
        parts = send.new_empty((self.size, recv.numel()))
        send_counts = [count * send.itemsize for count in counts]
        self.exchange(
            as_bytes(send), send_counts, as_bytes(parts), [recv.nbytes] * self.size, timeout
        )
        fold(parts.unbind(), how, recv)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, timeout: float) -> None:
        """Fold `send` over the ranks into `recv`, which may be the same memory."""
        counts = even_split(send.numel(), self.size)
        mine = send.new_empty(counts[self.rank])
        self.reduce_scatter(send, mine, counts, how, timeout)
        self.gather(as_bytes(mine), as_bytes(recv), [n * send.itemsize for n in counts], timeout)

    @abstractmethod
    def abort(self) -> None:
        """Give up for good, so that neither the peers nor this process's exit wait for us."""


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

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], timeout: float) -> None:
        recv.copy_(send)

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        timeout: float,
    ) -> None:
        recv.copy_(send)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, timeout: float
    ) -> None:
        recv.copy_(send)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, timeout: float) -> None:
        recv.copy_(send)

    def abort(self) -> None:
        pass
