"""The names of Lightning and TorchOpt. Their messages are tested beside the modern ones."""

import logging
import warnings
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


@pytest.mark.parametrize("warn", [compat.rank_zero_warn, compat.rank_zero_deprecation])
def test_warnings_take_the_arguments_of_warnings_warn(warn, launched):
    source = object()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn("old", FutureWarning)
        warn("old", FutureWarning, stacklevel=3)
        warn("old", ResourceWarning, 3, source)
        warn("old", None)
        warn("old", 4, category=ImportWarning)
        launched(RANK=1, WORLD_SIZE=2)
        warn("hidden", FutureWarning)
    categories = [FutureWarning, FutureWarning, ResourceWarning, UserWarning, ImportWarning]
    assert [(each.category, each.filename) for each in caught] == [
        (category, __file__) for category in categories
    ]
    assert caught[2].source is source


def test_log_is_the_logger_of_the_messages(caplog):
    with caplog.at_level(logging.INFO, compat.log.name):
        compat.rank_zero_info("shown")
    assert caplog.record_tuples == [(compat.log.name, logging.INFO, "shown")]


def test_a_negative_rank_is_nobody():
    assert (compat.on_rank(-1)(int)(), compat.not_on_rank(-1)(int)()) == (None, 0)
    with mock.patch.object(compat.rank_zero_only, "rank", -1):
        assert (compat.rank_zero_only.rank, who_runs()) == (-1, {"non-zero", "not on 1"})


def test_rank_zero_is_one_per_job_and_not_one_per_node(launched):
    launched(RANK=2, WORLD_SIZE=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2)
    assert "zero" not in who_runs()
