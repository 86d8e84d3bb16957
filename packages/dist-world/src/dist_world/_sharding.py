"""Dealing a stream of items out to ranks and their DataLoader workers."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ._queries import get_rank, get_world_size

if TYPE_CHECKING:
    from ._info import WorldInfo

_T = TypeVar("_T")


class WorkerInfo(NamedTuple):
    """A DataLoader worker's number, and how many workers its loader has."""

    id: int
    num_workers: int


class Shard(NamedTuple):
    """A reader's number among all the ranks' workers, and how many readers there are."""

    id: int
    num_shards: int


def get_worker_info() -> WorkerInfo:
    """This DataLoader worker's ``(id, num_workers)``, or ``(0, 1)`` outside a worker."""
    worker = torch_worker()
    return WorkerInfo(0, 1) if worker is None else WorkerInfo(worker.id, worker.num_workers)


def torch_worker() -> Any:
    """torch's own record of this DataLoader worker, or ``None`` outside one."""
    query = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return None if query is None else query()


def get_shard(world: WorldInfo | None = None) -> Shard:
    """This reader's ``(id, num_shards)`` over ranks and DataLoader workers.

    Ranks come first, ``id = worker * world_size + rank``, so that leftover items spread over the
    ranks. ``world`` stands in for this process's own rank and size.
    """
    return _with_workers(*place(world))


def shard(
    items: Iterable[_T], *, drop_last: bool = False, world: WorldInfo | None = None
) -> Iterator[_T]:
    """Yield this reader's share of ``items``: every ``num_shards``-th one, starting at its id.

    Every reader must be given the same items in the same order. They are read lazily, and may be
    endless. ``drop_last`` leaves out a last round that would not reach every reader.

    Example, on two ranks: ``shard(range(5))`` gives ``0, 2, 4`` and ``1, 3``.
    """
    if isinstance(items, (set, frozenset)):
        raise TypeError(
            "A set's order differs between processes, so its shards would overlap. "
            "Pass sorted(items)."
        )
    return _deal(iter(items), *place(world), drop_last)


def _deal(items: Iterator[_T], rank: int, world_size: int, drop_last: bool) -> Iterator[_T]:
    # Asked at the first item, because an iterator made in a rank may be forked into its workers.
    mine, readers = _with_workers(rank, world_size)
    if not drop_last:
        yield from islice(items, mine, None, readers)
        return
    held: list[_T] = []
    for position, item in enumerate(items):
        if position % readers == mine:
            held.append(item)
        if position % readers == readers - 1:
            yield held.pop()


def place(world: WorldInfo | None) -> tuple[int, int]:
    """The rank and size that a ``world`` argument stands for."""
    if world is None:
        return get_rank(), get_world_size()
    if not (hasattr(world, "rank") and hasattr(world, "world_size")):
        raise TypeError(f"world={world!r} is not a WorldInfo. Pass get_world_info(group).")
    return int(world.rank), int(world.world_size)  # NumPy's integers would overflow


def _with_workers(rank: int, world_size: int) -> Shard:
    worker = get_worker_info()
    return Shard(worker.id * world_size + rank, worker.num_workers * world_size)
