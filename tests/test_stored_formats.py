"""The 0.2.0 packages wrote stored-format-1.pickle, with each object beside what it gave."""

import pickle
from pathlib import Path

import pytest
from torch.testing import assert_close

import dist_autograd
import dist_world


@pytest.fixture
def stored():
    return pickle.loads(Path(__file__).with_name("stored-format-1.pickle").read_bytes())


def test_samplers_and_the_world(stored):
    for sampler, order in stored["samplers"]:
        assert list(sampler) == order
    assert stored["world"] == dist_world.WorldInfo(1, 3)


@pytest.mark.parametrize(
    "path",
    [
        "dist_world._errors.DistributedError",
        "dist_world._errors.WorldError",
        "dist_world._sharding.Shard",
        "dist_world._sharding.WorkerInfo",
        "dist_rankzero._messages.RankFilter",
        "dist_rankzero._waiting.WaitTimeout",
    ],
)
def test_other_classes_are_where_their_pickles_look(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_meters_go_on(stored):
    for (meter, means), later in zip(stored["meters"], [12 / 7, 10 / 4], strict=True):
        assert meter.compute() == pytest.approx(means)
        meter.update({"a": 4})
        assert meter.compute()["a"] == pytest.approx(later)


def test_a_batch_norm_and_its_state_dict(stored):
    layer, state, x, y = stored["layer"]
    fresh = dist_autograd.nn.SyncBatchNorm(2)
    fresh.load_state_dict(state)
    assert_close([layer(x), fresh.eval()(x)], [y, y])
    assert_close(layer.train()(x), fresh.train()(x))
