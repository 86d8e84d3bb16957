"""The collectives wherever a torch op works: DDP, FSDP2, checkpoints and autocast."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dist_autograd as da
import dist_collectives as dc
from routes import HOST, BackendCalls, on_ranks, place


def problem():
    """A model, the global batch, and this rank's ragged part of it. The last rank's is empty."""
    rank, size = place()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    batch = torch.randn(7, 4, dtype=torch.float64)
    return model, batch, [*batch.tensor_split(max(size - 1, 1)), batch[:0]][rank]


def pair_loss(features):
    return (features @ features.T).logsumexp(1).mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def alone(model, *batches):
    model = copy.deepcopy(model)
    for batch in batches:
        pair_loss(model(batch)).backward()
    return gradients(model)


@pytest.mark.versions
@on_ranks(1, 2, 3)
def test_ddp_with_accumulation():
    model, batch, mine = problem()
    expected = alone(model, batch, 2 * batch)
    ddp = DistributedDataParallel(model)
    with ddp.no_sync():
        pair_loss(da.all_gather(ddp(mine))).backward()
    pair_loss(da.all_gather(ddp(2 * mine))).backward()
    assert_close(gradients(model), expected)


@pytest.mark.versions
@on_ranks(3, routes=[*HOST, "cuda_nccl"])
def test_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, batch, mine = problem()
    if batch.is_cpu and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch has no FSDP2 on the CPU")
    expected = alone(model, batch)
    mesh = init_device_mesh(batch.device.type, (3,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    pair_loss(da.all_gather(model(mine), group=mesh)).backward()
    assert_close([grad.full_tensor() for grad in gradients(model)], expected)
    with pytest.raises(dc.ArgumentError, match=r"DTensor.*full_tensor"):
        dc.all_reduce(model[0].weight)


@pytest.mark.versions
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_activation_checkpointing(reentrant):
    model, batch, mine = problem()
    expected = alone(model, batch)
    mine = mine.clone().requires_grad_()
    features = checkpoint(lambda x: da.all_gather(model(x)), mine, use_reentrant=reentrant)
    pair_loss(features).backward()
    assert_close(dc.all_reduce(gradients(model), "mean"), expected)


@on_ranks(1, 3)
def test_modes_edits_and_awkward_gradients():
    rank, size = place()
    x = torch.full((2, 3), rank + 1.0, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not da.all_gather(x).requires_grad
    with torch.autocast(x.device.type, torch.bfloat16):
        low = da.all_gather([x @ torch.eye(3), x.half()])
    assert [y.dtype for y in low] == [torch.bfloat16, torch.float16]
    assert torch.autograd.grad(low[0].sum() + low[1].sum(), x)[0].unique() == 2 * size

    for function in (da.all_gather, da.all_reduce, da.ring_shift):
        first, second = function([x, x])
        saved = second.square()
        first.mul_(3)  # must not disturb its sibling, which is saved for backward
        expected = torch.autograd.grad((3 * function(x) + function(x).square()).sum(), x)
        for _ in range(2):
            assert_close(torch.autograd.grad((first + saved).sum(), x, retain_graph=True), expected)

    # One strided gradient reaches both branches, so neither may write into it.
    strided = torch.arange(6.0).view(3, 2).T
    assert_close(torch.autograd.grad(da.all_reduce(x) + x, x, strided)[0], strided * (size + 1))
    assert_close(strided, torch.arange(6.0).view(3, 2).T)


@on_ranks(1, 3, lacking="sparse tensors")
def test_a_sparse_gradient():
    rank, size = place()
    x = torch.full((2, 3), rank + 1.0, requires_grad=True)
    rows = nn.functional.embedding(torch.tensor([0]), da.all_reduce(x), sparse=True)
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [[size] * 3, [0] * 3]


@on_ranks(3, routes=["unlinked"])
def test_a_gathers_backward_receives_only_its_slice():
    x = torch.ones(1000 * (1 + 9 * (place()[0] == 0)), 8, requires_grad=True)
    total = da.all_gather(x).sum()
    with BackendCalls() as seen:
        total.backward()
    (_, (name, (received, _))) = seen.calls  # after the handshake
    assert (name, received) == ("alltoall_base_", 3 * x.nbytes)
