"""standalone() and only_ranks()."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

import dist_world as world
from dist_world import active_ranks, is_standalone, only_ranks, standalone


def test_standalone_is_a_world_of_one_on_this_thread(launched):
    launched(RANK=2, WORLD_SIZE=3)
    with ThreadPoolExecutor(1) as other, standalone():
        assert world.get_world_info() == world.WorldInfo(0, 1, 0, 1, 0, 1)
        assert (world.get_rank(object()), world.get_world_size(object())) == (0, 1)
        assert list(world.shard(range(3))) == [0, 1, 2]
        assert other.submit(world.get_rank).result(60) == 2
        with standalone(False):
            assert (is_standalone(), world.get_rank()) == (False, 2)
        assert is_standalone()
    assert world.get_rank() == 2


def test_marks_intersect_and_standalone_hides_them():
    assert active_ranks() is None
    with only_ranks(range(3)), only_ranks(iter([1, 2, 5])):
        assert active_ranks() == frozenset({1, 2})
        with standalone(), only_ranks([0]):
            assert active_ranks() is None
            with standalone(False):
                assert active_ranks() == {1, 2}
    assert active_ranks() is None


def test_an_exception_ends_the_scope():
    with pytest.raises(KeyError), only_ranks([0]), standalone():
        raise KeyError
    assert (is_standalone(), active_ranks()) == (False, None)


def test_blocks_may_end_in_any_order():
    def block(*ranks):
        with only_ranks(ranks):
            yield

    first, second = block(0, 1), block(1, 2)
    next(first), next(second), first.close()
    assert active_ranks() == {1, 2}
    second.close()
    assert active_ranks() is None


def test_a_decorated_function_may_recurse():
    @standalone()
    def depth(n):
        return [*(depth(n - 1) if n else []), is_standalone()]

    assert depth(2) == [True] * 3
    assert not is_standalone()


def test_a_suspended_generator_leaves_no_mark():
    @only_ranks([0, 1])
    def steps():
        with only_ranks([1]):
            sent = yield active_ranks()
            try:
                yield sent, active_ranks()
            except KeyError:
                yield active_ranks()
        return active_ranks()

    assert inspect.isgeneratorfunction(steps)
    running = steps()
    assert (next(running), active_ranks()) == ({1}, None)
    assert (running.send("x"), active_ranks()) == (("x", {1}), None)
    assert (running.throw(KeyError()), active_ranks()) == ({1}, None)
    with pytest.raises(StopIteration) as stop:
        next(running)
    assert stop.value.value == {0, 1}


def test_tasks_keep_their_own_marks():
    async def look():
        before = active_ranks()
        await asyncio.sleep(0)
        return before, active_ranks()

    async def main():
        return await asyncio.gather(only_ranks([1])(look)(), look(), only_ranks([2])(look)())

    assert asyncio.run(main()) == [({1}, {1}), (None, None), ({2}, {2})]


def test_an_async_generator_is_marked_until_it_has_closed():
    seen = []

    @standalone()
    async def items():
        try:
            seen.append((yield is_standalone()))
            yield is_standalone()
        finally:
            await asyncio.sleep(0)
            seen.append(is_standalone())

    async def main():
        running = items()
        steps = [await anext(running), is_standalone(), await running.asend("x")]
        await running.aclose()
        return steps

    assert asyncio.run(main()) == [True, False, True]
    assert seen == ["x", True]


def test_bad_arguments():
    with pytest.raises(TypeError, match="parentheses"):
        standalone(print)
    for ranks in (0, "01", [1.0], [True], None):
        with pytest.raises(TypeError, match="Pass a collection"):
            only_ranks(ranks)
    with pytest.raises(ValueError, match="-1"):
        only_ranks([-1])
