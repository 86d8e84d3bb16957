"""Two questions about each argument of each public function, so that a new one cannot be forgotten.

Must the ranks agree on it, and is that checked? Is a plausible wrong object refused?

The `compat` modules take what their originals take. `lowlevel` and `operations` are what these
functions are made of.
"""

import enum
import inspect
import logging
import os

import pytest
import torch
import torch.distributed as dist
from test_contract import NEEDS, public_members
from torch import nn

import dist_autograd as da
import dist_collectives as dc
import dist_compare
import dist_launch
import dist_rankzero as rz
import dist_world
from dist_autograd import losses, model_parallel
from dist_launch import rpc
from dist_launch.testing import rank_fixture
from routes import on_ranks, place


class Ranks(enum.Enum):
    COMPARED = "must agree, and all raise if one passes the other value"
    FREE = "may differ"
    TRUSTED = "must agree, but nothing can compare them, as docs/limits.md says"


class Arg:
    """`other` is a second right value. `wrong` is refused; it is None if any object is right."""

    def __init__(self, right, other=None, ranks=Ranks.FREE, wrong=...):
        self.right, self.other, self.ranks, self.wrong = right, other, ranks, wrong


def same(right, other, **wrong):
    return Arg(right, other, Ranks.COMPARED, **wrong)


def trusted(right, **wrong):
    return Arg(right, right, Ranks.TRUSTED, **wrong)


def free(right, other=..., **wrong):
    return Arg(right, right if other is ... else other, **wrong)


def anything(right):
    return free(right, wrong=None)


X = torch.arange(9.0).view(3, 3).sin()
MODEL, ROWS = nn.Linear(3, 3), torch.ones(0, 3)
GENERATOR = (each for each in [X])
COMMON = {
    "group": trusted(None, wrong="world"),
    "timeout": free(None, 77, wrong="5"),
    "check": trusted(True, wrong="False"),
    "tag": same(None, "other", wrong=["a"]),
    "async_op": free(False, True, wrong="False"),
    "x": same(X, X.double(), wrong=GENERATOR),
    "chunks": same([X] * 3, [X.double()] * 3, wrong=X),
    "op": same("sum", "mean", wrong=torch.sum),
    "dim": same(0, 1, wrong=0.0),
    "stack": same(False, True, wrong="False"),
    "pad": same(None, 1, wrong="0"),
    "sizes": same(None, [0, 1, 2], wrong=3),
    "weight": same(None, 2, wrong=[1, 2]),
    "shift": same(1, 2, wrong=0.5),
    "grad": same("sum", "local", wrong=True),
    "obj": anything(1),
    "index": free([0, 1, 2], [2, 1, 0], wrong={0, 1, 2}),
    "total": same(None, 3, wrong=[0, 1, 2]),
    "normalize": same(True, False, wrong="False"),
    "dtype": same(None, torch.bfloat16, wrong="bfloat16"),
    "scale": same(2.0, 3.0, wrong="2"),
    **dict.fromkeys(["src", "dst", "group_src", "group_dst"], same(None, 1, wrong=True)),
    **dict.fromkeys(["a", "b", "queries", "positives"], free(X, X.cos(), wrong=X.numpy())),
}
GATHERED = {"sizes": same(None, [3, 3, 3], wrong=3)}
MEAN = {"op": same("mean", "sum", wrong=torch.mean)}


def layer(**arguments):
    da.nn.SyncBatchNorm(**arguments)(torch.ones(3, arguments["num_features"]))


def with_backward(function):
    """Their forward does not communicate."""

    def call(x, **arguments):
        x = x.clone().requires_grad_() if isinstance(x, torch.Tensor) else x
        function(x, **arguments).sum().backward()

    return call


def checked_loss(model, batch):
    return da.all_gather(model(batch)).var()


def checker(batch, **arguments):
    rows = batch + dist_world.get_rank() if isinstance(batch, torch.Tensor) else batch
    da.testing.assert_same_as_one_process(batch=rows, **arguments)


