"""Run the real protocol on threads of this process, which makes hundreds of ranks cheap.

Only the transport is replaced. Each rank gets a `group` that it must pass to every call. What is
global in a process is shared by these ranks: the seed, forward-mode levels and compiled code.
"""

import collections
import functools
import itertools
import queue
import sys
import threading
import time

import torch
import torch.distributed as dist

from dist_collectives import _clock
from dist_collectives._protocol.failures import CauseFinder
from dist_collectives._protocol.routes import Routes
from dist_collectives._protocol.state import SharedState, states
from dist_collectives._transport.base import (
    PACKET_BYTES,
    Disconnected,
    Stalled,
    Transport,
    fold,
    slow_slice,
)
from dist_collectives._transport.spanning_tree import SpanningTree, Wire


class _Round:
    """One transfer: what each rank has brought to it."""

    def __init__(self, method):
        self.method, self.items, self.is_over = method, {}, threading.Event()


class _Hub:
    def __init__(self, size):
        self.size, self.lock, self.rounds, self.gone = size, threading.Lock(), {}, []
        self.queues = {}

    def queue(self, source, target):
        with self.lock:
            frames = self.queues.setdefault(source, {}).setdefault(target, queue.SimpleQueue())
            if source in self.gone:
                frames.put((None, 0))
        return frames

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
            for frames in self.queues.get(rank, {}).values():
                frames.put((None, 0))
            for current in self.rounds.values():
                current.is_over.set()


class InMemory(Transport):
    """A transfer is complete as late as the interface allows, so an early use of it shows."""

    def __init__(self, hub, rank, on_slow):
        super().__init__(rank, hub.size)
        self._hub, self._numbers, self._on_slow = hub, itertools.count(), on_slow

    def _post(self, method, item):
        return self._hub.post(next(self._numbers), method, self.rank, item)

    def _await(self, current, timeout):
        deadline = _clock.now() + timeout
        while not (in_time := current.is_over.wait(slow_slice(timeout))):
            self._on_slow()
            if _clock.now() >= deadline:
                break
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


class Traffic:
    """One rank's bytes along the tree, and the longest chain of frames that has reached it."""

    def __init__(self):
        self.sent = self.received = self.hops = 0


class _Wire(Wire):
    def __init__(self, hub, rank, peer, traffic):
        self.peer, self._traffic = peer, traffic
        self._out, self._in = hub.queue(rank, peer), hub.queue(peer, rank)

    def send(self, frame, timeout):
        self._traffic.sent += len(frame)
        self._out.put((frame, self._traffic.hops + 1))

    def receive(self, timeout):
        try:
            frame, hops = self._in.get(timeout=timeout)
        except queue.Empty:
            return None
        if frame is None:
            raise Disconnected(self.peer)
        self._traffic.received += len(frame)
        self._traffic.hops = max(self._traffic.hops, hops)
        return frame


def traffic(group):
    """This rank's counts, which a test may reset."""
    return states[group].traffic


def die(group):
    """Hang up without a word, as a killed process does."""
    states[group].routes.host.abort()


def in_memory(size, body, timeout=60, hosts=None, store=None):
    """Each rank's `body(group)`. The first exception of any rank is raised here.

    With `hosts`, which lists the ranks of each, the handshakes go along the tree.
    """
    hub, store = _Hub(size), store or dist.HashStore()
    results, errors = [None] * size, []

    def run(rank):
        group, ranks = dist.ProcessGroup(rank, size), range(size)
        if size > 1:
            causes, counts = CauseFinder(lambda: store, rank, ranks), Traffic()
            wire_to = functools.partial(_Wire, hub, rank, traffic=counts)
            tree = hosts and SpanningTree(rank, hosts, wire_to, causes.on_slow)
            routes = Routes(InMemory(hub, rank, causes.on_slow), tree)
            state = SharedState(rank, ranks, routes, causes, "the group")
            state.timeout, state.traffic, states[group] = lambda: timeout, counts, state
        try:
            results[rank] = body(group)
        except BaseException as error:
            errors.append(error)
            hub.leave(rank)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    interval, deadline = sys.getswitchinterval(), time.monotonic() + min(timeout, 300) + 30
    sys.setswitchinterval(1)  # each thread that wants the GIL wakes this often to ask for it
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    finally:
        sys.setswitchinterval(interval)
    if errors:
        raise errors[0]
    hanging = [rank for rank, thread in enumerate(threads) if thread.is_alive()]
    assert not hanging, f"ranks {hanging} hang"
    return results


class CountingStore:
    def __init__(self):
        self.calls, self._lock = collections.Counter(), threading.Lock()
        self.uncounted = dist.HashStore()

    def __getattr__(self, name):
        with self._lock:
            self.calls[name] += 1
        return getattr(self.uncounted, name)
