"""The ImageNet example's launcher."""

import multiprocessing
import os
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import pytest
import torch
import torch.distributed as dist
from launch_helpers import DEADLINE, free_port, run, total, write

import dist_world
from dist_launch import LaunchError, init, spawn
from dist_launch.compat import lanuch_mp_worker, launch_mp_worker

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="n would be the number of GPUs")


def arguments(**changes):
    defaults = {"dist_url": "env://", "world_size": -1, "rank": -1, "gpu": None}
    return Namespace(**{**defaults, "multiprocessing_distributed": True, **changes})


def main_worker(gpu, n, folder, args):
    """The example's own opening lines."""
    assert not dist.is_initialized()
    if args.dist_url == "env://" and args.rank == -1:
        args.rank = int(os.environ["RANK"])
    args.rank = args.rank * n + gpu
    assert (dist_world.get_rank(), dist_world.get_world_size()) == (args.rank, args.world_size)
    dist.init_process_group("gloo", args.dist_url, world_size=args.world_size, rank=args.rank)
    (folder / f"{args.rank} {gpu} {n} {total(2**args.rank)}").touch()
    dist.barrier()
    sys.exit()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("own_master", [False, True])
def test_one_node_from_the_environment(own_master, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    if own_master:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(free_port()))
    args = arguments(nprocs=3)
    lanuch_mp_worker(main_worker, tmp_path, args)
    assert (args.world_size, args.distributed) == (3, True)
    assert names(tmp_path) == ["0 0 3 7", "1 1 3 7", "2 2 3 7"]


def test_a_worker_may_choose_its_port_or_call_init(tmp_path):
    def with_port(gpu, n, port, args):
        os.environ["MASTER_PORT"] = str(port)
        main_worker(gpu, n, tmp_path, args)

    def with_init(*_):
        with init():
            assert total(1) == 3

    launch_mp_worker(with_port, free_port(), arguments(world_size=1, nprocs=3))
    assert names(tmp_path) == ["0 0 3 7", "1 1 3 7", "2 2 3 7"]
    launch_mp_worker(with_init, None, arguments(world_size=1, nprocs=3))


def test_two_nodes_with_a_url(tmp_path):
    url = f"tcp://127.0.0.1:{free_port()}"
    nodes = [arguments(dist_url=url, world_size=2, rank=rank, nprocs=2) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda args: launch_mp_worker(main_worker, tmp_path, args), nodes))
    assert names(tmp_path) == ["0 0 2 15", "1 1 2 15", "2 0 2 15", "3 1 2 15"]


@pytest.mark.parametrize(("size", "distributed"), [(1, False), (4, True)])
def test_in_place(size, distributed, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(size))
    args, calls = arguments(multiprocessing_distributed=False, gpu=2), []
    launch_mp_worker(lambda *given: calls.append(given), "config", args)
    assert calls == [(2, 1, "config", args)]
    assert (args.world_size, args.distributed) == (size, distributed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "pass --world-size"),
        ({"world_size": 2}, "pass --rank"),
        ({"dist_url": "tcp://127.0.0.1:1"}, "number of nodes"),
    ],
)
def test_what_is_missing_is_named(changes, message, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match=message):
        launch_mp_worker(main_worker, None, arguments(**changes))


HEADER = """
import argparse, logging, os, random, sys, threading

import torch
import torch.backends.cudnn as cudnn
import torch.distributed as dist

from dist_launch.compat import launch_mp_worker

os.environ["RANK"] = "0"
random.seed(5)
torch.manual_seed(5)
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
log = logging.getLogger(__name__)
parser = argparse.ArgumentParser()
parser.set_defaults(dist_url="env://", world_size=1, rank=-1, multiprocessing_distributed=True)
parser.set_defaults(nprocs=3)
PID = os.getpid()
"""

EXAMPLE = """
best, lock, noise = 0, threading.Lock(), random.Random()


class Diverged(Exception):
    pass


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with lock:
            return 7


def main():
    args = parser.parse_args()
    cudnn.benchmark = False
    log.info("caller %d", PID == os.getpid())
    launch_mp_worker(main_worker, (random.random(), torch.rand(()).item()), args)
    try:
        launch_mp_worker(diverge, Numbers(), argparse.Namespace(**vars(args) | {"nprocs": 1}))
    except Diverged as error:
        log.info("caught %s", error)


def main_worker(gpu, n, config, args):
    global best
    assert config == (random.random(), torch.rand(()).item())
    cudnn.benchmark = True
    dist.init_process_group("gloo", args.dist_url)
    draws = [None] * n
    dist.all_gather_object(draws, noise.random())
    best = len(set(draws))
    report(gpu)
    dist.barrier()


def report(gpu):
    log.info("worker %d %d %d", gpu, best, PID == os.getpid())


def diverge(gpu, n, data, args):
    assert type(data) is Numbers
    raise Diverged(data[0])


if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"]])
def test_workers_run_the_top_level_of_a_script_like_the_example(how, tmp_path):
    write(tmp_path, "train.py", HEADER + EXAMPLE)
    out, _ = run([sys.executable, *how], cwd=tmp_path)
    workers = [f"worker {gpu} 3 1" for gpu in range(3)]
    assert sorted(out.splitlines()) == ["caller 1", "caught 7", *workers]


CHANGED = """
rate, table, lock = 0, {}, threading.Lock()