def stop(signals, **arguments):
    with dist_launch.stop_on_signal(*signals, **arguments):
        pass


def in_turns(**arguments):
    with dc.in_turns(**arguments):
        pass


def first(**arguments):
    with rz.rank_zero_first(**arguments):
        pass


# For each function that meets other ranks: its arguments that are not COMMON, and how to call it.
MEETING = {
    dc.all_gather: GATHERED,
    dc.all_gather_list: {},
    dc.all_gather_object: {},
    dc.all_gather_samples: {},
    dc.all_gather_samples_object: {"items": free([1, 2, 3], wrong={"a": 1, "b": 2, "c": 3})},
    dc.all_reduce: MEAN,
    dc.all_reduce_: {"x": same(X.clone(), X.double(), wrong=1.0)},
    dc.all_to_all: {},
    dc.assert_in_sync: {},
    dc.barrier: {},
    dc.batch_span: {"n": free(1, 2, wrong=X)},
    dc.broadcast: {},
    dc.broadcast_: {"x": same(X.clone(), X.double(), wrong=GENERATOR)},
    dc.broadcast_object: {},
    dc.gather: {},
    dc.gather_object: {},
    dc.in_turns: {...: in_turns, "n": same(1, 2, wrong=0)},
    dc.lockstep: {
        ...: lambda **a: list(dc.lockstep(**a)),
        "iterable": free([1], [1, 2], wrong=3),
        "fill": same(..., None, wrong=None),
    },
    dc.node_group: {},
    dc.reduce: {},
    dc.reduce_scatter: {},
    dc.ring_shift: {},
    dc.scatter: {},
    dc.split_group: {"color": free(0, 1, wrong=0.5)},
    dc.Meter.compute: {...: dc.Meter().compute},
    dc.Meter.state_dict: {...: dc.Meter().state_dict},
    da.clip_grad_norm_: {
        "parameters": free([MODEL.weight], [], wrong=MODEL),
        "max_norm": same(1e9, 2e9, wrong=-1),
        "norm_type": same(2, 1, wrong=0),
        "split": trusted(None, wrong=[MODEL.weight]),
    },
    da.all_gather: GATHERED,
    da.all_reduce: MEAN,
    da.all_to_all: {},
    da.broadcast: {},
    da.gather: {},
    da.reduce: {},
    da.reduce_scatter: {},
    da.ring_shift: {},
    da.scatter: {},
    da.global_mean: {
        "total": same(X.sum(), X[0], wrong=[1.0]),
        "count": free(1, 0, wrong=torch.ones(3, 3).bool()),
    },
    da.cached_backward: {
        "encoder": free(MODEL, MODEL.forward, wrong=MODEL.state_dict()),
        "inputs": free(X, ROWS, wrong=GENERATOR),
        "loss_fn": free(torch.sum, wrong=X.sum()),
        "chunk_size": free(1, 2, wrong=0.5),
        "modules": free(None, [MODEL], wrong=[MODEL.weight]),
    },
    losses.clip_loss: {},
    losses.siglip_loss: {"bias": same(0.0, 1.0, wrong="0")},
    losses.nt_xent_loss: {"temperature": same(0.5, 0.1, wrong=-1)},
    losses.info_nce_loss: {
        "negatives": free(X, X.cos(), wrong=[X]),
        "ids": same(torch.arange(3), None, wrong=["a", "b", "c"]),
        "negative_ids": free(None, torch.arange(3), wrong=torch.ones(3)),
    },
    model_parallel.all_gather: GATHERED,
    model_parallel.all_reduce: {},
    model_parallel.replicate: {...: with_backward(model_parallel.replicate)},
    model_parallel.split: {...: with_backward(model_parallel.split)},
    model_parallel.reshard: {
        "x": same(X[:, :, None].repeat(1, 1, 3), X[:, :, None].repeat(1, 1, 6), wrong=GENERATOR),
        "split_dim": same(0, 2, wrong=0.0),
        "gather_dim": same(1, 2, wrong=1.0),
    },
    da.nn.SyncBatchNorm.__init__: {
        ...: layer,
        "num_features": same(3, 4, wrong=3.0),
        "eps": same(1e-5, 1e-3, wrong="1e-5"),
        "momentum": same(0.1, None, wrong="0.1"),
        **dict.fromkeys(["affine", "track_running_stats", "bias"], trusted(True, wrong="False")),
        "device": free(None, "cpu", wrong=torch.float32),
        "dtype": trusted(None, wrong="float32"),
    },
    da.nn.SyncBatchNorm.forward: {
        ...: lambda input: da.nn.SyncBatchNorm(3)(input),
        "input": free(X, ROWS, wrong=X.long()),
    },
    da.testing.assert_same_as_one_process: {
        ...: checker,
        "model": trusted(MODEL, wrong=MODEL.forward),
        "loss_fn": trusted(checked_loss, wrong=X.sum()),
        "batch": same(X, X.double(), wrong=GENERATOR),
        "reference": same(None, checked_loss, wrong=MODEL.state_dict()),
        "rtol": same(None, 1e-2, wrong="1e-3"),
        "pad": same(None, 1, wrong="0"),
    },
    dist_launch.stop_on_signal: {...: stop, "signals": free([15], [10], wrong=["SIGTERM"])},
    rz.rank_zero_first: {...: first, "local": trusted(False, wrong=30)},
}

