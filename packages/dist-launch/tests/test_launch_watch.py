"""The hang report, on real processes whose watchers go by a set clock."""

import ctypes
import gc
import os
import queue
import re
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from launch_helpers import (
    DEADLINE,
    finish,
    free_port,
    note_reports,
    run,
    started,
    wait_for_reports,
    wait_until,
    write,
)
from torch.nn.parallel import DistributedDataParallel

import dist_autograd
import dist_collectives
import dist_launch
import dist_rankzero
from clocks import once_inside
from dist_launch._watch import position, report
from dist_launch._watch.position import Line, Stack
from leaving import destroy_all_groups

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
RANKS = 3


class Scene:
    """Each rank takes its place, and stays there until the test ends it."""

    def __init__(self, folder):
        self.folder = folder

    def in_place(self):
        (self.folder / f"{dist.get_rank()} {os.getpid()}.placed").touch()

    def pids(self):
        return [int(path.stem.split()[1]) for path in sorted(self.folder.glob("*.placed"))]

    def hang(self):
        once_inside("wait", self.in_place)
        threading.Event().wait()

    def will_wait(self):
        """This rank's place is its next wait for the others."""
        thread = threading.get_ident()

        def note():
            wait_until(lambda: position.classify(position.frames_of(thread))[0] != "other")
            self.in_place()

        threading.Thread(target=note, daemon=True).start()

    def will_issue(self):
        """This rank's place is a call of torch's that stays incomplete."""

        def note():
            wait_until(lambda: (position.read_history() or position.History()).pending)
            self.in_place()

        threading.Thread(target=note, daemon=True).start()

    def hang_on(self, *ranks):
        self.hang() if dist.get_rank() in ranks else self.will_wait()


def ddp():
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    for _ in range(3):  # DDP's first steps have collectives of their own
        model(torch.ones(1)).sum().backward()
    return model


def a_slow_dataset(scene):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            dist.get_rank() == 1 and scene.hang()  # the read
            return torch.ones(1)

    model = ddp()
    for batch in torch.utils.data.DataLoader(Rows()):
        loss = model(batch).sum()
        scene.will_wait()
        loss.backward()  # the epoch


def a_skipped_step(scene):
    model = ddp()
    loss = model(torch.ones(1)).sum()
    scene.hang_on(2)  # the skip
    loss.backward()  # the step


def only_rank_zero(scene):
    scene.hang_on(1, 2)  # the evaluation
    dist.all_reduce(torch.ones(1))  # only zero


def a_handle(scene):
    dist.get_rank() == 2 and scene.hang()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    scene.will_wait()
    work.wait()  # the handle


def a_new_group(scene):
    scene.hang_on(1)
    dist.new_group()  # the group
    dist.barrier()


def a_stuck_iterable(scene):
    batches = queue.Queue()
    if dist.get_rank() == 1:
        once_inside("get", scene.in_place)
    else:
        batches.put(1)
        scene.will_wait()
    list(dist_collectives.lockstep(iter(batches.get, None)))  # the loop


def a_loaders_worker(scene):
    model, rows = ddp(), torch.utils.data.DataLoader([0], num_workers=1, collate_fn=stay)
    if dist.get_rank() == 1:
        batches = iter(rows)
        once_inside("_try_get_data", scene.in_place)
        next(batches)
    loss = model(torch.ones(1)).sum()
    scene.will_wait()
    loss.backward()


def stay(_):
    time.sleep(600)


def more_micro_batches(scene):
    model, count = ddp(), 2 if dist.get_rank() == 0 else 1
    for step in range(count):
        with model.no_sync() if step < count - 1 else nullcontext():
            total = model(torch.ones(1)).sum()
            if step == count - 1:
                once_inside("global_mean" if step else "_engine_run_backward", scene.in_place)
            dist_autograd.global_mean(total, 1).backward()


def a_receive_without_a_send(scene):
    scene.will_wait()
    dist.recv(torch.ones(1), (dist.get_rank() + 1) % RANKS)


def our_calls_on_different_groups(scene):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:  # from here on they use shared memory, which torch does not record
        dist_collectives.barrier(group=group)
    scene.will_wait()
    dist_collectives.barrier(group=groups[dist.get_rank() % 2])


def a_full_tensor(scene):
    from torch.distributed.tensor import DTensor, Shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    sharded = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    scene.hang() if dist.get_rank() == 1 else scene.will_issue()
    sharded.full_tensor()  # the checkpoint


def a_handle_that_waits_elsewhere(scene):
    dist.get_rank() == 1 and scene.hang()
    wait = dist.all_reduce(torch.ones(4), async_op=True).wait  # the start
    scene.will_issue()
    wait()


