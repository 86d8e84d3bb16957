"""Transports over torch's backends. Everything that Gloo or NCCL gets wrong is handled here."""

import contextlib
import functools
import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from .._internals import renamed
from .._memory import CPU, as_bytes, carrier, empty_bytes, read, wrap
from .._ops import fold
from .base import PACKET_BYTES, Disconnected, Stalled, Transport

_NATIVE = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "min": ReduceOp.MIN, "max": ReduceOp.MAX}
# Ctrl-C cannot interrupt a backend's wait, so waits are cut into slices of this many seconds.
_SLICE = 0.05
# Sleeping and being woken costs as much as a small Gloo call, so a wait first polls this long.
_SPIN = 0.0005 if hasattr(os, "sched_yield") else 0.0
# A gather sends each peer its own copy while the copies fit in this many bytes.
_COPIES_BYTES = 4 << 20
# Up to this many bytes in all, one gather is sooner done than the many steps of Gloo's ring.
_FOLD_EVERYWHERE_BYTES = 1 << 20
_ABORT_TAG = 0x0D157C00


class Backend(Transport):
    """What Gloo and NCCL share. `on_slow` is called when a wait outlasts its first slice."""

    def __init__(self, group: ProcessGroup, on_slow: Callable[[], None]) -> None:
        super().__init__(group.rank(), group.size())
        self._group: Callable[[], Any] = weakref.ref(group)  # or it could never be freed
        self._on_slow = on_slow

    @abstractmethod
    def _wait(self, work: Work, timeout: float) -> None: ...

    def _options(self, kind: Any, timeout: float) -> Any:
        return kind()

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], timeout: float) -> None:
        # Ragged lengths are never padded. Small ones take one all-to-all, large ones a broadcast
        # from each rank that has any, straight into the result.
        senders = [rank for rank, count in enumerate(counts) if count]
        if len(senders) > 1 and max(counts) * self.size <= max(_COPIES_BYTES, self.size << 16):
            copies = send.expand(self.size, -1).contiguous().view(-1)
            self.exchange(copies, [send.numel()] * self.size, recv, counts, timeout)
            return
        pieces = recv.split_with_sizes(counts)
        pieces[self.rank].copy_(send)
        works = []
        for rank in senders:
            options = self._options(dist.BroadcastOptions, timeout)
            options.rootRank = rank
            works.append(self._group().broadcast([pieces[rank]], options))
        for work in works:
            self._wait(work, timeout)

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        timeout: float,
    ) -> None:
        options = self._options(dist.AllToAllOptions, timeout)
        work = self._group().alltoall_base(recv, send, recv_counts, send_counts, options)
        self._wait(work, timeout)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, timeout: float) -> None:
        if send.is_complex() and how == "prod":
            super().all_reduce(send, recv, how, timeout)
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
        options = self._options(dist.AllreduceOptions, timeout)
        options.reduceOp = _NATIVE[how]
        self._wait(self._group().allreduce([_as_real(recv)], options), timeout)
        if as_integers:
            _mirror_negatives(recv)


def _mirror_negatives(bits: Tensor) -> Tensor:
    """Make the bits of floats sort as the floats do, with NaNs at both ends. Its own inverse."""
    mask = (bits >> (8 * bits.itemsize - 1)).bitwise_and_(torch.iinfo(bits.dtype).max)
    return bits.bitwise_xor_(mask)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=8)
def _durations(timeout: float) -> tuple[timedelta, timedelta]:
    """A slice of a wait, where zero would mean for ever, and a limit that outlasts ours."""
    return timedelta(seconds=max(min(_SLICE, timeout / 4), 0.001)), timedelta(seconds=timeout + 10)


def _packets(data: bytes) -> list[bytes]:
    return [data[start : start + PACKET_BYTES] for start in range(0, len(data), PACKET_BYTES)]


