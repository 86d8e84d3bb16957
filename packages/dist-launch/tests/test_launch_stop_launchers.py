"""`stop_on_signal` under `spawn`, the command and torchrun, with signals from outside."""

import gc
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist
from launch_helpers import COMMAND, finish, free_port, run, started, wait_until, write

import dist_launch
import stopping
from dist_launch._join.rendezvous import host_store
from leaving import destroy_all_groups

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def test_spawn(tmp_path):
    options = {"nprocs": 3, "backend": "gloo", "timeout": 90}
    with ThreadPoolExecutor() as pool:
        job = pool.submit(dist_launch.spawn, stopping.work, (tmp_path,), **options)
        os.kill(stopping.wait_for_pids(tmp_path, 3, lambda: not job.done())[1], signal.SIGUSR1)
        job.result()
    stopping.assert_stopped_together(tmp_path, 3)


def test_the_command(tmp_path):
    with started([*COMMAND, "--nproc-per-node=3", stopping.__file__, tmp_path]) as job:
        stopping.wait_for_pids(tmp_path, 3, lambda: job.poll() is None)
        job.terminate()
        finish(job)
    stopping.assert_stopped_together(tmp_path, 3)


@pytest.mark.slow
def test_torchrun_which_signals_the_loaders_workers_too(tmp_path):
    flags = ["--nproc-per-node=2", f"--master-port={free_port()}"]
    with started([*TORCHRUN, *flags, stopping.__file__, tmp_path], LOOPBACK) as job:
        stopping.wait_for_pids(tmp_path, 2, lambda: job.poll() is None)
        job.terminate()
        finish(job, None)  # torchrun reports the signal, whatever the ranks do
    stopping.assert_stopped_together(tmp_path, 2)


@pytest.mark.slow
def test_an_elastic_job_outlives_sigusr1(tmp_path):
    flags = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    with started([*COMMAND, *flags, stopping.__file__, tmp_path], LOOPBACK) as job:
        stopping.wait_for_pids(tmp_path, 2, lambda: job.poll() is None)
        job.send_signal(signal.SIGUSR1)
        finish(job)
    stopping.assert_stopped_together(tmp_path, 2)


RESTARTED = """
    import os, torch.distributed as dist, dist_launch
    import torch.testing._internal.distributed.fake_pg

    # The agent's store outlives the ranks. Gloo would itself trip over its old keys there.
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)

    def meet(name):
        store.set(f"{name}/{attempt}/{rank}", "")
        store.wait([f"{name}/{attempt}/{1 - rank}"])

    with dist_launch.stop_on_signal(timeout=60) as stop:
        answers = [stop.requested() for _ in range(2 + 5 * attempt)]
        meet("counted")
        if rank == 1:
            stop.request()
            answers.append(stop.requested())
        meet("agreed")
        if rank == 0:
            answers.append(stop.requested())
    os.write(1, f"{store.add('runs', 1)} {attempt} {answers.index(True)}\\n".encode())
    meet("printed")
    os._exit(int(attempt == 0))
"""


@pytest.mark.slow
def test_a_restarted_job_does_not_see_the_earlier_stop(tmp_path):
    flags = ["--nproc-per-node=2", f"--master-port={free_port()}", "--max-restarts=1"]
    out, _ = run([*TORCHRUN, *flags, write(tmp_path, "job.py", RESTARTED)], LOOPBACK)
    assert sorted(out.splitlines()) == ["1 0 2", "2 0 2", "3 1 7", "4 1 7"]


@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.parametrize("host_stops", [True, False], ids=["after a stop", "before one"])
def test_the_stores_host_goes_away(host_stops, tmp_path):
    rank, published = dist.get_rank(), tmp_path / "port"
    if rank == 0:
        store = host_store(socket.create_server(("127.0.0.1", 0)), "127.0.0.1")
        write(tmp_path, "draft", str(store.port)).rename(published)
    wait_until(published.exists)
    port = int(published.read_text())
    if rank == 1:
        store = dist.TCPStore("127.0.0.1", port)
    destroy_all_groups()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    del store
    with dist_launch.stop_on_signal(timeout=60) as stop:
        (tmp_path / f"inside-{rank}").touch()
        wait_until((tmp_path / "inside-1").exists)
        if rank == 1:
            wait_until((tmp_path / "gone").exists)
            assert stop.requested() == host_stops
            stop.request()
            if not host_stops:
                with pytest.raises(dist_launch.LaunchError, match="store does not answer"):
                    stop.requested()
        elif host_stops:
            stop.request()
            assert stop.requested()
    if rank == 0:
        destroy_all_groups()

        def is_gone():  # the hang report holds the store until it next looks at the group
            gc.collect()
            sockets = psutil.Process().net_connections("tcp")
            return port not in [each.laddr.port for each in sockets if each.status == "LISTEN"]

        wait_until(is_gone)
        (tmp_path / "gone").touch()