def another_collective(scene):
    scene.will_issue()
    if dist.get_rank() == 1:
        dist.broadcast(torch.ones(2, 3), 0)
    dist.all_reduce(torch.ones(5).double())


def uneven_epochs(scene):
    model = ddp()
    loss = model(torch.ones(1)).sum()
    scene.will_issue()
    dist.all_gather_object([0] * RANKS, 0) if dist.get_rank() == 2 else loss.backward()


def an_earlier_extra_call(scene):
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    for step in range(3):
        if step == 2 and dist.get_rank() == 0:
            scene.will_issue()
        dist.all_reduce(torch.ones(1))
    scene.hang()


def a_subgroup(scene):
    pair = dist.new_group([0, 1])
    scene.will_issue() if dist.get_rank() == 0 else scene.hang()
    dist.all_reduce(torch.ones(1), group=pair)


def groups_in_another_order(scene):
    groups = [dist.new_group(), dist.new_group()]
    scene.will_issue()
    dist.all_reduce(torch.ones(1), group=groups[dist.get_rank() % 2])


def each_names_another_source(scene):
    scene.will_issue()
    dist.broadcast(torch.ones(1), (dist.get_rank() + 1) % RANKS)


def fsdp_with_a_step_too_many(scene):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), mesh=mesh)
    model(torch.ones(3)).sum().backward()
    scene.will_issue()
    model(torch.ones(3)) if dist.get_rank() else dist.barrier()


DIFFERENT = r"ranks 0-2 have waited \d+ s for one another, in different calls"
SITE = r" at test_launch_watch.py:\d+\n"
# These need torch's flight recorder, which has Gloo's calls only after 2.6.
RECORDED_HANGS = {
    a_full_tensor: [r"for rank 1\.", r"0, 2, waiting in DTensor.full_tensor:\n.*the checkpoint"],
    a_handle_that_waits_elsewhere: [r"for rank 1\.", r"all_reduce\(float\[4\]\) at test_launch"],
    another_collective: [
        DIFFERENT,
        r"first differ in call 1 of group 0:\n  rank 1: broadcast\(float\[2, 3\]\)" + SITE,
        r"ranks 0, 2: all_reduce\(double\[5\]\)" + SITE,
    ],
    uneven_epochs: [DIFFERENT, "rank 2: all_gather", r"0-1: all_reduce\(float\[2\]\)" + SITE],
    an_earlier_extra_call: [r"for ranks 1-2\.", r"first differ in call 1 of group 0:\n  rank 0: "],
    a_subgroup: [r"rank 0 has waited \d+ s for rank 1\.", r"\A(?![\s\S]*rank 2)"],
    groups_in_another_order: [DIFFERENT, "call 1 of group 1: all_r", "call 1 of group 2: all_r"],
    each_names_another_source: ["been in one call", "such as src, and that the network works"],
    fsdp_with_a_step_too_many: [DIFFERENT, "rank 0: barrier", r"ranks 1-2: .*all_gather.*" + SITE],
}
HANGS = {
    a_stuck_iterable: [r"rank 1, not arrived:\n.*the loop", "waiting in dist_collectives.lockstep"],
    a_loaders_worker: [r"rank 1, not arrived:(\n.*)+waiting for a DataLoader worker"],
    more_micro_batches: [DIFFERENT, "rank 0, waiting in dist_autograd.global_mean"],
    a_receive_without_a_send: [r"waited \d+ s at the same line", "torch.distributed.recv"],
    our_calls_on_different_groups: [r"waited \d+ s at the same line", "name the same group"],
    a_slow_dataset: [
        r"ranks 0, 2 have waited \d+ s for rank 1\.",
        r"rank 1, not arrived:\n.*\n  test_launch_watch.py:\d+ in __getitem__: .*the read",
        r"ranks 0, 2, waiting in (Tensor|torch).backward:\n.*the epoch",
    ],
    a_skipped_step: [r"rank 2, not arrived:(\n.*){3}the skip", r"0-1, waiting in .*\n.*the step"],
    only_rank_zero: [
        r"ranks 1-2, not arrived:(\n.*){3}the evaluation",
        r"rank 0, waiting in torch.distributed.all_reduce:\n.*only zero",
    ],
    a_handle: [r"ranks 0-1, waiting in an async call:\n.*the handle"],
    a_new_group: [r"ranks 0, 2, waiting in torch.distributed.new_group:\n.*the group"],
}
QUICK = [a_slow_dataset, more_micro_batches, another_collective]


@contextmanager
def stderr_to(log):
    with log.open("a", buffering=1) as sys.stderr:
        try:
            yield
        finally:
            sys.stderr = sys.__stderr__