class Gloo(Backend):
    """CPU tensors. Its own all-gather and reduce-scatter copy too much, so neither is used."""

    def __init__(self, group: ProcessGroup, on_slow: Callable[[], None]) -> None:
        super().__init__(group, on_slow)
        self._outbox, self._inbox = (bytearray(PACKET_BYTES * self.size) for _ in range(2))
        with torch.inference_mode(False):  # or they could be used in that mode only
            self._send = torch.frombuffer(self._outbox, dtype=torch.uint8)
            self._recv = torch.frombuffer(self._inbox, dtype=torch.uint8)

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        self._outbox[:] = packet.ljust(PACKET_BYTES, b"\0") * self.size
        self.exchange(self._send, (), self._recv, (), timeout)
        return _packets(bytes(self._inbox))

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, timeout: float) -> None:
        if send.nbytes * self.size > _FOLD_EVERYWHERE_BYTES:
            super().all_reduce(send, recv, how, timeout)
            return
        parts = send.new_empty((self.size, send.numel()))
        self.gather(as_bytes(send), as_bytes(parts), [send.nbytes] * self.size, timeout)
        fold(parts.unbind(), how, recv)

    def _options(self, kind: Any, timeout: float) -> Any:
        options = kind()
        options.timeout = _durations(timeout)[1]
        return options

    def _wait(self, work: Work, timeout: float) -> None:
        started = time.monotonic()
        while not work.is_completed() and time.monotonic() - started < _SPIN:
            os.sched_yield()
        while True:
            try:
                work.wait(_durations(timeout)[0])
                return
            except RuntimeError:  # a slice that ends and a failure look alike
                pass
            if work.is_completed():
                break
            self._on_slow()
            if time.monotonic() - started >= timeout:
                raise Stalled
        try:
            work.wait()
        except RuntimeError as error:
            # torch 2.6 ignores the timeout in the options, so the group's own can come first.
            raise (Stalled() if "Timed out" in str(error) else Disconnected()) from error

    def abort(self) -> None:
        # A queued call would block this process's exit. Gloo has no abort, but it closes every
        # connection, and so fails that call, when a receive times out.
        for peer in range(self.size):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    work = self._group().recv([empty_bytes(1, CPU)], peer, _ABORT_TAG)
                    work.wait(timedelta(milliseconds=1))


class Nccl(Backend):
    """Device tensors. Transfers are ordered on the stream; only `meet` waits for the device."""

    def __init__(self, group: ProcessGroup, on_slow: Callable[[], None], device_type: str) -> None:
        super().__init__(group, on_slow)
        # Without an index this means the current device, until a tensor shows which one is ours.
        self.device = group.bound_device_id or torch.device(device_type)
        self._stuck = False

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        send = wrap(packet.ljust(PACKET_BYTES, b"\0")).to(self.device)
        recv = empty_bytes(PACKET_BYTES * self.size, self.device)
        work = self._all_gather(send, recv)
        self._stuck = True
        started = time.monotonic()
        while not work.is_completed():  # work.wait(timeout) would abort the communicator
            waited = time.monotonic() - started
            if waited > min(_SLICE, timeout / 4):
                self._on_slow()
            if waited > timeout:
                raise Stalled
            time.sleep(min(waited / 16, _SLICE))
        self._wait(work, timeout)
        self._stuck = False
        return _packets(read(recv.cpu()))

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], timeout: float) -> None:
        if min(counts) == max(counts) > 0:
            self._wait(self._all_gather(send, recv), timeout)
        else:
            super().gather(send, recv, counts, timeout)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, timeout: float
    ) -> None:
        if how == "sum" and min(counts) == max(counts) > 0:
            native = renamed("reduce_scatter_single", "reduce_scatter_tensor")
            work = native(_as_real(recv), _as_real(send), group=self._group(), async_op=True)
            self._wait(work, timeout)
        else:
            super().reduce_scatter(send, recv, counts, how, timeout)

    def _all_gather(self, send: Tensor, recv: Tensor) -> Work:
        native = renamed("all_gather_single", "all_gather_into_tensor")
        work: Work = native(recv, send, group=self._group(), async_op=True)
        return work

    def _wait(self, work: Work, timeout: float) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            raise Disconnected from error

    def abort(self) -> None:
        # Destroying a communicator deadlocks while one of its kernels waits for a peer.
        if self._stuck:
            with contextlib.suppress(RuntimeError, AttributeError):
                self._group().abort()
