"""Which ranks run a decorated function, and what the others get."""

import asyncio
import functools
import inspect
import pickle

import pytest

from dist_rankzero import (
    local_rank_zero_only,
    not_on_rank,
    on_rank,
    rank_non_zero_only,
    rank_zero_broadcast,
    rank_zero_only,
)
from dist_world import WorldError, active_ranks, standalone


@pytest.mark.parametrize(
    ("decorator", "ranks"),
    [
        (rank_zero_only, {0}),
        (rank_zero_only(), {0}),
        (rank_non_zero_only, {1, 2, 3, 4, 5}),
        (local_rank_zero_only, {0, 2, 4}),
        (on_rank(1, 4), {1, 4}),
        (on_rank(), set()),
        (not_on_rank(1, 4, 9), {0, 2, 3, 5}),
    ],
)
def test_who_runs_and_what_is_marked(launched, decorator, ranks):
    decorated = decorator(active_ranks)
    for rank in range(6):
        launched(RANK=rank, WORLD_SIZE=6, LOCAL_RANK=rank % 2, LOCAL_WORLD_SIZE=2)
        launched(GROUP_RANK=rank // 2, GROUP_WORLD_SIZE=3)
        assert decorated() == (ranks if rank in ranks else None)
        assert active_ranks() is None
        with standalone():
            assert decorator(lambda: "ran")() == ("ran" if 0 in ranks else None)


def test_the_leader_of_an_uneven_node_marks_only_itself(launched):
    launched(RANK=2, WORLD_SIZE=3, LOCAL_RANK=0, LOCAL_WORLD_SIZE=1)
    launched(GROUP_RANK=1, GROUP_WORLD_SIZE=2)
    assert local_rank_zero_only(active_ranks)() == {2}


def test_defaults(launched):
    launched(RANK=1, WORLD_SIZE=2, LOCAL_RANK=1)
    for decorator in (
        rank_zero_only(default=7),
        local_rank_zero_only(default=7),
        on_rank(0, default=7),
        not_on_rank(1, default=7),
        functools.partial(rank_zero_only, default=7),
    ):
        assert decorator(pytest.fail)() == 7
    with standalone():
        assert rank_non_zero_only(default=7)(pytest.fail)() == 7


@pytest.mark.parametrize("variables", [{"LOCAL_RANK": 1}, {"WORLD_SIZE": 4, "NODE_RANK": 1}])
def test_lightning_before_its_group_exists(launched, variables):
    launched(**{"LOCAL_RANK": 0, **variables})
    assert rank_zero_only(pytest.fail)() is on_rank(0)(pytest.fail)() is None
    assert rank_non_zero_only(int)("3") == 3
    assert local_rank_zero_only(int)("3") == (None if "LOCAL_RANK" in variables else 3)


def test_bad_variables_fail_the_call_not_the_decoration(launched):
    launched(RANK="abc")
    decorated = rank_zero_only(print)
    with pytest.raises(WorldError, match="RANK='abc'"):
        decorated()


class Saver:
    @rank_zero_only
    def save(self, fn, *, default="mine") -> tuple:
        """Save."""
        return self, fn, default

    @rank_zero_only
    @classmethod
    def kind(cls):
        return cls

    @rank_zero_only
    @staticmethod
    def double(x):
        return 2 * x


def test_methods_keep_their_signature(launched):
    saver = Saver()
    assert saver.save(fn=1, default=2) == (saver, 1, 2)
    assert (saver.kind(), saver.double(4)) == (Saver, 8)
    assert str(inspect.signature(saver.save)) == "(fn, *, default='mine') -> tuple"
    assert (Saver.save.__name__, Saver.save.__doc__) == ("save", "Save.")
    assert pickle.loads(pickle.dumps(Saver.save)) is Saver.save
    launched(RANK=1, WORLD_SIZE=2)
    assert saver.save(1) is saver.kind() is saver.double(4) is None


def test_async_functions(launched):
    async def look(pause):
        await asyncio.sleep(pause)
        return active_ranks()

    class Looker:
        async def __call__(self, pause):
            return await look(pause)

    async def main(fn):
        decorated = rank_zero_only(default="skipped")(fn)
        assert inspect.iscoroutinefunction(decorated)
        return await asyncio.gather(decorated(0), look(0))

    for rank, result in ((0, {0}), (1, "skipped")):
        launched(RANK=rank, WORLD_SIZE=2)
        for fn in (look, Looker(), functools.partial(look)):
            assert asyncio.run(main(fn)) == [result, None]


def test_generators(launched):
    closed = []

    @rank_zero_only
    def steps():
        try:
            sent = yield active_ranks()
            yield sent
        finally:
            closed.append(active_ranks())

    assert inspect.isgeneratorfunction(steps)
    running = steps()
    assert (next(running), active_ranks(), running.send(5)) == ({0}, None, 5)
    running.close()
    launched(RANK=1, WORLD_SIZE=2)
    assert list(steps()) == []
    assert closed == [{0}]


def test_async_generators(launched):
    @rank_zero_only
    async def steps():
        try:
            yield (yield active_ranks())
        except KeyError:
            yield "caught"

    async def drive():
        running = steps()
        seen = [await anext(running), active_ranks(), await running.asend(5)]
        seen.append(await running.athrow(KeyError()))
        await running.aclose()
        return seen

    async def collect():
        return [item async for item in steps()]

    assert inspect.isasyncgenfunction(steps)
    assert asyncio.run(drive()) == [{0}, None, 5, "caught"]
    assert asyncio.run(collect()) == [{0}, None]
    launched(RANK=1, WORLD_SIZE=2)
    assert asyncio.run(collect()) == []


@pytest.mark.parametrize("decorator", [rank_zero_only, rank_zero_broadcast, standalone()])
@pytest.mark.parametrize("pauses", [0, 2])
def test_the_event_loop_closes_unfinished_async_generators(caplog, decorator, pauses):
    closed = []

    @decorator
    async def steps():
        try:
            yield
        finally:
            for _ in range(pauses):
                await asyncio.sleep(0)
            closed.append(True)

    async def abandon():
        running = [steps() for _ in range(20)]  # the loop closes them in no fixed order
        for each in running:
            await anext(each)
        return running

    asyncio.run(abandon())
    assert (len(closed), caplog.messages) == (20, [])


def test_misuse():
    for ranks in (print, [0, 1], "0", True):
        with pytest.raises(TypeError, match=r"@on_rank\(0, 2\)"):
            on_rank(ranks)
    with pytest.raises(ValueError, match="start at 0"):
        not_on_rank(-1)
    for target in (0, None, property(print)):
        with pytest.raises(TypeError, match="directly above the def"):
            rank_zero_only(target)
