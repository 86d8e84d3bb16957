"""The hang report, on real processes. Each hang ends when the test has seen its report."""

import gc
import os
import re
import signal
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from launch_helpers import COMMAND, DEADLINE, finish, free_port, run, started, wait_until, write

import dist_collectives
import dist_launch
import dist_rankzero
from dist_launch._watch import report
from dist_launch._watch.stacks import Line, Stack

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import torch, torch.distributed as dist
import dist_collectives, dist_launch, dist_rankzero

def until(name):
    while not Path(__file__).with_name(name).exists():
        time.sleep(0.02)

def hang(name):
    Path(__file__).with_name(f"at {name}").touch()
    until(name)
"""
BUGS = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        hang("read") if rank == 1 else until("at read")  # the read
        return torch.ones(1)

with dist_launch.init() as job:
    rank = job.world.rank
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for _ in range(3):  # DDP's first steps have collectives of their own
        model(torch.ones(1)).sum().backward()
    dist_collectives.barrier()

    for batch in torch.utils.data.DataLoader(Rows()):
        model(batch).sum().backward()  # the epoch

    hang("skip") if rank == 2 else until("at skip")  # the skip
    model(torch.ones(1)).sum().backward()  # the step

    if rank == 0:
        until("at 1"), until("at 2")
        dist.all_reduce(torch.ones(1))  # only zero
    else:
        hang(str(rank))  # the evaluation
        dist.all_reduce(torch.ones(1))

    if rank == 1:
        Path(__file__).with_name("pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    until("pid")
    dist_collectives.all_reduce(1.0)  # the metric

    hang("async") if rank == 2 else until("at async")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.wait()  # the handle

    hang("group") if rank == 1 else until("at group")
    dist.new_group()  # the group
"""


@contextmanager
def reading(command, seconds="2", **env):
    """It gives a function that waits for the one report that has all the given patterns."""
    with started(command, {"DIST_LAUNCH_WATCH": seconds, **env}) as process:
        lines, expected = [], []
        reader = threading.Thread(target=lambda: [lines.append(each) for each in process.stderr])
        reader.start()

        def matching(patterns):
            reports = "".join(lines).split("dist-launch: ")[1:]
            return [r for r in reports if all(re.search(pattern, r) for pattern in patterns)]

        def expect(*patterns):
            deadline = time.monotonic() + DEADLINE
            while not matching(patterns):
                assert time.monotonic() < deadline, "".join(lines)
                assert reader.is_alive() or matching(patterns), "".join(lines)
                time.sleep(0.02)
            expected.append(patterns)

        yield expect
        assert process.wait(DEADLINE) == 0, "".join(lines)
        reader.join()
        assert all(len(matching(patterns[-1:])) == 1 for patterns in expected), "".join(lines)
        assert "and goes on waiting" not in "".join(lines)  # which dist-collectives says alone


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_common_bugs_under_torchrun(tmp_path):
    with reading([*TORCHRUN, write(tmp_path, "train.py", PRELUDE + BUGS)]) as expect:
        expect(
            r"ranks 0, 2 have waited \d+ s for rank 1\.",
            r"rank 1, not arrived:\n.*\n.*\n  train.py:\d+ in __getitem__: .*the read",
            r"ranks 0, 2, waiting in (Tensor|torch).backward:\n  train.py.*the epoch",
        )
        (tmp_path / "read").touch()
        expect(r"rank 2, not arrived:(\n.*){3}the skip", r"ranks 0-1, waiting in .*\n.*the step")
        (tmp_path / "skip").touch()
        expect(
            r"ranks 1-2, not arrived:(\n.*){3}the evaluation",
            r"rank 0, waiting in torch.distributed.all_reduce:\n.*only zero",
        )
        (tmp_path / "1").touch(), (tmp_path / "2").touch()
        expect(
            "No answer from rank 1: stopped",
            r"ranks 0, 2, waiting in dist_collectives.all_reduce:\n.*the metric",
        )
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
        expect(r"ranks 0-1, waiting in an async call:\n.*the handle")
        (tmp_path / "async").touch()
        expect(r"ranks 0, 2, waiting in torch.distributed.new_group:\n.*the group")
        (tmp_path / "group").touch()


