"""Checked collectives beside their peers. These functions run in ranks."""

import functools
import os
import statistics
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from measuring import Contenders, Samples, extra_megabytes, race, seconds

import dist_autograd
import dist_collectives
import dist_world
from dist_collectives._protocol.state import state_for
from dist_collectives._transport import negotiation
from dist_collectives._transport.base import Completion, Transport
from dist_collectives._values.memory import as_bytes

SHARED, GLOO, BARE = "ours, shared memory", "ours, Gloo only", "our transport alone"


def _our_groups() -> dict[str, dist.ProcessGroup]:
    """A group's first call fixes its route, so one run can hold both."""
    groups = {}
    for name, setting in [(SHARED, "1"), (GLOO, "0")]:
        os.environ["DIST_COLLECTIVES_SHM"] = setting
        groups[name] = dist.new_group()
        dist_collectives.barrier(group=groups[name])
    return groups


def _raw_sum(x):
    total = x.clone()
    dist.all_reduce(total)
    return total


def _raw_gather(x):
    whole = x.new_empty(dist.get_world_size() * len(x))
    dist.all_gather_into_tensor(whole, x)
    return whole


def _raw_gather_of_parts(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def _raw_weighted_mean(loss, count):
    both = torch.stack([loss.detach() * count, loss.new_tensor(count)])
    dist.all_reduce(both)
    return both[0] / both[1]


def _mmengine_mean(metrics):
    import mmengine.dist

    result = dict(metrics)
    mmengine.dist.all_reduce_dict(result, "mean")
    return result


def _with_backward(length: int, groups: dict[str, dist.ProcessGroup], **others) -> Contenders:
    import torch.distributed._functional_collectives as functional
    import torch.distributed.nn.functional as torch_nn

    x = torch.rand(length, 512, requires_grad=True)
    upstream = torch.rand(dist.get_world_size() * length, 512)
    gathers = {
        **{n: functools.partial(dist_autograd.all_gather, x, group=g) for n, g in groups.items()},
        **{name: functools.partial(gather, x) for name, gather in others.items()},
        "torch.distributed.nn": lambda: torch.cat(torch_nn.all_gather(x)),
        "functional collectives": lambda: functional.wait_tensor(
            functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD)
        ),
    }

    def step(gather):
        gathered = gather()
        return gathered.detach(), torch.autograd.grad(gathered, x, upstream)[0]

    return {name: functools.partial(step, gather) for name, gather in gathers.items()}


def _work() -> dict[str, Contenders]:
    import accelerate
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import TorchElasticEnvironment
    from torchmetrics.utilities.distributed import gather_all_tensors

    rank, size, groups = dist.get_rank(), dist.get_world_size(), _our_groups()
    accelerator = accelerate.Accelerator(cpu=True)
    fabric = Fabric(
        accelerator="cpu", strategy="ddp", devices=size, plugins=TorchElasticEnvironment()
    )
    fabric.launch()
    torch.set_num_threads(1)
    torch.manual_seed(rank)

    def ours(function, *args, **options):
        return {
            name: functools.partial(function, *args, **options, group=group)
            for name, group in groups.items()
        }

    metrics = {f"metric {i}": torch.rand(()) for i in range(50)}
    scalar, rows = torch.rand(()), torch.rand(256 - 3 * rank, 512)
    loss, count, four = torch.rand((), requires_grad=True) * 2, 32 - rank, torch.rand(4)

    def fabric_mean():  # it reduces in place
        return fabric.all_reduce({key: x.clone() for key, x in metrics.items()}, reduce_op="mean")

    def accelerate_gather():
        lengths = accelerator.gather(torch.tensor([len(rows)])).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(rows)).chunk(size)
        return torch.cat([part[:n] for part, n in zip(padded, lengths, strict=True)])

    return {
        "mean of a dict of 50 scalar tensors": {
            **ours(dist_collectives.all_reduce, metrics, "mean"),
            "mmengine": lambda: _mmengine_mean(metrics),
            "Accelerate": lambda: accelerator.reduce(metrics, "mean"),
            "Fabric": fabric_mean,
        },
        "sum of one scalar tensor": {
            **ours(dist_collectives.all_reduce, scalar),
            "dist.all_reduce": lambda: _raw_sum(scalar),
        },
        "weighted mean of a loss with a graph, tagged": {
            **ours(dist_collectives.all_reduce, loss, "mean", weight=count, tag="loss"),
            "stack, dist.all_reduce": lambda: _raw_weighted_mean(loss, count),
        },
        "all_gather of four floats": {
            **ours(dist_collectives.all_gather, four),
            "all_gather_into_tensor": lambda: _raw_gather(four),
            "dist.all_gather": lambda: _raw_gather_of_parts(four),
        },
        "ragged gather, about 256x512": {
            **ours(dist_collectives.all_gather, rows),
            "torchmetrics": lambda: torch.cat(gather_all_tensors(rows)),
            "Accelerate": accelerate_gather,
        },
        "gather and backward, 256x512": _with_backward(256, groups),
        "gather and backward, 4096x512": _with_backward(4096, groups),
    }


