"""Model-parallel layers: each shard gets the gradient that one process gives it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_autograd import model_parallel as mp
from dist_collectives._protocol.turn import counts
from routes import HOST, needs_simulator, on_ranks, place
from simulated_gpus import trace


def draw(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def shard(tensor, dim, group=None):
    rank, size = place(group)
    return tensor if dim is None else tensor.tensor_split(size, dim)[rank]


def compare(alone, parallel, tensors, dims):
    """Values, gradients and the gradients of a function of those. `dims` say what is sharded."""
    shards = [shard(t, dim).detach().requires_grad_() for t, dim in zip(tensors, dims, strict=True)]
    expected, loss = alone(*tensors).sin().sum(), parallel(*shards).sin().sum()
    assert_close(loss, expected)
    for _ in range(2):
        wanted = torch.autograd.grad(expected, tensors, create_graph=True)
        found = torch.autograd.grad(loss, shards, create_graph=True)
        assert_close(list(found), list(map(shard, wanted, dims)))
        expected = sum(each.sin().sum() for each in wanted)
        terms = zip([each.sin().sum() for each in found], dims, strict=True)
        loss = sum(term if dim is None else mp.all_reduce(term) for term, dim in terms)


def mlp(x, up, down, bias):
    return (x @ up).tanh() @ down + bias


def parallel_mlp(x, up, down, bias, **options):
    return mp.all_reduce((mp.replicate(x, **options) @ up).tanh() @ down, **options) + bias


@on_ranks(1, 2, 3)
def test_a_tensor_parallel_mlp():
    def split_and_gather(x, up, down, bias):
        hidden = mp.all_gather(mp.replicate(x) @ up, -1).tanh()
        return mp.all_reduce(mp.split(hidden, -1) @ down) + bias

    def sharded_rows(x, up, down, bias):
        rows = da.reduce_scatter((da.all_gather(mp.split(x, 0)) @ up).tanh() @ down)
        return mp.all_gather(rows + mp.replicate(bias), 0)

    for hidden in (5, 2):  # the shards are ragged, and then one is empty
        tensors, dims = draw((4, 3), (3, hidden), (hidden, 3), 3), [None, 1, 0, None]
        compare(mlp, parallel_mlp, tensors, dims)
        compare(mlp, split_and_gather, tensors, dims)
        compare(mlp, sharded_rows, tensors, dims)
    compare(mlp, lambda *args: parallel_mlp(*args, check=False), tensors, dims)
    compare(mlp, lambda *args: checkpoint(parallel_mlp, *args, use_reentrant=False), tensors, dims)


@on_ranks(1, 3)
def test_sequence_parallel_attention():
    def attend(q, k, v):  # heads, positions, features
        return (q @ k.mT).softmax(-1) @ v

    def alone(x, weights):
        return attend(*(x @ weights))

    def parallel(x, weights):
        lengths = [[7], [], [5, 0, 2]][place()[1] - 1]
        qkv = mp.split(x, 0, sizes=lengths) @ mp.replicate(weights)
        heads = attend(*mp.reshard(qkv.unbind(), split_dim=0, gather_dim=-2))
        return mp.all_gather(mp.reshard(heads, split_dim=1, gather_dim=0, sizes=lengths), 1)

    for heads in (4, 2):
        compare(alone, parallel, draw((7, 3), (3, heads, 3, 2)), [None, None])


@on_ranks(3)
def test_an_uneven_expert_dispatch():
    chosen = torch.tensor([2, 0, 2, 2, 2, 0, 2])  # expert 1 gets no token

    def alone(x, experts):
        return (x.unsqueeze(1) @ experts[chosen]).squeeze(1).tanh()

    def parallel(x, expert):
        own = mp.split({"x": x, "chosen": chosen}, 0)
        routes = [(own["chosen"] == rank).nonzero()[:, 0] for rank in range(3)]
        arrived = da.all_to_all([own["x"][rows] for rows in routes])
        back = da.all_to_all([(tokens @ expert[0]).tanh() for tokens in arrived])
        return mp.all_gather(torch.cat(back)[torch.cat(routes).argsort()], 0)

    compare(alone, parallel, draw((7, 3), (3, 3, 2)), [None, 0])


@pytest.mark.versions
@on_ranks(4, routes=["shm", "hosts", "cuda_gloo"])
def test_a_mesh_with_ddp_on_its_other_dimension():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    x, *weights = draw((5, 3), (3, 3), (3, 5), (5, 3), 3)
    dims = [None, 1, 0, None]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            parts = [shard(w, dim, mesh["tp"]) for w, dim in zip(weights, dims, strict=True)]
            self.weights = nn.ParameterList([part.detach().clone() for part in parts])

        def forward(self, x):
            first, *rest = self.weights
            return parallel_mlp(x @ first, *rest, group=mesh["tp"])

    F.softplus(mlp(x @ weights[0], *weights[1:])).sum(1).mean().backward()
    model = DistributedDataParallel(Model(), process_group=mesh["dp"].get_group())
    rows = shard(x.detach(), 0, mesh["dp"])
    da.global_mean(F.softplus(model(rows)).sum(), len(rows), group=mesh["dp"]).backward()
    expected = [shard(w.grad, dim, mesh["tp"]) for w, dim in zip(weights, dims, strict=True)]
    assert_close([each.grad for each in model.parameters()], expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@on_ranks(3, routes=["shm"])
def test_torch_func():
    tensors, dims = tuple(draw((4, 3), (3, 5), (5, 3), 3)), [None, 1, 0, None]
    shards = tuple(map(shard, tensors, dims))
    assert_close(
        torch.func.jvp(parallel_mlp, shards, shards), torch.func.jvp(mlp, tensors, tensors)
    )
    found = torch.func.grad(lambda *args: parallel_mlp(*args).sum())(*shards)
    assert_close(found, torch.func.grad(lambda *args: mlp(*args).sum())(*tensors))
    (x,) = draw((2, 4, 5))
    turned = torch.func.vmap(lambda x: mp.reshard(x, split_dim=1, gather_dim=0))(shard(x, 1))
    assert_close(turned, shard(x, 2))


@on_ranks(3, routes=["shm"])
def test_each_communicates_one_way_and_gives_a_copy():
    x = torch.ones(3, 3, requires_grad=True)
    for function, forward, backward in [
        (mp.replicate, 0, 1),
        (mp.all_reduce, 1, 0),
        (lambda x: mp.split(x, 0), 0, 1),
        (lambda x: mp.all_gather(x, 0), 1, 0),
        (lambda x: mp.reshard(x, split_dim=0, gather_dim=1), 1, 1),
    ]:
        before = counts.turns
        result = function(x).mul_(2)
        assert counts.turns == before + forward
        result.sum().backward()
        assert counts.turns == before + forward + backward
        with dist_world.standalone():
            alone = function(x).mul_(2)
        assert_close(torch.autograd.grad(alone.sum(), x)[0], 2 * torch.ones(3, 3))
        assert x.eq(1).all()


@on_ranks(3, routes=HOST)
def test_ranks_that_disagree_all_raise():
    rank, _ = place()
    x, odd = torch.ones(3, 3, requires_grad=True), rank == 1
    for call, message in [
        (lambda: (da if odd else mp).all_reduce(x), "model_parallel"),
        (lambda: mp.all_reduce(x.detach() if odd else x), "require gradients"),
        (lambda: mp.all_gather(x, 2 * odd), "dim=2 is none of them"),
        (lambda: mp.all_gather([x, 1 if odd else x], 0), r"x\[1\] is a int"),
        (lambda: mp.reshard(x[odd:], split_dim=0, gather_dim=1), "differ only along gather_dim"),
        (lambda: mp.reshard(x, split_dim=int(odd), gather_dim=-1), "both dim 1"),
        (lambda: [mp.replicate(x), mp.replicate(x)][odd].sum().backward(), "backward of"),
    ]:
        with pytest.raises(dc.MismatchError, match=message):
            call()
    with pytest.raises(dc.ArgumentError, match="sizes add up to 6"):
        mp.split(x, 0, sizes=[1, 2, 3])


def test_a_launcher_without_a_group_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(dc.GroupError, match="no process group"):
        mp.split(torch.ones(2), 0)


@needs_simulator
@on_ranks(3, routes=["cuda_mixed"])
def test_nothing_waits_for_the_device():
    x = torch.ones(4, 5, requires_grad=True)
    with trace() as seen:
        part = mp.reshard(mp.split(x, 0), split_dim=1, gather_dim=0)
        mp.all_reduce(mp.replicate(mp.all_gather(part, 1))).sum().backward()
    assert not seen.syncs
    assert x.grad.eq(3).all()
