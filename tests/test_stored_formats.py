"""The 0.2.0 packages wrote stored-format-1.pickle, with each object beside what it gave."""

import pickle
import subprocess
import sys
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


def test_every_public_function_and_class_is_where_its_pickle_looks():
    """In a new interpreter, where loading a pickle is what imports each package."""
    program = """
import pickle, sys

for module, *names in map(str.split, sys.stdin):
    for name in names:
        assert pickle.loads(f"c{module}\\n{name}\\n.".encode()).__name__ == name, (module, name)
"""
    names = Path(__file__).with_name("stored-format-1-names.txt").read_text()
    subprocess.run([sys.executable, "-c", program], input=names, text=True, check=True)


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
