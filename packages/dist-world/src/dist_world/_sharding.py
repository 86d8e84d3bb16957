"""Dividing a stream of items among ranks and their DataLoader workers, and only once."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ._arguments import flag, whole
from ._queries import Group, get_rank, get_world_size, torch_worker

if TYPE_CHECKING:
    from ._info import WorldInfo

_T = TypeVar("_T")


class WorkerInfo(NamedTuple):
    """A DataLoader worker's place among its loader's workers.

    Attributes:
        id: The worker's number, from 0.
        num_workers: How many workers the loader has.
    """

    id: int
    num_workers: int


class Shard(NamedTuple):
    """A reader's place among all readers. A reader is a DataLoader worker, or a rank without any.

    Attributes:
        id: The reader's number, from 0.
        num_shards: How many readers all ranks have together.
    """

    id: int
    num_shards: int


def get_worker_info() -> WorkerInfo:
    """This DataLoader worker's ``(id, num_workers)``, or ``(0, 1)`` outside a worker.

    Examples:
        >>> get_worker_info()
        WorkerInfo(id=0, num_workers=1)
    """
    worker = torch_worker()
    return WorkerInfo(0, 1) if worker is None else WorkerInfo(worker.id, worker.num_workers)


def get_shard(world: WorldInfo | None = None, *, group: Group | None = None) -> Shard:
    """This reader's ``(id, num_shards)`` over ranks and DataLoader workers.

    The id is ``worker * world_size + rank``, so that leftover items spread over the ranks.

    Args:
        world: Stands in for this process's rank and size, as in `shard`.
        group: The data-parallel group or mesh, as in `shard`.

    Examples:
        >>> get_shard()
        rank 0: Shard(id=0, num_shards=2)
        rank 1: Shard(id=1, num_shards=2)
    """
    return _with_workers(*place(world, group))


def shard(
    items: Iterable[_T],
    *,
    drop_last: bool = False,
    world: WorldInfo | None = None,
    group: Group | None = None,
) -> Iterator[_T]:
    """Yield this reader's share of ``items``: every ``num_shards``-th one, starting at its id.

    Args:
        items: The same items in the same order on every reader. They are read lazily, and may be
            endless.
        drop_last: Leave out the last items, so that every reader gets as many.
        world: Stands in for this process's rank and size. Pass the rank's own
            ``get_world_info(group)`` to a worker that was not forked.
        group: The data-parallel group or mesh; by default all ranks. Ranks that have the same
            place in their groups get the same items.

    Examples:
        >>> list(shard("abcde"))
        rank 0: ['a', 'c', 'e']
        rank 1: ['b', 'd']
        >>> list(shard("abcde", drop_last=True))
        rank 0: ['a', 'c']
        rank 1: ['b', 'd']
    """
    if isinstance(items, (set, frozenset)):
        raise TypeError(
            "A set's order differs between processes, so its shards would overlap. "
            "Pass sorted(items)."
        )
    items = whole("items", items)
    rank, world_size = place(world, group)
    if world_size > 1 and "accelerate" in sys.modules:
        refuse_second_sharding(is_stream=True)
    return _share_of(iter(items), rank, world_size, flag("drop_last", drop_last))


def _share_of(items: Iterator[_T], rank: int, world_size: int, drop_last: bool) -> Iterator[_T]:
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


def place(world: WorldInfo | None, group: Group | None) -> tuple[int, int]:
    """The rank and size that these two arguments stand for."""
    if world is None:
        return get_rank(group), get_world_size(group)
    if group is not None:
        raise TypeError("Both world and group were given. Pass only one of them.")
    if not (hasattr(world, "rank") and hasattr(world, "world_size")):
        raise TypeError(
            f"world={world!r} is not a WorldInfo. Pass get_world_info(), or a group as group=."
        )
    return int(world.rank), int(world.world_size)  # NumPy's integers would overflow


def _with_workers(rank: int, world_size: int) -> Shard:
    worker = get_worker_info()
    return Shard(worker.id * world_size + rank, worker.num_workers * world_size)


_PREPARED = (
    "Keep this loader out of Accelerate's prepare(). "
    "In Hugging Face's Trainer, return it from get_train_dataloader."
)
# Classes that iterate over a sampler or a stream in order to share its items among the ranks.
_FIXES = {
    "BatchSamplerShard": _PREPARED,
    "DataLoaderDispatcher": _PREPARED,
    "IterableDatasetShard": _PREPARED,
    "_DatasetSamplerWrapper": "Pass use_distributed_sampler=False to Lightning.",
}
_LIBRARIES = ("dist_world", "torch", "accelerate", "lightning", "lightning_fabric")


def refuse_second_sharding(*, is_stream: bool = False) -> None:
    """A trainer calls a sampler itself, but reaches a stream through the program's own dataset."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            if not is_stream:  # the program's own code may use a sampler freely
                return
        elif fix := _fix_for(frame.f_locals.get("self")):
            raise ValueError(
                f"{'dist_world.shard' if is_stream else 'This sampler'} gives each rank its share "
                "already. The trainer would shard that again, and leave most of the data out. "
                + fix
            )
        frame = frame.f_back


def _fix_for(caller: object) -> str | None:
    """By name, since these classes are not ours to import. tests/trainers pins the names."""
    return next((_FIXES[c.__name__] for c in type(caller).__mro__ if c.__name__ in _FIXES), None)
