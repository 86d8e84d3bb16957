"""A group keeps a plan for each request. No plan may change a result or hide a mismatch."""

import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import dist_collectives as dc
from dist_collectives._protocol import request
from dist_collectives._protocol.state import state_for
from in_memory import in_memory


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor


def batch(unit):
    result = Batch(torch.ones(2))
    result.unit = unit
    return result


ONE = torch.ones(2)
# Calls whose arguments are all valid, and differ from the first of their row in one respect.
VARIANTS = {
    "all_reduce": [
        {"x": {"a": ONE, "b": 1.0}},
        {"x": {"a": ONE, "c": 1.0}},
        {"x": {"a": ONE.double(), "b": 1.0}},
        {"x": {"a": ONE[:1], "b": 1.0}},
        {"x": {"a": ONE, "b": 1.0}, "op": "mean"},
        {"x": {"a": ONE, "b": 1.0}, "op": "mean", "weight": 2},
        {"x": {"a": ONE, "b": 1.0}, "tag": "loss"},
        {"x": {"a": ONE, "b": 1.0}, "tag": "accuracy"},
    ],
    "all_gather": [
        {"x": torch.ones(2, 2)},
        {"x": torch.ones(2, 3)},
        {"x": torch.ones(2, 2), "dim": 1},
        {"x": torch.ones(2, 2), "stack": True},
        {"x": torch.ones(2, 2), "pad": 0},
        {"x": torch.ones(2, 2), "pad": 1},
        {"x": batch("metres")},
        {"x": batch("feet")},
    ],
    "reduce_scatter": [{"x": ONE}, {"x": ONE, "sizes": [0, 0, 2]}, {"x": ONE, "op": "max"}],
    "broadcast": [{"x": ONE}, {"x": ONE, "src": 1}, {"x": [ONE]}],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_any_two_warm_plans_still_mismatch(name):
    function, variants = getattr(dc, name), VARIANTS[name]

    def body(group):
        for variant in variants:
            function(**variant, group=group)
        for usual in variants:
            for odd in (each for each in variants if each is not usual):
                with pytest.raises(dc.MismatchError):
                    function(**(odd if group.rank() == 1 else usual), group=group)

    in_memory(3, body)


def test_an_argument_that_only_equals_a_planned_one_is_judged_anew():
    x = torch.ones(2, 2)
    dc.all_gather(x, dim=1)
    for dim in (True, 1.0):
        with pytest.raises(dc.ArgumentError, match="Pass an integer"):
            dc.all_gather(x, dim=dim)

    def body(group):
        rows = torch.ones(1, group.rank() + 1)
        return [dc.all_gather(rows, pad=pad, group=group)[0, 1].item() for pad in (0.0, -0.0)]

    assert [math.copysign(1, pad) for pad in in_memory(3, body)[0]] == [1, -1]


def test_a_tag_and_a_ragged_length_need_no_new_plan():
    def body(group):
        for step in range(5):
            rows = torch.ones(step * group.rank(), 2)
            assert len(dc.all_gather(rows, tag=step, group=group)) == 3 * step
        return len(state_for(group).plans)

    assert in_memory(3, body) == [1] * 3


def test_plans_are_bounded_in_number_and_size():
    plans = state_for(None).plans
    for length in range(2 * request._MOST_PLANS):
        dc.all_reduce(torch.ones(length))
        assert len(plans) <= request._MOST_PLANS
    for step in range(30):
        dc.all_reduce({f"{step}" * 100_000: 1})
    assert len(repr(list(plans))) < 2 * request._MOST_CHARACTERS


@pytest.mark.parametrize("hosts", [None, [[0, 2], [1]]])
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_python_and_torch_give_the_same_bits(dtype, weighted, check, hosts):
    """Python adds scalars and short vectors, and torch adds a matrix of the same numbers."""
    generator = torch.Generator().manual_seed(0)
    rows = (100 * torch.randn(3, 12, generator=generator).pow(3)).to(dtype)
    weights = [0.3, 7, 1e-3]

    def body(group):
        row, weight = rows[group.rank()], weights[group.rank()] if weighted else None
        options = {"op": "mean", "weight": weight, "check": check, "group": group}
        by_torch = dc.all_reduce(row.view(3, 4), **options).view(-1)
        assert torch.equal(dc.all_reduce(row, **options), by_torch)
        assert torch.equal(torch.stack(dc.all_reduce(list(row), **options)), by_torch)
        return by_torch

    shares = torch.tensor(weights if weighted else [1, 1, 1], dtype=torch.float64)
    expected = shares @ rows.double() / shares.sum()
    for got in in_memory(3, body, hosts=hosts):
        assert_close(
            got, expected.to(got.dtype), rtol=max(torch.finfo(got.dtype).eps, 1e-5), atol=0
        )


@pytest.mark.parametrize("size", [3, 9])
def test_an_unchecked_call_pairs_with_an_async_one(size):
    """Up to eight ranks, its few numbers travel as they would in a handshake."""

    def body(group):
        rank, x = group.rank(), {"loss": torch.tensor(1.0 + group.rank()), "n": 2**62}
        results = []
        for options in ({}, {"op": "mean", "weight": rank}):
            got = dc.all_reduce(x, **options, check=False, async_op=rank == 1, group=group)
            results.append(got.wait() if rank == 1 else got)
        return results

    for total, mean in in_memory(size, body):
        assert total == {"loss": size * (size + 1) / 2, "n": size * 2**62}
        assert mean == {"loss": pytest.approx((2 * size + 2) / 3), "n": 2.0**62}
