"""The choice of GPU and backend: its logic anywhere, and the real thing where there is a GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dist_launch import LaunchError, init, spawn
from dist_launch._devices import Seat, choose

BOTH = "cpu:gloo,cuda:nccl"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def seats(text):
    """``"a0:xy"`` is local rank 0 on host a, which sees the GPUs x and y."""
    return [
        Seat(host=s[0], local_rank=None if s[1] == "?" else int(s[1]), gpus=[*s[3:]], master=None)
        for s in text.split()
    ]


@pytest.mark.parametrize(
    ("layout", "backend", "indices"),
    [
        ("a0: a1:", "gloo", [None, None]),
        ("a0:xy a1:xy b0:uv", BOTH, [0, 1, 0]),
        ("a0:x a1:y a2:z", BOTH, [0, 0, 0]),  # SLURM shows each task only its own GPU
        ("a?:xy b?:uv a?:xy", BOTH, [0, 0, 1]),  # the launcher gives no local rank
        ("a0:xy a1:xy a2:xy", "gloo", [0, 1, 0]),
        ("a0:x b0:", "gloo", [0, None]),
    ],
)
def test_the_default(layout, backend, indices):
    choices = [choose(seats(layout), rank, None, nccl=True) for rank in range(len(indices))]
    assert choices == [(backend, index) for index in indices]


@pytest.mark.parametrize(
    ("layout", "nccl", "obstacle"),
    [
        ("a0:xy a1:xy a2:xy", True, r"ranks \[0, 2\] would share a GPU"),
        ("a0:x b0:", True, "rank 1 sees no GPU"),
        ("a0:x", False, "this build of torch has none"),
    ],
)
def test_nccl_is_refused_on_every_rank(layout, nccl, obstacle):
    for rank in range(len(seats(layout))):
        with pytest.raises(LaunchError, match=obstacle):
            choose(seats(layout), rank, "nccl", nccl=nccl)


def test_sharing_a_gpu_when_nccl_is_told_to_allow_it():
    assert choose(seats("a0:x a1:x"), 1, "nccl", nccl=True, may_share=True) == ("nccl", 0)


@pytest.mark.ranks(3, backend="gloo")
def test_the_device_is_set_before_the_group_is_made_and_given_to_it():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    calls, real = [], dist.init_process_group

    def init_process_group(backend, *, device_id, **options):
        calls.append((backend, device_id))
        real("gloo", **options)

    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 4,
        get_device_properties=lambda index: SimpleNamespace(uuid=index),
        set_device=calls.append,
    )
    patches = {"init_process_group": init_process_group, "is_nccl_available": lambda: True}
    with mock.patch.multiple(torch.cuda, **vars(cuda)), mock.patch.multiple(dist, **patches):
        device = init().device
    assert device == torch.device("cuda", rank)
    assert calls == [device, (BOTH, device)]


@pytest.mark.cuda
@needs_gpu
def test_each_rank_gets_a_gpu_after_the_caller_has_used_cuda():
    def body(given):
        device = init().device
        assert given.device == device == torch.device("cuda", dist.get_rank())
        dist.all_reduce(given)
        return given, torch.nn.Linear(1, 1, device=device)

    count = torch.cuda.device_count()
    results = spawn(body, (torch.tensor([1.0, 2.0], device="cuda"),))
    assert [tensor.tolist() for tensor, _ in results] == [[count, 2 * count]] * count
    assert {x.device.type for tensor, model in results for x in (tensor, model.weight)} == {"cpu"}


@pytest.mark.cuda
@needs_gpu
def test_more_ranks_than_gpus_share_them_over_gloo():
    count = torch.cuda.device_count()
    results = spawn(lambda: (dist.get_backend(), init().device.index), nprocs=count + 1)
    assert results == [("gloo", rank % count) for rank in range(count + 1)]
