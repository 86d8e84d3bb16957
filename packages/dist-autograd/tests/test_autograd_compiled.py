"""The collectives under torch.compile, against their eager selves."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_collectives._ops import compile as operator
from full_run import FULL
from leaving import destroy_all_groups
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


@pytest.mark.versions
@pytest.mark.slow
@quiet_compiler
@on_ranks(3 if FULL else 2, routes=[*HOST, "cuda_nccl"])  # each rank compiles for many seconds
def test_unchecked_calls_compile_to_one_graph(route):
    dynamic = route == "shm"
    compiled = torch.compile(unchecked_loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        assert_compiles(compiled, unchecked_loss, rows)


def small_loss(x, group=None):
    return da.all_gather(x.sin(), group=group, check=False).square().sum(0).prod()


@pytest.mark.versions
@pytest.mark.slow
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
    destroy_all_groups()
    torch.compiler.reset()
    os.environ["DIST_WORLD_LAUNCHER"] = "none"
    assert_compiles(compiled, small_loss)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
    assert_compiles(compiled, small_loss)


@pytest.mark.slow
@quiet_compiler
@on_ranks(3, routes=["shm"] + ["cuda_nccl"] * FULL)
def test_checked_calls_break_the_graph():
    compiled = torch.compile(checked_loss, backend="aot_eager")
    for rows in (5, 6):
        assert_compiles(compiled, checked_loss, rows)
    with dist_world.standalone():
        assert_compiles(compiled, checked_loss)


def differs_between_ranks(x):
    """A compiler could drop, merge or reorder these calls in another way on each rank."""
    rank = place()[0]
    first, second, third = (da.all_reduce(x * 10**i, check=False) for i in range(3))
    twice = [dc.all_reduce(x if rank else x + i, check=False) for i in range(2)]
    rows = da.all_gather(x[: 1 + 2 * rank], sizes=[1, 3, 5], check=False)
    parts = [da.reduce_scatter(rows, "mean", check=False)]
    parts += da.all_to_all(x.tensor_split(3), check=False)
    total = (third.sin() + first if rank else first + second + third).sum()
    return da.attach(total, second) + (twice[0] * twice[1]).sum() + torch.cat(parts).cos().sum()


@pytest.mark.slow
@quiet_compiler
@pytest.mark.timeout(400)  # it runs a C++ compiler for every kernel
@pytest.mark.parametrize("backend", ["aot_eager"] + ["inductor"] * FULL)
@on_ranks(3, routes=["shm"])
def test_the_compiler_keeps_every_call_in_its_place(backend, tmp_path):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(tmp_path), TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ["ATEN_CPU_CAPABILITY"] = "default"  # vector code takes far longer to build
    compiled = torch.compile(differs_between_ranks, fullgraph=True, backend=backend)
    assert_compiles(compiled, differs_between_ranks)
    assert_compiles(torch.compile(checked_gather, backend=backend), checked_gather)


@pytest.mark.versions
@pytest.mark.slow
@quiet_compiler
def test_inductor_does_not_order_the_calls_by_their_sizes(tmp_path, monkeypatch):
    """It would save memory by reducing each result before it gathers the next."""

    def calls(*xs):
        gathered = [dc.all_gather(x, check=False) for x in xs]
        return [dc.all_reduce(x[:1], check=False) for x in gathered]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    lengths, options = [30, 500, 20, 7000, 100], {"compile_threads": 1, "cpp.simdlen": 1}
    with mock.patch.object(operator, "run_linear", wraps=operator.run_linear) as run:
        torch.compile(calls, fullgraph=True, options=options)(*map(torch.ones, lengths))
    seen = [len(call.args[1][0]) for call in run.call_args_list]
    assert seen == [*lengths, 1, 1, 1, 1, 1]


def checked_gather(x):
    return da.all_gather(x[: place()[0] + 1]).sum()


@pytest.mark.slow
@quiet_compiler
@pytest.mark.parametrize(
    "call",
    [
        lambda x: dc.all_gather(x.detach(), pad="x", check=False),
        lambda x: dc.all_gather(x.detach(), dim=2, check=False),
        lambda x: dc.all_gather(x.detach(), sizes=[9], check=False),
        lambda x: dc.all_gather(x, check=False),
        lambda x: dc.all_reduce(x, "avrage", check=False),
        lambda x: dc.all_reduce(x, weight=2, check=False),
        lambda x: dc.all_reduce(x, tag=[], check=False),
        lambda x: dc.all_reduce(x, timeout=-1, check=False),
        lambda x: dc.reduce_scatter(x.sum(), check=False),
        lambda x: da.all_gather(x, pad="x", check=False),
        lambda x: da.all_to_all([x, x], check=False),
    ],
)
def test_what_eager_mode_refuses_is_refused(call):
    torch.compiler.reset()
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(dc.ArgumentError) as eager:
        call(x)
    with pytest.raises(dc.ArgumentError) as compiled:
        torch.compile(call, backend="aot_eager")(x)
    assert str(compiled.value) == str(eager.value)


def transformed(x):
    return torch.func.vmap(torch.func.grad(small_loss))(x[:, None])


@pytest.mark.slow
@quiet_compiler
@on_ranks(3, routes=["shm"])
def test_transforms_and_the_rooted_calls_inside_compiled_code():
    def rooted(x):
        rows = da.gather(x.sin(), check=False)
        return da.attach(
            da.scatter([x, 2 * x, 3 * x], check=False).sum() + da.reduce(x).sum(), rows
        )

    x = torch.arange(6.0).view(3, 2) + place()[0]
    assert_close(torch.compile(transformed, backend="aot_eager")(x), transformed(x))
    assert_compiles(torch.compile(rooted, backend="aot_eager"), rooted)
