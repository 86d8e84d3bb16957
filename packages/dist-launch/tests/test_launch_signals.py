"""Signals to a script that has called `spawn`."""

import os
import signal
import sys

import pytest
from launch_helpers import alive, finish, noted_pids, python_going_by, started, wait_until

CALLER = """
import os, pathlib, signal, sys, threading, dist_launch
from launch_helpers import note_pid, wait_until

def body(seconds):
    rank, seen = os.environ["RANK"], []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: seen.append(number))
    note_pid(".")
    wait_until(lambda: seen)
    pathlib.Path(f"told.{rank}").touch()
    if rank == "1":
        wait_until(lambda: pathlib.Path("saved.0").exists())
        dist_launch._clock.current.let_pass(seconds, os.getppid())
    pathlib.Path(f"saved.{rank}").touch()
    return seen[0]

def launch(seconds=4, **options):  # longer than the ranks get after a failure
    print(dist_launch.spawn(body, (seconds,), nprocs=2, **options))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
exec(sys.argv[1])
"""
IN_A_THREAD = "threading.Thread(target=launch).start()"
OWN_HANDLER = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); launch()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "number", "status", "out", "saved"),
    [
        ("launch()", signal.SIGTERM, -signal.SIGTERM, "", 2),
        ("launch(0)", signal.SIGUSR1, 0, f"{[int(signal.SIGUSR1)] * 2}\n", 2),
        ("launch(10**6, shutdown_timeout=0)", signal.SIGTERM, -signal.SIGTERM, "", None),
        (OWN_HANDLER, signal.SIGTERM, 7, "", 2),
        (IN_A_THREAD, signal.SIGTERM, -signal.SIGTERM, "", 2),
    ],
    ids=["stop", "go on", "no time", "own handler", "thread"],
)
def test_ranks_get_the_signal_and_time_to_save(code, number, status, out, saved, tmp_path, clock):
    with started([*python_going_by(clock, CALLER), code], cwd=tmp_path) as caller:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        caller.send_signal(number)
        caller.wait(90)
        if code != IN_A_THREAD:  # a scheduler kills what is left when the script has gone
            assert alive(noted_pids(tmp_path)) == []
        printed, err = finish(caller, status)
    assert printed == out
    assert len(list(tmp_path.glob("saved.*"))) == saved if saved else "in time were killed" in err


@pytest.mark.slow
def test_a_second_interrupt_ends_the_wait(tmp_path, clock):
    code = "launch(10**6, shutdown_timeout=None)"
    with started([*python_going_by(clock, CALLER), code], cwd=tmp_path) as caller:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        caller.send_signal(signal.SIGINT)
        wait_until(lambda: (tmp_path / "saved.0").exists() and (tmp_path / "told.1").exists())
        caller.send_signal(signal.SIGINT)
        finish(caller, -signal.SIGINT)
    assert alive(noted_pids(tmp_path)) == []


@pytest.mark.slow
def test_an_interrupt_ends_a_rank_that_is_stopped(tmp_path, clock):
    code = "launch(0, shutdown_timeout=None)"
    with started([*python_going_by(clock, CALLER), code], cwd=tmp_path) as caller:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        os.kill(noted_pids(tmp_path)[0], signal.SIGSTOP)
        caller.send_signal(signal.SIGINT)
        finish(caller, -signal.SIGINT)
    assert len(list(tmp_path.glob("saved.*"))) == 2


def test_a_lost_fork_server_sends_its_caller_no_sigpipe():
    code = """
import signal, socket
from dist_launch._run.forkserver import _Server
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
server = object.__new__(_Server)
server.socket, theirs = socket.socketpair()
theirs.close()
assert not server.request([0], [])
"""
    with started([sys.executable, "-c", code]) as process:
        finish(process)


def test_a_handler_that_python_does_not_know_of_is_left_alone():
    code = """
import faulthandler, signal
from dist_launch._run.caller import unhandled_signals
faulthandler.register(signal.SIGUSR1)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGQUIT, print)
assert unhandled_signals() == {signal.SIGTERM, signal.SIGUSR2}, unhandled_signals()
"""
    with started([sys.executable, "-c", code]) as process:
        finish(process)