SAMPLER = {
    "data": trusted(9, wrong=torch.utils.data.DataLoader(range(9))),
    "shuffle": trusted(False, wrong="False"),
    "seed": trusted(0, wrong="0"),
    "drop_last": trusted(False, wrong="False"),
    "world": free(None, wrong=2),
}
EPOCH = {"epoch": trusted(0, wrong=0.5), "skip": trusted(0, wrong=-1)}
STATE = {"state": trusted(dist_world.Sampler(9).state_dict(), wrong=dist_world.Sampler(9))}
DECORATOR = {"fn": free(print, wrong=0), "default": anything(None)}
BY_RANK = {"ranks": free([0], wrong=["0"]), "default": anything(None)}
LOG = {"msg": anything(""), "args": anything(()), "stacklevel": free(1, wrong="1")}
LOG |= {"kwargs": free({}, wrong={"end": ""})}
WARN = {"message": anything(""), "category": free(ImportWarning, wrong="UserWarning")}
WARN |= {"stacklevel": free(1, wrong="1")}

# The same for those that never do, or only in a launch of their own.
ALONE = {
    dc.Meter.__init__: {...: dc.Meter, "window": free(None, wrong=0.5)},
    dc.Meter.update: {
        ...: dc.Meter().update,
        "values": free({"a": 1}, wrong=X.sum()),
        "weight": free(1, wrong=X),
    },
    da.attach: {"loss": free(X.sum(), wrong=0.0), "tensors": free([X], wrong=[GENERATOR])},
    da.nn.convert_sync_batchnorm: {
        ...: lambda **a: da.nn.convert_sync_batchnorm(**a)(X),
        "module": trusted(nn.BatchNorm1d(3), wrong=[MODEL]),
    },
    da.nn.revert_sync_batchnorm: {"module": free(MODEL, wrong=[MODEL])},
    dc.Meter.load_state_dict: {
        ...: dc.Meter().load_state_dict,
        "state": trusted({"version": 1, "window": 0, "totals": "[]"}, wrong=dc.Meter()),
    },
    dist_world.Sampler.load_state_dict: {...: dist_world.Sampler(9).load_state_dict, **STATE},
    dist_world.BatchSampler.load_state_dict: {
        ...: dist_world.BatchSampler(9, 3).load_state_dict,
        **STATE,
    },
    dist_world.BatchSampler.state_dict: {
        ...: dist_world.BatchSampler(9, 3).state_dict,
        "steps": trusted(1, wrong=4),
    },
    da.nn.unwrap: {"module": free(MODEL, wrong=MODEL.state_dict())},
    dist_world.Sampler.__init__: {...: dist_world.Sampler, **SAMPLER},
    dist_world.Sampler.set_epoch: {...: dist_world.Sampler(9).set_epoch, **EPOCH},
    dist_world.BatchSampler.__init__: {
        ...: dist_world.BatchSampler,
        "global_batch_size": trusted(3, wrong=1.5),
        **SAMPLER,
    },
    dist_world.BatchSampler.set_epoch: {...: dist_world.BatchSampler(9, 3).set_epoch, **EPOCH},
    dist_world.shard: {**SAMPLER, "items": trusted([1], wrong={1})},
    dist_world.get_shard: SAMPLER,
    dist_world.detect: {"env": free({}, wrong=["RANK=0"])},
    dist_world.get_rank: {},
    dist_world.get_world_size: {},
    dist_world.get_world_info: {},
    dist_world.only_ranks: {"ranks": trusted([0], wrong=0)},
    dist_world.standalone: {"enabled": free(True, wrong=print)},
    dist_world.seed_everything: {**SAMPLER, "per_rank": trusted(False, wrong="False")},
    dist_world.timeout_seconds: {},
    rz.RankFilter.__init__: {
        ...: rz.RankFilter,
        "ranks": free([0], wrong="0"),
        "all_ranks_level": free("warning", wrong="loud"),
    },
    rz.RankFilter.filter: {
        ...: rz.RankFilter().filter,
        "record": anything(logging.makeLogRecord({"levelno": 0})),
    },
    rz.get_logger: {"name": free("test_arguments", wrong=logging.getLogger())},
    rz.mute_other_ranks: {
        ...: lambda keep: rz.mute_other_ranks(keep).close(),
        "keep": free([0], wrong="0"),
    },
    rz.rank_zero_only: DECORATOR,
    rz.local_rank_zero_only: DECORATOR,
    rz.rank_non_zero_only: DECORATOR,
    rz.rank_zero_broadcast: DECORATOR,
    rz.on_rank: BY_RANK,
    rz.not_on_rank: BY_RANK,
    rz.rank_zero_debug: LOG,
    rz.rank_zero_info: LOG,
    rz.rank_zero_warn: WARN,
    rz.rank_zero_deprecation: WARN,
    rz.rank_zero_print: {"values": anything(()), "kwargs": free({}, wrong={"level": 0})},
    dist_launch.watch: {
        ...: lambda seconds: dist_launch.watch(seconds).close(),
        "seconds": free(0, wrong="60"),
    },
    dist_launch.init: {
        ...: lambda **a: dist_launch.init(**a).__exit__(None, None, None),
        "backend": trusted("gloo", wrong=torch.device("cpu")),
        "device": free(None, wrong="gloo"),
        "init_method": trusted("env://", wrong="127.0.0.1:29500"),
    },
    dist_launch.spawn: {
        "fn": free(os.getpid, wrong=0),
        "args": free((), wrong="text"),
        "kwargs": free(None, wrong=[1]),
        "nprocs": free(1, wrong="2"),
        "backend": trusted("gloo", wrong=torch.device("cpu")),
        "env": free(None, wrong={"SEED": 1}),
        "nnodes": trusted(1, wrong="1"),
        "node_rank": free(0, wrong=1),
        "master_addr": trusted(None, wrong=("127.0.0.1", 29500)),
        "master_port": trusted(None, wrong="29500"),
        "start_method": free(None, wrong="fork"),
        "shutdown_timeout": free(30, wrong="30"),
    },
    dist_compare.compare: {
        ...: None,
        "argv": free([__file__], wrong=__file__),
        "nprocs": free(2, wrong="2"),
        "steps": free(1, wrong=0.5),
        "allow": free((), wrong=[1]),
        "one_process_args": free(None, wrong={"size": 1}),
        "timeout": free(5, wrong="5"),
    },
    rpc.auto_init_rpc: {
        "worker_init_fn": trusted(None, wrong="prepare"),
        "worker_name_format": trusted("w{world_rank}".format, wrong="w{world_rank}"),
        "backend": anything(None),  # torch checks these two
        "rpc_backend_options": anything(None),
    },
    rpc.get_worker_id: {"id": free(0, wrong=0.5)},
    rpc.barrier: {...: None, "worker_names": trusted(None, wrong="worker0")},
    rank_fixture: {
        ...: lambda function, **a: rank_fixture(function, **a),
        "function": free(lambda: 0, wrong="module"),
        **dict.fromkeys(["params", "ids", "name"], anything(None)),  # pytest checks these
        "scope": free("function", wrong="module"),
        "autouse": anything(False),
    },
}
TABLE = MEETING | ALONE
RECORDS = dist_world.WorldInfo, dist_launch.Job, dist_launch.Stop, dist_compare.Report


