"""A user's code. `mypy --strict` must accept it against the installed wheels; it is never run."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from typing_extensions import assert_type

import dist_autograd
import dist_collectives as dc
import dist_compare
import dist_launch
import dist_rankzero
import dist_world


def world() -> None:
    assert_type(dist_world.get_rank(), int)
    assert_type(dist_world.get_world_info().local_rank, int | None)
    assert_type(dist_world.shard(["a"]), Iterator[str])


@dist_rankzero.rank_zero_only
def save(step: int) -> str:
    return str(step)


@dist_rankzero.rank_zero_broadcast
def run_name() -> str:
    return "run"


def rank_zero() -> None:
    assert_type(save(1), str | None)
    assert_type(run_name(), str)
    save("one")  # type: ignore[arg-type]


def collectives(x: Tensor, named: dict[str, Tensor], metrics: dict[str, float], n: int) -> None:
    assert_type(dc.all_gather(x, dim=1, pad=0), Tensor)
    assert_type(dc.all_gather(n), list[int])
    assert_type(dc.all_gather(named), dict[str, Tensor])
    assert_type(dc.all_gather([x]), list[Tensor])
    assert_type(dc.all_gather((x, x)), tuple[Tensor, Tensor])
    assert_type(dc.all_gather(metrics), dict[str, list[float]])
    assert_type(dc.all_gather_list(x), list[Tensor])
    assert_type(dc.all_reduce(x, ReduceOp.MAX), Tensor)
    assert_type(dc.all_reduce(n), int)
    assert_type(dc.all_reduce(n, "mean"), float)
    assert_type(dc.all_reduce(n > 0, "any"), bool)
    assert_type(dc.all_reduce(metrics, "mean", weight=n), dict[str, float])
    assert_type(dc.all_reduce_(named), dict[str, Tensor])
    assert_type(dc.reduce(x), Tensor | None)
    assert_type(dc.gather(n, dst=0), list[int] | None)
    assert_type(dc.broadcast(x if n else None), Tensor)
    assert_type(dc.scatter([x, x]), Tensor)
    assert_type(dc.reduce_scatter(x), Tensor)
    assert_type(dc.all_to_all([x, x]), list[Tensor])
    assert_type(dc.all_gather_samples_object(["a"], [0]), list[str])
    assert_type(dc.batch_span(n).total, int)
    assert_type(dc.lockstep([x]), Iterator[Tensor])
    assert_type(dc.lockstep([x], fill=None), Iterator[Tensor | None])
    assert_type(dc.all_reduce(x, async_op=True), dc.Pending[Tensor])
    assert_type(dc.all_gather(x, dim=1, async_op=True).wait(), Tensor)
    assert_type(dc.reduce_scatter(named, async_op=True).wait(), dict[str, Tensor])
    assert_type(dc.all_to_all([x, x], async_op=True).wait(), list[Tensor])
    dc.all_reduce(x, "avrage")  # type: ignore[call-overload]
    dc.all_gather(x, dimension=1)  # type: ignore[call-overload]


def gradients(x: Tensor, weight: nn.Parameter, named: dict[str, Tensor]) -> None:
    assert_type(dist_autograd.all_gather(x), Tensor)
    assert_type(dist_autograd.all_reduce(named, "max"), dict[str, Tensor])
    assert_type(dist_autograd.gather(x, 0, tag="rows"), Tensor)
    assert_type(dist_autograd.scatter([x, x]), Tensor)
    assert_type(dist_autograd.losses.clip_loss(x, x, weight), Tensor)
    dist_autograd.testing.assert_same_as_one_process(nn.Linear(1, 1), lambda m, b: m.weight * b, x)
    dist_autograd.all_gather(x, grad="mean")  # type: ignore[arg-type]


def launch() -> None:
    assert_type(dist_launch.spawn(run_name, nprocs=2), list[str])
    with dist_launch.init() as job:
        assert_type(job.device, torch.device)
        assert_type(job.world, dist_world.WorldInfo)


def comparing() -> None:
    report = dist_compare.compare(["train.py"], nprocs=3, allow=["batch-norm"])
    assert_type(report.status, int)
    assert_type(report.findings[0].cause, str)
