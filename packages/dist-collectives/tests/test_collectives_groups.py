"""Groups of every origin, and company of torch's own collectives."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import dist_collectives as dc
import dist_world
from routes import CUDA, HOST, on_each_route, on_ranks, place

pytestmark = pytest.mark.versions


@on_ranks(3)
def test_roots_are_global_ranks_and_outsiders_are_refused():
    rank, _ = place()
    pair, single = dist.new_group([1, 2]), dist.new_group([2])
    if rank == 0:
        with pytest.raises(dc.GroupError, match="Rank 0 is not a member"):
            dc.barrier(group=pair)
        return
    assert dc.broadcast(rank, group=pair) == 1
    assert dc.broadcast(rank, 2, group=pair) == dc.broadcast(rank, group_src=1, group=pair) == 2
    with pytest.raises(dc.ArgumentError, match="src=0 is not in the group"):
        dc.broadcast(rank, 0, group=pair)
    with pytest.raises(dc.MismatchError, match=r"(?s)group of ranks 1-2.*rank 2 "):
        dc.barrier(group=pair) if rank == 1 else dc.all_reduce(1, group=pair)
    if rank == 2:
        assert dc.gather(5, 2, group=single) == [5]


@on_each_route(3, routes=HOST)
def test_a_group_destroyed_and_made_again(tmp_path):
    rank, _ = place()
    old = dist.new_group()
    assert dc.all_reduce(1, group=old) == dc.all_reduce(1) == 3
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        url = f"file://{tmp_path}/store"
        dist.init_process_group("gloo", init_method=url, rank=2 - rank, world_size=2)
        assert dc.all_gather(rank) == [2, 1]
        with pytest.raises(dc.GroupError, match="destroyed"):
            dc.barrier(group=old)


@on_each_route(3, routes=HOST)
def test_a_group_may_be_destroyed_while_gloos_thread_has_tensors_to_free(tmp_path):
    """That thread needs the GIL for it, which torch 2.6 holds while it waits for the thread."""
    rank, _ = place()
    group = dist.new_group()
    assert dc.all_reduce(1, group=group) == 3
    while rank and not (tmp_path / "destroyed").exists():
        time.sleep(0.01)
    dist.all_reduce(torch.ones(3), group=group, async_op=True)
    dist.destroy_process_group(group)
    (tmp_path / "destroyed").touch()
    del group
    assert dc.all_reduce(1) == 3


@on_ranks(2, 3, routes=["gloo_only", "hosts", "shm", *CUDA])
def test_calls_interleave_with_raw_collectives_and_ddp():
    rank, size = place()
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model.module.weight.register_hook(lambda grad: dc.all_reduce(grad, "max"))
    for step in range(5):
        raw = torch.full((50_000,), float(rank))
        pending = dist.all_reduce(raw, async_op=True)
        assert dc.all_gather(torch.full((9000,), rank + step)).unique().numel() == size
        model.zero_grad()
        model(torch.tensor([[rank + 1.0]])).backward()
        pending.wait()
        assert raw.unique().item() == sum(range(size))
        assert model.module.weight.grad.item() == pytest.approx(size)


@on_ranks(3, routes=HOST)
def test_node_group():
    rank, _ = place()
    node = rank // 2
    os.environ.update(GROUP_RANK=str(node), GROUP_WORLD_SIZE="2")
    os.environ.update(LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE=str(2 - node))
    group = dc.node_group()
    assert dc.all_gather(rank, group=group) == [[0, 1], [2]][node]
    assert dc.node_group() is group
    ends = dist.new_group([0, 2])
    if rank != 1:
        assert dc.all_gather(rank, group=dc.node_group(group=ends)) == [rank]
    with dist_world.standalone():
        assert dc.node_group() is None


class Reducing:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return dc.all_reduce(1)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@on_ranks(3, routes=HOST)
def test_a_forked_worker_is_refused():
    for _ in range(2):  # before the group's first call, and after
        with pytest.raises(dc.GroupError, match="DataLoader worker"):
            list(DataLoader(Reducing(), num_workers=1, multiprocessing_context="fork"))
        assert dc.all_reduce(1) == 3


@on_ranks(3, routes=HOST)
def test_code_that_only_some_ranks_run():
    if place()[0] == 0:
        with dist_world.only_ranks([0]):
            with pytest.raises(dc.GroupError, match=r"wait for ever for ranks 1-2.*standalone"):
                dc.all_reduce(1)
            with dist_world.standalone():
                assert dc.all_gather(7) == [7]
    assert dc.all_reduce(1) == 3


@on_ranks(3, routes=HOST)
def test_threads_take_turns():
    totals = []

    def count():
        totals.extend(dc.all_reduce(torch.ones(3000)).sum().item() for _ in range(20))

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert totals == [9000] * 60


@on_ranks(3, routes=HOST)
def test_a_call_from_a_signal_handler_is_refused_while_another_waits():
    dc.barrier()
    store = dist.distributed_c10d._get_default_store()
    state = dc._protocol.state.state_for(None)

    def handler(*_):
        with pytest.raises(dc.GroupError, match="signal"):
            dc.barrier()
        store.set("refused", "")

    def interrupt():
        while state._caller is None:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    if place()[0] == 0:
        signal.signal(signal.SIGUSR2, handler)
        threading.Thread(target=interrupt, daemon=True).start()
    else:
        store.wait(["refused"])
    assert dc.all_reduce(1) == 3
