"""The docstrings' examples, on two real ranks."""

from types import SimpleNamespace

import pytest

import dist_world
from dist_world import BatchSampler, Sampler, compat, lowlevel

routes = pytest.importorskip("routes", reason="needs torch, dist-launch and dist-collectives")


@pytest.mark.ranks(2, backend="gloo")
def test_the_examples():
    members = {name: getattr(dist_world, name) for name in dist_world.__all__}
    for method in (Sampler.set_epoch, BatchSampler.set_epoch):
        members[method.__qualname__] = method
    routes.run_examples(SimpleNamespace(__all__=list(members), **members))
    routes.run_examples(compat)
    routes.run_examples(lowlevel)
