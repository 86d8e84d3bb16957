"""The names of Lightning and TorchOpt. Their messages are tested beside the modern ones."""

import logging
from unittest import mock

import pytest

import dist_rankzero
from dist_rankzero import compat
from dist_world import active_ranks, standalone


def who_runs():
    decorators = {
        "zero": compat.rank_zero_only,
        "non-zero": compat.rank_non_zero_only,
        "on 1": compat.on_rank(1),
        "not on 1": compat.not_on_rank(1),
    }
    return {name for name, decorator in decorators.items() if decorator(lambda: True)()}


def test_the_decorators_follow_the_launcher(launched):
    assert (compat.rank_zero_only.rank, who_runs()) == (0, {"zero", "not on 1"})
    assert compat.rank_zero_only(active_ranks)() == {0}
    launched(RANK=1, WORLD_SIZE=2, LOCAL_RANK=0)
    assert (compat.rank_zero_only.rank, who_runs()) == (1, {"non-zero", "on 1"})
    assert compat.rank_zero_only(pytest.fail, 7)() == 7
    assert compat.rank_all(print) is print


def test_assigning_the_rank_overrides_it_for_this_module(caplog):
    caplog.set_level(logging.INFO)
    with mock.patch.object(compat.rank_zero_only, "rank", 1):
        assert (compat.rank_zero_only.rank, who_runs()) == (1, {"non-zero", "on 1"})
        compat.rank_zero_info("hidden")
        assert dist_rankzero.rank_zero_only(int)("3") == 3
        with standalone():
            assert who_runs() == {"zero", "not on 1"}
    assert (compat.rank_zero_only.rank, caplog.records) == (0, [])


def test_the_deprecation_category_can_be_replaced(monkeypatch):
    monkeypatch.setattr(compat.rank_zero_deprecation, "category", FutureWarning)
    with pytest.warns(FutureWarning, match="old"):
        compat.rank_zero_deprecation("old")