@contextmanager
def staged(body, folder, clock):
    """The ranks' process ids and their output, once each rank is in its place."""
    scene, log = Scene(folder), write(folder, "log", "")

    def on_a_rank():
        with stderr_to(log):
            body(scene)
            dist.barrier()

    with ThreadPoolExecutor() as pool:
        job = pool.submit(dist_launch.spawn, on_a_rank, nprocs=RANKS)
        try:
            wait_until(lambda: len(scene.pids()) == RANKS or (job.done() and job.result()))
            yield scene.pids(), log.read_text
        finally:  # most of these hangs have no end
            for pid in scene.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            while not job.done():
                clock.advance(5)
                time.sleep(0.05)


def only_report(clock, pids, output):
    """It comes after the default 60 s and not before, and the same wait has no second."""
    clock.let_pass(55, *pids, step=5)
    assert not output()
    clock.let_pass(60, *pids, step=5)
    assert output().count("dist-launch: ") == 1, output()
    assert "and goes on waiting" not in output()  # which dist-collectives says alone
    return output()


@pytest.mark.versions
@pytest.mark.parametrize(
    "body",
    [
        pytest.param(body, marks=[] if body in QUICK else pytest.mark.slow)
        for body in HANGS | RECORDED_HANGS
    ],
)
def test_common_bugs(body, tmp_path, clock):
    if body in RECORDED_HANGS and not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip("this torch records no calls of Gloo")
    with staged(body, tmp_path, clock) as (pids, output):
        text = only_report(clock, pids, output)
    patterns = (HANGS | RECORDED_HANGS)[body]
    assert [pattern for pattern in patterns if not re.search(pattern, text)] == [], text
    assert ("network" in text) == (body is each_names_another_source), text


def test_a_rank_that_is_stopped(tmp_path, clock):
    def body(scene):
        dist_collectives.barrier()
        scene.hang_on(1)
        dist_collectives.all_reduce(1.0)  # the metric

    with staged(body, tmp_path, clock) as (pids, output):
        stopped = psutil.Process(pids.pop(1))
        stopped.suspend()
        wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
        text = only_report(clock, pids, output)
    assert "No answer from rank 1: stopped" in text
    assert re.search(r"ranks 0, 2, waiting in dist_collectives.all_reduce:\n.*the metric", text)


def test_a_rank_that_holds_the_gil_on_a_frameworks_group(tmp_path, clock):
    def body(scene):
        dist.barrier()
        destroy_all_groups()
        dist.init_process_group("gloo")
        with dist_launch.watch():
            if dist.get_rank() == 2:  # PyDLL keeps the GIL
                stay = f"touch '2 {os.getpid()}.placed'; sleep 600"
                ctypes.PyDLL(None).system(f"cd {tmp_path}; {stay}".encode())
            scene.will_wait()
            dist.barrier()

    with staged(body, tmp_path, clock) as (pids, output):
        text = only_report(clock, pids[:2], output)
    assert "No answer from rank 2: stopped, holding the GIL" in text
    assert "torch.distributed.barrier" in text


def test_the_report_comes_before_a_short_timeout(tmp_path, clock):
    def body(scene):
        dist.barrier()
        destroy_all_groups()
        with dist_launch.init(timeout=timedelta(seconds=100)):
            scene.hang_on(1)
            dist.all_reduce(torch.ones(1))

    with staged(body, tmp_path, clock) as (pids, output):
        clock.let_pass(55, *pids, step=5)
        clock.wait_for_turns(*pids)
        assert re.findall(r"ranks 0, 2 have waited (\d+) s", output()) == ["50"]


def everyones_pid():
    return dist_collectives.all_gather(os.getpid())


def test_it_is_quiet_while_ranks_are_busy_or_take_turns(capfd, clock):
    def body():
        pids = everyones_pid()

        def work(seconds):
            if dist.get_rank() == 0:
                clock.let_pass(seconds, *pids, step=10)

        with dist_rankzero.rank_zero_first():
            work(100)
        for _ in dist_collectives.lockstep(range(10)):  # always waiting, but never for long
            work(10)
        for _ in range(10):
            work(10)
            dist.all_reduce(torch.ones(1), async_op=True).wait()

    dist_launch.spawn(body, nprocs=RANKS)
    assert "dist-launch: " not in capfd.readouterr().err


