"""RPC between real workers."""

import json
import operator
import os
import sys
import time
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from launch_helpers import finish, free_port, listening, started, total, wait_until, write
from torch.distributed import rpc as torch_rpc

from dist_launch import LaunchError, LaunchTimeout, rpc, spawn
from dist_world.compat import get_world_info

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

prepared = []


def describe():
    return rpc.get_worker_id(), prepared


def occupy(folder):
    (folder / "busy").touch()
    wait_until((folder / "released").exists, 600)


@pytest.mark.ranks(3)
def test_three_workers_beside_a_process_group(tmp_path):
    def prepare():
        time.sleep(0.1 * dist.get_rank())
        prepared.append(10 * dist.get_rank())

    @rpc.auto_init_rpc(prepare, "w{world_rank}of{world_size}".format)
    def main(step):
        rank = dist.get_rank()
        peer = (rank + step) % 3
        assert torch_rpc.rpc_sync(f"w{peer}of3", describe) == (peer, [10 * peer])
        assert get_world_info().worker_name == torch_rpc.get_worker_info().name == f"w{rank}of3"
        assert [rpc.get_worker_id(id) for id in (None, "w2of3", 7)] == [rank, 2, 7]
        assert listening(psutil.Process()) == {"127.0.0.1"}
        return total(rank)

    assert main(2) == 3
    if dist.get_rank() == 2:
        time.sleep(0.2)
        (tmp_path / "arrived").touch()
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="w0of3 is not among"):
            rpc.barrier(["w1of3", "w2of3"])
    else:
        rpc.barrier(["w1of3", "w2of3"])
        assert (tmp_path / "arrived").exists()
    for name in ("nobody", ""):
        with pytest.raises(ValueError, match="No worker is named"):
            rpc.get_worker_id(name)
    with pytest.raises(TypeError, match="Pass a list"):
        rpc.barrier("w0of3")
    rpc.barrier()


def test_workers_that_have_returned_serve_until_all_have(capfd):
    options = torch_rpc.TensorPipeRpcBackendOptions

    def body():
        @rpc.auto_init_rpc(rpc_backend_options=options(num_worker_threads=2))
        def main():
            if dist.get_rank() == 0:
                time.sleep(1.5)
                return [torch_rpc.rpc_sync(f"worker{i}", operator.add, (i, 5)) for i in (1, 2)]
            return None

        return main()

    assert spawn(body, nprocs=3, timeout=60) == [[6, 7], None, None]
    err = capfd.readouterr().err
    assert "was killed" not in err
    assert "Traceback" not in err


def test_an_error_is_the_one_reported_even_while_a_call_is_being_served(tmp_path):
    @rpc.auto_init_rpc()
    def main():
        if dist.get_rank() == 1:
            wait_until((tmp_path / "busy").exists)
            raise KeyError("the cause")
        torch_rpc.rpc_sync("worker1", occupy, (tmp_path,), timeout=0)

    with pytest.raises(KeyError, match="the cause"):
        spawn(main, nprocs=3, timeout=60)


@pytest.mark.slow
def test_without_a_group_a_failing_worker_exits_at_once_and_records_why(tmp_path):
    source = """
        import threading, time, torch
        from dist_launch import rpc

        serving = threading.Event()

        def occupy():
            serving.set()
            time.sleep(600)

        @rpc.auto_init_rpc()
        def main():
            if rpc.get_worker_id() == 0:
                torch.distributed.rpc.rpc_async("worker1", occupy, timeout=0)
                time.sleep(600)
            serving.wait()
            raise KeyError(torch.distributed.rpc.rpc_sync("worker0", max, (3, 4)))

        main()
    """
    command = [sys.executable, write(tmp_path, "fails.py", source)]
    job = {"PMI_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job["TORCHELASTIC_ERROR_FILE"] = record = tmp_path / "error.json"
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(started(command, {**job, "PMI_RANK": rank})) for rank in range(2)
        )
        finish(second, 1)
        assert first.poll() is None
    assert json.loads(record.read_text())["message"]["message"] == "KeyError: 4"


@pytest.mark.ranks(2)
def test_a_barrier_that_times_out_raises_a_timeout_error(tmp_path):
    options = torch_rpc.TensorPipeRpcBackendOptions(num_worker_threads=1)

    @rpc.auto_init_rpc(rpc_backend_options=options)
    def main():
        if dist.get_rank() == 1:
            # Worker 0 has no thread left to answer with.
            busy = torch_rpc.rpc_async("worker0", occupy, (tmp_path,), timeout=0)
            wait_until((tmp_path / "busy").exists)
            torch_rpc._set_rpc_timeout(0.1)  # in the options it would bound the start too
            with pytest.raises(LaunchTimeout, match="RPC ran for more than"):
                rpc.barrier()
            (tmp_path / "released").touch()
            busy.wait()
        dist.barrier()
        torch_rpc.shutdown(graceful=False)

    main()


@pytest.mark.ranks(1)
def test_a_start_that_times_out_raises_a_timeout_error():
    late = mock.patch.object(torch_rpc, "init_rpc", side_effect=dist.DistStoreError("wait timeout"))
    with late, pytest.raises(LaunchTimeout) as caught:
        rpc.auto_init_rpc()(os.getpid)()
    assert isinstance(caught.value, dist.DistStoreError)


def test_before_rpc_has_started():
    assert rpc.get_worker_id(3) == 3
    for call in (rpc.get_worker_id, rpc.barrier):
        with pytest.raises(LaunchError, match="RPC is not running"):
            call()


@pytest.mark.parametrize("removed", [False, True])
def test_a_torch_without_rpc(removed, monkeypatch):
    monkeypatch.setattr(torch_rpc, "is_available", lambda: False)
    if removed:
        monkeypatch.delattr(dist, "rpc")
        monkeypatch.setitem(sys.modules, "torch.distributed.rpc", None)
    with pytest.raises(LaunchError, match="torch has no RPC"):
        rpc.auto_init_rpc()(os.getpid)()
