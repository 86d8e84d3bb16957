"""`clip_grad_norm_` against torch's on one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import simulated_gpus
from meshes import mesh_of, needs_fsdp2, on_a_grid

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("ignore:DTensor random operators")]


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient.clone()
    return parameter


def whole_gradients(kind, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (1, 2), (3, 4), (7,), (2, 2), (3,), (4, 1), (2, 3), (1,), (6,)]
    return [torch.randn(shape, generator=generator).to(kind, dtype) for shape in shapes]


def layouts(kind):
    """Each gives this rank's gradients by their numbers, and the numbers that each group splits."""
    rank, grid, line = dist.get_rank(), mesh_of(kind, a=2, b=2), mesh_of(kind, all=4)
    a, b = grid["a"], grid["b"]
    row, column = divmod(rank, 2)

    def on(mesh, *placements):
        return lambda x: distribute_tensor(x, mesh, placements)

    def terms(x):
        local = x * [0.25, 0.75][column]
        return DTensor.from_local(local, grid, [Replicate(), Partial()], run_check=False)

    plain, fsdp, hsdp = torch.clone, on(line, Shard(0)), on(grid, Replicate(), Shard(0))
    both, on_a, on_b = on(grid, Shard(0), Shard(1)), on(a, Shard(0)), on(b, Shard(0))
    return {
        "ddp": ({0: plain, 1: plain}, {}),
        "ddp, one rank without": ({0: plain} if rank else {}, {}),
        "mixed meshes": ({0: fsdp, 1: fsdp, 2: both, 3: hsdp, 4: on_a, 5: on_b, 6: plain}, {}),
        "sequence parallel": ({0: both, 3: terms, 4: on(grid, Replicate(), Replicate())}, {}),
        "experts": ({0: plain, 1 + rank: plain}, {None: [1 + rank]}),
        "an idle expert": (
            {0: fsdp} | ({rank: plain} if rank else {}),
            {line: [rank] * bool(rank)},
        ),
        "replicated experts": ({0: hsdp, 1 + column: plain}, {b: [1 + column]}),
        "unlike stages": (
            [{0: on_b, 1: plain}, {2: plain}][row],
            {a.get_group(): [[0, 1], [2]][row]},
        ),
        "an empty stage": ([{0: on_b}, {}][row], {a: [[0], []][row]}),
        "stages of experts": ({rank: plain, 4 + row: on_b}, {a: [rank, 4 + row], b: [rank]}),
        "a sharded and a replicated tower": ({row: [on_b, on(b, Replicate())][row]}, {None: [row]}),
        "a split that holds the mesh": ({row: on_b}, {grid: [row]}),
    }


@on_a_grid
def test_it_equals_one_process(kind):
    cases = [(2, torch.float64, 0), (math.inf, torch.float64, 0), (1.5, torch.bfloat16, 0)]
    cases += [(2, torch.float64, math.inf), (math.inf, torch.float64, math.nan)]
    for name, (makers, split) in layouts(kind).items():
        numbers = sorted({n for each in dc.all_gather_object(list(makers)) for n in each})
        for order, dtype, spoiler in cases:
            if dtype is torch.bfloat16 and name == "sequence parallel":
                continue  # whose terms would be rounded
            gradients = whole_gradients(kind, dtype)
            gradients[numbers[0]].view(-1)[-1] += spoiler
            alone = {n: with_gradient(gradients[n].double()) for n in numbers}
            expected = nn.utils.clip_grad_norm_(alone.values(), 0.5, order, foreach=False)
            own = {n: with_gradient(make(gradients[n])) for n, make in makers.items()}
            named = {group: (own[n] for n in some) for group, some in split.items()}
            norm = da.clip_grad_norm_(own.values(), 0.5, order, split=named)
            assert type(norm) is torch.Tensor
            tolerance = {"rtol": 1e-12 if dtype is torch.float64 else 1e-6, "atol": 0}
            assert_close(norm.double().cpu(), expected.cpu(), **tolerance, equal_nan=True, msg=name)
            for n, parameter in own.items():
                got = getattr(parameter.grad, "full_tensor", parameter.grad.clone)()
                assert_close(got, alone[n].grad.to(dtype), equal_nan=True, msg=name)


@on_a_grid
def test_a_missing_copy_of_a_shard_is_refused_and_a_missing_shard_counts_as_zero(kind):
    rank, grid = dist.get_rank(), mesh_of(kind, a=2, b=2)
    whole = torch.tensor([3.0, 4.0], device=kind)
    hsdp = with_gradient(distribute_tensor(whole, grid, [Replicate(), Shard(0)]))
    on_b, expert = with_gradient(distribute_tensor(whole, grid["b"], [Shard(0)])), whole[rank % 2]
    expert = with_gradient(expert)
    for parameter, split, holders in [
        (hsdp, None, [0, 1, 2]),
        (hsdp, None, [0, 1]),
        (on_b, None, [2, 3]),
        (expert, {grid["b"]: [expert] * (rank > 0)}, [1, 2, 3]),
    ]:
        with pytest.raises(da.ArgumentError, match="should hold a copy"):
            da.clip_grad_norm_([parameter] * (rank in holders), 1, split=split)
    assert da.clip_grad_norm_([hsdp] * (rank % 2), math.inf) == 4
    if rank > 1:
        assert da.clip_grad_norm_(on_b, math.inf, group=grid["b"]) == 5


