import pytest

from dist_launch import _clock


@pytest.fixture
def clock(clock, monkeypatch):
    """The supervisors and watchers of this test's launches go by it."""
    monkeypatch.setattr(_clock, "current", clock)
    return clock
