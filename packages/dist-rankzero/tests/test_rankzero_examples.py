"""The docstrings' examples, on two real ranks."""

import inspect
import re
import tempfile
from types import SimpleNamespace

import pytest

import dist_rankzero
from dist_rankzero import RankFilter, compat

routes = pytest.importorskip("routes", reason="needs torch, dist-launch and dist-collectives")


@pytest.mark.ranks(2, backend="gloo")
def test_the_examples(tmp_path):
    tempfile.tempdir = str(tmp_path)
    members = {name: getattr(dist_rankzero, name) for name in dist_rankzero.__all__}
    members["RankFilter.filter"] = RankFilter.filter
    routes.run_examples(SimpleNamespace(__all__=list(members), **members))
    routes.run_examples(compat)

    # compat.rank_zero_only is an object, so Python drops the docstring below its assignment.
    def stand_in():
        pass

    stand_in.__doc__ = re.search(r'(?s)_RankZeroOnly\(\)\n"""(.*?)"""', inspect.getsource(compat))[
        1
    ]
    routes.run_examples(
        SimpleNamespace(__all__=["example"], example=stand_in, rank_zero_only=compat.rank_zero_only)
    )
