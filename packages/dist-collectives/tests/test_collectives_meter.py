"""`Meter`, against the exact means of all ranks' updates."""

import copy
import math
import random
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
import dist_world
from routes import needs_simulator, on_ranks, place
from simulated_gpus import capture, trace, without_float64

KINDS = [
    float,
    np.float32,
    lambda x: torch.tensor(x, dtype=torch.float64),
    lambda x: torch.tensor(x, dtype=torch.bfloat16),
    lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True) * 1,
    lambda x: torch.tensor(x, device="cpu"),
    int,
    torch.tensor,
]


def updates_of(rank):
    """Rank 1 has none. Every value is exact in each of KINDS."""
    draw = random.Random(rank)
    names = ["loss", "é", f"only on {rank}", *map(str, range(4))]
    return [
        ({name: draw.randrange(-99, 99) for name in draw.sample(names, 3)}, draw.randrange(4))
        for _ in range([23, 0, 40][rank])
    ]


def exact_means(updates):
    sums = {}
    for values, weight in updates:
        for name, value in values.items():
            total, count = sums.get(name, (0, 0))
            sums[name] = total + value * weight, count + weight
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


@on_ranks(1, 3)
def test_the_means_are_those_of_one_process():
    rank, size = place()
    draw = random.Random(rank)
    for window in (None, 1, 5):
        meter = dc.Meter(window)
        for values, weight in updates_of(rank):
            given = {name: draw.choice(KINDS)(value) for name, value in values.items()}
            meter.update(given, weight=draw.choice(KINDS)(weight))
        counted = [each for r in range(size) for each in updates_of(r)[-(window or 0) :]]
        for means in (meter.compute(), copy.deepcopy(meter).compute(), meter.compute()):
            assert means == pytest.approx(exact_means(counted), rel=1e-15, nan_ok=True)
            assert list(means) == sorted(means)
            assert set(map(type, means.values())) == {float}
        meter.reset()
        assert meter.compute() == {}


@on_ranks(3, routes=["shm", "cuda_nccl"])
def test_values_that_do_not_count_and_values_that_are_not_finite():
    rank, _ = place()
    meter = dc.Meter(window=3)
    meter.update({"gone": torch.tensor(math.nan), "loss": math.inf})
    for zero in (0, torch.tensor(0)):
        meter.update({"loss": torch.tensor(math.nan), "unweighed": math.inf}, weight=zero)
    loss = torch.tensor(1.0 + rank)
    meter.update({"loss": loss, "inf": torch.tensor([1, math.inf, 1][rank]), "yes": rank > 0})
    loss.zero_()
    expected = {"inf": math.inf, "loss": 2, "unweighed": math.nan, "yes": 2 / 3}
    assert meter.compute() == pytest.approx(expected, nan_ok=True)


@on_ranks(3, routes=["shm"])
def test_subgroups_standalone_and_another_call():
    rank, _ = place()
    meter, ends = dc.Meter(), dist.new_group([0, 2])
    meter.update({"x": rank**2})
    with dist_world.standalone():
        assert meter.compute() == {"x": rank**2}
    if rank != 1:
        assert meter.compute(group=ends) == {"x": 2}
    with pytest.raises(dc.MismatchError, match=r"Meter\.compute"):
        meter.compute() if rank else dc.barrier()
    assert meter.compute() == {"x": 5 / 3}


@on_ranks(1, routes=["shm", "cuda_nccl"])
def test_no_graph_is_kept():
    meter, x = dc.Meter(window=4), torch.ones(3, requires_grad=True)
    saved = weakref.ref(x)
    meter.update({"loss": x.square().sum()}, weight=x.sum())
    del x
    assert saved() is None
    assert meter.compute() == {"loss": 3}


@pytest.mark.slow
def test_a_million_updates_stay_accurate():
    meter = dc.Meter()
    for step in range(10**6):
        meter.update({"x": 0.1 if step else 1e12})
    exact = (Fraction(0.1) * (10**6 - 1) + 10**12) / 10**6
    assert meter.compute()["x"] == pytest.approx(float(exact), rel=1e-15)
    assert len(meter._sums) < 20


