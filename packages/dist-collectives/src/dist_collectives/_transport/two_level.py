"""CPU data for a group without a CPU backend: within each host, then between the hosts' leaders.

Every transfer is complete when its method returns.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._values.raw import CPU, as_bytes, empty_bytes
from .base import Completion, Disconnected, Stalled, Transport
from .spanning_tree import Hosts, SpanningTree, host_of


class TwoLevel(Transport):
    """`local` joins this host's ranks. Its first rank also has `leaders`, with one per host."""

    def __init__(
        self,
        rank: int,
        hosts: Hosts,
        tree: SpanningTree,
        local: Transport,
        leaders: Transport | None,
    ) -> None:
        self._order = [member for members in hosts for member in members]
        super().__init__(rank, len(self._order))
        self._hosts, self._tree, self._local, self._leaders = hosts, tree, local, leaders
        self._members = hosts[host_of(rank, hosts)]
        self._is_in_order = self._order == list(range(self.size))

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        return self._tree.meet(packet, timeout)

    @contextlib.contextmanager
    def _transfer(self, done: Completion) -> Iterator[Completion]:
        """Each step's completion. It also turns the levels' numbers into the group's."""
        try:
            yield Completion(done.timeout)
        except Stalled:
            raise Stalled from None  # a leader that does not answer may be waiting too
        except Disconnected as error:  # Gloo names no peer
            error.peer = None if error.peer is None else self._members[error.peer]
            raise

    def _from_leader(self, data: Tensor, now: Completion) -> None:
        if len(self._members) > 1:
            counts = [len(data)] + [0] * (len(self._members) - 1)
            self._local.gather(data if self._leaders else data[:0], data, counts, now)

    def gather(self, send: Tensor, recv: Tensor, counts: Sequence[int], done: Completion) -> None:
        ours = [counts[member] for member in self._members]
        mine = empty_bytes(sum(ours))
        whole = recv if self._is_in_order else torch.empty_like(recv)
        with self._transfer(done) as now:
            self._local.gather(send, mine, ours, now)
            if self._leaders:
                by_host = [sum([counts[member] for member in members]) for members in self._hosts]
                self._leaders.gather(mine, whole, by_host, now)
            self._from_leader(whole, now)
        if whole is not recv:
            parts = whole.split_with_sizes([counts[rank] for rank in self._order])
            by_rank = dict(zip(self._order, parts, strict=True))
            torch.cat([by_rank[rank] for rank in range(self.size)], out=recv)

    def all_reduce(self, send: Tensor, recv: Tensor, how: str, done: Completion) -> None:
        with self._transfer(done) as now:
            self._local.all_reduce(send, recv, how, now)
            if self._leaders:
                self._leaders.all_reduce(recv, recv, how, now)
            self._from_leader(as_bytes(recv), now)

    def exchange(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        recv: Tensor,
        recv_counts: Sequence[int],
        done: Completion,
    ) -> None:
        local, nothing = self._local, [0] * len(self._members)
        mine = torch.tensor([send_counts, recv_counts], dtype=torch.int64, device=CPU)
        table = mine.new_empty((local.size, 2, self.size))
        with self._transfer(done) as now:
            local.gather(as_bytes(mine), as_bytes(table), [mine.nbytes] * local.size, now)
            sent, due = table.sum(2).T.tolist() if self._leaders else (nothing, nothing)
            data = empty_bytes(sum(sent))
            local.exchange(send, [len(send), *nothing[1:]], data, sent, now)
            if self._leaders:
                outgoing, incoming = table.transpose(0, 1).tolist()
                data = self._between_hosts(self._leaders, data, outgoing, incoming, now)
            local.exchange(data, due, recv, [len(recv), *nothing[1:]], now)

    def _between_hosts(
        self,
        leaders: Transport,
        data: Tensor,
        sent: list[list[int]],
        due: list[list[int]],
        now: Completion,
    ) -> Tensor:
        """From this host's messages to those for it. Both have a row per member, by rank."""
        members, ranks = range(len(self._members)), range(self.size)
        rows = list(itertools.product(members, ranks))
        outgoing = [[(m, r) for m in members for r in host] for host in self._hosts]
        incoming = [[(m, r) for r in host for m in members] for host in self._hosts]
        send_counts = [sum([sent[m][r] for m, r in pairs]) for pairs in outgoing]
        recv_counts = [sum([due[m][r] for m, r in pairs]) for pairs in incoming]
        arrived = empty_bytes(sum(recv_counts))
        data = _reorder(data, sent, rows, list(itertools.chain(*outgoing)))
        leaders.exchange(data, send_counts, arrived, recv_counts, now)
        return _reorder(arrived, due, list(itertools.chain(*incoming)), rows)

    def abort(self) -> None:
        self._local.abort()
        if self._leaders:
            self._leaders.abort()


def _reorder(
    data: Tensor, counts: list[list[int]], old: list[tuple[int, int]], new: list[tuple[int, int]]
) -> Tensor:
    """`data` has `counts[m][r]` bytes for each pair of `old`. The result follows `new`."""
    old = [(m, r) for m, r in old if counts[m][r]]
    pieces = dict(zip(old, data.split_with_sizes([counts[m][r] for m, r in old]), strict=True))
    return torch.cat([data[:0], *(pieces[pair] for pair in new if pair in pieces)])
