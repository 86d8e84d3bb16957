"""`cached_backward` under DDP and FSDP, against plain torch on the whole batch."""

import contextlib
import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import simulated_gpus
from dist_autograd.losses import info_nce_loss
from meshes import needs_fsdp2
from routes import needs_simulator, on_ranks, place

pytestmark = pytest.mark.versions

# Each step's rows by rank. In chunks of 2, the ranks' counts differ, and change between steps.
STEPS = [[5, 0, 2], [0, 3, 7], [1, 4, 0], [2, 2, 2]]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4))
        self.log_scale = nn.Parameter(torch.tensor(0.5))  # only the loss uses it
        self.gain = nn.Parameter(torch.tensor(1.5))  # it is a 0-d output
        self.rare = nn.Parameter(torch.randn(4))  # only the chunk with the marked row uses it
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("offset", torch.randn(3))
        self.double()

    def forward(self, x):
        assert len(x), "like a model that reshapes with -1"
        z, is_marked = self.layers(x + self.offset), x[:, :1] == 9
        if not torch.compiler.is_compiling() and is_marked.any():
            z = z + is_marked * self.rare
        return {"z": z, "gain": self.gain.square(), "sign": x[:, 0] > 0}


def textbook(queries, candidates, scale):
    logits = scale * F.normalize(queries) @ F.normalize(candidates).T
    return F.cross_entropy(logits, torch.arange(len(logits)))


def count_reductions(wrapped):
    reductions = []

    def hook(group, bucket):
        reductions.extend(bucket.parameters())
        work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
        work.wait()
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    wrapped.register_comm_hook(wrapped.process_group, hook)
    return reductions


def train(wrap=lambda ddp: ddp, accumulate=False, mark=9, group=None, **options):
    """Returns how often each step reduced every parameter."""
    rank, size = place(group)
    model, plain, counts = Model(), Model(), []
    wrapped = DistributedDataParallel(model, process_group=group, **options)
    reductions, encoder = count_reductions(wrapped), wrap(wrapped)
    model.offset += rank  # DDP must bring rank 0's, also to the second pass
    outside = torch.tensor(1.2, dtype=torch.float64, requires_grad=True)

    def loss_fn(a, b):
        scale = model.log_scale.exp() * a["gain"] * outside
        return info_nce_loss(a["z"], b["z"] + b["sign"][:, None], scale, group=group)

    for step, lengths in enumerate(STEPS):
        lengths = lengths[:size] if size > 1 else [sum(lengths)]
        x = torch.randn(2, sum(lengths), 3).double()
        x[0, 0, 0] = mark
        a, b = plain(x[0]), plain(x[1])
        scale = plain.log_scale.exp() * a["gain"] * outside
        expected = textbook(a["z"], b["z"] + b["sign"][:, None], scale)
        expected.backward()
        expected_outside, outside.grad = outside.grad, None

        waits = accumulate and step % 2 == 0
        with wrapped.no_sync() if waits else contextlib.nullcontext():
            mine = list(x.split(lengths, 1)[rank])
            got = da.cached_backward([encoder, encoder], mine, loss_fn, chunk_size=2)
        assert_close([got, outside.grad], [expected, expected_outside])
        outside.grad = None
        counts.append(len(reductions) / len(list(model.parameters())))
        reductions.clear()
        if not waits:
            gradients = [[p.grad for p in each.parameters()] for each in (model, plain)]
            assert_close(*gradients, rtol=1e-10, atol=1e-10)
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), 0.1).step()
                each.zero_grad()
    return counts


@on_ranks(1, 3, routes=["shm", "gloo_only", "cuda_nccl", "cuda_mixed"])
def test_ddp_reduces_once_with_ragged_and_empty_ranks(route):
    assert train() == [1, 1, 1, 1]
    assert train(lambda ddp: lambda x: ddp(x), bucket_cap_mb=1e-4) == [1, 1, 1, 1]
    assert train(accumulate=True, gradient_as_bucket_view=True) == [0, 1, 0, 1]
    if not (route.startswith("cuda") and simulated_gpus.ACTIVE):  # these need pinned memory
        assert train(find_unused_parameters=True, gradient_as_bucket_view=True) == [1, 1, 1, 1]
        assert train(accumulate=True, find_unused_parameters=True) == [0, 1, 0, 1]
        assert train(static_graph=True) == [2, 1, 1, 1]  # the first one records the graph
        assert train(static_graph=True, accumulate=True) == [1, 1, 0, 1]
    rank, size = place()
    if route.startswith("cuda"):
        assert train(device_ids=[torch.cuda.current_device()]) == [1, 1, 1, 1]
    pair = dist.new_group([1, 2]) if size > 2 else None
    if rank:
        assert train(group=pair) == [1, 1, 1, 1]


