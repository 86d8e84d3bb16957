"""`stop_on_signal` on real ranks."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launch_helpers import alive, total, wait_until

import dist_world
from dist_launch import LaunchError, LaunchTimeout, stop_on_signal
from dist_launch._stop.agreement import Agreement
from leaving import destroy_all_groups

three = pytest.mark.ranks(3, backend="gloo")


def calls_until_true(stop, between=lambda: None):
    calls = 1
    while not stop.requested():
        calls += 1
        between()
    return calls


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def go_on(stop, calls):
    assert not any(stop.requested() for _ in range(calls))


@pytest.mark.ranks(1, 3, backend="gloo")
def test_each_block_stops_where_a_rank_is_signalled_while_the_others_wait_for_it():
    rank, size = dist.get_rank(), dist.get_world_size()
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    for block, number in enumerate([signal.SIGTERM, signal.SIGUSR1, None]):
        with stop_on_signal() as stop:
            go_on(stop, 4 + block)
            dist.barrier()
            if rank == block % size:
                signal.raise_signal(number) if number else stop.request()
                assert stop.requested()  # while the others are in the all-reduce
            assert total(1) == size
            assert stop.requested()
        assert stop.requested()
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == before
    assert "dist-launch-stop" not in [thread.name for thread in threading.enumerate()]


@three
def test_ranks_far_apart_stop_after_the_leader():
    done = [3, 5000, 70][dist.get_rank()]
    with stop_on_signal() as stop:
        go_on(stop, done)
        dist.barrier()
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)
            done += calls_until_true(stop)
        dist.barrier()
        if dist.get_rank() == 2:
            signal.raise_signal(signal.SIGUSR1)  # a later signal moves nothing
        if dist.get_rank() != 0:
            done += calls_until_true(stop)
    assert done == 5001


@three
def test_free_running_ranks_that_are_signalled_at_different_times():
    rank, counts = dist.get_rank(), []
    for block in range(6):
        with stop_on_signal() as stop:
            timer = threading.Timer((rank + block) % 3 * 0.02, os.kill, (os.getpid(), 15))
            timer.start()
            counts.append(calls_until_true(stop))
            timer.join()
    assert everyones(counts) == [counts] * 3


@three
def test_quick_blocks_do_not_mix():
    for _ in range(15):
        with stop_on_signal(timeout=30) as stop:
            go_on(stop, 2)


@three
def test_a_rank_that_waits_in_the_store_still_answers():
    store = dist.distributed_c10d._get_default_store()
    with stop_on_signal(timeout=30) as stop:
        dist.barrier()
        if dist.get_rank() == 1:
            stop.request()
            assert stop.requested()
            store.set("after the stop", "")
        store.wait(["after the stop"])  # as NCCL does in a group's first collective
        assert stop.requested()


@three
@pytest.mark.parametrize(("how", "calls", "expected"), [("break", 2, 6), ("raise", 9, 10)])
def test_a_rank_that_leaves_early_still_counts(how, calls, expected):
    if dist.get_rank() == 0:
        with pytest.raises(KeyError) if how == "raise" else nullcontext(), stop_on_signal() as stop:
            go_on(stop, calls)
            if how == "raise":
                raise KeyError
        dist.barrier()
        dist.barrier()
        assert not stop.requested()
        return
    with stop_on_signal() as stop:
        go_on(stop, 5)
        dist.barrier()
        stop.request()
        assert 5 + calls_until_true(stop) == expected
        dist.barrier()


@three
def test_a_signal_after_a_ranks_last_call_reaches_the_others_and_the_next_block():
    with stop_on_signal() as stop:
        if dist.get_rank() == 2:
            signal.raise_signal(signal.SIGTERM)
        else:
            calls_until_true(stop)
    with stop_on_signal() as stop:
        assert len(set(everyones(calls_until_true(stop)))) == 1
    with stop_on_signal() as stop:
        go_on(stop, 3)


@pytest.mark.ranks(1)
def test_nested_blocks_and_chosen_signals():
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append("own"))
    with stop_on_signal(signal.SIGHUP) as outer:
        signal.raise_signal(signal.SIGUSR1)
        assert not outer.requested()
        with stop_on_signal(signal.SIGHUP, signal.SIGUSR1) as inner:
            signal.raise_signal(signal.SIGHUP)
            assert inner.requested()
        assert outer.requested()
    signal.raise_signal(signal.SIGUSR1)
    assert seen == ["own", "own"]


@three
def test_groups_and_standalone_stop_by_themselves():
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    scope = dist_world.standalone() if rank == 0 else nullcontext()
    with scope, stop_on_signal(group=pair if rank else None) as stop:
        if rank == 2:
            stop.request()
            assert stop.requested()
        dist.barrier()
        assert stop.requested() == (rank != 0)
    mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
    with stop_on_signal(group=mesh) as stop:
        if rank == 1:
            stop.request()
        assert len(set(everyones(calls_until_true(stop)))) == 1


@three
def test_a_step_touches_neither_torch_nor_the_store():
    called = []
    with stop_on_signal() as stop:
        sys.setprofile(lambda _, event, what: event == "c_call" and called.append(what.__name__))
        stop.requested()
        sys.setprofile(None)
    assert set(called) <= {
        "getpid",
        "isdisjoint",
        "_getframe",
        "append",
        "__enter__",
        "__exit__",
        "setprofile",
    }


@three
def test_a_group_on_a_file_store(tmp_path):
    rank = dist.get_rank()
    destroy_all_groups()
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
    with stop_on_signal() as stop:
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        assert len(set(everyones(calls_until_true(stop, dist.barrier)))) == 1


@three
def test_absent_and_silent_ranks_are_named():
    rank = dist.get_rank()
    pair = dist.new_group([0, 1])
    if rank == 0:
        with pytest.raises(LaunchTimeout, match="rank 1 of 2 to enter the block"):
            stop_on_signal(group=pair, timeout=0.1).__enter__()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    silent = mock.patch.object(Agreement, "_run") if rank == 2 else nullcontext()
    with silent, stop_on_signal() as stop:
        if rank == 1:
            stop.request()
            store = stop._agreement._store
            wait_until(lambda: store.check(["steps/0", "steps/1"]))
            stop._agreement._seconds = 0.1  # a short one from the start would bound the entry too
            with pytest.raises(LaunchTimeout, match=r"ranks \[2\] have not answered"):
                stop.requested()
        if rank == 0:
            stop._agreement._abandoned = True  # or it would wait for rank 2 on leaving
        dist.barrier()


class OtherIterator(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
    """As torchdata's, it starts its workers from a module of its own."""

    def __init__(self, loader):
        start = type(self).__base__.__init__
        names = {**start.__globals__, "__name__": __name__}
        types.FunctionType(start.__code__, names, closure=start.__closure__)(self, loader)


