"""What real training scripts do, and the machines that they run on."""

import contextlib
import io
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from launch_helpers import alive, note_pid, noted_pids, wait_until, write
from torch.nn.attention import SDPBackend

from dist_launch import LaunchTimeout, spawn
from dist_launch._run import platform, rank
from dist_launch._run.messages import Channel, Output


def test_torchs_settings_and_operators_are_the_ranks_own():
    paths = """
        backends backends.cudnn backends.mkldnn backends.quantized
        backends.cuda.matmul backends.cuda.cufft_plan_cache backends.cuda.SDPAParams
        ops ops.aten ops.aten.add ops.aten.add.Tensor classes
    """.split()  # noqa: SIM905
    if hasattr(torch.backends.cudnn, "conv"):
        paths += ["backends.opt_einsum", "backends.cudnn.conv", "backends.mkldnn.matmul"]
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def find(path):
        return eval(f"torch.{path}", {"torch": torch})

    def body(objects):
        cudnn.benchmark = matmul.allow_tf32 = True
        assert torch.backends.cudnn.benchmark
        assert torch.backends.cuda.matmul.allow_tf32
        return [path for path in paths if objects[path] is not find(path)], SDPBackend.MATH

    assert spawn(body, ({p: find(p) for p in paths},), nprocs=1) == [([], SDPBackend.MATH)]


def test_a_module_that_replaces_itself_under_another_name(monkeypatch, tmp_path):
    source = """
        import sys, types
        class Settings(types.ModuleType):
            answer = property(lambda self: 42)
        sys.modules[__name__] = Settings("another name")
    """
    monkeypatch.syspath_prepend(write(tmp_path, "replaces_itself.py", source).parent)
    module = __import__("replaces_itself")
    assert type(module) is not types.ModuleType
    assert spawn(lambda: module.answer, nprocs=1) == [42]


def test_variables_that_only_look_like_a_launchers_are_kept(monkeypatch):
    kept = {"ROLE_ARN": "arn", "ROLE_SESSION_NAME": "me", "TORCHELASTIC_OWN": "1"}
    for name, value in {**kept, "ROLE_RANK": "9"}.items():
        monkeypatch.setenv(name, value)
    (env,) = spawn(lambda: dict(os.environ), nprocs=1)
    assert {name: env.get(name) for name in [*kept, "ROLE_RANK"]} == {**kept, "ROLE_RANK": "0"}


def test_each_rank_has_an_error_file_for_as_long_as_the_launch():
    def body():
        from torch.distributed.elastic.multiprocessing.errors import record

        with contextlib.suppress(KeyError):
            record(lambda: {}[dist.get_rank()])()
        path = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
        dist.barrier()
        return path, json.loads(path.read_text())["message"]["message"]

    paths, messages = zip(*spawn(body, nprocs=3), strict=True)
    assert messages == ("KeyError: 0", "KeyError: 1", "KeyError: 2")
    assert not paths[0].parent.exists()


@pytest.mark.slow
def test_the_temporary_directory_may_be_replaced(monkeypatch, tmp_path):
    # The module stands for torch._dynamo, which an optimizer has the server import. That is slow.
    write(tmp_path, "asks_for_tmp.py", "import tempfile; tempfile.gettempdir()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("dist_launch._run.caller._preload", {"asks_for_tmp"})
    monkeypatch.setenv("TORCH_A_SERVER_OF_ITS_OWN", "1")
    for name in ("old", "new"):
        (folder := tmp_path / name).mkdir()
        monkeypatch.setenv("TMPDIR", str(folder))
        seen = spawn(lambda: ("asks_for_tmp" in sys.modules, tempfile.gettempdir()), nprocs=1)
        assert seen == [(True, str(folder))]
        shutil.rmtree(folder)


@pytest.mark.slow
def test_a_rank_holds_one_copy_of_a_large_argument():
    def memory(_):
        return psutil.Process().memory_info().rss

    size = 50_000_000
    (without,) = spawn(memory, (None,), nprocs=1)
    for data in (torch.ones(size, dtype=torch.uint8), [torch.ones(250_000) for _ in range(50)]):
        assert spawn(memory, (data,), nprocs=1)[0] - without < 1.5 * size


def test_a_rank_that_is_stopped_within_its_result_times_out(tmp_path, clock):
    def body():
        note_pid(tmp_path)
        rank.supervisor.socket.sendall(framed(Output(1, "x" * 100_000))[:50_000])
        os.kill(os.getpid(), signal.SIGSTOP)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(spawn, body, nprocs=1, timeout=2)
        process = psutil.Process(*wait_until(lambda: noted_pids(tmp_path)))
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        clock.advance(2)
        assert isinstance(job.exception(), LaunchTimeout)
    assert alive(noted_pids(tmp_path)) == []


def framed(message):
    data = pickle.dumps(message)
    return len(data).to_bytes(8, "big") + b"\0" + data


def test_a_signal_handler_does_not_send_into_the_middle_of_a_message():
    ours, theirs = socket.socketpair()
    sender, received, large = Channel(ours), [], bytes(5_000_000)
    handled = threading.Event()

    def handle(*_):
        sender.send("nested")
        handled.set()

    def receive():
        theirs.recv(1, socket.MSG_PEEK)
        while not handled.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)
        channel = Channel(theirs)
        received.extend([channel.receive(), channel.receive()])

    previous = signal.signal(signal.SIGURG, handle)
    thread = threading.Thread(target=receive, daemon=True)
    with ours, theirs:
        try:
            thread.start()
            sender.send(large)
            thread.join(60)
        finally:
            signal.signal(signal.SIGURG, previous)
    assert received == [large, "nested"]


