"""Every item exactly once, over ranks and DataLoader workers."""

import itertools
import json
import subprocess
import sys
import weakref

import pytest

from dist_world import WorldInfo, get_shard, get_worker_info, shard


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("count", [0, 1, 4, 5, 11])
def test_shards_partition_the_items(size, count):
    items = [None, *range(100, 110)][:count]
    for rank in range(size):
        world = WorldInfo(rank, size)
        assert list(shard(iter(items), world=world)) == items[rank::size]
        assert list(shard(items, drop_last=True, world=world)) == items[rank::size][: count // size]


def test_the_launcher_decides_by_default(launched):
    assert (get_worker_info(), get_shard()) == ((0, 1), (0, 1))
    launched(RANK=1, WORLD_SIZE=3)
    assert (get_shard().id, get_shard().num_shards) == (1, 3)
    assert list(shard("abcdefgh")) == ["b", "e", "h"]


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_endless_stream_is_not_kept(drop_last):
    class Item:
        def __init__(self, number):
            self.number = number
            alive.add(self)
            assert len(alive) <= 5

    alive = weakref.WeakSet()
    mine = shard(map(Item, itertools.count()), drop_last=drop_last, world=WorldInfo(7, 100))
    assert [next(mine).number for _ in range(50)] == list(range(7, 5000, 100))


def test_bad_arguments_fail_at_the_call():
    with pytest.raises(TypeError, match=r"sorted\(items\)"):
        shard({"a", "b"})
    with pytest.raises(TypeError, match="not iterable"):
        shard(5)
    with pytest.raises(TypeError, match="get_world_info"):
        shard([1], world=3)


LOADERS = """
import json, multiprocessing, os, sys
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
import dist_world

class Numbers(IterableDataset):
    def __init__(self, subgroup):
        self.subgroup = subgroup

    def __iter__(self):
        worker = dist_world.get_worker_info()
        for item in dist_world.shard(range(10)):
            yield "world", worker.id, item
        if self.subgroup is not None:
            for item in dist_world.shard(range(7), world=self.subgroup):
                yield "subgroup", worker.id, item

def main(rank, method, folder):
    if method != "fork":  # forked workers see the group, and need no variables
        os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    multiprocessing.set_forkserver_preload(["torch"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    group = dist.new_group([1, 2])
    data = Numbers(dist_world.get_world_info(group) if rank else None)
    workers = 2 if method == "fork" or rank == 1 else 1
    loader = DataLoader(data, batch_size=None, num_workers=workers, multiprocessing_context=method)
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(list(loader), file)
    dist.barrier()

if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank, *sys.argv[1:])) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    for process in ranks:
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_dataloader_workers_on_three_ranks(tmp_path, monkeypatch, method):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = tmp_path / "loaders.py"
    script.write_text(LOADERS)
    subprocess.run([sys.executable, script, method, tmp_path], check=True, timeout=110)

    def items(rank, scope, worker=None):
        rows = json.loads((tmp_path / f"{rank}.json").read_text())
        return sorted(item for s, w, item in rows if s == scope and worker in (None, w))

    assert [items(rank, "world") for rank in range(3)] == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert [items(rank, "subgroup") for rank in range(3)] == [[], [0, 2, 4, 6], [1, 3, 5]]
    assert [items(1, "world", worker) for worker in range(2)] == [[1, 7], [4]]


@pytest.mark.ranks(2)
def test_an_iterator_made_before_the_workers_fork():
    import torch.distributed as dist
    from torch.utils.data import DataLoader, IterableDataset

    class Prepared(IterableDataset):
        def __init__(self, drop_last):
            self.items = shard(range(10), drop_last=drop_last)

        def __iter__(self):
            return self.items

    for drop_last, stop in ((False, 10), (True, 8)):
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
        loader = DataLoader(Prepared(drop_last), **options)
        assert list(loader) == list(range(dist.get_rank(), stop, 2))
