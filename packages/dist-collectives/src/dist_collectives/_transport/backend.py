"""What the transports over torch's backends share, and what all those backends get wrong."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from .._values.memory import as_bytes, carrier
from . import lifetimes
from .base import FEW_RANKS, Completion, Transport, fold

_NATIVE = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "min": ReduceOp.MIN, "max": ReduceOp.MAX}
_GATHERED_BYTES = 8 << 20


class Backend(Transport):
    """`on_slow` is called after each slice of a wait, and may raise `Disconnected`."""

    def __init__(self, group: ProcessGroup, on_slow: Callable[[], None]) -> None:
        super().__init__(group.rank(), group.size())
        self._group: Callable[[], Any] = weakref.ref(group)  # or it could never be freed
        self._exchanger: Callable[[], Any] = self._group  # what has the all-to-all
        self._on_slow = on_slow
        self._issuing: list[object] = []

    @abstractmethod
    def _wait(self, work: Work, timeout: float) -> None: ...

    def _issue(
        self, start: Callable[[], list[Work]], buffers: Sequence[Tensor], done: Completion
    ) -> list[Work]:
        """Every call into the backend is a `start`, and uses no other memory than `buffers`."""
        lifetimes.release_finished()
        # An exception may lose a work. It ends the group, and the buffers then stay with that.
        self._issuing.append(buffers)
        works = start()
        for work in works:
            if done.is_deferred:
                lifetimes.hold(self, work, buffers, self.device, done)
                done.then(self._wait_and_release, work, buffers, done.timeout)
            else:
                self._wait(work, done.timeout)
        self._issuing.pop()
        return works

    def _wait_and_release(self, work: Work, buffers: Sequence[Tensor], timeout: float) -> None:
        """The step has `buffers` so that a wait on another stream can keep them longer."""
        self._wait(work, timeout)
        lifetimes.release(self, work)

    def _options(self, kind: Any, timeout: float) -> Any:
        return kind()

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        """Straight into the result: a broadcast from each rank with bytes, if those are few."""
        is_many = self.size - counts.count(0) > FEW_RANKS
        if is_many:  # a sum with zeros is one call for any lengths, at twice the traffic
            recv.zero_()
        pieces = recv.split_with_sizes(counts)
        pieces[self.rank].copy_(send)
        if is_many:
            self._reduce_natively(recv, "sum", done)
            return
        self._each_rooted(self._group().broadcast, dist.BroadcastOptions, pieces, done)

    def _each_rooted(
        self, method: Callable[..., Work], kind: Any, parts: Sequence[Tensor], done: Completion
    ) -> None:
        """One call for each part that is not empty, whose root is that part's rank."""

        def call(root: int) -> Work:
            options = self._options(kind, done.timeout)
            options.rootRank = root
            return method([as_real(parts[root])], options)

        self._issue(lambda: [call(r) for r, part in enumerate(parts) if len(part)], parts, done)

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        self._all_to_all(done.snapshot(send), send_counts, recv, recv_counts, done)

    def _all_to_all(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        """`exchange`, of bytes that stay as they are until the call completes."""
        options = self._options(dist.AllToAllOptions, done.timeout)
        method = self._exchanger().alltoall_base
        self._issue(
            lambda: [method(recv, send, recv_counts, send_counts, options)], (send, recv), done
        )

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        if send.is_complex() and how == "prod":  # no backend multiplies complex numbers
            step = max(_GATHERED_BYTES // (self.size * send.itemsize), 1)
            for start in range(0, send.numel(), step):
                part = slice(start, start + step)
                self._gather_and_fold(send[part], recv[part], how, done)
            return
        if not recv.is_set_to(send):
            recv.copy_(send)
        # Native MIN and MAX keep or drop a NaN depending on which rank holds it.
        as_integers = recv.is_floating_point() and how in ("min", "max")
        if as_integers:
            nans = recv.isnan()
            recv = _mirror_negatives(recv.view(carrier(recv.dtype)))
            limits = torch.iinfo(recv.dtype)
            recv.masked_fill_(nans, limits.min if how == "min" else limits.max)
        self._reduce_natively(recv, how, done)
        if as_integers:
            done.then(_mirror_negatives, recv)

    def _reduce_natively(self, tensor: Tensor, how: str, done: Completion) -> None:
        options = self._options(dist.AllreduceOptions, done.timeout)
        options.reduceOp = _NATIVE[how]
        self._issue(lambda: [self._group().allreduce([as_real(tensor)], options)], [tensor], done)

    def _gather_and_fold(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        parts = send.new_empty((self.size, send.numel()))
        self.gather(as_bytes(send), as_bytes(parts), [send.nbytes] * self.size, done)
        done.then(fold, parts.unbind(), how, recv)


def _mirror_negatives(bits: Tensor) -> Tensor:
    """Make the bits of floats sort as the floats do, with NaNs at both ends. Its own inverse."""
    mask = (bits >> (8 * bits.itemsize - 1)).bitwise_and_(torch.iinfo(bits.dtype).max)
    return bits.bitwise_xor_(mask)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
