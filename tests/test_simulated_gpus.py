"""The simulated GPUs refuse and count what the other tests rely on them to."""

import threading

import pytest
import torch
import torch.distributed as dist

import simulated_gpus
from routes import make_group_again, needs_simulator, on_ranks, place

pytestmark = [pytest.mark.cuda, needs_simulator]


def test_tensors_on_different_devices_do_not_mix():
    x = torch.arange(3.0, device="cuda:0")
    assert (x + torch.tensor(1.0)).tolist() == [1, 2, 3]
    for other in (x.cpu(), x.to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other


def test_waits_kernels_and_memory_are_counted():
    x, on_host = torch.ones(256, device="cuda"), torch.zeros(1, dtype=torch.long)
    with simulated_gpus.trace() as seen:
        x.view(2, -1).exp()
        on_host.to("cuda", non_blocking=True)
    assert seen == simulated_gpus.Trace(kernels=["exp"], extra_bytes=1024)
    for wait in (x.cpu, x[0].item, x.nonzero, on_host.cuda, lambda: x[on_host], lambda: x[x > 0]):
        with simulated_gpus.trace() as seen:
            wait()
        assert len(seen.syncs) == 1
        with simulated_gpus.capture(), pytest.raises(RuntimeError, match="capturing"):
            wait()


def test_float64_can_be_refused():
    x = torch.ones(1, device="cuda")
    with simulated_gpus.without_float64():
        for call in (x.double, x.cdouble, x.cpu().double().cuda):
            with pytest.raises(TypeError, match="no float64"):
                call()


def test_backward_has_a_thread_for_the_device():
    x, threads = torch.ones((), device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.exp().backward()
    assert threads not in ([], [threading.get_ident()])


def test_a_stream_runs_only_what_it_must():
    side, x = torch.cuda.Stream(), torch.ones(2, device="cuda")
    made = torch.cuda.current_stream().record_event()
    x += 1
    assert not made.query()
    with torch.cuda.stream(side):
        assert x.isnan().all()
        side.wait_event(made)
        assert x.tolist() == [1, 1]
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_freed_block_is_reused_at_once_unless_another_stream_is_recorded(is_recorded):
    own, side = torch.cuda.Stream(), torch.cuda.Stream()
    simulated_gpus.take_early_frees()
    with torch.cuda.stream(own):
        x = torch.ones(13, device="cuda")
    side.wait_stream(own)
    with torch.cuda.stream(side):
        copy = x.clone()
    if is_recorded:
        x.record_stream(side)
    del x
    with torch.cuda.stream(own):
        assert torch.full((13,), 7.0, device="cuda").sum() == 91
    side.synchronize()
    assert copy.tolist() == 13 * [1 if is_recorded else 7]
    assert simulated_gpus.take_early_frees() == (not is_recorded)


@pytest.mark.ranks(2, backend="cpu:gloo,cuda:nccl2")
def test_nccl_holds_only_the_inputs_and_runs_when_any_rank_needs_it():
    rank, _ = place()
    out, x = torch.empty(14, device="cuda"), torch.full((7,), float(rank), device="cuda")
    dist.all_gather_single(out, x, async_op=True)
    del out, x
    victim = torch.full((14,), 5.0, device="cuda")
    assert victim.tolist() == 14 * [5]
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        torch.cuda.synchronize()  # while rank 1 waits on the host
    dist.all_reduce(torch.ones(1))
    torch.cuda.synchronize()
    assert victim.tolist() == 7 * [0] + 7 * [1]


@on_ranks(2, routes=["cuda_nccl"])
def test_nccl_refuses_what_the_real_one_refuses_or_gets_wrong():
    for tensor, op in [
        (torch.ones(2, 2)[:, 0], dist.ReduceOp.SUM),
        (torch.ones(2, dtype=torch.int16), dist.ReduceOp.SUM),
        (torch.ones(2, dtype=torch.bool), dist.ReduceOp.SUM),
        (torch.ones(2, dtype=torch.int32), dist.ReduceOp.BAND),
        (torch.ones(2, dtype=torch.int32), dist.ReduceOp.AVG),
    ]:
        with pytest.raises(AssertionError, match="NCCL"):
            dist.all_reduce(tensor, op)
    with pytest.raises(AssertionError, match="tags"):
        dist.isend(torch.ones(1), 1 - place()[0], tag=3)


@pytest.mark.ranks(2, backend="gloo")
def test_nccl_refuses_two_ranks_on_one_gpu(tmp_path):
    make_group_again("nccl", tmp_path)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"))
