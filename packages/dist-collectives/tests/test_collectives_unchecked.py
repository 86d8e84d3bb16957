"""Small calls with `check=False` take the handshake's way, and async ones still wait for nobody."""

import threading

import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
from in_memory import die, in_memory, traffic
from programs import run_in_a_group
from routes import BackendCalls, on_ranks, place

HOSTS = [[0, 5, 9], [1], [2, 3, 4], [6], [7], [8, 10]]


def part(rank, length=3):
    return torch.linspace(0.1, 7.7, 9)[:length] * (rank + 1) ** 3


def small_calls(group, check):
    rank, size = place(group)
    x, sizes = part(rank), [r % 3 for r in range(size)]
    options = {"group": group, "check": check}
    return [
        dc.all_reduce({"x": x, "n": torch.tensor(rank)}, "mean", **options),
        dc.all_reduce(x[0], "mean", weight=rank, **options),
        dc.all_reduce(rank + 2, "prod", **options),
        dc.reduce(x, "max", 1, **options),
        dc.all_gather([x, x.long()], **options),
        dc.all_gather(part(rank, sizes[rank]), sizes=sizes, **options),
        dc.gather(x, 2, **options),
        dc.broadcast(x, 1, **options),
        dc.ring_shift(x, 2, **options),
    ]


def test_they_give_the_checked_calls_bits_in_fewer_bytes():
    def body(group):
        expected = small_calls(group, True)
        checked_bytes = traffic(group).sent
        torch.testing.assert_close(small_calls(group, False), expected, rtol=0, atol=0)
        return checked_bytes, traffic(group).sent - checked_bytes

    checked, unchecked = map(sum, zip(*in_memory(11, body, hosts=HOSTS), strict=True))
    assert 0 < unchecked < checked


@on_ranks(9, routes=["hosts", "shm", "gloo_only"])
def test_they_make_no_call_of_the_backend():
    expected = small_calls(None, True)
    with BackendCalls() as seen:
        got = small_calls(None, False)
    assert not seen.calls
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@on_ranks(3, routes=["hosts", "gloo_only"])
def test_async_ones_return_before_the_others_call_and_pair_with_blocking_ones():
    rank, size = place()
    dc.barrier()
    sums = [sum(part(r, n) for r in range(size)) for n in range(1, 9)]
    for early in range(size):
        if rank == early:
            pending = [
                dc.all_reduce(part(rank, n), check=False, async_op=True) for n in range(1, 9)
            ]
            pending.append(dc.all_gather(rank, check=False, async_op=True))
        dist.barrier()
        if rank != early:  # the early rank is not waiting for them yet
            got = [dc.all_reduce(part(rank, n), check=False) for n in range(1, 9)]
            got.append(dc.all_gather(rank, check=False))
        dist.barrier()
        assert dc.all_reduce(1) == size
        if rank == early:
            got = [one.wait() for one in pending[::-1]][::-1]
        torch.testing.assert_close(got, [*sums, list(range(size))])


@pytest.mark.parametrize("fails_first", ["wait", "a later call"])
def test_a_late_rank_times_out_an_async_one_and_those_behind_it(fails_first):
    is_over = threading.Event()

    def body(group):
        if group.rank():
            return is_over.wait(60)
        first, second = [
            dc.all_reduce(1.0, group=group, check=False, timeout=timeout, async_op=True)
            for timeout in (0.2 if fails_first == "wait" else 1000, 1000)
        ]
        with pytest.raises(dc.CollectiveTimeout) as caught:
            first.wait() if fails_first == "wait" else dc.barrier(group=group, timeout=0.2)
        assert caught.value.absent == [1, 2]
        with pytest.raises(dc.CollectiveTimeout):
            second.wait()
        return is_over.set()

    assert in_memory(3, body, hosts=[[0, 2], [1]]) == [None, True, True]


def test_a_dead_rank_is_named_by_an_async_one():
    def body(group):
        if group.rank() == 6:
            return die(group)
        with pytest.raises(dc.GroupError) as caught:
            dc.all_reduce(1.0, group=group, check=False, async_op=True).wait()
        return caught.value.lost_rank

    assert in_memory(11, body, hosts=HOSTS) == [6] * 6 + [None] + [6] * 4


LEAVING = """
import atexit
import dist_collectives as dc

def start(x):
    return dc.all_reduce(x, check=False, async_op=True)

dc.barrier()
if rank == 0:
    start(1.0)
dist.barrier()
if rank:
    print(start(2.0).wait())
atexit.register(lambda: print(start(10.0 * rank).wait()))
"""


@pytest.mark.slow
def test_a_rank_may_leave_one_unfinished_and_make_another_during_exit(tmp_path):
    outputs = run_in_a_group(LEAVING, [{"DIST_COLLECTIVES_SHM": "0"}] * 3, tmp_path)
    assert outputs == ["30.0\n", "5.0\n30.0\n", "5.0\n30.0\n"]
