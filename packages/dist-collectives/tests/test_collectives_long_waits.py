"""What a rank does while it waits long, by a set clock. Transports call `on_slow` meanwhile."""

import re

import pytest

import dist_launch
from dist_collectives._protocol.failures import CauseFinder
from in_memory import CountingStore
from lateness import going_by


@pytest.fixture
def store():
    return CountingStore()


@pytest.fixture
def wait(clock, store):
    """Lets ranks 0 and 2 of three wait in their next call, for so many seconds."""
    ranks = [CauseFinder(lambda: store, rank, [10, 11, 12]) for rank in (0, 2)]

    def wait(seconds):
        for causes in ranks:
            causes.calls += 1
        for _ in range(seconds + 1):
            for causes in ranks:
                causes.on_slow()
            clock.advance(1)

    with going_by(clock):
        yield wait


def test_one_rank_names_the_absent_once_per_line(wait, caplog):
    wait(59)
    assert not caplog.records
    for _ in range(2):
        wait(70)
    (line,) = caplog.messages
    assert re.match(r"Rank 10 has waited 60 s for rank 11 at test_collectives_long_waits.py", line)


@pytest.mark.parametrize(("setting", "lines"), [("5", 1), ("0", 0)])
def test_the_setting_of_the_hang_report_applies(setting, lines, wait, caplog, monkeypatch):
    monkeypatch.setenv("DIST_LAUNCH_WATCH", setting)
    wait(10 if lines else 100)
    assert len(caplog.records) == lines


def test_it_leaves_the_word_to_the_hang_report(wait, caplog):
    with dist_launch.watch():
        wait(70)
    assert not caplog.records


def test_a_waiting_rank_asks_the_store_ever_less_often(wait, store):
    wait(1800)
    assert 2 * 1800 / 30 < store.calls["check"] < 2 * 75