@needs_simulator
@on_ranks(3, routes=["cuda_mixed"])
def test_a_device_without_float64_stays_accurate():
    meter, tenth = dc.Meter(), torch.tensor(0.1)
    with without_float64():
        for step in range(3000):
            meter.update({"x": tenth if step else torch.tensor(1e7)})
        assert meter.compute()["x"] == pytest.approx((1e7 + 299.9) / 3000, rel=3e-7)


@needs_simulator
@on_ranks(3, routes=["cuda_mixed", "cuda_hosts"])
def test_an_update_never_waits_for_the_device():
    meter, weight = dc.Meter(), torch.tensor(2)
    values = {str(i): torch.tensor(float(i)) for i in range(50)}
    with trace() as seen:
        meter.update(values)
    assert (seen.syncs, seen.nccl) == ([], [])
    assert len(seen.kernels) < 20
    with trace() as seen:
        meter.update({"lr": 0.5, "1": torch.ones((), device="cpu"), "n": weight}, weight=weight)
    assert not seen.syncs
    with capture(), pytest.raises(dc.GroupError, match="replay"):
        meter.update(values)
    meter.update({"negative": 1.0}, weight=-weight)
    with trace() as seen:
        means = meter.compute()
    assert (len(seen.syncs), seen.nccl) == (1, [])
    assert math.isnan(means.pop("negative"))
    assert means == {**{str(i): i for i in range(50)}, "lr": 0.5, "n": 2}


@pytest.mark.parametrize(
    ("values", "weight", "message"),
    [
        (2.0, 1, "Pass a dict"),
        ({"a": 1, 3: 1}, 1, "strings as names"),
        ({"a": 1, "b": torch.ones(2)}, 1, r'values\["b"\] is a Tensor of shape \[2\]'),
        ({"a": 1, "b": "1"}, 1, "is a str"),
        ({"a": 1, "b": None}, 1, "is a NoneType"),
        ({"a": 1, "b": torch.tensor(1j)}, 1, "real number"),
        ({"a": 1, "b": torch.ones((), device="meta")}, 1, "meta device"),
        *[({"a": 1}, w, "cannot weigh") for w in (-1, math.nan, math.inf, "1", torch.ones(2))],
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(values, weight, message):
    meter = dc.Meter()
    meter.update({"a": 7})
    with pytest.raises(dc.ArgumentError, match=message):
        meter.update(values, weight=weight)
    assert meter.compute() == {"a": 7}


@pytest.mark.parametrize("window", [0, -1, 2.5, True, "3"])
def test_a_bad_window_is_refused(window):
    with pytest.raises(dc.ArgumentError, match="window="):
        dc.Meter(window)


@on_ranks(3)
def test_extreme_values_and_weights_do_as_in_all_reduce():
    rank, _ = place()
    for value, weight in [(1e300, 1e10), (3.0, 1e308), (1e-200, 1e-200), (1.7e308, 1), (2, 5e-324)]:
        for window in (None, 3):
            meter = dc.Meter(window)
            for _ in range(3):
                meter.update({"a": value / (1 + rank), "plain": rank}, weight=weight)
            expected = {"a": value / 18 * 11, "plain": 1}
            assert meter.compute() == pytest.approx(expected, rel=1e-12, abs=0)
    meter = dc.Meter()
    for _ in range(3):
        meter.update({"a": torch.tensor(1e300, dtype=torch.float64)}, weight=1e10 if rank else 1)
    assert meter.compute()["a"] == pytest.approx(1e300)
    meter.update({"a": math.inf} if rank == 1 else {})
    assert meter.compute()["a"] == math.inf


@on_ranks(3)
def test_a_pickle_of_the_first_stored_format_goes_on():
    from dist_collectives._api.meter import _Sums

    table = torch.tensor([[6.0, 0.0], [2.0, 0.0]], dtype=torch.float64)
    host = {"host": (3.0, 3.0), "device": (0.0, 0.0), "nothing": (0.0, 0.0)}
    old = dc.Meter()
    vars(old)["_sums"].append(_Sums(1, host, {table.device: table}))
    vars(old)["_columns"] = dict.fromkeys(["device", "nothing"])
    meter = copy.copy(old)  # as unpickling does, but simulated GPUs cannot be read
    meter.update({"host": 5, "device": torch.tensor(6.0)})
    means = meter.compute()
    assert math.isnan(means.pop("nothing"))
    assert means == pytest.approx({"host": 2, "device": 4})