@pytest.mark.slow
@on_ranks(3, routes=["shm"])
def test_compiled_ddp():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert train(lambda ddp: torch.compile(ddp, backend=backend), mark=0) == [1, 1, 1, 1]
    assert 0 < len(graphs) < 5


@on_ranks(3, routes=["shm"])
def test_a_stem_sparse_tables_and_a_frozen_ddp_between_plain_steps():
    rank, _ = place()
    torch.manual_seed(0)
    table = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 4))
    plain = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 4), table, nn.Linear(3, 4)]).double()
    models = copy.deepcopy(plain)
    stem, head, lookup, frozen = map(DistributedDataParallel, models)
    for each in (plain, models):
        each[3].requires_grad_(False)
    x, words = torch.randn(7, 3).double(), torch.arange(7) % 5
    textbook(plain[1](plain[0](x)), plain[2](words) + plain[3](x), 2.0).backward()

    def loss_fn(a, b, c):
        return info_nce_loss(a, b + c, 2.0)

    for cached, lengths in [(False, [4, 1, 2]), (True, [5, 0, 2])] * 2:
        models.zero_grad()
        own_x, own_words = x.split(lengths)[rank], words.split(lengths)[rank]
        inputs = [stem(own_x), own_words, own_x]
        if cached:
            da.cached_backward([head, lookup, frozen], inputs, loss_fn, chunk_size=2)
        else:
            loss_fn(head(inputs[0]), lookup(own_words), frozen.module(own_x)).backward()
        for got, expected in zip(models.parameters(), plain.parameters(), strict=True):
            assert_close(
                *[p.grad if p.grad is None else p.grad.to_dense() for p in (got, expected)]
            )

    on_some_ranks = head.no_sync() if rank else contextlib.nullcontext()
    with on_some_ranks, pytest.raises(da.MismatchError, match="no_sync"):
        da.cached_backward(head, x, torch.sum, chunk_size=2)
    with head.join(), pytest.raises(da.ArgumentError, match=r"With join\(\)"):
        da.cached_backward(head, x, torch.sum, chunk_size=2)


class SyncBatchNorm(nn.BatchNorm1d):
    """As much of one as matters here: it communicates in forward and in backward."""

    def forward(self, x):
        return x - da.all_gather(x).mean(0) if self.training else x


@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_an_encoder_that_communicates_needs_as_many_chunks_on_every_rank():
    rank, _ = place()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), SyncBatchNorm(4, affine=False), nn.Tanh()).double()
    plain, wrapped = copy.deepcopy(model[0]), DistributedDataParallel(model)
    x = torch.randn(9, 3).double()

    def step(lengths, chunk_size):
        model.zero_grad()
        mine = x.split(lengths)[rank]
        da.cached_backward(wrapped, mine, lambda z: info_nce_loss(z, z, 3), chunk_size=chunk_size)

    with pytest.raises(da.ArgumentError, match=r"SyncBatchNorm .* \[3, 0, 2\] chunks"):
        step([5, 0, 4], 2)
    for lengths, chunk_size, chunks in [
        ([5, 0, 4], 5, [list(range(9))]),
        ([4, 3, 2], [2, 2, 1][rank], [[0, 1, 4, 5, 7], [2, 3, 6, 8]]),
    ]:
        step(lengths, chunk_size)
        z = torch.cat([(plain(x[c]) - plain(x[c]).mean(0)).tanh() for c in chunks])
        expected = torch.autograd.grad(textbook(z, z, 3), plain.weight)
        assert_close(model[0].weight.grad, expected[0])
    model.eval()
    step([5, 0, 4], 2)

    def gathers(x):
        return x - da.all_gather(x).mean(0)

    with pytest.raises(da.MismatchError, match="cached_backward"):
        da.cached_backward(gathers, x[rank:], torch.sum, chunk_size=4)


