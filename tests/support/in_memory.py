"""Run the real protocol on threads of this process, which makes hundreds of ranks cheap.

Only the transport is replaced. Each rank gets a `group` that it must pass to every call. What is
global in a process is shared by these ranks: the seed, forward-mode levels and compiled code.
"""

import itertools
import threading
import time

import torch
import torch.distributed as dist

from dist_collectives._protocol.blame import Blame
from dist_collectives._protocol.routes import Routes
from dist_collectives._protocol.state import SharedState, states
from dist_collectives._transport.base import (
    PACKET_BYTES,
    Disconnected,
    Stalled,
    Transport,
    fold,
)


class _Round:
    """One transfer: what each rank has brought to it."""

    def __init__(self, method):
        self.method, self.items, self.is_over = method, {}, threading.Event()


class _Hub:
    def __init__(self, size):
        self.size, self.lock, self.rounds, self.gone = size, threading.Lock(), {}, []

    def post(self, number, method, rank, item):
        with self.lock:
            current = self.rounds.setdefault(number, _Round(method))
            # A real backend would hang here, or mix up the data.
            assert current.method == method, f"{method} on rank {rank} met {current.method}"
            current.items[rank] = item
            if len(current.items) == self.size:
                del self.rounds[number]
            if len(current.items) == self.size or self.gone:
                current.is_over.set()
        return current

    def leave(self, rank):
        with self.lock:
            self.gone.append(rank)
            for current in self.rounds.values():
                current.is_over.set()


class InMemory(Transport):
    """A transfer is complete as late as the interface allows, so an early use of it shows."""

    def __init__(self, hub, rank):
        super().__init__(rank, hub.size)
        self._hub, self._numbers = hub, itertools.count()

    def _post(self, method, item):
        return self._hub.post(next(self._numbers), method, self.rank, item)

    def _await(self, current, timeout):
        in_time = current.is_over.wait(timeout)
        if len(current.items) == self.size:
            return [current.items[rank] for rank in range(self.size)]
        if in_time:
            raise Disconnected(self._hub.gone[0])
        raise Stalled([rank for rank in range(self.size) if rank not in current.items])

    def _transfer(self, method, item, recv, done, combine):
        current = self._post(method, item)

        def receive():
            result = combine(self._await(current, done.timeout))
            assert result.shape == recv.shape, f"the ranks' counts differ in {method}"
            recv.copy_(result)

        done.then(receive)

    def meet(self, packet, timeout):
        assert len(packet) <= PACKET_BYTES
        return self._await(self._post("meet", packet), timeout)

    def gather(self, send, recv, counts, done):
        self._transfer("gather", send.clone(), recv, done, torch.cat)

    def exchange(self, send, send_counts, recv, recv_counts, done):
        data, starts = send.clone(), [0, *itertools.accumulate(send_counts)]
        me = self.rank

        def ours(items):
            assert [at[me + 1] - at[me] for _, at in items] == list(recv_counts)
            pieces = [sent[at[me] : at[me + 1]] for sent, at in items if at[me + 1] > at[me]]
            return torch.cat([data[:0], *pieces])

        self._transfer("exchange", (data, starts), recv, done, ours)

    def reduce_scatter(self, send, recv, counts, how, done):
        def ours(parts):
            return fold(parts, how).split_with_sizes(counts)[self.rank]

        self._transfer("reduce_scatter", send.clone(), recv, done, ours)

    def all_reduce(self, send, recv, how, done):
        self._transfer("all_reduce", send.clone(), recv, done, lambda parts: fold(parts, how))

    def abort(self):
        self._hub.leave(self.rank)


def in_memory(size, body, timeout=60):
    """Each rank's `body(group)`. The first exception of any rank is raised here."""
    hub, store = _Hub(size), dist.HashStore()
    results, errors = [None] * size, []

    def run(rank):
        group, ranks = dist.ProcessGroup(rank, size), range(size)
        if size > 1:
            blame, routes = Blame(lambda: store, rank, ranks), Routes(InMemory(hub, rank))
            states[group] = SharedState(rank, ranks, routes, blame, "the group in memory")
            states[group].timeout = timeout
        try:
            results[rank] = body(group)
        except BaseException as error:
            errors.append(error)
            hub.leave(rank)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout + 30
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if errors:
        raise errors[0]
    hanging = [rank for rank, thread in enumerate(threads) if thread.is_alive()]
    assert not hanging, f"ranks {hanging} hang"
    return results