def _compare(work: dict[str, Contenders], rounds: int, turn: float = 0.03) -> dict[str, Samples]:
    """Samples by row and contender, after checking that all contenders give the same result."""
    for row, contenders in work.items():
        expected = next(iter(contenders.values()))()
        for name, call in contenders.items():
            torch.testing.assert_close(call(), expected, msg=f"{name} differs in: {row}")
    return {row: race(contenders, rounds, turn) for row, contenders in work.items()}


def beside_peers(rounds: int, turn: float) -> dict[str, Samples]:
    warnings.simplefilter("ignore")  # some peers are deprecated
    return _compare(_work(), rounds, turn)


def _pretend_hosts(ranks_per_host: int) -> None:
    """Each rank is told which host it is on. The hosts share this machine's loopback."""
    host = b"%8d" % (dist.get_rank() // ranks_per_host)
    with mock.patch.object(negotiation, "host_identity", return_value=host):
        dist_collectives.barrier()


def unchecked(ranks_per_host: int | None, rounds: int, turn: float) -> dict[str, Samples]:
    """`check=False` beside the same call with its checks, on one host or on pretended ones."""
    if ranks_per_host:
        _pretend_hosts(ranks_per_host)
    groups = {f"hosts of {ranks_per_host}": None} if ranks_per_host else _our_groups()
    scalar, metrics = torch.rand(()), {f"metric {i}": torch.rand(()) for i in range(50)}
    four, chunks = torch.rand(4), list(torch.rand(dist.get_world_size(), 4))
    calls = {
        "sum of a scalar": (dist_collectives.all_reduce, scalar, {}),
        "weighted mean": (dist_collectives.all_reduce, scalar, {"op": "mean", "weight": 3}),
        "50 metrics": (dist_collectives.all_reduce, metrics, {}),
        "sum of 1,000 floats": (dist_collectives.all_reduce, torch.rand(1000), {}),
        "all_gather of four floats": (dist_collectives.all_gather, four, {}),
        "gather of four floats": (dist_collectives.gather, four, {}),
        "broadcast of four floats": (dist_collectives.broadcast, four, {}),
        "ring_shift of four floats": (dist_collectives.ring_shift, four, {}),
        "reduce_scatter of four each": (dist_collectives.reduce_scatter, torch.cat(chunks), {}),
        "scatter of four each": (dist_collectives.scatter, chunks, {}),
        "all_to_all of four each": (dist_collectives.all_to_all, chunks, {}),
    }
    work = {
        f"{row}, {route.removeprefix('ours, ')}": {
            f"check={check}": functools.partial(function, x, **options, group=group, check=check)
            for check in (False, True)
        }
        for route, group in groups.items()
        for row, (function, x, options) in calls.items()
    }
    return _compare(work, rounds, turn)


def _scalar_floors(scalar: torch.Tensor, group: dist.ProcessGroup) -> Contenders:
    """What a checked sum cannot do without: a meeting, the checks around it, and its result."""
    meet = state_for(group).routes.meet

    def result():
        return torch.scalar_tensor(scalar.item(), dtype=scalar.dtype)

    return {
        BARE: lambda: (meet(bytes(28), 60.0, lambda packets: packets[0]), result()),
        "our barrier": lambda: (dist_collectives.barrier(group=group), result()),
        "dist.all_reduce": lambda: _raw_sum(scalar),
    }


def _bare_gather(host: Transport) -> type[torch.autograd.Function]:
    """Only the transfers of a gather and its backward, for equal parts on the CPU."""

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            whole = x.new_empty(host.size * len(x), *x.shape[1:])
            host.gather(as_bytes(x), as_bytes(whole), [x.nbytes] * host.size, Completion(60))
            return whole

        @staticmethod
        def backward(ctx, grad):
            part = grad.new_empty(grad.numel() // host.size)
            host.reduce_scatter(grad.view(-1), part, [len(part)] * host.size, "sum", Completion(60))
            return part.view(-1, *grad.shape[1:])

    return Gather


def floors() -> dict[str, Samples]:
    """Our calls beside parts of them, which no faster handling of arguments could beat."""
    warnings.simplefilter("ignore")
    scalar, work = torch.rand(()), {}
    for name, group in _our_groups().items():
        route = name.removeprefix("ours, ")
        work[f"sum of one scalar tensor, {route}"] = {
            "ours": functools.partial(dist_collectives.all_reduce, scalar, group=group),
            **_scalar_floors(scalar, group),
        }
        bare = {BARE: _bare_gather(state_for(group).routes.host).apply}
        work[f"gather and backward, 256x512, {route}"] = _with_backward(
            256, {"ours": group}, **bare
        )
    return {row: race(contenders, 31) for row, contenders in work.items()}


def scaling() -> dict[str, dict[str, tuple[list[float], float]]]:
    """Samples and extra megabytes as the bytes or the leaves grow, by row and contender."""
    groups = _our_groups()

    def row(function, raw, x, leaves):
        contenders = {name: functools.partial(function, x, group=g) for name, g in groups.items()}
        contenders["torch.distributed"] = lambda: [raw(leaf) for leaf in leaves]
        samples = race(contenders, rounds=5)
        return {name: (samples[name], extra_megabytes(call)) for name, call in contenders.items()}

    results = {}
    for name, raw in [("all_reduce", _raw_sum), ("all_gather", _raw_gather_of_parts)]:
        function = getattr(dist_collectives, name)
        for nbytes in (8, 2_560, 25_600, 256_000, 2_560_000, 25_600_000, 256_000_000):
            x = torch.rand(nbytes // 4)
            results[f"{name}, {nbytes:,} bytes"] = row(function, raw, x, [x])
        for count in (10, 100, 1000):
            leaves = [torch.rand(64) for _ in range(count)]
            results[f"{name}, {count:,} leaves of 256 bytes"] = row(function, raw, leaves, leaves)
    gradients = [torch.rand(64_000) for _ in range(1000)]
    label = "all_reduce_, 1,000 leaves of 256,000 bytes"
    results[label] = row(dist_collectives.all_reduce_, dist.all_reduce, gradients, gradients)
    return results


def across_hosts(ranks_per_host: int, rounds: int) -> dict[str, Samples]:
    warnings.simplefilter("ignore")
    _pretend_hosts(ranks_per_host)
    torch.manual_seed(dist.get_rank())
    scalar, metrics = torch.rand(()), {f"metric {i}": torch.rand(()) for i in range(50)}

    work = {
        "sum of one scalar tensor": {
            "ours": lambda: dist_collectives.all_reduce(scalar),
            "dist.all_reduce": lambda: _raw_sum(scalar),
        },
        "mean of a dict of 50 scalar tensors": {
            "ours": lambda: dist_collectives.all_reduce(metrics, "mean"),
            "mmengine": lambda: _mmengine_mean(metrics),
        },
        "gather and backward, 32x512": _with_backward(32, {"ours": dist.group.WORLD}),
    }
    rows = _compare(dict(list(work.items())[: 1 if ranks_per_host == 1 else None]), rounds, 0.3)
    return rows | {"floors": race(_scalar_floors(scalar, dist.group.WORLD), rounds, 0.3)}


def overlap() -> dict[str, Samples]:
    """A transfer on Gloo and a wait as long as it, such as one for a GPU or a disk."""
    group, x = _our_groups()[GLOO], torch.rand(12_800_000)
    rows = {}
    for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        value = x.tensor_split(dist.get_world_size()) if name == "all_to_all" else x
        call = functools.partial(getattr(dist_collectives, name), value, group=group)
        pause = functools.partial(time.sleep, statistics.median(seconds(call, 5)))

        def overlapped(call=call, pause=pause):
            pending = call(async_op=True)
            pause()
            pending.wait()

        def in_turn(call=call, pause=pause):
            call()
            pause()

        rows[name] = race({"async_op=True": overlapped, "blocking": in_turn})
    return rows


def one_process() -> dict[str, Samples]:
    """What a call costs when there is nobody to talk to."""
    scalar, rows = torch.rand(()), torch.rand(256, 512)
    contenders = {
        "all_reduce of a scalar": lambda: dist_collectives.all_reduce(scalar),
        "all_gather of 256x512": lambda: dist_collectives.all_gather(rows),
        "clone of 256x512": rows.clone,
    }
    with dist_world.standalone():
        return {"one process": race(contenders)}


def meter() -> dict[str, Samples]:
    from torchmetrics import MeanMetric

    torch.manual_seed(dist.get_rank())
    values = {f"metric {i}": torch.rand(()) for i in range(50)}
    ours = {name: (dist_collectives.Meter(), group) for name, group in _our_groups().items()}
    theirs = {key: MeanMetric(compute_with_cache=False) for key in values}
    updates = {name: functools.partial(m.update, values, weight=3) for name, (m, _) in ours.items()}
    updates["torchmetrics"] = lambda: [theirs[key].update(x, 3) for key, x in values.items()]
    means = {name: functools.partial(m.compute, group=g) for name, (m, g) in ours.items()}
    means["torchmetrics"] = lambda: {key: each.compute().item() for key, each in theirs.items()}
    for update in updates.values():
        update()
    for name in ours:
        torch.testing.assert_close(means[name](), means["torchmetrics"](), rtol=1e-6, atol=0)
    return {"update of 50 metrics": race(updates), "compute of 50 metrics": race(means)}


def replicas() -> dict[str, Samples]:
    """The usual check sends every parameter, and the usual broadcast makes a call for each."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(500, 500) for _ in range(100)])

    def compare_with_rank_0():
        for parameter in model.parameters():
            first = parameter.detach().clone()
            dist.broadcast(first, 0)
            assert first.equal(parameter)

    groups, parameters = _our_groups(), [each.detach() for each in model.parameters()]
    checks, copies = (
        {name: functools.partial(function, model, group=group) for name, group in groups.items()}
        for function in (dist_collectives.assert_in_sync, dist_collectives.broadcast_)
    )
    checks["dist.broadcast, equal"] = compare_with_rank_0
    copies["dist.broadcast"] = lambda: [dist.broadcast(each, 0) for each in parameters]
    return {"assert_in_sync of 100 MB": race(checks, 7), "broadcast_ of 100 MB": race(copies, 7)}