@needs_fsdp2
@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_fsdp2_with_unequal_chunk_counts_reduces_once():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    rank, size = place()
    model, plain, x = Model().layers, Model().layers, torch.randn(11, 3).double()
    mesh = init_device_mesh(x.device.type, (size,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    reduce = mock.Mock(wraps=_fsdp_param_group.foreach_reduce)
    _fsdp_param_group.foreach_reduce = reduce
    for rows, reduces, so_far in ([4, 3, 4], True, 2), ([1, 0, 10], False, 2), ([7, 4, 0], True, 4):
        model.set_requires_gradient_sync(reduces)
        mine = x.split(rows)[rank]
        textbook(plain(x), plain(x.sin()), 3).backward()
        da.cached_backward(
            [model, model], [mine, mine.sin()], lambda *z: info_nce_loss(*z, 3), chunk_size=3
        )
        assert reduce.call_count == so_far
        for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
            assert not reduces or torch.allclose(got.grad.full_tensor(), expected.grad)
    model(x).sum().backward()
    assert reduce.call_count == 6


@needs_simulator
@on_ranks(3, routes=["cuda_mixed"])
def test_dropout_on_a_device_without_waiting_for_it(monkeypatch):
    rank, _ = place()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 4)).double()
    plain, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
    x, lengths = torch.randn(8, 3).double(), [5, 0, 3]
    outputs = []
    for seed, part in enumerate(x.split(lengths)):
        torch.manual_seed(seed)
        outputs += map(plain, part.split(2))
    textbook(torch.cat(outputs), torch.cat(outputs).sin(), 3).backward()

    # The simulated devices draw from the CPU's generator, so only their own calls may restore it.
    restored, restore = [], torch.set_rng_state
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, d: restored.append(d) or restore(s))
    torch.manual_seed(rank)
    mine = x.split(lengths)[rank]
    da.cached_backward(wrapped, mine, lambda z: info_nce_loss(z, z.sin(), 3), chunk_size=2)
    assert set(restored) <= {x.device}
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])

    with simulated_gpus.trace() as seen:  # without DDP, which copies from the host itself here
        da.cached_backward(plain, mine, lambda z: info_nce_loss(z, z.sin(), 3), chunk_size=2)
    assert not seen.syncs


@pytest.mark.parametrize("order", ["cpcp", "ccpp"])
@on_ranks(3, routes=["shm"])
def test_plain_steps_follow_cached_ones_on_a_static_graph(order):
    rank, _ = place()
    model, plain, x = Model(), Model(), torch.randn(3, 2, 3).double()
    wrapped = DistributedDataParallel(model, static_graph=True)
    plain(x.flatten(0, 1))["z"].mean().backward()
    for kind in order:
        model.zero_grad()
        if kind == "c":
            da.cached_backward(wrapped, x[rank], lambda out: out["z"].mean(), chunk_size=1)
        else:
            wrapped(x[rank])["z"].mean().backward()
        assert_close(*[[p.grad for p in each.parameters()] for each in (model, plain)])


class Registry:
    """The search for modules does not look into classes."""

    model = None


def from_the_registry(rows):
    return Registry.model(rows)


@dataclasses.dataclass(slots=True)
class Trainer:
    model: nn.Module

    def encode(self, rows):
        return self.model(rows)


@on_ranks(3, routes=["shm"])
def test_a_module_is_named_found_or_noticed():
    rank, _ = place()
    Registry.model = wrapped = DistributedDataParallel(nn.Linear(1, 1))
    rows = torch.ones(rank, 1)
    for encoder, modules in [(Trainer(wrapped).encode, None), (from_the_registry, [wrapped])]:
        wrapped.zero_grad()
        da.cached_backward(encoder, rows, torch.sum, chunk_size=1, modules=modules)
        assert wrapped.module.weight.grad.item() == pytest.approx(1)
    with pytest.raises(da.MismatchError, match=r"runs a DDP .*Name it in modules=\."):
        da.cached_backward(from_the_registry, rows, torch.sum, chunk_size=1)


def test_the_state_of_a_module_that_was_not_found_moves_once(caplog):
    Registry.model = model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    rows, plain = torch.tensor([[9.0], [11.0]]), copy.deepcopy(model)
    plain(rows)
    da.cached_backward(from_the_registry, rows, torch.mean, chunk_size=2)
    assert_close(model.state_dict(), plain.state_dict())
    assert "runs a Sequential that it was not known to run" in caplog.text


@on_ranks(3)
def test_a_loop_may_skip_a_batch_whose_loss_raises():
    rank, _ = place()
    wrapped, x = DistributedDataParallel(nn.Linear(3, 4)), torch.randn(2 + rank, 3)

    def loss_fn(z, failing):
        loss = info_nce_loss(z, z.sin(), 3)
        if rank in failing:
            raise FloatingPointError("the loss is not finite")
        return loss

    for failing, kind in [(range(3), FloatingPointError), ([1], da.MismatchError)]:
        with pytest.raises(kind, match="not finite"):
            da.cached_backward(
                wrapped, x, functools.partial(loss_fn, failing=failing), chunk_size=2
            )
    da.cached_backward(wrapped, x, functools.partial(loss_fn, failing=()), chunk_size=2)
    dc.assert_in_sync([parameter.grad for parameter in wrapped.parameters()])
