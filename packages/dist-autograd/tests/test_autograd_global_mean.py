"""`global_mean`, against the masked mean of one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dist_autograd as da
from routes import needs_simulator, on_ranks, place
from simulated_gpus import trace


@pytest.mark.versions
@on_ranks(1, 3)
def test_masked_empty_and_accumulated_batches_under_ddp():
    rank, size = place()
    torch.manual_seed(0)
    alone = nn.Linear(3, 4).double()
    x, y = (
        torch.randn(9, 3, dtype=torch.float64),
        torch.tensor([-100, -100, 0, 1, -100, 3, 2, 2, 1]),
    )
    ours = DistributedDataParallel(copy.deepcopy(alone))
    expected = F.cross_entropy(alone(x), y)
    expected.backward()
    # One rank is fully masked, and then one has no rows.
    for cuts, micro_batches in ([2, 3], 1), ([2, 3], 3), ([0, 4], 2):
        inputs, labels = (each.tensor_split(cuts[: size - 1])[rank] for each in (x, y))
        count = (labels != -100).sum()
        ours.zero_grad()
        losses = []
        for a, b in zip(*(t.tensor_split(micro_batches) for t in (inputs, labels)), strict=True):
            total = F.cross_entropy(ours(a), b, reduction="sum")
            losses.append(da.global_mean(total, count if rank else int(count)))
            losses[-1].backward()
        assert_close(sum(losses), expected)
        assert_close(*([each.grad for each in model.parameters()] for model in (ours, alone)))


@on_ranks(3, routes=["shm", "cuda_nccl"])
def test_dtypes_shapes_and_a_count_with_a_gradient():
    rank, _ = place()
    assert_close(da.global_mean(torch.tensor(6e4).half(), 90_000), torch.tensor(2 / 3).half())
    assert_close(da.global_mean(torch.tensor(rank), 2), torch.tensor(0.5).double())
    assert da.global_mean([0, 1.5, 3][rank], rank).item() == 1.5
    totals, counts = torch.tensor([1.0, rank, 0]), torch.tensor([2, rank, 0])
    assert_close(da.global_mean(totals, counts), torch.tensor([0.5, 1, torch.nan]), equal_nan=True)
    assert_close(da.global_mean(totals, 1, check=False), torch.tensor([1.0, 1, 0]))

    weights = torch.tensor([0.5, 0, 2], dtype=torch.float64, requires_grad=True)
    values, own = torch.tensor([3.0, 5, 7]), weights[rank].detach().requires_grad_()
    ((weights * values).sum() / weights.sum()).backward()
    da.global_mean(own * values[rank], own).backward()
    assert_close(own.grad / 3, weights.grad[rank])


@on_ranks(3, routes=["shm"])
def test_no_count_at_all_and_bad_arguments():
    x = torch.ones(2, requires_grad=True)
    mean = da.global_mean((x * 0).sum(), 0)
    mean.backward()
    assert mean.isnan()
    assert x.grad.tolist() == [0, 0]
    for total, count in (x, -1), (x, None), (x, torch.ones(3)), (x, torch.nan), ([x], 1):
        with pytest.raises(da.MismatchError, match=r"ArgumentError: (count|total)"):
            da.global_mean(total, count) if place()[0] == 1 else da.global_mean(x, 1)


@needs_simulator
@on_ranks(3, routes=["cuda_mixed"])
def test_it_never_waits_for_the_device():
    x = torch.ones(3, requires_grad=True)
    for count in (3, (x > 0).sum(), torch.tensor(3, device="cpu")):
        with trace() as seen:
            da.global_mean(x.sum(), count).backward()
        assert (seen.syncs, len(seen.nccl)) == ([], 2)
