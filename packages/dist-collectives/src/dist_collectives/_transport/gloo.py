"""The transport over a group's backend for CPU tensors."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .. import _clock
from .._internals import held_backend
from .._values.memory import CPU, as_bytes, empty_bytes, read, wrap
from .backend import Backend
from .base import (
    FEW_RANKS,
    GRACE,
    PACKET_BYTES,
    SLICE,
    SPIN,
    Completion,
    Disconnected,
    Stalled,
    cut,
    fold,
    slow_slice,
)

# A gather sends each peer its own copy, and two ranks swap their operands, up to this many bytes.
_COPIES_BYTES = 4 << 20
_SMALL_BYTES = 64 << 10
# Up to this many bytes in all, one gather is sooner done than the many steps of Gloo's ring.
_FOLD_EVERYWHERE_BYTES = 1 << 20
_ABORT_TAG = 0x0D157C00


def _with_timeout(kind: Any, timeout: float) -> Any:
    options = kind()
    options.timeout = timedelta(seconds=timeout + GRACE)
    return options


_meeting_options = functools.lru_cache(8)(functools.partial(_with_timeout, dist.AllToAllOptions))


class Gloo(Backend):
    """CPU tensors. Its own all-gather and reduce-scatter copy too much, so neither is used."""

    def __init__(
        self, group: ProcessGroup, on_slow: Callable[[], None], device_type: str = "cpu"
    ) -> None:
        super().__init__(group, on_slow)
        # An all-to-all goes straight to the backend, which saves a tenth of a small one's time.
        backend = held_backend(group, device_type)
        self._exchanger = lambda: backend
        if device_type != "cpu":  # a "cuda:gloo" group refuses CPU tensors, but its Gloo does not
            self._group = lambda: backend
        self._outbox, self._inbox = (bytearray(PACKET_BYTES * self.size) for _ in range(2))
        with torch.inference_mode(False):  # or they could be used in that mode only
            self._send = torch.frombuffer(self._outbox, dtype=torch.uint8)
            self._recv = torch.frombuffer(self._inbox, dtype=torch.uint8)

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        self._outbox[:] = packet.ljust(PACKET_BYTES, b"\0") * self.size
        start, options = self._exchanger().alltoall_base, _meeting_options(timeout)
        self._wait(start(self._recv, self._send, (), (), options), timeout)
        return cut(self._inbox, PACKET_BYTES)

    def gather_bytes(self, data: bytes, done: Completion) -> list[bytes]:
        if len(data) > PACKET_BYTES or self.size > FEW_RANKS:
            return super().gather_bytes(data, done)
        if not done.is_deferred:
            return self.meet(data, done.timeout)
        # The same exchange, since another rank's call may be a blocking one.
        send, parts = wrap(data.ljust(PACKET_BYTES, b"\0") * self.size), list[bytes]()
        recv = torch.empty_like(send)
        self._all_to_all(send, (), recv, (), done)
        done.then(lambda: parts.extend(cut(read(recv), PACKET_BYTES)))
        return parts

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        senders = self.size - counts.count(0)
        if senders == self.size == 2:
            pieces = recv.split_with_sizes(counts)
            self._swap(done.snapshot(send), pieces[1 - self.rank], done)
            pieces[self.rank].copy_(send)
        elif senders > 1 and max(counts) * self.size <= max(
            _COPIES_BYTES, self.size * _SMALL_BYTES
        ):
            copies = send.expand(self.size, -1).contiguous().view(-1)
            self._all_to_all(copies, [send.numel()] * self.size, recv, counts, done)
        else:
            super().gather(send, recv, counts, done)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, done: Completion
    ) -> None:
        if self.size == 2:
            parts = done.snapshot(send).split_with_sizes(counts)
            self._swap_and_fold(parts[self.rank], parts[1 - self.rank], recv, how, done)
        else:
            super().reduce_scatter(send, recv, counts, how, done)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        if self.size == 2 and send.nbytes <= _COPIES_BYTES:
            send = done.snapshot(send)
            self._swap_and_fold(send, send, recv, how, done)
        elif self.size <= FEW_RANKS and send.nbytes * self.size <= _FOLD_EVERYWHERE_BYTES:
            self._gather_and_fold(send, recv, how, done)
        else:
            super().all_reduce(send, recv, how, done)

    def _swap(self, send: Tensor, recv: Tensor, done: Completion) -> None:
        """An exchange between two ranks, without the copy that each would send to itself."""
        outgoing, incoming, peer = [0, 0], [0, 0], 1 - self.rank
        outgoing[peer], incoming[peer] = send.numel(), recv.numel()
        self._all_to_all(send, outgoing, recv, incoming, done)

    def _swap_and_fold(
        self, kept: Tensor, sent: Tensor, out: Tensor, how: str, done: Completion
    ) -> None:
        theirs = torch.empty_like(out) if out.data_ptr() == kept.data_ptr() else out
        self._swap(as_bytes(sent), as_bytes(theirs), done)
        done.then(fold, (theirs, kept) if self.rank else (kept, theirs), how, out)

    def _options(self, kind: Any, timeout: float) -> Any:
        return _with_timeout(kind, timeout)

    def _wait(self, work: Work, timeout: float) -> None:
        started, spin_until = _clock.now(), time.monotonic() + SPIN
        while not work.is_completed():
            if time.monotonic() < spin_until:
                os.sched_yield()
                continue
            try:  # a slice of zero would mean for ever
                work.wait(timedelta(seconds=max(min(SLICE, timeout / 4), 0.001)))
                return
            except RuntimeError:  # a slice that ends and a failure look alike
                pass
            if work.is_completed():
                break
            waited = _clock.now() - started
            if waited >= slow_slice(timeout):
                self._on_slow()
            if waited >= timeout:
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
                with contextlib.suppress(RuntimeError, AttributeError):  # the group may be gone
                    work = self._group().recv([empty_bytes(1, CPU)], peer, _ABORT_TAG)
                    work.wait(timedelta(milliseconds=1))
