"""Fixtures for every suite. They need only the standard library."""

import pytest

from clocks import SetClock


@pytest.fixture
def clock(tmp_path_factory):
    return SetClock(tmp_path_factory.mktemp("clock"))


@pytest.fixture
def four_simulated_gpus(monkeypatch):
    monkeypatch.setenv("SIMULATED_GPUS", "4")
