"""When ranks disagree, all of them say so and the next call works."""

import inspect

import pytest
import torch

import dist_collectives as dc
from routes import HOST, on_ranks, place


def disagreements():
    """What most ranks call, what the last one calls, and what the message must hold."""
    one, big = torch.ones(2), torch.ones(100_000)
    reduce, gather = dc.all_reduce, dc.all_gather
    return [
        (lambda: reduce(big), lambda: dc.broadcast(one), r'(?s)op="sum".*broadcast\(src=0\)'),
        (lambda: reduce(1), lambda: reduce(1, "max"), r'(?s)"sum".*"max"'),
        (lambda: reduce(one), lambda: reduce(one.int()), r"(?s)float32\[2\].*int32\[2\]"),
        (lambda: reduce(one), lambda: reduce(big), r"(?s)\[2\].*\[100000\]"),
        (lambda: reduce([1, 1]), lambda: reduce([1.0, one]), r"(?s)x\[1\]: int.*float32\[2\]"),
        (lambda: reduce(one[0]), lambda: reduce(one[0].double()), r"(?s)float32.*float64"),
        (lambda: reduce([1]), lambda: reduce([None]), r"x\[0\]: None"),
        (lambda: dc.all_reduce_(one), lambda: dc.all_reduce_(None), "x: None"),
        (lambda: gather(1, stack=True), lambda: gather(None, stack=True), "x: None"),
        (lambda: reduce({"a": 1, "b": 2}), lambda: reduce({"a": 1}), r'x\["b"\]: missing'),
        (lambda: reduce([1]), lambda: reduce((1,)), r"(?s)x: list.*x: tuple"),
        (lambda: reduce(1, tag="train"), lambda: reduce(1, tag="test"), 'tag="test"'),
        (lambda: reduce(1, "mean"), lambda: reduce(1, "mean", weight=2), "weight"),
        (lambda: gather(torch.ones(2, 4)), lambda: gather(torch.ones(2, 5)), r"(?s)2, 4.*2, 5"),
        (lambda: gather(one, stack=True), lambda: gather(big, stack=True), "100000"),
        (lambda: dc.all_gather_list([one]), lambda: dc.all_gather_list([one.int()]), "int32"),
        (lambda: gather(one, pad=0), lambda: gather(one, pad=1), "pad=1"),
        (lambda: dc.broadcast(1, 0), lambda: dc.broadcast(1, 1), "src=1"),
        (lambda: dc.broadcast(one), lambda: dc.broadcast(big), "100000"),
        (lambda: dc.ring_shift(1), lambda: dc.ring_shift(1, 2), "shift=2"),
        (dc.barrier, lambda: dc.all_gather_object("x" * 9000), r"(?s)barrier\(\).*_object"),
        (lambda: reduce(1), lambda: reduce(1, "avrage"), "Unknown op 'avrage'"),
        (lambda: reduce(1), lambda: reduce(1, timeout="soon"), "timeout='soon'"),
        (lambda: gather([one]), lambda: gather(["text"]), r"x\[0\]: str"),
        (lambda: gather(one), lambda: gather(one.clone().requires_grad_()), "dist_autograd"),
        (lambda: dc.gather_object(1), lambda: dc.gather_object(lambda: 0), "cannot be pickled"),
        (lambda: list(dc.lockstep([1])), lambda: list(dc.lockstep(1 / x for x in [0])), "Zero"),
    ]


@on_ranks(2, 3)
def test_every_rank_raises_and_the_group_lives_on():
    rank, size = place()
    for usual, odd, message in disagreements():
        with pytest.raises(dc.MismatchError, match=message):
            (odd if rank == size - 1 else usual)()
        assert dc.all_gather(rank, timeout=20) == list(range(size))


@on_ranks(3)
def test_the_same_bad_argument_everywhere_is_no_mismatch():
    with pytest.raises(dc.ArgumentError, match="Unknown op"):
        dc.all_reduce(1, "avrage")
    assert dc.all_reduce(1) == 3


@on_ranks(3, routes=["shm"])
def test_ranks_with_different_pasts_agree():
    pair, x = torch.distributed.new_group([0, 1]), torch.ones(2, 5)
    if place()[0] < 2:
        dc.all_gather(x, stack=True, group=pair)
    assert dc.all_reduce(x).unique() == 3


@on_ranks(3, routes=HOST)
def test_the_message():
    dc.barrier()
    line = inspect.currentframe().f_lineno
    calls = [
        lambda: dc.all_reduce({"loss": torch.ones(())}, "mean"),
        lambda: dc.all_gather(torch.arange(12)),
    ]
    with pytest.raises(dc.MismatchError) as caught:
        calls[place()[0] == 1]()
    site = "test_collectives_mismatches.py"
    assert str(caught.value).splitlines()[:3] == [
        "ranks disagree on call 2 of the default group",
        f'  ranks 0, 2  all_reduce(op="mean")  x["loss"]: float32[]  {site}:{line + 2}',
        f"  rank 1      all_gather(dim=0)      x: int64[12]          {site}:{line + 3}",
    ]
