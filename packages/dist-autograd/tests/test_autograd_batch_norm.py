"""`nn.SyncBatchNorm` against torch's batch norms of the whole batch, and `nn.unwrap`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_autograd.nn import SyncBatchNorm, convert_sync_batchnorm, unwrap
from dist_collectives._protocol.turn import counts
from routes import needs_simulator, on_ranks, place
from simulated_gpus import trace


def mine(batch):
    """A ragged part. Of three ranks, the first has no rows and the second one."""
    rank, size = place()
    return batch.tensor_split([[], [1], [0, 1]][size - 1])[rank]


@on_ranks(1, 3)
def test_results_gradients_and_state_are_those_of_the_whole_batch():
    torch.manual_seed(0)
    for plain, shape, options in [
        (nn.BatchNorm1d, (), {}),
        (nn.BatchNorm1d, (2,), {"momentum": None, "eps": 0.1}),
        (nn.BatchNorm2d, (2, 4), {"affine": False, "momentum": 0.7}),
        (nn.BatchNorm3d, (2, 1, 2), {"track_running_stats": False}),
    ]:
        alone = plain(3, **options, dtype=torch.float64)
        for parameter in alone.parameters():
            nn.init.normal_(parameter)
        ours = SyncBatchNorm(3, **options, dtype=torch.float64)
        ours.load_state_dict(alone.state_dict())
        for training in (True, True, False):
            whole, weights = 3 + torch.randn(2, 5, 3, *shape, dtype=torch.float64)
            whole, part = whole.clone().requires_grad_(), mine(whole).clone().requires_grad_()
            expected, result = alone.train(training)(whole), ours.train(training)(part)
            (expected * weights).sum().backward()
            (result * mine(weights)).sum().backward()
            assert_close((result, part.grad), (mine(expected), mine(whole.grad)))
            assert_close(ours.state_dict(), alone.state_dict())
        summed = dc.all_reduce([each.grad for each in ours.parameters()])
        assert_close(summed, [each.grad for each in alone.parameters()])


@pytest.mark.versions
@on_ranks(3)
def test_training_under_ddp():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(8)
    alone = nn.Sequential(*layers, nn.Linear(8, 1)).double()
    ours = DistributedDataParallel(convert_sync_batchnorm(copy.deepcopy(alone)))
    for batch in torch.randn(3, 6, 2, 3, dtype=torch.float64):
        alone(batch).sin().mean().backward()
        da.global_mean(ours(mine(batch)).sin().sum(), len(mine(batch))).backward()
        for model in (alone, ours):
            torch.optim.SGD(model.parameters(), lr=0.5).step()
            model.zero_grad()
    assert_close(unwrap(ours).state_dict(), alone.state_dict())
    dc.assert_in_sync(ours)


@on_ranks(3, routes=["shm", "cuda_nccl"])
def test_higher_derivatives():
    def derivatives(norm, x, weights):
        x = x.clone().requires_grad_()
        found = [norm(x)]
        for _ in range(3):
            found += torch.autograd.grad((found[-1].sin() * weights).sum(), x, create_graph=True)
        return found

    def by_hand(x):  # torch's own third derivative takes the statistics for constants
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    torch.manual_seed(0)
    x, weights = torch.randn(2, 5, 3, dtype=torch.float64)
    found = derivatives(SyncBatchNorm(3).double(), mine(x), mine(weights))
    assert_close(found, [mine(each) for each in derivatives(by_hand, x, weights)])


@on_ranks(3, routes=["shm", "cuda_nccl"])
def test_a_large_mean_and_narrow_dtypes():
    torch.manual_seed(0)
    noise, weights = torch.randn(2, 40, 3, 4, 4)
    for x, tolerance in [
        (noise + 1e6, 1e-5),
        (noise.double() + 1e7, 1e-7),
        ((noise * 300 + 5000).half(), 2e-3),
        (noise.bfloat16().contiguous(memory_format=torch.channels_last), 2e-2),
    ]:
        wide = torch.promote_types(x.dtype, torch.float32)
        alone, ours = nn.BatchNorm2d(3).double(), SyncBatchNorm(3, dtype=wide)
        whole = x.to(torch.float64, copy=True).requires_grad_()
        part = mine(x).clone().requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16):
            result = ours(part)
        expected = alone(whole)
        (expected * weights).sum().backward()
        (result * mine(weights)).sum().backward()
        assert result.dtype == x.dtype
        assert len(part) < 2 or result.stride() == part.stride()
        close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
        assert_close((result, part.grad), (mine(expected), mine(whole.grad)), **close)
        assert_close(ours.state_dict(), alone.state_dict(), **close)


@on_ranks(3, routes=["shm"])
def test_one_collective_each_way_and_none_in_evaluation():
    norm, x = SyncBatchNorm(3), mine(torch.randn(5, 3)).requires_grad_()
    before = counts.turns
    result = norm(x)
    assert counts.turns == before + 1
    result.sum().backward()
    norm.eval()(x).sum().backward()
    assert counts.turns == before + 2


@needs_simulator
@on_ranks(3, routes=["cuda_mixed", "cuda_hosts"])
def test_the_cost_on_a_device():
    norm, x = SyncBatchNorm(3, momentum=None), mine(torch.randn(5, 3)).requires_grad_()
    with trace() as seen:
        norm(x).sum().backward()
    assert (seen.syncs, len(seen.nccl)) == ([], 2)


@on_ranks(3, routes=["shm"])
def test_too_few_rows_bad_input_and_subgroups():
    rank, _ = place()
    norm = SyncBatchNorm(2)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        norm(torch.ones(int(rank == 1), 2))
    for bad in (torch.ones(2, 3), torch.ones(2), torch.ones(2, 2).long(), None):
        with pytest.raises(dc.MismatchError, match="SyncBatchNorm got"):
            norm(bad if rank == 2 else torch.ones(2, 2))
    norm(torch.ones(0, 2, requires_grad=True)).sum().backward()
    assert norm.weight.grad.tolist() == norm.running_mean.tolist() == [0, 0]

    x, ends = torch.tensor([[0.0], [2.0]]) + rank**2, dist.new_group([0, 2])
    if rank != 1:
        norm = copy.deepcopy(convert_sync_batchnorm(nn.SyncBatchNorm(1, 0, 1, process_group=ends)))
        norm(x)
        assert norm.running_mean.item() == 3
        with dist_world.standalone():
            assert norm(x).tolist() == [[-1], [1]]


def test_converting_keeps_what_the_layers_hold():
    class Sharp(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(2, eps=1e-9)

    shared, seen = Sharp().eval(), []
    shared.weight.requires_grad_(False)
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = nn.Sequential(shared, nn.Sequential(nn.SyncBatchNorm(2), shared), nn.InstanceNorm1d(3))
    before = model.state_dict(keep_vars=True)
    assert convert_sync_batchnorm(convert_sync_batchnorm(model)) is model
    assert [type(m) for m in (model[0], *model[1])] == [SyncBatchNorm] * 3
    assert type(model[2]) is nn.InstanceNorm1d
    after = model.state_dict(keep_vars=True)
    assert {k: id(v) for k, v in after.items()} == {k: id(v) for k, v in before.items()}
    model[:2](torch.randn(3, 2))
    assert (seen, shared.training, shared.eps) == ([1, 1], False, 1e-9)


def test_a_layer_that_would_lose_behaviour_is_refused():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    for layer, message in (WithActivation(2), "its own forward"), (nn.LazyBatchNorm1d(), "lazy"):
        model = nn.Sequential(nn.BatchNorm1d(2), layer)
        with pytest.raises(da.ArgumentError, match=rf"module\.1 .*{message}"):
            convert_sync_batchnorm(model)
        assert type(model[0]) is nn.BatchNorm1d


@on_ranks(3, routes=["shm"])
def test_unwrap():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    ddp, compiled = DistributedDataParallel, lambda m: torch.compile(m, backend="eager")
    for wrapped in (model, compiled(ddp(model)), ddp(compiled(model)), nn.DataParallel(ddp(model))):
        assert unwrap(wrapped) is model
    with pytest.raises(da.ArgumentError, match=r"Pass a torch\.nn\.Module"):
        unwrap(model.state_dict())


@on_ranks(3)
def test_ranks_that_run_different_layers_are_told():
    rank, _ = place()
    x = torch.tensor([[0.0], [2.0]]) + 100 * rank
    converted = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1)))
    for layers in ([SyncBatchNorm(1), SyncBatchNorm(1)], converted, copy.deepcopy(converted)):
        for _ in range(2):  # before they have run, and after
            with pytest.raises(da.MismatchError, match="different SyncBatchNorm layers"):
                layers[rank % 2](x)
            for layer in layers:
                layer(x)
        assert layers[0].num_batches_tracked == 2
    own = [SyncBatchNorm(1) for _ in range(rank)]  # as for a model that only some ranks have
    first, second = SyncBatchNorm(1), SyncBatchNorm(1)
    second(first(x))
    with pytest.raises(da.MismatchError, match="different SyncBatchNorm layers"):
        [first, second][len(own) % 2](x)


@on_ranks(3)
def test_without_a_bias_and_with_narrow_parameters():
    rank, _ = place()
    torch.manual_seed(0)
    x, layer = torch.randn(3, 2, 4), SyncBatchNorm(4, bias=False)
    layer.reset_parameters()
    assert list(dict(layer.named_parameters())) == ["weight"]
    whole = nn.functional.batch_norm(x.flatten(0, 1), None, None, training=True)
    assert_close(layer(x[rank]), whole.view(3, 2, 4)[rank])
    expected = layer.eval()(x[rank].bfloat16())
    layer.weight.data = layer.weight.data.bfloat16()  # as FSDP2's mixed precision leaves it
    assert_close(layer(x[rank].bfloat16()), expected)


def test_reverting_gives_plain_layers_with_the_same_state():
    import pickle

    from dist_autograd.nn import convert_sync_batchnorm, revert_sync_batchnorm

    torch.manual_seed(0)
    x, plain = torch.randn(4, 3, 2), torch.nn.BatchNorm1d(3, momentum=0.3)
    converted = convert_sync_batchnorm(torch.nn.BatchNorm1d(3, momentum=0.3))
    layers = [converted, SyncBatchNorm(3, momentum=0.3), torch.nn.SyncBatchNorm(3, momentum=0.3)]
    model, expected = torch.nn.ModuleList(layers), plain(x)
    before = list(model.parameters())
    assert revert_sync_batchnorm(model) is model
    assert type(model[0]) is torch.nn.BatchNorm1d
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    for layer in pickle.loads(pickle.dumps(model)):
        assert not isinstance(layer, (SyncBatchNorm, torch.nn.SyncBatchNorm))
        assert_close([layer(x), layer.state_dict()], [expected, plain.state_dict()])

    class WithRelu(SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    model = torch.nn.Sequential(SyncBatchNorm(3), WithRelu(3))
    with pytest.raises(ValueError, match="lose its own forward"):
        revert_sync_batchnorm(model)
    assert type(model[0]) is SyncBatchNorm
