"""Reductions and gathers that pair up from different lines."""

import inspect
import os
import re

import pytest
import torch

import dist_collectives as dc
from dist_collectives._protocol import sites
from in_memory import in_memory


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(sites, "_reported", set())


def apart(group, function=dc.all_reduce, **options):
    if group.rank() == 0:
        return function(99.0, group=group, **options)
    return function(1.0, group=group, **options)


FIRST = inspect.getsourcelines(apart)[1] + 2
BOTH = f"rank 0 .*sites.py:{FIRST}.*ranks 1-2 .*sites.py:{FIRST + 1}"


@pytest.mark.parametrize("hosts", [None, [[0, 2], [1]]])
def test_one_warning_names_both_lines(caplog, hosts):
    def body(group):
        return [apart(group) for _ in range(3)]

    assert in_memory(3, body, hosts=hosts) == [[101] * 3] * 3
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("dist_collectives", "WARNING")
    assert re.search(BOTH, record.message)


@pytest.mark.parametrize(
    "function", [dc.reduce, dc.gather, dc.all_gather, dc.all_gather_list, dc.all_gather_object]
)
def test_each_kind_warns(caplog, function):
    in_memory(3, lambda group: apart(group, function))
    assert len(caplog.records) == 1


def test_what_stays_quiet(caplog, monkeypatch):
    def body(group):
        apart(group, tag="loss")
        apart(group, dc.broadcast)
        # One program, in a folder of its own on each host.
        code = compile("dc.all_reduce(1.0, group=group)", f"/host{group.rank()}/train.py", "eval")
        return eval(code, {"dc": dc, "group": group})

    assert in_memory(3, body) == [3] * 3
    monkeypatch.setenv("DIST_COLLECTIVES_SITES", "off")
    assert in_memory(3, apart) == [101] * 3
    assert not caplog.records


@pytest.mark.ranks(3, backend="gloo")
def test_one_rank_can_make_it_an_error_for_all():
    group = torch.distributed.group.WORLD
    assert apart(group) == 101
    if group.rank() == 2:
        os.environ["DIST_COLLECTIVES_SITES"] = "error"
    for _ in range(2):
        with pytest.raises(dc.MismatchError, match=r"(?s)sites.py.*sites.py.*equal tag="):
            apart(group)
    assert apart(group, tag=1) == 101
