"""Which device a rank uses, and what may be captured in a graph."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
import dist_world
import simulated_gpus
from dist_collectives._transport.base import Stalled
from dist_collectives._transport.store import StoreMeetings
from routes import NCCL, gpu_marks, make_group_again, needs_gpus, needs_simulator, on_ranks, place

BACKENDS = ["nccl", "cpu:gloo,cuda:nccl"]


def calls_without_a_tensor_on_rank_one(rank):
    x = torch.tensor([7.0], device=rank) if rank != 1 else None
    size = dist.get_world_size()
    return [
        lambda: dc.broadcast(x),
        lambda: dc.broadcast(None if x is None else x[:0]),
        lambda: dc.all_gather(x),
        lambda: dc.scatter([x] * size if rank == 0 else None),
        lambda: dc.broadcast_object({"x": x})["x"],
        lambda: dc.all_gather_object(x)[0],
    ]


@needs_gpus(3)
@pytest.mark.parametrize("shm", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.ranks(3, backend="gloo")
def test_a_rank_that_never_chose_its_device_is_told_to(backend, shm, tmp_path):
    rank, _ = make_group_again(backend, tmp_path, shm)
    dist.all_reduce(torch.ones(1, device=rank))  # as DDP does, after model.to(rank)
    if shm or "gloo" in backend:
        assert dc.all_reduce(1.0 + rank) == 6
    else:
        for check in (True, False):
            with pytest.raises(dc.GroupError, match="set_device"):
                dc.all_reduce(1.0, check=check)
    for call in calls_without_a_tensor_on_rank_one(rank):
        with pytest.raises(dc.GroupError, match=r"torch\.cuda\.set_device"):
            call()
    torch.cuda.set_device(rank)
    for call in calls_without_a_tensor_on_rank_one(rank):
        assert call().device == torch.device("cuda", rank)


@needs_gpus(3)
@pytest.mark.parametrize("shm", [True, False])
@pytest.mark.ranks(3, backend="gloo")
def test_a_tensor_shows_the_device_for_later_calls_and_subgroups(shm, tmp_path):
    rank, _ = make_group_again("nccl", tmp_path, shm)
    own = torch.device("cuda", 2 - rank)
    assert dc.all_reduce(torch.ones(1, device=own)).item() == 3
    pair = dist.new_group([1, 2])
    for group in [None, pair] if rank else [None]:
        got = dc.broadcast(torch.ones(1, device=own) if rank == 1 else None, src=1, group=group)
        assert got.device == own


@needs_gpus(3)
@pytest.mark.ranks(3, backend="gloo")
def test_a_guess_is_refused_even_if_no_other_rank_has_that_device(tmp_path):
    rank, _ = make_group_again("nccl", tmp_path)
    pair = dist.new_group([1, 2])
    if rank:
        mine = torch.ones(1, device=rank)
        dist.all_reduce(mine, group=pair)
        with pytest.raises(dc.GroupError, match=r"device of rank 2 is unknown.*set_device"):
            dc.broadcast(mine if rank == 1 else None, src=1, group=pair)


@needs_gpus(3)
@pytest.mark.ranks(2, backend="gloo")
def test_a_guess_is_refused_where_the_model_is_on_another_device(tmp_path):
    rank, _ = make_group_again("nccl", tmp_path)
    model = torch.ones(1, device=2 - rank)
    dist.all_reduce(model)
    with pytest.raises(dc.GroupError, match=r"device of rank 0 is unknown.*set_device"):
        dc.broadcast(model if rank else None, src=1)


@needs_gpus(2)
@pytest.mark.parametrize("chosen", ["in reverse", "by rank 0's default"])
@pytest.mark.ranks(2, backend="gloo")
def test_device_zero_is_accepted_where_it_is_no_guess(chosen, tmp_path):
    rank, _ = make_group_again("nccl", tmp_path)
    own = 1 - rank if chosen == "in reverse" else rank
    if chosen == "in reverse":
        torch.cuda.set_device(own)
    got = dc.broadcast(torch.ones(1, device=own) if own else None, src=rank if own else 1 - rank)
    assert got.device.index == own


@needs_gpus(1)
@pytest.mark.parametrize("shm", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.ranks(2, backend="gloo")
def test_two_ranks_on_one_gpu(backend, shm, tmp_path):
    make_group_again(backend, tmp_path, shm)
    for function in (dc.all_reduce, dc.all_gather, dc.reduce_scatter, dc.ring_shift):
        with pytest.raises(dc.GroupError, match="ranks 0-1 would use the same GPU, cuda:0"):
            function(torch.ones(2, device="cuda:0"))


@pytest.mark.parametrize("shm", [True, False])
@pytest.mark.parametrize("kind", ["mps", pytest.param("cuda", marks=gpu_marks(1))])
@pytest.mark.ranks(3, backend="gloo")
def test_gloo_named_for_an_accelerator_only(kind, shm, tmp_path):
    rank, _ = make_group_again(f"{kind}:gloo", tmp_path, shm)
    assert dc.all_reduce(1 + rank) == 6
    x = torch.full((400_000,), 1.0 + rank, device="cuda" if kind == "cuda" else "cpu")
    assert dc.all_reduce(x).unique().tolist() == [6]
    assert dc.all_gather(x[:rank]).tolist() == [2, 3, 3]
    assert dc.broadcast(x, src=2).device == x.device


@pytest.mark.ranks(3, backend="gloo")
def test_meetings_in_a_store_ignore_what_an_earlier_group_left():
    rank, size = place()
    store = dist.PrefixStore("test", dist.distributed_c10d._get_default_store())

    def group():
        return StoreMeetings(store, rank, size, on_slow=lambda: None)

    if rank != 2:  # this group never became complete
        with pytest.raises(Stalled):
            group().meet(b"old", 0.2)
    dist.barrier()
    for attempt in range(3):
        meetings = group()
        for turn in range(2):
            packets = meetings.meet(bytes([attempt, turn, rank]), 60)
            assert packets == [bytes([attempt, turn, peer]) for peer in range(size)]
        dist.barrier()


@on_ranks(3, routes=["shm"])
def test_errors_that_differ_only_in_the_device_number_are_the_same():
    rank, _ = place()
    with pytest.raises(dc.ArgumentError, match=f"cuda:{rank}"):
        dc.all_reduce(1.0, "mean", weight=f"cuda:{rank}")


def capturing():
    return mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )


@on_ranks(3, routes=["shm"])
def test_a_capture_refuses_what_a_replay_would_skip():
    with capturing():
        with pytest.raises(dc.GroupError, match="check=False"):
            dc.all_reduce(1)
        for function in (dc.all_reduce, dc.all_gather, dc.broadcast, dc.ring_shift):
            with pytest.raises(dc.GroupError, match=r"x\[.n.\] is on the CPU"):
                function({"n": 1}, check=False)
        with dist_world.standalone():
            assert dc.all_reduce(1) == dc.all_reduce(1, check=False) == 1
    assert dc.all_reduce(1) == 3


@needs_simulator
@on_ranks(3, routes=["cuda_nccl", "cuda_gloo"])
def test_captures_on_a_device(route):
    x = torch.ones(2)
    on_host = torch.ones((), device="cpu")
    dc.all_reduce(x)
    with simulated_gpus.capture():
        with dist_world.standalone():
            alone = dc.all_gather(dc.all_reduce(x, "mean", weight=2), pad=0)
        with pytest.raises(dc.GroupError, match=r"x\[1\] is on the CPU"):
            dc.all_reduce([x, on_host], check=False)
        with pytest.raises(dc.GroupError, match="weight is a tensor on the CPU"):
            dc.all_reduce(x, "mean", weight=on_host, check=False)
        if route == "cuda_gloo":
            with pytest.raises(dc.GroupError, match="through the host"):
                dc.all_reduce(x, check=False)
        else:
            x = dc.ring_shift(dc.all_reduce(x, "mean", weight=2, check=False), check=False)
    assert alone.tolist() == x.tolist() == [1, 1]


@on_ranks(1, routes=["cuda_nccl"], lacking="graph replay")
def test_a_replay_communicates_again():
    _, size = place()
    x = torch.ones(size * 2)

    def calls():
        mean = dc.all_reduce(x, "mean", weight=2, check=False)
        return dc.all_gather(dc.reduce_scatter(mean, check=False), check=False)

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = calls()
    x.fill_(3)
    graph.replay()
    assert result.tolist() == [3 * size] * (size * 2)


@needs_simulator
@on_ranks(3, routes=[*NCCL, "cuda_gloo"])
def test_means_on_a_device_without_float64():
    rank, size = place()
    x = {"float": torch.tensor(1.0 + rank), "int": torch.tensor([rank, 2]), "number": rank}
    weighted = sum(r * (r + 1) for r in range(size)) / sum(range(1, size + 1))
    with simulated_gpus.without_float64():
        on_host = torch.tensor(rank + 1, dtype=torch.float64, device="cpu")
        for weight in (rank + 1, torch.tensor(rank + 1), on_host):
            mean = dc.all_reduce(x, "mean", weight=weight)
            got = [mean["float"].item(), *mean["int"].tolist(), mean["number"]]
            assert got == pytest.approx([1 + weighted, weighted, 2, weighted])
        assert dc.all_reduce(x, "mean")["int"].dtype == torch.float32
        assert dc.reduce_scatter(x["int"], "mean").dtype == torch.float32
        assert dc.lowlevel.as_weight(x["float"], "mean").dtype == torch.float32
    assert dc.all_reduce(x, "mean")["int"].dtype == torch.float64
