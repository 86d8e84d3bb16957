"""`lockstep(fill=)`, `in_turns`, and a `Meter` that resumes."""

import json
import math

import pytest
import torch

import dist_collectives as dc
import dist_world
from routes import on_ranks, place


@on_ranks(3, routes=["shm"])
def test_lockstep_fills_until_all_ranks_end():
    rank, _ = place()
    items = ["ab", "", "cde"][rank]
    assert list(dc.lockstep(items, fill=None)) == [*items, *[None] * (3 - len(items))]
    assert list(dc.lockstep([], fill=0)) == []


@on_ranks(5, routes=["shm"])
def test_in_turns(tmp_path):
    rank, _ = place()
    with dc.in_turns(2), open(tmp_path / "log", "a") as log:
        log.write(f"{rank // 2}")
        with pytest.raises(dc.GroupError, match="would wait for ever"):
            dc.barrier()
    assert (tmp_path / "log").read_text() == "00112"

    ran = []

    def fail_on_rank_two():
        with dc.in_turns(2):
            ran.append(rank)
            if rank == 2:
                raise OSError("no such shard")

    with pytest.raises(OSError if rank == 2 else dc.MismatchError, match="no such shard"):
        fail_on_rank_two()
    assert dc.all_gather(len(ran)) == [1, 1, 1, 1, 0]


@on_ranks(3)
def test_a_meter_resumes_on_any_number_of_ranks():
    rank, _ = place()
    for window in (None, 3):
        unbroken, resumed, alone = (dc.Meter(window) for _ in range(3))
        for step in range(4):
            unbroken.update({"a b": torch.tensor(1.0 + step + rank)}, weight=1 + rank)
        unbroken.update({"rare": 1e200, "nan": math.nan} if rank == 1 else {}, weight=1e200)
        state = json.loads(json.dumps(unbroken.state_dict()))
        dc.assert_in_sync(state)
        assert state.keys() == dc.Meter().state_dict().keys()
        resumed.load_state_dict(state)
        alone.load_state_dict(state)
        expected = pytest.approx(unbroken.compute(), nan_ok=True)
        with dist_world.standalone():
            assert alone.compute() == expected
        for step in range(4):
            assert resumed.compute() == pytest.approx(unbroken.compute(), nan_ok=True)
            if step == 1:
                resumed.load_state_dict(resumed.state_dict())
            for meter in (unbroken, resumed):
                meter.update({"a b": 10.0 * rank - step})
    if rank == 1:
        resumed.reset()
    with pytest.raises(dc.MismatchError, match="Load the same state on every rank"):
        resumed.compute()
    for wrong, fix in (state, "window=3"), (state | {"version": 2}, "Upgrade"), ({}, "Meter's"):
        with pytest.raises(dc.ArgumentError, match=fix):
            dc.Meter().load_state_dict(wrong)
