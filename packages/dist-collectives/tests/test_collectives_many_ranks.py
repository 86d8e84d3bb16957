"""The real protocol on hundreds of ranks, which are threads of this process."""

import threading

import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
from dist_collectives._protocol import handshake
from in_memory import in_memory
from lateness import TIMEOUT, going_by, run_out_the_time


def test_every_kind_of_call():
    size = 201  # the table of an all_to_all outgrows the handshake from 32 ranks on
    parts = [torch.arange(rank % 4) + rank for rank in range(size)]

    def body(group):
        rank = group.rank()
        assert torch.equal(dc.all_gather(parts[rank], group=group), torch.cat(parts))
        assert dc.all_reduce({"n": rank, "x": 0.5}, group=group) == {"n": 20100, "x": 100.5}
        share = dc.reduce_scatter(torch.arange(size + 1) * rank, group=group)
        assert share.tolist() == ([20100 * (rank + 1)] if rank else [0, 20100])
        assert dc.broadcast({"seed": 7} if rank == 150 else None, 150, group=group) == {"seed": 7}
        assert dc.ring_shift(rank, 5, group=group) == (rank - 5) % size
        assert dc.gather_object(rank, group=group) == (None if rank else list(range(size)))

    in_memory(size, body)


def test_a_table_of_lengths_that_outgrows_the_handshake():
    def body(group):
        rank, peers = group.rank(), range(group.size())
        got = dc.all_to_all([torch.full((p % 3,), 100 * rank + p) for p in peers], group=group)
        assert [chunk.tolist() for chunk in got] == [[100 * p + rank] * (rank % 3) for p in peers]

    in_memory(37, body)


@pytest.mark.parametrize("variants", [2, 101])
def test_the_message_stays_short(variants):
    def body(group):
        x = [torch.ones(group.rank() % variants)] * 5
        with pytest.raises(dc.MismatchError, match=r"x\[0\]: float32\[1\]") as caught:
            dc.all_reduce(x, group=group)
        assert len(str(caught.value)) < 1500
        assert list(caught.value.calls) == list(range(101))
        return dc.all_reduce(1, group=group)

    assert in_memory(101, body) == [101] * 101


def test_a_timeout_lists_the_absent_ranks(clock):
    store = dist.HashStore()

    def body(group):
        dc.barrier(group=group)
        if group.rank() == 7:
            run_out_the_time(clock, store, {*range(101)} - {7, 99}, 2)
        if group.rank() in (7, 99):
            return [7, 99]
        with pytest.raises(TimeoutError, match="waiting for ranks 7, 99 in call 2") as caught:
            dc.barrier(group=group, timeout=TIMEOUT)
        return caught.value.absent

    with going_by(clock):
        assert in_memory(101, body, TIMEOUT, store=store) == [[7, 99]] * 101


def test_ranks_of_another_protocol_version_are_named(monkeypatch):
    class Header:
        """Ranks 3 and 4 write another version than the others."""

        size, unpack_from, own = (
            handshake.HEADER.size,
            handshake.HEADER.unpack_from,
            threading.local(),
        )

        def pack(self, call, value, length, version, site, real=handshake.HEADER):
            return real.pack(call, value, length, version and self.own.version, site)

    def body(group):
        Header.own.version = 1 + (group.rank() >= 3)
        for x in (1, "not even valid" if group.rank() == 4 else 1):
            with pytest.raises(dc.MismatchError, match=r"versions.*1 on ranks 0-2; 2 on ranks 3-4"):
                dc.all_reduce(x, group=group)

    monkeypatch.setattr(handshake, "HEADER", Header())
    in_memory(5, body, hosts=[[0, 1], [2, 3, 4]])
