"""`rank_fixture`. How its failures are reported is in test_launch_plugin.py."""

import os
import threading

import pytest
import torch.distributed as dist
from launch_helpers import total

import dist_world
from dist_launch.testing import rank_fixture

EVENTS = []


@pytest.fixture
def log(tmp_path):
    """Checks, back in pytest's process, what each rank did."""
    yield tmp_path
    logs = [path.read_text().split() for path in tmp_path.iterdir()]
    assert logs == [["auto", "outer", "inner", "test", "/inner", "final", "/outer", "3"]] * 3


@rank_fixture(autouse=True)
def automatic():
    EVENTS[:] = ["auto"]


@rank_fixture
def outer(log):
    EVENTS.append("outer")
    yield threading.Lock()  # which cannot be pickled
    (log / str(dist.get_rank())).write_text(" ".join([*EVENTS, "/outer", str(total(1))]))


@rank_fixture(name="inner", params=[2, 5])
def make_inner(outer, request):
    EVENTS.append("inner")
    request.addfinalizer(lambda: EVENTS.append("final"))
    yield outer, total(request.param), request.param
    EVENTS.append("/inner")


@pytest.mark.ranks(3, backend="gloo")
def test_order_values_and_teardown(inner, outer):
    EVENTS.append("test")
    assert inner == (outer, 3 * inner[2], inner[2])


@rank_fixture
def place():
    return os.getpid(), dist_world.get_rank()


def test_without_the_marker_it_is_a_plain_fixture(place):
    assert place == (os.getpid(), 0)
    assert EVENTS == ["auto"]


@pytest.mark.ranks(2, backend="gloo")
class TestInAClass:
    @rank_fixture
    def place(self, place):
        self.overridden = place

    @pytest.mark.usefixtures("place")
    def test_a_method_overrides_and_shares_the_instance(self):
        assert self.overridden == (os.getpid(), dist.get_rank())


def test_misuse_is_refused():
    async def asynchronous():
        pass

    with pytest.raises(ValueError, match="Leave out the scope"):
        rank_fixture(scope="module")
    with pytest.raises(TypeError, match="keywords only"):
        rank_fixture("module")
    with pytest.raises(TypeError, match="is async"):
        rank_fixture(asynchronous)
