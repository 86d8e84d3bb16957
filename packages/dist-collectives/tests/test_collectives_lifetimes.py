"""A buffer lives until the device is done with it.

On the simulated GPUs, each test also fails if any block is freed too early: see `routes._use`.
"""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

import dist_collectives as dc
import dist_world
import simulated_gpus
from dist_collectives._transport.device import DeviceBackend
from full_run import FULL
from routes import needs_simulator, on_each_route, on_ranks, place

LENGTH = 600  # too long for the handshake


def rows(rank, length=LENGTH):
    return torch.arange(length) + 1000.0 * rank


def calls(rank, size):
    """Each kind of async call: its function, input, options and result."""
    ranks, ragged = range(size), [LENGTH * (r + 1) for r in range(size)]
    everyones = [rows(r) for r in ranks]
    total, whole = sum(everyones), sum(rows(r, sum(ragged)) for r in ranks)
    weights = torch.arange(1.0, size + 1)
    mean = (weights[:, None] * torch.stack(everyones)).sum(0) / weights.sum()
    chunks = [rows(10 * rank + r) for r in ranks]
    gathered = torch.cat(everyones)
    return [
        (dc.all_gather, rows(rank), {}, gathered),
        (dc.all_gather, [rows(rank), -rows(rank)], {}, [gathered, -gathered]),
        (dc.all_gather, rows(rank, ragged[rank]), {}, torch.cat(list(map(rows, ranks, ragged)))),
        (dc.all_reduce, [rows(rank), -rows(rank)], {}, [total, -total]),
        (dc.all_reduce, rows(rank), {"op": "max"}, everyones[-1]),
        (dc.all_reduce, rows(rank), {"op": "mean", "weight": weights[rank]}, mean),
        (dc.reduce_scatter, rows(rank), {}, total.tensor_split(size)[rank]),
        (dc.reduce_scatter, rows(rank, len(whole)), {"sizes": ragged}, whole.split(ragged)[rank]),
        (dc.all_to_all, chunks, {}, [rows(10 * r + rank) for r in ranks]),
    ]


def keep_busy():
    """The simulated GPUs are always late. A real one needs a long kernel."""
    if not simulated_gpus.ACTIVE:
        torch.cuda._sleep(10**8)


def meet_on_the_host():
    dist.all_reduce(torch.zeros(1, device="cpu"))


def take_freed_blocks(size):
    """Tensors in the memory that a call may have freed, written before any transfer has run."""
    lengths = [LENGTH * factor // parts for factor in range(1, 7) for parts in (1, size)]
    fresh = [torch.full((length,), 7.0) for length in 3 * lengths]
    torch.cuda.current_stream().synchronize()
    meet_on_the_host()
    return fresh


def assert_untouched(fresh):
    torch.cuda.synchronize()
    assert all((each == 7).all() for each in fresh)


@on_ranks(3, routes=["cuda_mixed"])
def test_a_dropped_call_writes_into_no_later_tensor():
    rank, size = place()
    for function, x, options, _ in calls(rank, size):
        function(x, **options, async_op=True)
        assert_untouched(take_freed_blocks(size))


@on_ranks(3, routes=["cuda_mixed"])
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_that_is_interrupted_before_its_wait_writes_into_no_later_tensor(async_op):
    rank, size = place()
    group = dist.new_group()
    dc.all_gather(rows(rank), group=group)

    def interrupt(*_):
        meet_on_the_host()  # so that every rank has issued its transfer
        raise KeyboardInterrupt

    with mock.patch.object(DeviceBackend, "_wait", interrupt), pytest.raises(KeyboardInterrupt):
        dc.all_gather(rows(rank), group=group, async_op=async_op).wait()
    gc.collect()
    assert_untouched(take_freed_blocks(size))


@on_each_route(3, routes=["cuda_mixed", "cuda_gloo"])
def test_a_call_may_be_awaited_on_other_streams():
    rank, size = place()
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    for function, x, options, expected in calls(rank, size):
        first.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(first):
            keep_busy()
            pending = function(x, **options, async_op=True)
        copies = []
        for stream in (second, third):
            with torch.cuda.stream(stream):
                result = pending.wait()
                keep_busy()
                copies.append(tree_map(torch.clone, result))
        del pending, result
        with torch.cuda.stream(first):
            fresh = take_freed_blocks(size)
        third.synchronize()
        assert_untouched(fresh)
        torch.testing.assert_close(copies, [expected, expected])


@on_ranks(2, routes=["cuda_mixed"])
def test_a_call_without_a_transfer_may_be_awaited_on_another_stream():
    with dist_world.standalone():
        x, side = rows(1), torch.cuda.Stream()
        keep_busy()
        pending = dc.all_reduce(x, async_op=True)
        with torch.cuda.stream(side):
            assert pending.wait().tolist() == list(range(1000, 1000 + LENGTH))


@needs_simulator
@on_ranks(2, routes=["cuda_mixed"])
def test_memory_stays_bounded_over_dropped_calls():
    x = rows(place()[0])
    gc.disable()
    with simulated_gpus.trace() as seen:
        for _ in range(10_000 if FULL else 1000):
            dc.all_gather(x, async_op=True, check=False)
    assert seen.extra_bytes < 100 * 3 * x.nbytes
    assert not seen.syncs


@needs_simulator
@on_ranks(2, routes=["cuda_mixed"])
def test_no_event_is_queried_during_a_capture():
    rank, size = place()
    x, side = rows(rank), torch.cuda.Stream()
    dc.all_gather(x, async_op=True)
    with simulated_gpus.capture():
        pending = dc.all_gather(x, async_op=True, check=False)
        with torch.cuda.stream(side):
            result = pending.wait()
        dc.all_reduce(x, check=False)
    side.synchronize()
    assert result.equal(torch.cat([rows(r) for r in range(size)]))