@pytest.mark.slow
def test_a_rank_that_skips_a_step_and_finishes_is_named(tmp_path):
    program = """
with dist_launch.init() as job:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for step in range(4 if job.world.rank == 1 else 5):
        model(torch.ones(1)).sum().backward()
"""
    _, err = run([*TORCHRUN, write(tmp_path, "a.py", PRELUDE + program)], expected=1)
    assert re.search("rank 1 had finished while rank [02] was still in a collective", err)


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_on_a_frameworks_group(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    program = """
import ctypes
from leaving import destroy_all_groups
dist.init_process_group("gloo")
with dist_launch.watch():
    if dist.get_rank() == 2:  # PyDLL keeps the GIL, and opening a pipe waits for its other end
        ctypes.PyDLL(None).open(bytes(Path(__file__).with_name("pipe")), os.O_RDONLY)
    dist.barrier()
dist.barrier()
destroy_all_groups()
"""
    with reading(
        [*COMMAND, "--nproc-per-node=3", write(tmp_path, "a.py", PRELUDE + program)]
    ) as expect:
        expect("No answer from rank 2: stopped, holding the GIL", "torch.distributed.barrier")
        (tmp_path / "pipe").write_bytes(b"")


@pytest.mark.slow
def test_the_stores_host_is_stopped(tmp_path):
    program = """
with dist_launch.init() as job:
    dist.barrier()
    if job.world.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(torch.ones(1))  # the sum
"""
    command = [sys.executable, write(tmp_path, "a.py", PRELUDE + program)]
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with started(command, {**env, "RANK": 0, "GLOO_SOCKET_IFNAME": "lo"}) as host:
        with reading(command, **env, RANK=1, GLOO_SOCKET_IFNAME="lo") as expect:
            expect("No answer from the job's store. Its host, usually rank 0", "the sum")
            host.send_signal(signal.SIGCONT)
        finish(host)


@pytest.mark.slow
def test_it_is_quiet_while_ranks_are_busy_or_take_turns(capfd):
    def body():
        rank = dist.get_rank()
        with dist_rankzero.rank_zero_first():
            time.sleep(4 * (rank == 0))
        for _ in dist_collectives.lockstep(range(100)):  # always waiting, but never for long
            time.sleep(0.04 * (rank == 0))
        for _ in range(100):
            time.sleep(0.04 * (rank == 0))
            dist.all_reduce(torch.ones(1), async_op=True).wait()

    dist_launch.spawn(body, nprocs=3, timeout=DEADLINE, env={"DIST_LAUNCH_WATCH": "3"})
    assert "dist-launch: " not in capfd.readouterr().err


@pytest.mark.slow
def test_it_speaks_once_per_place_and_not_when_it_is_off(tmp_path):
    log = tmp_path / "log"

    def body():
        is_late = dist.get_rank() == 1
        with log.open("a") as sys.stderr, dist_launch.watch(0.5):
            for _ in range(2):
                if is_late:
                    wait_until(log.read_text)
                    time.sleep(1.5)
                dist.barrier()
            with dist_launch.watch(0):
                time.sleep(2 * is_late)
                dist.all_reduce(torch.ones(1))
        sys.stderr = sys.__stderr__
        return [thread.name for thread in threading.enumerate()]

    for names in dist_launch.spawn(
        body, nprocs=3, timeout=DEADLINE, env={"DIST_LAUNCH_WATCH": "0"}
    ):
        assert "dist-launch-watch" not in names
    assert log.read_text().count("dist-launch: ") == 1


def test_it_keeps_nothing_alive_that_it_has_seen():
    def step():
        activations = torch.ones(1)
        time.sleep(0.5)
        return weakref.ref(activations)

    def body():
        gc.disable()
        seen = step()
        wait_until(lambda: seen() is None, 20)

    dist_launch.spawn(body, nprocs=2, timeout=DEADLINE, env={"DIST_LAUNCH_WATCH": "0.6"})


@pytest.mark.slow
def test_the_report_comes_before_a_short_timeout(tmp_path):
    program = """
with dist_launch.init(timeout=10) as job:
    if job.world.rank == 1:
        hang("for ever")
    dist.all_reduce(torch.ones(1))
"""
    script = write(tmp_path, "a.py", PRELUDE + program)
    _, err = run([*COMMAND, "--nproc-per-node=3", script], expected=1)
    assert err.count("dist-launch: ranks 0, 2 have waited") == 1
    assert re.search(r"At the timeout, rank 1 had this stack:(\n.*)+in hang", err)


@pytest.mark.slow
def test_a_launch_that_fails_by_our_timeout_shows_the_absent_ranks(tmp_path):
    def stuck_in_the_loader():
        (tmp_path / str(dist.get_rank())).touch()
        time.sleep(DEADLINE)

    def body():
        dist_collectives.barrier()
        if dist.get_rank():
            stuck_in_the_loader()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        dist_collectives.barrier(timeout=1)

    with pytest.raises(dist_collectives.CollectiveTimeout) as caught:
        dist_launch.spawn(body, nprocs=3, timeout=DEADLINE)
    shown = str(caught.value.__cause__).partition("At the timeout, rank")[2]
    assert "in stuck_in_the_loader" in shown
    assert "watcher.py" not in shown


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_setting(monkeypatch, text):
    monkeypatch.setenv("DIST_LAUNCH_WATCH", text)
    for start in (dist_launch.watch, dist_launch.init):
        with pytest.raises(ValueError, match=r"DIST_LAUNCH_WATCH=.*or to 0"):
            start()


def answer(line, waits=False, issued=0):
    lines = [Line("train.py", line + depth, "step", "x = " + "y" * 200) for depth in range(30)]
    inside = Line("torch/utils/data/dataloader.py", 1, "_get_data", "")
    return report.Answer(
        Stack("torch.distributed.barrier", lines, inside), 61, waits, {"0": issued}
    )


def test_a_report_on_64_ranks_fits_on_a_screen():
    usual = {rank: answer(1, waits=rank != 1) for rank in range(64)}
    assert "ranks 0, 2-63, waiting in torch.distributed.barrier:" in report.text(usual, 64)
    all_differ = {rank: answer(100 * rank, waits=rank % 2 == 0) for rank in range(60)}
    lines = report.text(all_differ, 64).splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines[1:])) <= 120
    assert "for one another" in report.text({0: answer(1, True), 1: answer(50, True)}, 2)
    assert "been in one call" in report.text({0: answer(1, True), 1: answer(1, True)}, 2)


def test_on_an_accelerator_the_ranks_that_are_ahead_are_the_ones_that_wait():
    assert not report.waiting({rank: answer(rank, issued=7) for rank in range(3)})
    text = report.text({rank: answer(1, issued=7 + (rank != 1)) for rank in range(3)}, 3)
    assert "ranks 0, 2 have waited 61 s for rank 1" in text
