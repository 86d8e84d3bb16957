"""However a launch ends, the cause is reported and nothing is left."""

import ctypes
import errno
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from launch_helpers import (
    alive,
    finish,
    note_pid,
    note_reports,
    noted_pids,
    started,
    wait_for_reports,
    wait_until,
    write,
)

import dist_launch
import dist_world
from clocks import once_inside
from dist_launch import LaunchError, LaunchTimeout, RankDied, RankFailed, spawn
from dist_launch._run.messages import DUMP_STACK
from full_run import FULL
from leaving import destroy_all_groups


def handlers():
    return {number: signal.getsignal(number) for number in signal.Signals}


def end_rank_one(end, folder):
    """Every rank starts a daemon; then rank 1 ends while the others are in a collective."""
    note_pid(folder)
    subprocess.run(["sh", "-c", f"setsid sleep 600 & touch {folder}/$!.pid"], check=True)
    dist.barrier()
    if dist.get_rank() == 1:
        end()
    dist.all_reduce(torch.ones(1))


def segfault():
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: no core file
    ctypes.string_at(0)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("end", "kind", "message", "exitcode"),
    [
        (lambda: {}["absent"], KeyError, "absent", None),
        (interrupt, KeyboardInterrupt, None, None),
        (segfault, RankDied, "(?s)Rank 1 was killed by SIGSEGV.* in segfault", -11),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RankDied, "SIGKILL.*out of memory", -9),
        (lambda: sys.exit(3), RankDied, r"Rank 1 called sys.exit\(3\)", 3),
        (lambda: sys.exit("bad file"), RankDied, "bad file", 1),
        (sys.exit, RankDied, "instead of returning", 0),
        (lambda: os._exit(0), RankDied, "instead of returning", 0),
    ],
)
def test_the_first_failure_is_raised_and_nothing_is_left(end, kind, message, exitcode, tmp_path):
    before = handlers()
    with pytest.raises(kind, match=message) as caught:
        spawn(end_rank_one, (end, tmp_path), nprocs=3)
    if kind is RankDied:
        assert (caught.value.rank, caught.value.exitcode) == (1, exitcode)
    else:
        cause = caught.value.__cause__
        assert (type(cause), cause.rank) == (RankFailed, 1)
        assert "in end_rank_one\n    end()" in str(cause)
        assert os.path.dirname(dist_launch.__file__) not in str(cause)
    assert len(noted_pids(tmp_path)) == 6
    assert alive(noted_pids(tmp_path)) == []
    assert handlers() == before


def test_a_rank_that_destroys_its_group_and_raises_last_is_still_the_first(tmp_path, clock):
    def body():
        note_reports(tmp_path)
        dist.barrier()
        if dist.get_rank() == 1:
            destroy_all_groups()
            wait_for_reports(tmp_path, 1, clock)
            raise KeyError("late")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyError, match="late") as caught:
        spawn(body, nprocs=2)
    assert caught.value.__cause__.rank == 1


def test_nothing_is_left_after_success(tmp_path):
    spawn(end_rank_one, (int, tmp_path), nprocs=2)
    assert len(noted_pids(tmp_path)) == 4
    assert alive(noted_pids(tmp_path)) == []


def test_a_rank_that_ignores_sigterm_is_killed(tmp_path, clock):
    def body():
        note_pid(tmp_path)
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        dist.barrier()
        if dist.get_rank() == 1:
            raise KeyError("first")
        wait_until(lambda: asked)
        clock.let_pass(2, os.getppid())
        (tmp_path / "had its time").touch()
        clock.advance(1)
        time.sleep(600)

    with pytest.raises(KeyError, match="first"):
        spawn(body, nprocs=2)
    assert (tmp_path / "had its time").exists()
    assert alive(noted_pids(tmp_path)) == []


def test_a_timeout_gives_every_ranks_stack(tmp_path, clock):
    def in_a_collective():
        def run_out():
            wait_until((tmp_path / "held").exists)
            clock.advance(3)

        once_inside("barrier", run_out)
        dist.barrier()

    def holding_the_gil():
        ctypes.PyDLL(None).system(f"touch {tmp_path}/held; sleep 600".encode())

    def body():
        note_pid(tmp_path)
        [in_a_collective, holding_the_gil][dist.get_rank()]()

    with pytest.raises(LaunchTimeout, match="after 3 s") as caught:
        spawn(body, nprocs=2, timeout=timedelta(seconds=3))
    stacks = caught.value.stacks
    assert "in_a_collective" in stacks[0]
    assert "holding_the_gil" in stacks[1]
    assert all(stack in str(caught.value) for stack in stacks.values())
    assert alive(noted_pids(tmp_path)) == []


def test_the_stacks_have_the_programs_threads_and_not_ours(clock):
    def in_a_thread():
        clock.advance(3)
        time.sleep(600)

    def body():
        if dist.get_rank() == 0:
            threading.Thread(target=in_a_thread, daemon=True).start()
        time.sleep(600)

    with pytest.raises(LaunchTimeout) as caught:
        spawn(body, nprocs=2, timeout=3)
    assert " in in_a_thread\n" in caught.value.stacks[0]
    assert caught.value.stacks[0].count("most recent call first") == 2


