"""The collectives under torch.compile, against their eager selves."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import dist_world
from routes import HOST, on_ranks, place


def unchecked_loss(x):
    options = {"check": False}
    rank, size = place()
    sizes = list(range(1, size + 1))
    ragged = da.all_gather(
        {"x": x[: rank + 1].sin(), "n": x.long()[: rank + 1]}, sizes=sizes, **options
    )
    stacked = da.all_gather(x.cos(), dim=1, stack=True, **options)
    stacked.mul_(2)
    parts = [ragged["x"] * ragged["n"], stacked, da.all_gather(x.sum(), grad="local", **options)]
    parts += [da.all_reduce(x, op, **options) for op in ("sum", "mean", "max")]
    parts += [da.all_reduce(x, "mean", weight=rank + 1, **options)]
    parts += [da.reduce_scatter(x, "mean", **options)]
    parts += da.all_to_all(x.tensor_split(size), **options)
    parts += [dc.all_gather(x.detach(), **options), dc.all_reduce(x.long(), "mean", **options)]
    parts += [dc.reduce_scatter(x, **options), *dc.all_to_all([x] * size, **options)]
    return sum((part * (rank + 1)).sin().sum() for part in parts)


def checked_loss(x):
    y = da.all_gather(x[: place()[0] + 1].sin()).cos()
    total = da.all_reduce(y.sum(), "max") * dc.all_reduce(2) + da.ring_shift(x).square().sum()
    return total + da.losses.clip_loss(x, x.cos(), 3.0)


def assert_compiles(compiled, eager, rows=5, **options):
    torch.manual_seed(int(os.environ["RANK"]))
    x = (3 * torch.randn(rows, 2, dtype=torch.float64)).requires_grad_()
    got, expected = compiled(x, **options), eager(x, **options)
    assert_close((got, torch.autograd.grad(got, x)), (expected, torch.autograd.grad(expected, x)))


# torch's compiler warns about its own use of torch.
quiet_compiler = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch",
    "ignore::FutureWarning:torch",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning:torch",
)


@quiet_compiler
@on_ranks(2, routes=[*HOST, "cuda_nccl"])
def test_unchecked_calls_compile_to_one_graph(route):
    dynamic = route == "shm"
    compiled = torch.compile(unchecked_loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        assert_compiles(compiled, unchecked_loss, rows)


def small_loss(x, group=None):
    return da.all_gather(x.sin(), group=group, check=False).square().sum(0).prod()


@quiet_compiler
@on_ranks(3, routes=["shm"])
def test_compiled_code_follows_the_world(tmp_path):
    compiled = torch.compile(small_loss, fullgraph=True, backend="aot_eager")
    rank, _ = place()
    assert_compiles(compiled, small_loss)
    with dist_world.standalone():
        assert_compiles(compiled, small_loss)
    for members in ([0, 1], [1, 2]):
        group = dist.new_group(members)
        if rank in members:
            assert_compiles(compiled, small_loss, group=group)

    dist.barrier()
    dist.destroy_process_group()
    torch.compiler.reset()
    os.environ["DIST_WORLD_LAUNCHER"] = "none"
    assert_compiles(compiled, small_loss)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
    assert_compiles(compiled, small_loss)


@quiet_compiler
@on_ranks(2, routes=["shm", "cuda_nccl"])
def test_checked_calls_break_the_graph():
    compiled = torch.compile(checked_loss, backend="aot_eager")
    for rows in (5, 6):
        assert_compiles(compiled, checked_loss, rows)
    with dist_world.standalone():
        assert_compiles(compiled, checked_loss)
