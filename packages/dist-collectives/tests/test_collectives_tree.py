"""The tree between hosts, in memory: what it costs, and whom it blames."""

from functools import partial

import pytest
import torch

import dist_collectives as dc
from dist_collectives._protocol import failures
from full_run import only_in_full
from in_memory import CountingStore, die, in_memory, traffic
from lateness import TIMEOUT, going_by, run_out_the_time

SIZE = 1024
BLOCKS = [list(range(first, first + 8)) for first in range(0, SIZE, 8)]


@pytest.mark.slow
@only_in_full
@pytest.mark.timeout(400)
def test_hops_and_bytes_for_1024_ranks_on_128_hosts():
    metrics = {f"metric {i}": torch.ones(()) for i in range(50)}
    empty, big = torch.ones(0, 5), torch.ones(0, 500)
    calls = {
        "barrier": (lambda **o: dc.barrier(**o), None),
        "scalar": (lambda **o: dc.all_reduce(0.5, **o), 512),
        "metrics": (lambda **o: dc.all_reduce(metrics, "mean", **o)["metric 7"], 1),
        "weighted": (lambda **o: dc.all_reduce([2, 3.0], "mean", weight=2, **o), [2, 3]),
        "gather": (lambda **o: dc.all_gather(empty, **o).shape, (0, 5)),
        "ring": (lambda **o: dc.ring_shift(big, **o).shape, (0, 500)),
        "broadcast": (lambda **o: dc.broadcast(7, 500, **o), 7),
    }

    def body(group):
        counts, seen = traffic(group), {}
        for name, (call, expected) in calls.items():
            before = counts.hops, counts.sent, counts.received
            assert call(group=group) == expected
            after = counts.hops, counts.sent, counts.received
            seen[name] = [now - then for now, then in zip(after, before, strict=True)]
        return seen

    rows = in_memory(SIZE, body, timeout=300, hosts=BLOCKS)
    assert max(row["barrier"][0] for row in rows) == 9
    for name in calls:
        hops, sent, received = zip(*(row[name] for row in rows), strict=True)
        assert max(hops) <= 12, name
        assert 0 < max(sent + received) < 4000, name
        print(f"{name}: {max(hops)} hops, bytes {max(sent)} at most, {sum(sent) // SIZE} mean")


@pytest.mark.slow
@pytest.mark.parametrize("ragged", [False, True])
def test_all_to_all_sends_no_table_of_every_pair(ragged):
    size = 96

    def length(source, target):
        return (source + target) % 3 if ragged else 2

    def body(group):
        rank, peers = group.rank(), range(size)
        chunks = [torch.full((length(rank, peer),), 100 * rank + peer) for peer in peers]
        got = [chunk.tolist() for chunk in dc.all_to_all(chunks, group=group)]
        assert got == [[100 * peer + rank] * length(peer, rank) for peer in peers]
        assert dc.scatter(chunks, 5, group=group).tolist() == got[5]
        return traffic(group).received

    hosts = [list(range(first, size, 12)) for first in range(12)]
    assert max(in_memory(size, body, hosts=hosts)) < 4000


UNEVEN = [[0, 5, 9], [1], [2, 3, 4, 20], *([rank] for rank in (6, 7, 8, 10, 11, 12))]
UNEVEN += [[13, 14], [15, 16, 17, 18, 19]]


def test_small_reductions_fold_on_the_way_to_the_same_bits():
    size = 21
    noise = torch.randn(size, 30, generator=torch.Generator().manual_seed(0)) * 100
    integers = [(-3) ** rank + 2**40 * (rank % 3) for rank in range(size)]

    def body(group):
        rank = group.rank()
        for op, exact in [("sum", sum), ("min", min), ("max", max)]:
            assert dc.all_reduce(integers[rank], op, group=group) == exact(integers)
        assert dc.all_reduce(rank % 2 + 99, "prod", group=group) == 99**11 * 100**10
        assert dc.all_reduce([rank == 17, rank > 0], "any", group=group) == [True, True]
        assert dc.all_reduce(rank, "mean", weight=rank == 17, group=group) == 17
        assert dc.all_gather(1, group=group) == [1] * size  # equal notes are not added
        assert dc.all_gather_object("x" * 900 + str(rank), group=group)[17].endswith("x17")
        totals = [dc.all_reduce(noise[rank], group=group) for _ in range(2)]
        return torch.stack([*totals, torch.stack(dc.all_reduce(list(noise[rank]), group=group))])

    results = torch.cat(in_memory(size, body, hosts=UNEVEN))
    assert (results == results[0]).all()
    torch.testing.assert_close(results[0], noise.sum(0), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("odd", [0, 1, 9, 12, 19])
def test_any_two_calls_meet(odd):
    def body(group):
        is_odd = group.rank() == odd
        for other in (dc.barrier, partial(dc.all_gather, 1.0), partial(dc.all_reduce, [1.0])):
            assert dc.all_reduce(1.0, group=group) == 21
            with pytest.raises(dc.MismatchError, match=rf"\n  rank {odd} "):
                other(group=group) if is_odd else dc.all_reduce(1.0, group=group)

    in_memory(21, body, hosts=UNEVEN)


@pytest.mark.parametrize(
    ("hosts", "late"),
    [(UNEVEN, [0, 17]), (UNEVEN, [2]), pytest.param(BLOCKS, [16, 1023], marks=pytest.mark.slow)],
)
def test_late_ranks_are_named_and_not_those_that_wait_for_them(hosts, late, monkeypatch, clock):
    # These ranks share one GIL, so a store that answers at once can seem frozen for seconds.
    monkeypatch.setattr(failures, "_STORE_SECONDS", 60)
    size, store = sum(map(len, hosts)), CountingStore()

    def body(group):
        dc.barrier(group=group)
        if group.rank() == late[0]:
            run_out_the_time(clock, store.uncounted, {*range(size)} - {*late}, 2)
        if group.rank() in late:
            return late
        with pytest.raises(dc.CollectiveTimeout) as caught:
            dc.barrier(group=group, timeout=TIMEOUT)
        return caught.value.absent

    with going_by(clock):
        assert in_memory(size, body, TIMEOUT, hosts=hosts, store=store) == [late] * size
    assert store.calls["add"] + store.calls["multi_get"] <= 2 * size  # one rank reads all marks


class DeadStore:
    def check(self, *arguments):
        raise RuntimeError("Connection reset by peer")

    add = set = get = compare_set = check


@pytest.mark.parametrize(
    ("hosts", "lost", "store"),
    [*((UNEVEN, lost, DeadStore()) for lost in (0, 1, 2, 9, 15, 19)), (BLOCKS, 24, None)],
)
def test_a_dead_rank_is_named_on_every_rank_even_if_the_store_died_with_it(hosts, lost, store):
    def body(group):
        if group.rank() == lost:
            dc.barrier(group=group)
            die(group)
            return lost
        with pytest.raises(dc.GroupError, match=f"Lost the connection to rank {lost} ") as caught:
            [dc.barrier(group=group) for _ in range(2)]  # a slow rank may hear of it in the first
        return caught.value.lost_rank

    size = sum(map(len, hosts))
    assert in_memory(size, body, hosts=hosts, store=store) == [lost] * size