class Settings:
    depth = 0


def set_rate():
    global rate
    rate = 1


def launch(worker):
    args = parser.parse_args()
    args.nprocs = 1
    launch_mp_worker(worker, None, args)


def uses_rate(*_):
    log.info("%d %r", rate, random.random() == random.Random(5).random())


def uses_table(*_):
    log.info(table["key"])


def uses_class(*_):
    log.info(Settings.depth)


def uses_late(*_):
    log.info(late)


def uses_lock(*_):
    with lock:
        log.info(PID == os.getpid())


if "__main__" == __name__ and sys.argv:
    set_rate()
    table.update(key=2)
    Settings.depth, late, lock = 3, 4, threading.Lock()
    for worker in (uses_rate, uses_table, uses_class, uses_late, lambda *_: log.info(5), uses_lock):
        launch(worker)
"""


@pytest.mark.slow
def test_workers_see_what_the_caller_did_under_the_guard(tmp_path):
    out, _ = run([sys.executable, write(tmp_path, "train.py", HEADER + CHANGED)])
    assert out.splitlines() == ["1 True", "2", "3", "4", "5", "True"]


UNGUARDED = """
os.mkdir("once")
if __name__ == "__main__":
    word = "worker"


def main_worker(gpu, n, config, args):
    cudnn.benchmark = True
    print(word, gpu)


launch_mp_worker(main_worker, None, parser.parse_args())
"""


@pytest.mark.slow
def test_a_script_without_a_guard_runs_once(tmp_path):
    out, _ = run([sys.executable, write(tmp_path, "train.py", HEADER + UNGUARDED)], cwd=tmp_path)
    assert sorted(out.splitlines()) == ["worker 0", "worker 1", "worker 2"]


def test_spawn_sends_a_module_that_is_not_a_plain_one():
    from torch.backends import cudnn

    assert spawn(lambda: cudnn is torch.backends.cudnn, nprocs=1, timeout=DEADLINE) == [True]


def use_what_is_shared(gpu, n, config, args):
    config.shared[gpu] = config.copied[gpu] = 1 + gpu
    config.model.bias.data[gpu] = 10 + gpu
    config.memory.buf[gpu] = 20 + gpu
    with config.count.get_lock():
        config.count.value += 2**gpu
    config.barrier.wait(DEADLINE)
    config.queue.put((gpu, config.view.tolist(), config.copied.sum().item()))
    if gpu == 1:
        config.pipe.send(config.inbox.get(timeout=DEADLINE).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_what_is_made_to_be_shared_is_shared(start_method, monkeypatch):
    monkeypatch.setenv("DIST_LAUNCH_START_METHOD", start_method)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    config = Namespace(shared=torch.zeros(3).share_memory_(), copied=torch.zeros(3), pipe=theirs)
    config.view, config.model = config.shared[1:], torch.nn.Linear(1, 3).share_memory()
    config.queue, config.inbox = context.Queue(), context.Queue()
    config.count, config.barrier = context.Value("i"), context.Barrier(3)
    config.memory = SharedMemory(create=True, size=3)
    try:
        config.inbox.put(torch.arange(2))
        launch_mp_worker(use_what_is_shared, config, arguments(world_size=1, nprocs=3))
        assert list(config.memory.buf[:3]) == [20, 21, 22]
    finally:
        config.memory.close()
        config.memory.unlink()
    assert (config.shared.tolist(), config.copied.tolist()) == ([1, 2, 3], [0, 0, 0])
    assert (config.model.bias.tolist(), config.count.value) == ([10, 11, 12], 7)
    reports = sorted(config.queue.get(timeout=DEADLINE) for _ in range(3))
    assert reports == [(gpu, [2, 3], 1 + gpu) for gpu in range(3)]
    assert ours.poll(0)
    assert ours.recv() == [0, 1]


def test_a_queue_for_forks_is_refused():
    queue = multiprocessing.get_context("fork").Queue()
    with pytest.raises(LaunchError, match=r"get_context\('spawn'\)"):
        launch_mp_worker(main_worker, queue, arguments(world_size=1))
