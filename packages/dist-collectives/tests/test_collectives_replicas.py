"""`assert_in_sync` and `broadcast_`."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import dist_collectives as dc
import dist_world
from dist_collectives._api import replicas
from dist_collectives._ops import buckets
from in_memory import in_memory
from routes import BackendCalls, needs_simulator, on_ranks, place
from simulated_gpus import trace

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model.register_buffer("unsaved", torch.rand(3, 7) > 0.5, persistent=False)
    for _ in range(seed + 1):
        model(torch.randn(4, 5))
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()


def rows(x, **options):
    """The lines of the error that are about leaves."""
    with pytest.raises(dc.MismatchError) as caught:
        dc.assert_in_sync(x, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:-1]]


@on_ranks(3)
def test_a_changed_bit_or_a_swap_is_named_with_its_rank():
    rank, _ = place()
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    both = {"model": model, "optimizer": optimizer}
    dc.assert_in_sync(both)
    average = optimizer.state[model[0].bias]["exp_avg"]
    for tensor, x, path, odd in [
        (model[2].bias, model, "x.2.bias", 0),
        (model[1].running_var, both, 'x["model"].1.running_var', 1),
        (average, optimizer, 'x.state[1]["exp_avg"]', 2),
    ]:
        others = {0: "1-2", 1: "0, 2", 2: "0-1"}[odd]
        before, flipped = tensor.detach().clone(), tensor.detach().clone()
        flipped.view(torch.int32)[3] ^= 1
        for changed in (flipped, before[[0, 4, 2, 3, 1]]):
            tensor.data.copy_(changed if rank == odd else before)
            assert rows(x) == [f"{path}: rank {odd} differs from ranks {others}"]
        tensor.data.copy_(before)
    dc.assert_in_sync(both)


@on_ranks(3, routes=["shm", "cuda_nccl"])
def test_a_skipped_step_and_other_differences():
    rank, _ = place()
    model = nn.Linear(2, 2, bias=False)
    dc.broadcast_(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if rank != 1:
        step(model, optimizer)
    optimizer.param_groups[0]["lr"] = [0.1, 0.1, 0.2][rank]
    assert rows(optimizer) == [
        'x.param_groups[0]["lr"]: rank 2 differs from ranks 0-1',
        'x.param_groups[0]["params"][0]: rank 1 differs from ranks 0, 2',
        'x.state[0]["momentum_buffer"]: missing on rank 1',
    ]
    zeros = torch.zeros(2, 3)
    for usual, odd in [
        (zeros, -zeros),
        (zeros, zeros.T),
        (zeros, zeros.int()),
        (zeros[:0], zeros[:, :0]),
        (zeros, None),
        (np.arange(3), np.arange(3)[::-1]),
        (np.float32(1), np.float32(2)),
        (2**100, 2**100 + 1),
        ("a", "b"),
        (torch.float16, torch.bfloat16),
    ]:
        assert rows([odd if rank == 2 else usual]) == ["x[0]: rank 2 differs from ranks 0-1"]
    x = torch.arange(24.0).view(1, 2, 3, 4)
    layouts = [x, x.contiguous(memory_format=torch.channels_last), x.cpu().requires_grad_()]
    dc.assert_in_sync([layouts[rank], torch.tensor(torch.nan), torch.arange(9).byte()[1:], {}])
    with dist_world.standalone():
        dc.assert_in_sync(rank)
    ends = dist.new_group([0, 2])
    if rank != 1:
        assert rows(rank, group=ends) == ["x: rank 2 differs from rank 0"]
    with pytest.raises(dc.MismatchError, match="is a Random, which") as caught:
        dc.assert_in_sync(random.Random() if rank else 1)
    assert [call.error is None for call in caught.value.calls.values()] == [True, False, False]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_flip_and_swap_has_its_own_digest(dtype, monkeypatch):
    torch.manual_seed(0)
    top = 2 if dtype is torch.bool else 256
    data = torch.randint(top, (19, dtype.itemsize), dtype=torch.uint8)
    variants = [data]
    for row, byte, bit in itertools.product(range(19), range(dtype.itemsize), range(8)):
        variants.append(data.clone())
        variants[-1][row, byte] ^= 1 << bit
    for pair in map(list, itertools.combinations(range(19), 2)):
        variants.append(data.clone())
        variants[-1][pair] = data[pair[::-1]]
    leaves = {str(variant.tolist()): variant.view(dtype) for variant in variants}
    found = replicas.digests(leaves)
    assert len(set(found.values())) == len(leaves)
    monkeypatch.setattr(replicas, "_HOST_BYTES", 16)  # a device takes parts of another size
    few = dict(list(leaves.items())[:5])
    assert replicas.digests(few).items() <= found.items()


def test_changes_that_a_weighted_sum_would_miss():
    """Pairs of sign flips, and +1, -2, +1."""
    x, leaves = torch.ones(64, dtype=torch.float64), {}
    for i, j in itertools.combinations(range(64), 2):
        leaves[f"{i} {j}"] = x.index_fill(0, torch.tensor([i, j]), -1)
    for i in range(62):
        leaves[str(i)] = x.clone()
        leaves[str(i)].view(torch.int64)[i : i + 3] += torch.tensor([1, -2, 1])
    assert len(set(replicas.digests({"": x, **leaves}).values())) == len(leaves) + 1


def test_the_message_stays_short_on_many_ranks():
    def body(group):
        rank = group.rank()
        return rows([rank // 3 * (rank > 29)] * 30, group=group)

    found = in_memory(60, body)
    assert found == [found[0]] * 60
    assert found[0][0] == "x[0]: ranks 30-50 differ from ranks 0-29"
    assert found[0][20:] == ["and 10 more", "not listed, but different again: ranks 51-59"]


@on_ranks(2, routes=["gloo_only"])
def test_only_digests_travel():
    rank, _ = place()
    leaves = {f"a long name of a layer.{i}": torch.zeros(5000) for i in range(200)}
    dc.barrier()
    with BackendCalls() as seen:
        dc.assert_in_sync(leaves)
    assert seen.calls == [("handshake", [])]
    with BackendCalls() as seen:
        rows({**leaves, "odd": rank})
    assert max(size for _, sizes in seen.calls for size in sizes) < 2 * 200 * 24


@needs_simulator
@on_ranks(3, routes=["cuda_mixed", "cuda_hosts"])
def test_the_cost_on_a_device():
    model, large = network(place()[0]), torch.zeros(20_000_000)
    dc.barrier()
    with trace() as seen:
        dc.broadcast_([model, large])
    assert not seen.syncs
    assert seen.extra_bytes < 64 << 20
    with trace() as seen:
        dc.assert_in_sync([model, large])
    assert (len(seen.syncs), seen.nccl) == (1, [])
    assert seen.extra_bytes < 64 << 20


def mixture(rank):
    torch.manual_seed(rank)
    matrix = torch.randn(30, 41)
    tensors = [(50 * torch.rand(17, 3)).round().sub(20).clamp_min(0).to(d) for d in DTYPES]
    views = [matrix, matrix.T, matrix[3], torch.randn(9, 8).T if rank else torch.randn(8, 9)]
    others = [torch.rand(()), torch.rand(0, 2), torch.rand(3).cpu(), np.arange(4) + rank, None]
    return {"tensors": tensors, "views": views, "others": others}


@on_ranks(1, 3)
def test_broadcast_in_place(monkeypatch):
    rank, size = place()
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
    monkeypatch.setattr(buckets, "_DEVICE_IN_PLACE_BYTES", 1000)
    for options in ({"src": size - 1}, {"group_src": size - 1, "check": False}):
        x, model = mixture(rank), network(rank)
        weight, address = model[0].weight, model[0].weight.data_ptr()
        given = [x, model]
        assert dc.broadcast_(given, **options) is given
        assert_close(x, mixture(size - 1), rtol=0, atol=0)
        expected = network(size - 1)
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert model.unsaved.equal(expected.unsaved)
        assert model[2].weight is weight
        assert (weight.data_ptr(), weight.requires_grad) == (address, True)


@on_ranks(3, routes=["shm"])
def test_what_broadcast_in_place_refuses():
    rank, _ = place()
    model = nn.Linear(2, 2 + (rank == 1))
    before = model.weight.detach().clone()
    with pytest.raises(dc.MismatchError, match=r"rank 1 .* x\.bias: float32\[3\]"):
        dc.broadcast_(model)
    for x, message in [
        ({"w": model.weight, "step": 3}, r'x\["step"\] cannot be changed in place. Use broadcast'),
        (torch.ones(1).expand(3), "cannot be changed in place"),
        (model.weight * 2, "part of an autograd graph"),
        (nn.LazyLinear(2), r"x\.bias belongs to a lazy module"),
        ([torch.optim.SGD(model.parameters())], "load_state_dict"),
    ]:
        with pytest.raises(dc.ArgumentError, match=message):
            dc.broadcast_(x)
    assert model.weight.equal(before)

    x = torch.ones(2, requires_grad=True)
    loss = x.square().sum()
    dc.broadcast_(x)
    if rank:
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(1, 1, bias=False)
        nn.init.ones_(self.weight)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.filterwarnings("ignore")
@on_ranks(3, routes=["shm"])
def test_the_rest_of_a_state_dict_is_compared():
    odd = int(place()[0] == 1)
    for make in (int, lambda n: {"scale": torch.full((2,), n)}, lambda n: io.BytesIO(bytes(n))):
        dc.assert_in_sync(nn.Sequential(Extra(make(0))))
        (row,) = rows(nn.Sequential(Extra(make(odd))))
        assert row.startswith("x.0._extra_state")
    model = Extra(odd)
    model.load_state_dict(dc.broadcast_object(model.state_dict()))  # as the error advises
    dc.assert_in_sync(model)

    quantized = torch.ao.nn.quantized.Linear(2, 2)
    for change in (0, odd):
        weight = torch.quantize_per_tensor(torch.eye(2) + change, 0.5, 0, torch.qint8)
        quantized.set_weight_bias(weight, None)
        if not any(dc.all_gather(change)):
            dc.assert_in_sync(quantized)
    assert "_packed_params" in rows(quantized)[0]