def public_functions():
    for package in NEEDS:
        for name, member in public_members(package):
            if {"compat", "lowlevel", "operations"} & {*name.split(".")}:
                continue
            if inspect.isfunction(member):
                yield member
            elif inspect.isclass(member) and not issubclass(member, (BaseException, tuple)):
                methods = {k: v for k, v in vars(member).items() if k[0] != "_" or k == "__init__"}
                if member not in RECORDS:
                    yield from filter(inspect.isfunction, methods.values())


def names_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def arguments_of(function):
    known = COMMON | TABLE[function]
    return {name: known[name] for name in names_of(function)}


def call(function, **changes):
    values = {name: arg.right for name, arg in arguments_of(function).items()} | changes
    if ... in TABLE[function] and TABLE[function][...]:
        return TABLE[function][...](**values)
    bound = inspect.signature(function).bind_partial()
    bound.arguments.update(values)
    result = function(*bound.args, **bound.kwargs)
    return result.wait() if isinstance(result, dc.Pending) else result


def title(function):
    return f"{function.__module__}.{function.__qualname__}"


def test_every_argument_is_in_the_table():
    missing = [
        f"{title(function)}: {name}"
        for function in public_functions()
        for name in names_of(function)
        if function not in TABLE or name not in COMMON | TABLE[function]
    ]
    assert not missing


