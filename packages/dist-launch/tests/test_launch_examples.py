"""The docstrings' examples, on two real ranks."""

import os
import tempfile
from types import SimpleNamespace

import pytest

import dist_launch
from dist_launch import Stop, compat, rpc, testing

routes = pytest.importorskip("routes", reason="needs dist-collectives")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")  # torch 2.16 warns that RPC will be removed
@pytest.mark.ranks(2, backend="gloo")
def test_the_examples(tmp_path):
    tempfile.tempdir = str(tmp_path)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # launch_mp_worker would start a process for each GPU
    members = {name: getattr(dist_launch, name) for name in dist_launch.__all__}
    for method in (Stop.request, Stop.requested):
        members[method.__qualname__] = method
    members["launch_mp_worker"] = compat.launch_mp_worker  # once, though compat has two names
    routes.run_examples(SimpleNamespace(__all__=list(members), **members))
    routes.run_examples(testing)
    routes.run_examples(rpc)