def test_the_signal_for_a_stack_does_not_crash_a_rank_whose_threads_are_busy():
    def descend(depth):
        return depth and descend(depth - 1)

    def body():
        loop = f"for _ in $(seq 500); do kill -{DUMP_STACK} {os.getpid()}; sleep 0.001; done"
        sender = subprocess.Popen(["bash", "-c", loop])

        def busy():
            while sender.returncode is None:
                descend(600)  # so deep that Python maps and unmaps memory for the frames

        threading.Thread(target=busy).start()
        return sender.wait()

    assert spawn(body, nprocs=1, timeout=60) == [0]


@pytest.mark.slow
def test_a_rank_with_a_call_still_queued_returns(capfd):
    def body():
        group = dist.new_group([0, 1])
        work = dist.all_reduce(torch.ones(1), group=[None, group][dist.get_rank()], async_op=True)
        with suppress(RuntimeError):
            work.wait(timedelta(seconds=0.1))
        return work.is_completed()

    assert spawn(body, nprocs=2, timeout=60) == [False, False]
    assert "was killed" not in capfd.readouterr().err


class Particular(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"step {step}: {loss}")
        self.loss = loss


def throw(make):
    raise make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Particular(3, loss=0.5),
        lambda: FileNotFoundError(errno.ENOENT, "no such thing", "data.bin"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
        lambda: subprocess.CalledProcessError(2, ["ls"]),
        lambda: torch.OutOfMemoryError("no memory"),
        lambda: RankDied("inner", 4, -9),
        lambda: LaunchTimeout("inner", {0: "stack"}),
        lambda: ValueError("x" * 3_000_000),
    ],
)
def test_an_exception_comes_back_as_it_was(make):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        spawn(throw, (make,), nprocs=1)
    assert (str(caught.value), vars(caught.value)) == (str(expected), vars(expected))
    assert str(expected) in str(caught.value.__cause__)


def test_an_exception_that_cannot_be_pickled_keeps_its_class_and_message():
    with pytest.raises(Particular, match=r"^step 3: <unlocked"):
        spawn(throw, (lambda: Particular(3, loss=threading.Lock()),), nprocs=1)


def test_what_only_the_rank_can_import_is_described(tmp_path):
    write(tmp_path, "rank_only.py", "class Odd(Exception): pass")

    def make():
        sys.path.append(str(tmp_path))
        return __import__("rank_only").Odd("strange")

    with pytest.raises(RankFailed, match=r"(?s)Rank 0 raised.*rank_only\.Odd: strange"):
        spawn(throw, (make,), nprocs=1)
    with pytest.raises(LaunchError, match="local rank 0 cannot be unpickled"):
        spawn(make, nprocs=1)


def test_a_result_that_cannot_be_pickled_names_the_rank():
    with pytest.raises(LaunchError, match=r"result of rank 2 cannot be pickled.*lock"):
        spawn(lambda: threading.Lock() if dist.get_rank() == 2 else None, nprocs=3)


def test_the_errors_are_the_familys_and_can_be_pickled():
    for error in (RankDied("a", 1, -9), RankFailed("b", 2), LaunchTimeout("c", {0: "d"})):
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, dist_world.DistributedError)
        assert (str(copy), vars(copy)) == (str(error), vars(error))


CALLER = """
import signal, sys, time, dist_launch
from launch_helpers import note_pid

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored

def body(folder):
    import torch
    note_pid(folder)
    note = lambda _: note_pid(folder)
    batches = iter(torch.utils.data.DataLoader([1], num_workers=1, worker_init_fn=note))
    time.sleep(600)

dist_launch.spawn(body, (sys.argv[1],), nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_caller_ends_everything(number, tmp_path):
    with started([sys.executable, "-c", CALLER, tmp_path]) as caller:
        wait_until(lambda: len(noted_pids(tmp_path)) == 4)
        family = [process.pid for process in psutil.Process(caller.pid).children(recursive=True)]
        assert set(noted_pids(tmp_path)) < set(family)
        caller.send_signal(number)
        finish(caller, -number)
    wait_until(lambda: not alive(family), 30)


def test_the_death_of_the_supervisor_ends_everything(tmp_path):
    def body():
        note_pid(tmp_path)
        child = subprocess.Popen(["sleep", "600"])
        note_pid(tmp_path, child.pid)
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        child.wait()

    with pytest.raises(LaunchError, match="watches the ranks was killed"):
        spawn(body, nprocs=2)
    assert len(noted_pids(tmp_path)) == 4
    wait_until(lambda: not alive(noted_pids(tmp_path)), 30)


def server_pid():
    return spawn(lambda: psutil.Process().parent().ppid(), nprocs=1)[0]


@pytest.mark.slow
def test_a_server_that_was_killed_is_replaced():
    first = server_pid()
    assert server_pid() == first
    os.kill(first, signal.SIGKILL)
    assert server_pid() != first


@pytest.mark.slow
def test_many_launches_leak_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(tmp_path)
    server, caller = psutil.Process(server_pid()), psutil.Process()

    def census():
        family = {process.pid for process in caller.children(recursive=True)}
        return family, caller.num_fds(), server.num_fds(), threading.active_count()

    wait_until(lambda: not server.children())
    before, pids, count = census(), [], 200 if FULL else 20
    for index in range(count):
        if index % 20 == 7:
            with pytest.raises(ZeroDivisionError):
                spawn(lambda: 1 / dist.get_rank(), nprocs=2)
        else:
            pids += spawn(os.getpid, nprocs=2)
    wait_until(lambda: not server.children(), 10)
    assert census() == before
    assert (len(pids), alive(pids)) == (2 * (count - count // 20), [])
    assert list(tmp_path.iterdir()) == []