def test_it_speaks_once_per_place_and_not_when_it_is_off(tmp_path, clock):
    log = write(tmp_path, "log", "")

    def body():
        pids, scene = everyones_pid(), Scene(tmp_path)

        def be_late(watchers):
            if dist.get_rank() != 1:
                return scene.will_wait()
            wait_until(lambda: len(scene.pids()) == 2)
            clock.let_pass(60, *watchers, step=5)
            return [path.unlink() for path in tmp_path.glob("*.placed")]

        with stderr_to(log), dist_launch.watch(30):
            for _ in range(2):
                be_late(pids)
                dist.barrier()
            with dist_launch.watch(0):
                assert not is_watched()
        return is_watched()

    assert dist_launch.spawn(body, nprocs=RANKS, env={"DIST_LAUNCH_WATCH": "0"}) == [False] * RANKS
    assert log.read_text().count("dist-launch: ") == 1


def is_watched():
    watchers = [thread for thread in threading.enumerate() if thread.name == "dist-launch-watch"]
    for thread in watchers:
        thread.join(20)
    return any(thread.is_alive() for thread in watchers)


@pytest.mark.slow
def test_under_torchrun_by_the_real_clock(tmp_path):
    """Then rank 1 finishes in place of making the call, and is named for that too."""
    source = """
        import os, torch, dist_launch
        from launch_helpers import wait_until

        with dist_launch.init() as job, dist_launch.watch(0.5):
            if job.world.rank == 1:
                wait_until(lambda: "the sum" in open("log").read())
            else:
                torch.distributed.all_reduce(torch.ones(1))  # the sum
    """
    command = ["sh", "-c", '"$@" 2>log', "-", *TORCHRUN, write(tmp_path, "a.py", source)]
    run(command, expected=1, cwd=tmp_path)
    text = (tmp_path / "log").read_text()
    assert re.search(r"rank 0 has waited \d+ s for rank 1\.", text)
    assert "rank 1 had finished while rank 0 was still in a collective" in text


@pytest.mark.slow
def test_the_stores_host_is_stopped(tmp_path):
    source = """
        import os, signal, sys, torch, dist_launch

        dist_launch._watch.watcher._STORE_TIMEOUT = 1
        sys.stderr = open(f"log{os.environ['RANK']}", "w")
        with dist_launch.init() as job:
            torch.distributed.barrier()
            if job.world.rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            torch.distributed.all_reduce(torch.ones(1))  # the sum
    """
    command, log = [sys.executable, write(tmp_path, "a.py", source)], write(tmp_path, "log1", "")
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "DIST_LAUNCH_WATCH": 0.5}
    with (
        started(command, env | {"RANK": 0}, cwd=tmp_path) as host,
        started(command, env | {"RANK": 1}, cwd=tmp_path) as other,
    ):
        shown = r"No answer from the job's store\. Its host, usually rank 0(\n|.)*the sum"
        wait_until(lambda: re.search(shown, log.read_text()))
        wait_until(lambda: psutil.Process(host.pid).status() == psutil.STATUS_STOPPED)
        host.send_signal(signal.SIGCONT)
        finish(other), finish(host)


def test_it_keeps_nothing_alive_that_it_has_seen(clock):
    def step():
        activations = torch.ones(1)
        clock.wait_for_turns(os.getpid())
        return weakref.ref(activations)

    def body():
        gc.disable()
        seen = step()
        wait_until(lambda: seen() is None, 20)

    dist_launch.spawn(body, nprocs=2)


def our_timeout():
    dist_collectives.barrier(timeout=0.1)


def torchs_timeout():
    dist.barrier(async_op=True).wait(timedelta(seconds=0.1))


@pytest.mark.parametrize("wait", [our_timeout, torchs_timeout])
def test_a_launch_that_fails_by_a_timeout_shows_the_absent_ranks(wait, tmp_path, clock):
    def stuck_in_the_loader():
        (tmp_path / str(dist.get_rank())).touch()
        if dist.get_rank() == 1:
            wait_for_reports(tmp_path, 1, clock)
            clock.let_pass(4, os.getppid())
        time.sleep(DEADLINE)

    def body():
        note_reports(tmp_path)
        dist_collectives.barrier()
        if dist.get_rank():
            stuck_in_the_loader()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        wait()

    with pytest.raises(RuntimeError, match=r"(?i)timed out") as caught:
        dist_launch.spawn(body, nprocs=3)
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
    return position.Answer(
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
    assert "at the same line" in report.text({0: answer(1, True), 1: answer(1, True)}, 2)


def test_on_an_accelerator_the_ranks_that_are_ahead_are_the_ones_that_wait():
    assert not report.waiting({rank: answer(rank, issued=7) for rank in range(3)})
    text = report.text({rank: answer(1, issued=7 + (rank != 1)) for rank in range(3)}, 3)
    assert "ranks 0, 2 have waited 61 s for rank 1" in text