@on_ranks(3, routes=["shm"])
def test_ranks_that_must_agree_are_compared_and_the_others_may_differ():
    wrong = []
    for function in MEETING:
        call(function)
        for name, arg in arguments_of(function).items():
            try:
                call(function, **{name: arg.other if place()[0] == 1 else arg.right})
                raised = False
            except dc.MismatchError:
                raised = True
            if raised != (arg.ranks is Ranks.COMPARED):
                wrong.append(f"{title(function)}: {name} {arg.ranks.value}")
            dist.barrier()
    assert not wrong, "\n".join(wrong)


def as_for_one_rank(function):
    """The table's lists have an entry for each of three ranks."""
    return {"chunks": [X]} if "chunks" in names_of(function) else {}


@pytest.mark.filterwarnings("ignore::ImportWarning")
@pytest.mark.parametrize("function", TABLE, ids=title)
def test_a_plausible_wrong_object_is_refused(function, caplog):
    caplog.set_level(logging.DEBUG)
    accepted, right = [], as_for_one_rank(function)
    if TABLE[function].get(..., True):  # unless it needs a job
        call(function, **right)
    for name, arg in arguments_of(function).items():
        assert arg.wrong is not ..., name
        try:
            if arg.wrong is not None:
                call(function, **right | {name: arg.wrong})
                accepted.append(name)
        except (TypeError, ValueError, dist_world.WorldError):
            pass
    assert not accepted
