"""`async_op=True` gives the blocking call's result, however its `Pending` is treated."""

import gc

import pytest
import torch
import torch.distributed as dist
from random_values import REAL, assert_same, cases, draw, random_form
from torch.nn.parallel import DistributedDataParallel

import dist_collectives as dc
from dist_collectives._transport import lifetimes
from in_memory import in_memory
from programs import run_in_a_group
from routes import CUDA, on_ranks, place

LATER = ("gloo_only", "hosts", "shm", *CUDA)  # in shared memory, a transfer is over at once


def random_calls(rng, group):
    """Each of the four, as a function of `async_op`."""
    rank, size = place(group)
    options = {"group": group, "check": rng.random() < 0.7}
    form, op = random_form(rng, REAL, least_dims=1), rng.choice(["sum", "mean", "max"])
    even = [draw(rng, form) for _ in range(size)][rank]
    ragged = [draw(rng, form, 0 if options["check"] else None) for _ in range(size)][rank]
    return [
        lambda **mode: dc.all_gather(ragged, **options, **mode),
        lambda **mode: dc.all_reduce(even, op, **options, **mode),
        lambda **mode: dc.all_reduce(even, "mean", weight=rank + 1, **options, **mode),
        lambda **mode: dc.reduce_scatter(even, op, **options, **mode),
        lambda **mode: dc.all_to_all([ragged] * size, **options, **mode),
    ]


def as_blocking_calls(group, count):
    for rng in cases(count):
        calls = random_calls(rng, group)
        pending = [call(async_op=True) for call in calls]
        pairs = list(zip(pending, [call() for call in calls], strict=True))
        for one, expected in pairs[:: 1 if place(group)[0] % 2 else -1]:  # each in its own order
            assert_same(one.wait(), expected)
            assert one.wait() is one.wait()


@pytest.mark.parametrize("size", [1, 3])
def test_random_values(size):
    in_memory(size, lambda group: as_blocking_calls(group, 40))


@on_ranks(3, routes=LATER)
def test_random_values_on_real_processes():
    as_blocking_calls(None, 8)


def large_calls(x, size, **mode):
    yield dc.all_gather(x, **mode)
    yield dc.all_gather(x[: 1000 * place()[0]], **mode)
    for op in ("sum", "max"):
        yield dc.all_reduce({"x": x, "n": x[:9].long()}, op, **mode)
        yield dc.reduce_scatter(x, op, **mode)
    yield dc.all_to_all(x.tensor_split(size), **mode)


@on_ranks(2, 3, routes=LATER)
def test_the_input_may_change_at_once():
    rank, size = place()
    original = torch.arange(400_000.0) * (rank + 1)
    x, pending = original.clone(), []
    for started in large_calls(x, size, async_op=True):
        x.fill_(-1)
        pending.append(started.wait())
        x.copy_(original)
    torch.testing.assert_close(pending, list(large_calls(original, size)), rtol=0, atol=0)


@on_ranks(3, routes=LATER)
def test_one_rank_drops_its_calls_and_another_waits_after_the_group_is_gone():
    rank, size = place()
    x = torch.arange(400_000.0) * (rank + 1)
    with torch.inference_mode():
        pending = list(large_calls(x, size, async_op=True))
    if rank == 0:
        pending.clear()
        gc.collect()
    expected = list(large_calls(x, size))
    if rank == 1:
        torch.testing.assert_close([one.wait() for one in pending], expected)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 2:
        torch.testing.assert_close([one.wait() for one in pending], expected)


@on_ranks(2, routes=["gloo_only"])
def test_two_ranks_may_differ_in_strides_and_in_waiting():
    rank, _ = place()
    for length in (1000, (1 << 20) + 1):  # on both sides of the size up to which they swap
        whole = torch.arange(2.0 * length)
        x = whole[1::2] if rank else whole[::2].contiguous()
        expected = whole.view(-1, 2).sum(1)
        got = dc.all_reduce(x, async_op=rank == 0)
        assert torch.equal(got if rank else got.wait(), expected)
        got = dc.reduce_scatter(x, sizes=[0, length], async_op=rank == 1)
        assert torch.equal(got.wait() if rank else got, expected[: rank * length])
        assert torch.equal(dc.all_reduce_(x), expected)


def test_a_mismatch_is_raised_by_the_call_and_blocking_calls_pair_with_async_ones():
    def body(group):
        rank = group.rank()
        with pytest.raises(dc.MismatchError):
            dc.all_reduce(torch.ones(rank), group=group, async_op=True)
        got = dc.all_reduce(torch.ones(9000), group=group, async_op=rank == 1)
        return (got.wait() if rank == 1 else got).unique().item()

    assert in_memory(3, body) == [3] * 3


@pytest.mark.versions
@on_ranks(3, routes=LATER)
def test_among_ddps_collectives():
    rank, _ = place()
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    for _ in range(3):
        pending = dc.all_reduce(torch.full((400_000,), rank + 1.0), async_op=True)
        if rank == 0:
            pending.wait()
        model.zero_grad()
        model(torch.tensor([[rank + 1.0]])).backward()
        assert pending.wait().unique() == 6
        assert model.module.weight.grad.item() == pytest.approx(2)


PROGRAM = """
import torch
import dist_collectives as dc

pending = dc.all_reduce(torch.ones(20_000_000), async_op=True)
if rank == 0:
    print(pending.wait().unique().item())
del pending
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_a_rank_may_exit_without_waiting(ending, tmp_path):
    envs = [{"DIST_COLLECTIVES_SHM": "0"}] * 2
    assert run_in_a_group(PROGRAM + ending, envs, tmp_path) == ["2.0\n", ""]


@on_ranks(2, routes=["gloo_only"])
def test_dropped_calls_are_freed():
    for _ in range(20):
        dc.all_reduce(torch.ones(400_000), async_op=True)
        dist.barrier()  # Gloo's waits for the calls before it
    dc.all_reduce(torch.ones(9000))
    assert not lifetimes._transfers


@on_ranks(2, routes=["gloo_only"])
def test_a_failed_transfer_is_raised_by_every_wait():
    dc.barrier()
    store = dist.distributed_c10d._get_default_store()
    if place()[0] == 1:
        store.wait(["done"])
        return
    pending = dc.all_reduce(torch.ones(9), check=False, timeout=0.5, async_op=True)
    for _ in range(2):
        with pytest.raises(dc.CollectiveTimeout) as caught:
            pending.wait()
        assert caught.value.absent == [1]
    store.set("done", "")
    with pytest.raises(dc.GroupError, match="An earlier call failed"):
        dc.barrier()
