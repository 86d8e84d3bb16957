"""rank_zero_first and rank_zero_broadcast on real groups."""

import asyncio
import itertools
import os
import signal
import threading
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest

from dist_rankzero import (
    on_rank,
    rank_non_zero_only,
    rank_zero_broadcast,
    rank_zero_first,
    rank_zero_only,
)
from dist_world import DistributedError, active_ranks, get_rank, get_world_size, standalone


def store():
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store()


def happened(event):
    return store().check([event])


@contextmanager
def leaving_nothing_behind(allowed=0):
    """Afterwards the store has no more keys than before, and the next call still works."""
    import torch.distributed as dist

    def keys():
        dist.barrier()
        count = store().num_keys()
        dist.barrier()
        return count

    before = keys()
    yield
    assert echo("next" if get_rank() == 0 else None) == "next"
    assert keys() == before + allowed


def two_nodes(nodes, **more):
    """Variables that put rank r on the node ``nodes[r]``."""
    rank = get_rank()
    node = nodes[rank]
    place = {"GROUP_RANK": node, "LOCAL_RANK": nodes[:rank].count(node)}
    place |= {"LOCAL_WORLD_SIZE": nodes.count(node), "GROUP_WORLD_SIZE": 2, **more}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()})


@rank_zero_broadcast
def echo(value):
    assert get_rank() == 0
    return value


@rank_zero_broadcast
def throw(make):
    raise make()


class NeedsArguments(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} failed with {code}")
        self.code = code


class Rewords(Exception):
    def __init__(self, path):
        super().__init__(f"no {path}")


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "not in the cache", path)


def test_one_process_needs_no_group():
    for local in (False, True):
        with rank_zero_first(local, timedelta(seconds=1)):
            assert (echo(5), active_ranks()) == (5, {0})
    with pytest.raises(KeyError):
        throw(KeyError)
    with pytest.raises(ValueError, match="timeout=-1"):
        rank_zero_first(timeout=-1)
    with pytest.raises(TypeError, match="by keyword"):
        rank_zero_first(30)


@pytest.mark.parametrize("rank", [0, 1])
def test_several_ranks_need_a_group(launched, rank):
    launched(RANK=rank, WORLD_SIZE=2)
    with pytest.raises(DistributedError, match="init_process_group"), rank_zero_first():
        pytest.fail("entered")
    with pytest.raises(DistributedError, match="init_process_group"):
        echo(1)
    with standalone(), rank_zero_first():
        assert echo(rank) == rank


@pytest.mark.versions
@pytest.mark.ranks(1, 2, 3)
def test_rank_zero_goes_first_in_a_loop():
    rank, size = get_rank(), get_world_size()
    with leaving_nothing_behind(allowed=1):
        for step in range(30):
            with rank_zero_first():
                assert active_ranks() == ({0} if rank == 0 else set(range(1, size)))
                assert store().add("steps", int(rank == 0)) > step
            assert echo((step, rank)) == (step, 0)


@pytest.mark.ranks(3)
def test_nesting():
    rank = get_rank()

    @rank_zero_broadcast
    def outer():
        with rank_zero_first():
            return echo(rank), active_ranks()

    with leaving_nothing_behind():
        for step in range(3):
            assert outer() == (0, {0})
            assert rank_zero_only(echo)(step) == (None if rank else step)
            with rank_zero_first():
                if rank == 0:  # as when only the first to come finds the cache empty
                    echo("unread")
                    with rank_zero_first():
                        echo("unread")
                with rank_zero_first():
                    assert [echo((n, rank)) for n in range(3)] == [(0, 0), (1, 0), (2, 0)]
                with pytest.raises(KeyError), rank_zero_first():
                    raise ValueError if rank else KeyError
                if rank:
                    with pytest.raises(DistributedError, match="without reaching"):
                        echo("never sent")
                with standalone():
                    assert echo(rank) == rank


@pytest.mark.ranks(3)
def test_inside_code_that_only_some_ranks_run():
    rank = get_rank()
    with leaving_nothing_behind():
        assert on_rank(0, 2)(echo)(rank + 10) == (None if rank == 1 else 10)
        if rank:
            with pytest.raises(DistributedError, match=r"only ranks \[1, 2\].*standalone"):
                rank_non_zero_only(echo)(1)


@pytest.mark.ranks(3)
def test_rank_zeros_failure_reaches_every_rank():
    rank = get_rank()
    errors = [KeyError("k"), NeedsArguments("a", 3), Rewords("b"), SystemExit(4), StopIteration(5)]
    with leaving_nothing_behind():
        for error in errors:
            with pytest.raises(type(error)) as caught:
                throw(lambda error=error: error)
            assert (caught.value.args, vars(caught.value)) == (error.args, vars(error))
            assert rank == 0 or "in throw" in str(caught.value.__cause__)

        with pytest.raises(Missing) as caught:
            throw(lambda: Missing("data.bin"))
        assert (caught.value.errno, caught.value.filename) == (2, "data.bin")

        entered = []

        def download():
            with rank_zero_first():
                entered.append(rank)
                raise FileNotFoundError(2, "missing", "data.bin")

        with pytest.raises(FileNotFoundError, match=r"data\.bin"):
            download()
        assert entered == ([] if rank else [0])


@pytest.mark.ranks(2)
def test_what_cannot_be_pickled():
    with leaving_nothing_behind():
        with pytest.raises(DistributedError, match="echo cannot be pickled"):
            echo(threading.Lock())
        with pytest.raises(DistributedError if get_rank() else ValueError, match="held"):
            throw(lambda: ValueError("held", threading.Lock()))