@pytest.mark.ranks(4, backend="gloo")
def test_towers_that_every_rank_lists_must_be_split():
    def tower(ranks, number):
        mesh = dist.DeviceMesh("cpu", ranks)
        local = torch.full((2,), number / 2) if dist.get_rank() in ranks else torch.empty(0)
        return with_gradient(DTensor.from_local(local, mesh, [Shard(0)], shape=(4,), stride=(1,)))

    both = [tower([0, 1], 3.0), tower([2, 3], 4.0)]
    with pytest.raises(da.ArgumentError, match=r"name it in split=\{None"):
        da.clip_grad_norm_(both, 1)
    assert da.clip_grad_norm_(both, 1, split={None: both}) == 5


@on_a_grid
def test_the_manuals_way_for_a_layer_that_stages_share(kind):
    mesh, stage = mesh_of(kind, pp=2, dp=2), dist.get_rank() // 2
    gradients = whole_gradients(kind)[:3]
    alone = list(map(with_gradient, gradients))
    expected = nn.utils.clip_grad_norm_(alone, 0.5, foreach=False)
    own, tied = (
        with_gradient(distribute_tensor(gradients[n], mesh["dp"], [Shard(0)])) for n in (stage, 2)
    )
    counted = [own] if stage else [own, tied]
    norm = da.clip_grad_norm_(counted, math.inf, split={mesh["pp"]: counted})
    nn.utils.clip_grads_with_norm_([own, tied], 0.5, norm)
    assert_close(norm, expected)
    assert_close([p.grad.full_tensor() for p in (own, tied)], [alone[stage].grad, alone[2].grad])


@needs_fsdp2
@on_a_grid
def test_on_fsdp2_and_tensor_parallelism_with_one_reduction_and_no_wait(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 1))
    model, x = model.to(kind, torch.float64), torch.randn(5, 3).to(kind, torch.float64)
    alone, mesh = copy.deepcopy(model), mesh_of(kind, dp=2, tp=2)
    alone(x).square().mean().backward()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    rows = x.tensor_split(2)[dist.get_rank() // 2]
    da.global_mean(model(rows).square().sum(), len(rows), group=mesh["dp"]).backward()
    for limit in (0.1, 0.01):
        expected = nn.utils.clip_grad_norm_(alone.parameters(), limit, foreach=False)
        if kind == "cuda" and simulated_gpus.ACTIVE and limit == 0.01:
            with simulated_gpus.trace() as seen:
                norm = da.clip_grad_norm_(model.parameters(), limit)
            assert (seen.syncs, len(seen.nccl)) == ([], 1)
        else:
            norm = da.clip_grad_norm_(model.parameters(), limit)
        assert_close(norm, expected)
    for got, due in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(got.grad.full_tensor(), due.grad)
    with pytest.raises(da.ArgumentError, match="Leave out group="):
        da.clip_grad_norm_(model.parameters(), 1, group=mesh["dp"])
    copied = with_gradient(distribute_tensor(x, mesh["tp"], [Replicate()]))
    for group in (None, mesh["dp"]):
        assert_close(da.clip_grad_norm_(copied, math.inf, split={group: copied}), x.norm() * 2**0.5)
    everywhere = with_gradient(distribute_tensor(x, mesh, [Replicate(), Replicate()]))
    with pytest.raises(da.ArgumentError, match="across the DTensor's mesh"):
        da.clip_grad_norm_(everywhere, 1, split={mesh["dp"]: everywhere})


def test_odd_arguments_on_one_process():
    a, b = with_gradient(torch.tensor([3.0])), with_gradient(torch.tensor([4j]))
    both = iter([a, b, a])
    assert da.clip_grad_norm_(both, math.inf, split={None: both}) == 5
    assert da.clip_grad_norm_(a, 1, "inf") == 3
    assert da.clip_grad_norm_([], 1) == da.clip_grad_norm_(nn.Linear(1, 1).parameters(), 1) == 0
    table = nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
    assert da.clip_grad_norm_(table.parameters(), 1) == 5
    assert_close(table.weight.grad.to_dense().flatten(), torch.tensor([0.6, 0, 0.8]))
    with pytest.raises(da.ArgumentError, match="not among parameters"):
        da.clip_grad_norm_([a], 1, split={None: [b]})
    a._fsdp_flattened = True
    with pytest.raises(da.ArgumentError, match="FSDP1"):
        da.clip_grad_norm_([a], 1)
