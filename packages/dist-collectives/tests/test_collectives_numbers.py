"""Numbers of different kinds, ranks with nothing, and means at the ends of a dtype's range."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dist_collectives as dc
from in_memory import in_memory, traffic
from routes import on_ranks, place


@on_ranks(3)
def test_different_kinds_combine_in_the_wider_type():
    """Rank 2 passes None, so that each pair of kinds decides alone."""
    rank, _ = place()
    for pair, op, expected in [
        ((0, 2.5), "sum", 2.5),
        ((1.0, np.float64(3)), "mean", np.float64(2)),
        ((True, 2**64 - 1), "sum", 2**64),
        ((2**53 + 1, np.int8(1)), "sum", np.int64(2**53 + 2)),
        ((np.float16(1), np.float32(1e6)), "sum", np.float32(1e6 + 1)),
        ((1, 2j), "prod", 2j),
        ((torch.tensor(1), 0.5), "sum", torch.tensor(1.5, dtype=torch.float64)),
        ((torch.tensor(1.0).half(), 100_000), "max", torch.tensor(1e5, dtype=torch.float64)),
        ((np.float32(1), torch.tensor(2.0).bfloat16()), "sum", torch.tensor(3.0)),
    ]:
        mine = [*pair, None][rank]
        nested = None if rank == 2 else {"n": mine}
        for got in (dc.all_reduce(mine, op), dc.all_reduce(nested, op)["n"]):
            assert (got, type(got)) == (expected, type(expected))
            for fact in ("dtype", "device"):
                assert getattr(got, fact, None) == getattr(expected, fact, None)
    for nothing in (0.0, None):
        mine, weight = [(torch.tensor(3.0), 2), (nothing, 0), (nothing, 0)][rank]
        assert dc.all_reduce(mine, "mean", weight=weight).item() == 3
        assert dc.all_reduce(mine, "mean", weight=weight, async_op=True).wait().item() == 3
    assert dc.all_gather([0, 2.5, True][rank]) == [0.0, 2.5, 1.0]
    assert dc.reduce([0, 2.5, 1][rank], dst=1) == [None, 3.5, None][rank]
    with pytest.raises(dc.MismatchError, match="too large for the ranks' common int64"):
        dc.all_reduce([2**63, np.int64(1), 0][rank])
    assert dc.all_reduce(None) is None


@on_ranks(3)
def test_a_rank_that_passes_none_does_not_count():
    rank, _ = place()
    rows = torch.tensor([[1.0, -math.inf, math.inf], [3, -math.inf, math.inf]]).repeat(1, 20_000)
    x = None if rank == 1 else {"rows": rows[rank // 2], "n": -1 - rank, "loss": 1.0 + rank}
    for op, n, loss in [("sum", -4, 4), ("mean", -2, 2), ("max", -1, 3), ("min", -3, 1)]:
        expected = getattr(rows, {"max": "amax", "min": "amin"}.get(op, op))(0)
        assert_close(
            dc.all_reduce(x, op), {"rows": expected, "n": n, "loss": loss}, check_dtype=False
        )
    for _ in range(2):  # the second has a plan
        assert dc.all_reduce(None if rank == 1 else 1.0 + rank, "mean") == 2
        assert dc.all_reduce(1.0 + rank**2 * 3, "mean") == 6
    with pytest.raises(dc.MismatchError, match=r"(?s)(?=.*x: None)(?=.*float32\[3\])"):
        dc.all_reduce(None if rank == 1 else torch.ones(1 + rank))


def test_ranks_that_agree_meet_once():
    def body(group):
        hops = []
        for x in (1.0, [1, 1.0][group.rank()]):
            before = traffic(group).hops
            dc.all_reduce(x, group=group)
            hops.append(traffic(group).hops - before)
        return hops

    assert in_memory(2, body, hosts=[[0], [1]]) == [[1, 3]] * 2


@pytest.mark.parametrize("length", [(), (3,), (50_000,)])
@on_ranks(2, 3)
def test_a_mean_does_not_overflow_before_its_result_does(length):
    rank, size = place()
    for dtype, large in [(torch.float32, 3e38), (torch.float64, 1.7e308), (torch.complex64, 3e38j)]:
        for number in (large, torch.finfo(dtype).tiny):
            x = torch.full(length, number, dtype=dtype)
            results = [dc.all_reduce(x, "mean"), dc.all_reduce_(x.clone(), "mean")]
            results += [dc.all_reduce(x, "mean", weight=2 + rank, check=c) for c in (True, False)]
            results.append(dc.reduce_scatter(x.expand(size, *length), "mean")[0])
            assert_close(results, [x] * 5, rtol=1e-6, atol=0)
    assert dc.all_reduce(1.7e308, "mean") == pytest.approx(1.7e308)
    x = torch.full(length, 1.0 + rank)
    expected = torch.full(length, (2 * size + 1) / 3)
    for unit in (1e39, 5e307, 1e-50, 1e-300):
        assert_close(dc.all_reduce(x, "mean", weight=unit * (1 + rank)), expected)
    assert_close(dc.all_reduce(x, "mean", weight=1e300 if rank == 1 else 1e-300), x * 0 + 2)
    assert dc.all_reduce(x, "mean", weight=0).isnan().all()