@pytest.mark.ranks(2)
def test_different_calls_are_reported():
    with leaving_nothing_behind():
        if get_rank() == 0:
            echo(1)
        else:
            with pytest.raises(DistributedError, match=r"rank 0 reached .* of echo at"):
                throw(KeyError)


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_result_of_100_megabytes():
    import torch

    @rank_zero_broadcast
    def load():
        return {
            "data": torch.arange(25_000_000, dtype=torch.int32),
            "meta": torch.ones(2).to("meta"),
        }

    with leaving_nothing_behind():
        result = load()
    assert torch.equal(result["data"], torch.arange(25_000_000, dtype=torch.int32))
    assert result["meta"].is_meta


@pytest.mark.ranks(1, 3)
def test_generators_and_async_functions():
    rank = get_rank()

    @rank_zero_broadcast
    def count(stop):
        for n in itertools.islice(itertools.count(), stop):
            yield n, get_rank()
        return "end"

    @rank_zero_broadcast
    async def fetch(value, pauses):
        for _ in range(pauses):
            await asyncio.sleep(0)
        return value, active_ranks()

    @rank_zero_broadcast
    async def stream():
        yield get_rank()
        yield active_ranks()

    def with_result():
        yield (yield from count(2))

    async def main():
        assert await asyncio.gather(fetch(rank, 9), fetch(rank + 1, 0)) == [(0, {0}), (1, {0})]
        assert [item async for item in stream()] == [0, {0}]

    with leaving_nothing_behind():
        assert list(with_result()) == [(0, 0), (1, 0), "end"]
        assert list(itertools.islice(count(None), 2)) == [(0, 0), (1, 0)]
        asyncio.run(main())


@pytest.mark.ranks(3)
def test_more_waiting_tasks_than_the_loop_has_threads_and_one_that_is_cancelled():
    rank, count = get_rank(), 40

    @rank_zero_broadcast
    async def fetch(value):
        for _ in range(count - value):  # rank 0 finishes them in the reverse order
            await asyncio.sleep(0)
        return value

    @rank_zero_broadcast
    async def late():
        while not store().check(["cancelled"]):
            await asyncio.sleep(0.01)
        return "late"

    async def main():
        assert await asyncio.gather(*map(fetch, range(count))) == list(range(count))
        task = asyncio.create_task(late())
        if rank != 1:
            assert await task == "late"
            return
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        store().set("cancelled", "")

    asyncio.run(main())
    assert echo(rank) == 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("nodes", "more"),
    [((0, 0, 1), {}), ((0, 1, 0), {}), ((0, 1, 1), {"GROUP_RANK": "", "NODE_RANK": ""})],
)
def test_each_nodes_first_rank_goes_first(nodes, more):
    rank = get_rank()
    leader, leaders = nodes.index(nodes[rank]), {0, nodes.index(1)}
    with two_nodes(nodes, **more), leaving_nothing_behind(allowed=3):
        for step in range(5):
            with rank_zero_first(local=True):
                assert active_ranks() == (leaders if rank == leader else {0, 1, 2} - leaders)
                assert store().add(f"node {nodes[rank]}", int(rank == leader)) > step
                assert echo((step, rank)) == (step, 0)
            with rank_zero_first(), rank_zero_first(local=True):
                assert echo((step, rank)) == (step, 0)
        with pytest.raises(KeyError, match=str(leader)), rank_zero_first(local=True):
            raise KeyError(rank)


@pytest.mark.ranks(2)
def test_two_leaders_on_one_node_are_refused():
    refused = pytest.raises(DistributedError, match="each have local rank 0")
    with two_nodes((0, 1), GROUP_RANK=0), refused, rank_zero_first(local=True):
        pytest.fail("entered")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["timeout", "interrupt"])
def test_a_waiting_rank_can_give_up(how):
    with leaving_nothing_behind(allowed=1):
        if get_rank() == 0:
            with rank_zero_first():
                store().wait(["gave up"])
        elif how == "timeout":
            timed_out = pytest.raises(DistributedError, match=r"after 0\.05 s, waiting for rank 0")
            with timed_out as caught, rank_zero_first(timeout=0.05):
                pytest.fail("entered")
            assert isinstance(caught.value, TimeoutError)
        else:

            def wait():
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                with rank_zero_first():
                    pytest.fail("entered")

            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                wait()
            signal.signal(signal.SIGINT, previous)
        store().set("gave up", "")


@pytest.mark.ranks(2)
def test_a_timeout_on_a_missing_node_can_be_sent_to_other_ranks():
    error = None
    if get_rank() == 0:
        timed_out = pytest.raises(TimeoutError)
        with two_nodes((0, 1)), timed_out as caught, rank_zero_first(local=True, timeout=0.05):
            pytest.fail("entered")
        error = caught.value
    with pytest.raises(TimeoutError, match=r"^Ranks \[1\] did not reach .* 0\.05 s") as caught:
        throw(lambda: error)
    assert isinstance(caught.value, DistributedError)


@pytest.mark.ranks(2)
def test_rank_zero_carries_on_without_a_late_rank():
    with leaving_nothing_behind(allowed=1):
        if get_rank() == 1:
            store().wait(["moved on"])
        with rank_zero_first(timeout=0.05):
            assert happened("moved on") == (get_rank() == 1)
        store().set("moved on", "")


@pytest.mark.versions
@pytest.mark.ranks(2)
def test_a_dataloader_worker_is_refused():
    from torch.utils.data import DataLoader

    loader = DataLoader([1], num_workers=1, collate_fn=echo, multiprocessing_context="fork")
    with leaving_nothing_behind(), pytest.raises(DistributedError, match="worker cannot wait"):
        list(loader)
