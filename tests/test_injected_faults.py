"""An exception at each line of a call, on one rank: no hang and no wrong value follows.

The lines that count start where a call takes charge. An exception before them cannot be told from
one in the caller's own code. Only the full run takes every line, and the others take each third.
"""

import functools
import os
import random
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_collectives._protocol.turn import Turn
from dist_collectives.operations import together
from full_run import FULL
from in_memory import in_memory
from routes import HOST, on_ranks, place

SOURCES = tuple(os.path.dirname(package.__file__) for package in (dc, da))
IN_CHARGE = (Turn.run.__code__, together.__code__)


class Injected(Exception):
    pass


class Tracer:
    """Lists the lines that a call runs, and raises `error` at the one whose turn is `at`."""

    def __init__(self, at=None, error=None):
        self.lines, self._at, self._error = [], at, error

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCES) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and self._is_inside_a_call(frame.f_back):
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.lines) - 1 == self._at:
                raise self._error
        return self

    def _is_inside_a_call(self, frame):
        while frame and frame.f_code not in IN_CHARGE:
            frame = frame.f_back
        return frame is not None


def values(step, rank, length=None):
    return torch.arange(rank + 1 if length is None else length) + 0.5 + 10 * rank + 100 * step


def gradient(function, x):
    x.requires_grad_()
    result = function(x)
    return result.tolist(), torch.autograd.grad(result.square().sum(), x)[0].tolist()


def loss(step, rank, group):
    rows = values(step, rank, 2 * rank + 2).sin().view(-1, 2)
    return gradient(lambda x: da.losses.clip_loss(x, x.cos(), 2.0, group=group), rows)


# Each step has other values, so a rank that pairs its call with another step's gets a wrong one.
CALLS = {
    "metrics": lambda s, r, g: dc.all_reduce({"loss": 1.0 * s + r}, "mean", group=g),
    "buckets": lambda s, r, g: dc.all_reduce(values(s, r, 900), "mean", weight=r, group=g).tolist(),
    "in place": lambda s, r, g: dc.all_reduce_(values(s, r, 900), group=g).tolist(),
    "gather": lambda s, r, g: dc.all_gather(values(s, r, 400 * r), group=g).tolist(),
    "none": lambda s, r, g: dc.all_gather({"n": s + r} if r else None, group=g),
    "scatter": lambda s, r, g: dc.reduce_scatter(values(s, r, 5), group=g).tolist(),
    "broadcast": lambda s, r, g: dc.broadcast(None if r else [s], group=g),
    "async": lambda s, r, g: dc.all_reduce(values(s, r, 900), group=g, async_op=True).wait().sum(),
    "unchecked": lambda s, r, g: dc.ring_shift(s + r, group=g, check=False),
    "objects": lambda s, r, g: dc.all_gather_object({s, r}, group=g),
    "autograd": lambda s, r, g: gradient(lambda x: da.all_gather(x, group=g), values(s, r)),
    "max": lambda s, r, g: gradient(lambda x: da.all_reduce(x, "max", group=g), values(s, r, 2)),
    "loss": loss,
}


def three_steps(call, group, victim, tracer):
    """What each step gave or raised, in a loop that goes on after an error in the first."""
    rank, outcomes = place(group)[0], []
    for step in range(3):
        try:
            sys.settrace(tracer if (rank, step) == (victim, 0) else None)
            outcomes.append(call(step, rank, group))
        except (Injected, KeyboardInterrupt, dist_world.DistributedError) as error:
            outcomes.append(error)
        finally:
            sys.settrace(None)
    return outcomes


def assert_right_or_raised(outcomes, expected, where):
    for outcome, right in zip(outcomes, expected, strict=True):
        assert not isinstance(outcome, TimeoutError), f"a hang follows {where}"
        assert isinstance(outcome, BaseException) or outcome == right, f"wrong after {where}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hosts"),
    [*((name, None) for name in CALLS), ("metrics", [[0, 2], [1]]), ("gather", [[0], [1], [2]])],
)
def test_at_each_line(name, hosts):
    run = functools.partial(in_memory, 3, hosts=hosts)
    call, rng = CALLS[name], random.Random(name)
    victim, trial = rng.randrange(3), Tracer()
    run(lambda group: call(0, group.rank(), group))  # fills the caches
    expected = run(lambda group: three_steps(call, group, victim, trial))
    assert not any(isinstance(outcome, BaseException) for row in expected for outcome in row)
    turns = {}
    for turn, line in enumerate(trial.lines):
        turns.setdefault(line, []).append(turn)

    recovered = 0
    for line, candidates in list(turns.items())[:: 1 if FULL else 3]:
        tracer = Tracer(rng.choice(candidates), rng.choice([Injected, Injected, KeyboardInterrupt]))
        rows = run(lambda g, t=tracer: three_steps(call, g, victim, t), timeout=10)
        for outcomes, right in zip(rows, expected, strict=True):
            assert_right_or_raised(outcomes, right, line)
        if all(isinstance(row[0], Exception) for row in rows):
            recovered += [row[1:] for row in rows] == [row[1:] for row in expected]
    assert len(turns) > 50
    assert (
        recovered > (10 if FULL else 3) or name == "unchecked"
    )  # which has no handshake to carry an error


@pytest.mark.slow
@on_ranks(3, routes=HOST)
def test_at_some_lines_on_real_processes():
    """These take in the transports, and a group's first call, which chooses among them."""
    rng = random.Random(0)
    for name in ("buckets", "gather", "async", "autograd"):
        for is_first_call in (True, False):
            call, victim, trial = CALLS[name], rng.randrange(3), Tracer()
            expected = three_steps(call, new_group(is_first_call), victim, trial)
            length = dc.broadcast(len(trial.lines), victim)
            for _ in range(12):
                at = int(rng.random() * length)
                tracer = Tracer(at, rng.choice([Injected, KeyboardInterrupt]))
                outcomes = three_steps(call, new_group(is_first_call), victim, tracer)
                where = dc.broadcast_object(tracer.lines[-1:], victim)
                assert_right_or_raised(outcomes, expected, where)


def new_group(unused):
    group = dist.new_group(timeout=timedelta(seconds=20))
    dist.barrier()  # or a fault could close its connections while a slow rank is making them
    if not unused:
        dc.barrier(group=group)
    return group