class OtherLoader(torch.utils.data.DataLoader):
    def _get_iterator(self):
        return OtherIterator(self)


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, OtherLoader])
def test_loader_workers_outlive_a_schedulers_signals_but_not_their_ranks(kind):
    with stop_on_signal() as stop:
        loader = kind(range(20), num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        next(batches)  # torch has set its own handlers by now
        (worker,) = batches._workers
        pids = f"{worker.pid} {os.getpid()}"
        subprocess.run(f"kill -TERM {pids}; kill -USR1 {pids}", shell=True, check=True)
        assert [int(batch) for batch in batches][-1] == 19
        assert stop.requested()
        batches = iter(loader)
        next(batches)
        (worker,) = batches._workers
        worker.terminate()
        wait_until(lambda: not alive([worker.pid]))


@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.filterwarnings("ignore")
def test_other_forks_get_the_old_handlers_and_cannot_ask():
    def child():
        with pytest.raises(LaunchError, match="not in a worker"):
            stop.requested()
        signal.raise_signal(signal.SIGTERM)

    with stop_on_signal() as stop:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGTERM
        go_on(stop, 2)


@pytest.mark.ranks(2, backend="gloo")
def test_misuse_is_refused():
    for arguments, kind in [(["TERM"], TypeError), ([[15]], TypeError), ([9], ValueError)]:
        with pytest.raises(kind, match=r"signal\.SIGTERM\.$"):
            stop_on_signal(*arguments)
    with pytest.raises(ValueError, match="Pass a longer one"):
        stop_on_signal(timeout=0)
    with pytest.raises(LaunchError, match="has not entered"):
        stop_on_signal().requested()
    with stop_on_signal(timeout=float("inf")) as stop:
        pass
    with pytest.raises(LaunchError, match="has ended"):
        stop.request()
    with pytest.raises(LaunchError, match="entered before"):
        stop.__enter__()
    with ThreadPoolExecutor() as pool, pytest.raises(LaunchError, match="main thread"):
        pool.submit(stop_on_signal().__enter__).result()
    with dist_world.only_ranks({dist.get_rank()}), pytest.raises(LaunchError, match="Only ranks"):
        stop_on_signal().__enter__()
    destroy_all_groups()
    with pytest.raises(LaunchError, match=r"Call dist_launch\.init"):
        stop_on_signal().__enter__()


@three
@pytest.mark.parametrize("batches", [[3, 2, 2], [0, 5, 1]])
def test_calls_in_an_uneven_evaluation_do_not_move_the_stop(batches):
    def should_stop():
        return stop.requested()

    with stop_on_signal() as stop:
        for step in range(100):
            if should_stop():
                break
            dist.barrier()
            if step == 7 and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            for _ in range(batches[dist.get_rank()] * (step in (1, 3))):
                assert not should_stop()
    assert everyones(step) in ([8] * 3, [9] * 3)
