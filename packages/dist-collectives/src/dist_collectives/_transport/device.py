"""The transport over an accelerator's own backend, such as NCCL or XCCL.

NCCL's all-to-all connects every pair of ranks, which can cost each GPU gigabytes. So only
`exchange` uses it, and the rest is made of gathers, reductions, broadcasts and sends.
"""

import contextlib
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .. import _clock
from .._internals import registered_store, renamed
from .._values.memory import empty_bytes, read, wrap
from .backend import Backend, as_real
from .base import FEW_RANKS, PACKET_BYTES, SLICE, Completion, Disconnected, Stalled, cut

# Ragged parts are padded to one length for a single native call, unless that multiplies the
# traffic by more than this and the longest part is not small. Then they go unpadded.
_MOST_PADDING = 3
_SMALL_BYTES = 64 << 10
# NCCL copies aligned memory faster.
_ALIGNMENT = 16


def _worth_padding(counts: Sequence[int], itemsize: int) -> bool:
    longest = max(counts)
    cheap = longest * itemsize <= _SMALL_BYTES or longest * len(counts) <= _MOST_PADDING * sum(
        counts
    )
    return cheap and len(counts) - counts.count(0) > 1


class DeviceBackend(Backend):
    """Transfers are ordered on the stream; only `meet` waits for the device."""

    def __init__(self, group: ProcessGroup, on_slow: Callable[[], None], device_type: str) -> None:
        super().__init__(group, on_slow)
        self.device = torch.device(device_type)  # the routes give it an index before any transfer
        self.is_connected = False
        self._stuck = False

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        send = wrap(packet.ljust(PACKET_BYTES, b"\0")).to(self.device)
        recv = empty_bytes(PACKET_BYTES * self.size, self.device)
        done = Completion(timeout, deferred=True)
        (work,) = self._all_gather(send, recv, done)
        self._stuck = True
        started = _clock.now()
        while not work.is_completed():  # work.wait(timeout) would abort the communicator
            waited = _clock.now() - started
            if waited > min(SLICE, timeout / 4):
                self._on_slow()
            if waited > timeout:
                raise Stalled
            time.sleep(min(waited / 16, SLICE))
        done.finish()
        self._stuck = False
        return cut(read(recv.cpu()), PACKET_BYTES)

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        if min(counts) == max(counts) > 0:
            self._all_gather(done.snapshot(send), recv, done)
        elif _worth_padding(counts, 1):
            table = send.new_empty((self.size, -(-max(counts) // _ALIGNMENT) * _ALIGNMENT))
            padded = send.new_empty(table.shape[1])
            padded[: len(send)].copy_(send)
            self._all_gather(padded, table.view(-1), done)
            parts = [row[:count] for row, count in zip(table, counts, strict=True)]
            done.then(lambda: torch.cat(parts, out=recv))
        else:
            super().gather(send, recv, counts, done)

    def send_receive(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        group = self._group()
        if registered_store(group) is None:  # torch cannot batch the sends of a hand-built group
            self.exchange(send, send_counts, recv, recv_counts, done)
            return
        if not self.is_connected:  # that takes every rank, also one with nothing to send
            signal = send.new_zeros(1)
            self.all_reduce(signal, signal, "sum", done)
        send = done.snapshot(send)
        outgoing, incoming = send.split_with_sizes(send_counts), recv.split_with_sizes(recv_counts)
        if recv_counts[self.rank]:
            incoming[self.rank].copy_(outgoing[self.rank])
        # In one batch, since NCCL would deadlock on a ring of ranks that each send first.
        batch = [
            dist.P2POp(function, piece, dist.get_global_rank(group, peer), group)
            for function, pieces in ((dist.isend, outgoing), (dist.irecv, incoming))
            for peer, piece in enumerate(pieces)
            if peer != self.rank and piece.numel()
        ]
        if batch:
            self._issue(lambda: dist.batch_isend_irecv(batch), (send, recv), done)

    def reduce_scatter(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], how: str, done: Completion
    ) -> None:
        is_even, worth_padding = min(counts) == max(counts), _worth_padding(counts, send.itemsize)
        # Other folds are rare, and all_reduce corrects what the backend gets wrong in them.
        if how != "sum" or (not worth_padding and self.size - counts.count(0) > FEW_RANKS):
            whole = torch.empty_like(send)
            self.all_reduce(send, whole, how, done)
            done.then(recv.copy_, whole.split_with_sizes(counts)[self.rank])
        elif is_even:
            self._sum_scatter(done.snapshot(send), recv, done)
        elif worth_padding:
            total = send.new_empty(max(counts))
            pieces = []
            for part in send.split_with_sizes(counts):
                pieces += [part, send[: len(total) - len(part)]]  # the padding's sum is not used
            self._sum_scatter(torch.cat(pieces), total, done)
            done.then(recv.copy_, total[: len(recv)])
        else:
            self._sum_each(send, recv, counts, done)

    def _sum_each(
        self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion
    ) -> None:
        parts = send.clone().split_with_sizes(counts)  # a backend may write on every rank
        self._each_rooted(self._group().reduce, dist.ReduceOptions, parts, done)
        done.then(recv.copy_, parts[self.rank])

    def _sum_scatter(self, send: Tensor, recv: Tensor, done: Completion) -> None:
        native = renamed("reduce_scatter_single", "reduce_scatter_tensor")
        self._into(native, as_real(recv), as_real(send), done)

    def _all_gather(self, send: Tensor, recv: Tensor, done: Completion) -> list[Work]:
        return self._into(renamed("all_gather_single", "all_gather_into_tensor"), recv, send, done)

    def _into(
        self, native: Callable[..., Work], recv: Tensor, send: Tensor, done: Completion
    ) -> list[Work]:
        group = self._group()
        return self._issue(
            lambda: [native(recv, send, group=group, async_op=True)], (send, recv), done
        )

    def _issue(
        self, start: Callable[[], list[Work]], buffers: Sequence[Tensor], done: Completion
    ) -> list[Work]:
        works = super()._issue(start, buffers, done)
        self.is_connected |= bool(works)
        return works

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