V1 = {"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("line", "mount", "files", "threads"),
    [
        ("0::/", "/ cgroup2", {"cpu.max": "400000 100000"}, [4, 2, 1]),
        ("0::/a/b", "/ cgroup2", {"a/cpu.max": "7 2", "a/b/cpu.max": "9 1"}, [4, 2, 1]),
        ("0::/a", "/ cgroup2", {"a/cpu.max": "max 100000"}, [None, 64, 25]),
        ("0::/", "/ cgroup2", {"cpu.max": "5000 100000"}, [1, 1, 1]),
        ("3:cpu,cpuacct:/docker/x", "/docker/x cgroup", V1, [4, 2, 1]),
        ("3:cpu:/", "/ cgroup", {**V1, "cpu.cfs_quota_us": "-1"}, [None, 64, 25]),
        ("3:cpuset:/", "/ cgroup", V1, [None, 64, 25]),
    ],
)
def test_threads_go_by_a_containers_quota(line, mount, files, threads, monkeypatch, tmp_path):
    root, kind = mount.split()
    write(tmp_path, "cgroup", f"9:memory:/other\n{line}\n")
    write(tmp_path, "mountinfo", f"3 2 0:9 {root} {tmp_path}/fs rw shared:1 - {kind} none rw\n")
    for name, text in files.items():
        write(tmp_path / "fs", name, f"{text}\n")
    monkeypatch.setattr(platform, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    assert [platform.threads_per_rank(nprocs) for nprocs in (1, 2, 5)] == threads


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a processor")
def test_waiting_for_a_processor_does_not_use_up_the_time_to_exit():
    core = {min(os.sched_getaffinity(0))}
    spin = ["sh", "-c", "while :; do :; done"]
    processes = [subprocess.Popen(command) for command in (spin, spin, ["sleep", "600"])]
    _, starved, asleep = (process.pid for process in processes)
    try:
        for process in processes:
            os.sched_setaffinity(process.pid, core)
        os.setpriority(os.PRIO_PROCESS, starved, 19)
        clocks, start = [platform.OwnTime(starved), platform.OwnTime(asleep)], time.monotonic()
        wait_until(lambda: [clock.read() for clock in clocks][1] > 1)
        assert clocks[0].read() < 0.75 * (time.monotonic() - start)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_rank_may_wrap_its_standard_streams_again(tmp_path):
    def body():
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
        sys.stderr = io.TextIOWrapper(sys.stderr.detach(), encoding="utf-8")
        print("é", sys.stdout.seekable(), sys.stdout.name, flush=True)

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        spawn(body, nprocs=1)  # so its streams are pipes
    assert text.getvalue() == "é False <stdout>\n"


def test_a_global_that_only_the_body_of_a_class_reads():
    names = {"__name__": "__main__", "WIDTH": 7, "DEPTH": 2}
    source = """
        def body():
            class Config:
                width = WIDTH
                class Inner:
                    depth = DEPTH
            return Config.width, Config.Inner.depth
    """
    exec(textwrap.dedent(source), names)
    assert spawn(names["body"], nprocs=1) == [(7, 2)]
