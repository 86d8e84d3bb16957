"""What a rank is given, and what comes back."""

import contextlib
import dataclasses
import importlib.util
import io
import logging
import os
import pickle
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from launch_helpers import free_port, listening, run, total, wait_until, write

import dist_world
from dist_launch import LaunchError, init, spawn
from dist_launch._run.platform import cpu_count


@pytest.mark.parametrize("size", [1, 3])
def test_results_come_in_rank_order_from_a_working_group(size):
    offset = 100

    def body(a, *, b):
        return dist.get_rank(), total(dist.get_rank() + 1), a + b + offset

    expected = [(rank, size * (size + 1) // 2, 112) for rank in range(size)]
    assert spawn(body, (5,), {"b": 7}, nprocs=size) == expected


def test_the_default_is_one_rank_for_each_gpu_or_one():
    size = torch.cuda.device_count() or 1
    assert spawn(dist.get_world_size) == [size] * size


def test_torchruns_variables_replace_an_outer_launchers(monkeypatch):
    outer = {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "NODE_RANK": "1",
        "MASTER_ADDR": "elsewhere.invalid",
        "MASTER_PORT": "1",
        "OMPI_COMM_WORLD_RANK": "3",
        "SLURM_PROCID": "2",
        "SLURM_JOB_ID": "77",
        "DIST_WORLD_LAUNCHER": "none",
        "TORCHELASTIC_ERROR_FILE": "/nowhere",
        "GLOO_SOCKET_IFNAME": "no-such-interface",
    }
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    results = spawn(lambda: (dict(os.environ), dist_world.detect(os.environ)), nprocs=3)
    for rank, (env, world) in enumerate(results):
        port = int(env["MASTER_PORT"])
        assert world == dist_world.WorldInfo(rank, 3, rank, 3, 0, 1, "127.0.0.1", port, "torchrun")
        assert (env["ROLE_RANK"], env["TORCHELASTIC_RESTART_COUNT"]) == (str(rank), "0")
        assert [name for name in outer if env.get(name) == outer[name]] == ["SLURM_JOB_ID"]
    assert os.environ["RANK"] == "5"


def test_each_launch_has_the_callers_current_state(monkeypatch, tmp_path):
    def state():
        import beside_the_caller

        added = os.environ.get("FROM_CALLER"), os.environ["ADDED"]
        return os.getpid(), (*added, os.getcwd(), beside_the_caller.NAME, sys.argv)

    pids = set()
    for name in ("first", "second"):
        folder = write(tmp_path / name, "beside_the_caller.py", f"NAME = {name!r}").parent
        monkeypatch.syspath_prepend(folder)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("FROM_CALLER", name)
        monkeypatch.setattr(sys, "argv", ["script", name])
        ((pid, seen),) = spawn(state, nprocs=1, env={"ADDED": name * 2})
        assert seen == (name, name * 2, str(folder), name, ["script", name])
        pids.add(pid)
    monkeypatch.delenv("FROM_CALLER")
    assert spawn(lambda: {"FROM_CALLER", "ADDED"} & set(os.environ), nprocs=1) == [set()]
    assert len(pids) == 2


def test_a_module_edited_within_the_same_second_is_seen(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)

    def read():
        sys.dont_write_bytecode = False
        return importlib.import_module("edited").VALUE

    module = write(tmp_path, "edited.py", "VALUE = 1")
    os.utime(module, (1000.1, 1000.1))
    assert spawn(read, nprocs=1) == [1]
    os.utime(importlib.util.cache_from_source(module), (1000.2, 1000.2))
    module.write_text("VALUE = 2")
    os.utime(module, (1000.3, 1000.3))
    assert spawn(read, nprocs=1) == [2]


def test_a_module_that_is_not_on_the_path_is_found(monkeypatch, tmp_path):
    path = write(tmp_path, "config.py", "def answer(): return 42")
    spec = importlib.util.spec_from_file_location("loaded_by_path", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert spawn(module.answer, nprocs=2) == [42, 42]


def test_random_states_are_unrelated():
    def draw():
        values = [random.random(), torch.rand((), dtype=torch.float64).item()]
        if importlib.util.find_spec("numpy"):
            values.append(importlib.import_module("numpy.random").rand())
        return values

    draws = [value for _ in range(2) for values in spawn(draw, nprocs=3) for value in values]
    assert len(set(draws)) == len(draws) >= 12


def test_threads_are_shared_out(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    share = max(1, cpu_count() // 2)
    assert spawn(torch.get_num_threads, nprocs=2) == [share, share]


@pytest.mark.slow
def test_what_is_read_at_start_up_follows_the_caller_too():
    def state():
        return torch.get_num_threads(), hash("text"), os.umask(0)

    before = os.umask(0o027)
    try:
        results = spawn(state, nprocs=2, env={"OMP_NUM_THREADS": "3", "PYTHONHASHSEED": "7"})
    finally:
        os.umask(before)
    out, _ = run([sys.executable, "-c", "print(hash('text'))"], {"PYTHONHASHSEED": 7})
    assert results == [(3, int(out), 0o027)] * 2


@pytest.mark.slow
def test_output_goes_where_the_callers_goes_now(capfd):
    def speak(word):
        print(word, dist.get_rank())
        os.write(2, f"low {word}\n".encode())

    spawn(speak, ("file",), nprocs=2)
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == ["file 0", "file 1"]
    assert err.count("low file\n") == 2
    with contextlib.redirect_stdout(io.StringIO()) as text:
        spawn(speak, ("é",), nprocs=2)
        spawn(lambda: print("é" * 300_000, end=""), nprocs=1)
    *lines, long = text.getvalue().split("\n")
    assert (sorted(lines), long) == (["é 0", "é 1"], "é" * 300_000)
    assert capfd.readouterr().out == ""


def test_tensors_of_every_kind_travel_both_ways():
    base = torch.arange(12.0).view(3, 4)
    sent = {
        "base": base,
        "column": base[:, 1],
        "bytes": base.view(torch.uint8),
        "empty": torch.empty(0, 3),
        "complex": torch.tensor([1 + 2j]).conj(),
        "uint16": torch.tensor([1, 60000], dtype=torch.uint16),
        "bfloat16": torch.tensor([1.5, -3], dtype=torch.bfloat16),
        "parameter": torch.nn.Parameter(torch.tensor([2.0, 3.0])),
    }
    ((back, loss),) = spawn(lambda: (sent, (sent["parameter"] ** 2).sum()), nprocs=1)
    sparse = spawn(lambda: base.to_sparse(), nprocs=1)[0]
    assert torch.equal(sparse.to_dense(), base)
    for name, tensor in sent.items():
        assert (type(back[name]), back[name].dtype) == (type(tensor), tensor.dtype)
        assert back[name].tolist() == tensor.tolist()
    assert loss.item() == 13
    back["base"][2, 1] = -1
    assert (back["column"][2], base[2, 1]) == (-1, 9)


def test_large_arguments_and_results():
    data = torch.arange(12_000_000, dtype=torch.int32)
    results = spawn(lambda x: x + dist.get_rank(), (data,), nprocs=2)
    assert [torch.equal(result, data + rank) for rank, result in enumerate(results)] == [True] * 2


def test_a_class_that_comes_back_is_the_callers_untouched():
    @dataclasses.dataclass
    class Point:
        x: int

        def double(self):
            return 2 * self.x

    method = Point.double
    assert spawn(lambda: Point(dist.get_rank()), nprocs=2) == [Point(0), Point(1)]
    assert Point.double is method


def test_a_launch_listens_on_loopback_only():
    def addresses():
        dist.new_group([0, 1])
        supervisor = psutil.Process().parent()
        return listening(psutil.Process()), listening(supervisor), listening(supervisor.parent())

    expected = {"127.0.0.1"}, {"127.0.0.1"}, set()
    assert spawn(addresses, nprocs=2, master_addr="elsewhere.invalid") == [expected] * 2


def test_a_chosen_port_is_used_and_held():
    port = free_port()

    def nested():
        with pytest.raises(LaunchError, match=f"Cannot listen on port {port}"):
            spawn(dist.get_rank, nprocs=1, master_port=port)
        return init().world.master_port, spawn(lambda: total(dist.get_rank()), nprocs=3)

    assert spawn(nested, nprocs=1, master_port=port) == [(port, [3, 3, 3])]
    assert spawn(lambda: os.environ["MASTER_PORT"], nprocs=1, master_port=port) == [str(port)]


def test_two_launches_at_once(tmp_path):
    def body(size):
        Path(tmp_path, str(size)).touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        return total(dist.get_rank() + 1)

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda size: spawn(body, (size,), nprocs=size), (2, 3))
    assert list(results) == [[3, 3], [6, 6, 6]]


@pytest.mark.slow
def test_fresh_interpreters_on_request(capfd):
    def body():
        print("from", dist.get_rank())
        return total(dist.get_rank() + 1), "dist-launch:run_rank" in psutil.Process().cmdline()

    assert spawn(body, nprocs=2, start_method="spawn") == [(3, True)] * 2
    assert sorted(capfd.readouterr().out.splitlines()) == ["from 0", "from 1"]
    assert spawn(body, nprocs=1) == [(1, False)]


@pytest.mark.slow
def test_fresh_interpreters_where_there_is_no_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert spawn(lambda: "dist-launch:run_rank" in psutil.Process().cmdline(), nprocs=1) == [True]


def test_a_rank_finishes_its_threads_and_exit_handlers(tmp_path):
    def body():
        import atexit

        atexit.register((tmp_path / "handler").touch)
        threading.Timer(0.3, (tmp_path / "thread").touch).start()
        atexit.unclosed = (tmp_path / "file").open("w")
        atexit.unclosed.write("buffered")

    spawn(body, nprocs=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "handler", "thread"]
    assert (tmp_path / "file").read_text() == "buffered"


@pytest.mark.slow
def test_a_script_needs_no_guard():
    source = """
import pickle, torch, dist_launch
from torch.utils.data import DataLoader
print("top")
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index
def load():
    data = pickle.loads(pickle.dumps(Squares()))
    return [
        [int(x) for x in DataLoader(data, num_workers=1, multiprocessing_context=c)]
        for c in ("fork", "spawn")
    ]
print(dist_launch.spawn(load, nprocs=1))
"""
    out, _ = run([sys.executable, "-c", source])
    assert out == "top\n[[[0, 1, 4, 9], [0, 1, 4, 9]]]\n"


def test_a_module_that_spawns_on_import_is_stopped(monkeypatch, tmp_path):
    source = "import dist_launch\ndef work(): pass\ndist_launch.spawn(work, nprocs=1)"
    monkeypatch.syspath_prepend(write(tmp_path, "spawns_on_import.py", source).parent)
    with pytest.raises(LaunchError, match="calls spawn when it is imported"):
        importlib.import_module("spawns_on_import")


def test_importing_has_no_side_effect_and_needs_no_torch():
    source = """
import os, sys, threading
before = dict(os.environ)
import dist_launch, dist_launch.compat, dist_launch._pytest_plugin, dist_launch._cli.main
print(before == os.environ, threading.active_count(), {"torch", "dist_launch.rpc"} & {*sys.modules})
"""
    assert run([sys.executable, "-c", source])[0] == "True 1 set()\n"


@pytest.mark.slow
def test_the_default_count_of_ranks_is_taken_with_the_added_variables():
    assert spawn(dist.get_world_size, env={"CUDA_VISIBLE_DEVICES": ""}) == [1]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"fn": 3}, TypeError, "not callable"),
        ({"args": "text"}, TypeError, "Pass a tuple"),
        ({"kwargs": [1]}, TypeError, "Pass a dict"),
        ({"nprocs": 0}, ValueError, "nprocs=0"),
        ({"nprocs": 2.0}, TypeError, "not an integer"),
        ({"nprocs": True}, TypeError, "not an integer"),
        ({"node_rank": 1}, ValueError, "With nnodes=1"),
        ({"nnodes": 2}, ValueError, "master_addr"),
        ({"master_port": 70000}, ValueError, "1 to 65535"),
        ({"timeout": -1}, ValueError, "timeout=-1"),
        ({"shutdown_timeout": -1}, ValueError, "shutdown_timeout=-1"),
        ({"shutdown_timeout": "5"}, TypeError, "shutdown_timeout='5'"),
        ({"env": {"A": 1}}, TypeError, "strings"),
        ({"env": {"A=": ""}}, ValueError, "no variable can be"),
        ({"backend": 3}, TypeError, "not a name"),
        ({"backend": "glue"}, ValueError, "'glue' is not a backend"),
        ({"start_method": "thread"}, ValueError, "not a start method"),
        ({"args": (threading.Lock(),)}, LaunchError, "cannot be pickled for the ranks"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        spawn(**{"fn": time.time, "nprocs": 1, **options})


def test_a_job_can_be_returned():
    (job,) = spawn(init, nprocs=1, backend="gloo")
    assert (job.device, job.world.world_size) == (torch.device("cpu"), 1)
    assert pickle.loads(pickle.dumps(job)) == job
    assert type(job).__module__ == "dist_launch._job"  # which saved pickles name


def test_a_logger_keeps_its_level_and_filters():
    logger, lock = logging.getLogger("spawned"), threading.Lock()
    logger.setLevel(logging.DEBUG)
    logger.filters = [logging.Filter("spawned"), lambda record: not lock.locked()]
    results = spawn(lambda: (logger.level, [f.name for f in logger.filters]), nprocs=1)
    assert results == [(logging.DEBUG, ["spawned"])]  # what cannot be pickled stays behind
