"""`Sampler`: each index on exactly one rank."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, SupportsIndex

from ._arguments import flag
from ._order import Order
from ._sharding import place, refuse_second_sharding

if TYPE_CHECKING:
    from ._info import WorldInfo


class Sampler:
    """This rank's indices, for a DataLoader's ``sampler``. Over all ranks, each comes once.

    The ranks take turns along one global order, and nothing is padded. So some ranks may get one
    index more, and with it one step more, in which DDP would wait for the others until it times
    out. To train, pass ``drop_last=True``, use `BatchSampler`, or loop over
    ``dist_collectives.lockstep(loader)``.

    Args:
        data: The dataset, anything else with a length, or the length itself.
        shuffle: Whether to shuffle. The order depends only on the length, seed and epoch.
        seed: Any integer. It must be the same on every rank.
        drop_last: Leave out the last indices of the order, so that every rank gets as many.
        world: Stands in for this process's rank and size, as ``get_world_info(group)`` does for a
            subgroup. By default they are asked at each ``iter()`` and ``len()``.

    Examples:
        >>> list(Sampler(5))
        rank 0: [0, 2, 4]
        rank 1: [1, 3]
    """

    def __init__(
        self,
        data: Sized | SupportsIndex,
        *,
        shuffle: bool = False,
        seed: SupportsIndex = 0,
        drop_last: bool = False,
        world: WorldInfo | None = None,
    ) -> None:
        self._order = Order.of(data, shuffle, seed)
        self._drop_last = flag("drop_last", drop_last)
        self._world = world
        if world is not None:
            place(world)  # refuses a bad one now

    def set_epoch(self, epoch: SupportsIndex, *, skip: SupportsIndex = 0) -> None:
        """Choose the order and the start of the iterators that are made from now on.

        Args:
            epoch: The epoch's number, from 0. Each has its own shuffle.
            skip: How many items of this epoch all ranks together have used, on any number of
                ranks. It holds until the next call.

        Examples:
            >>> sampler = Sampler(5, shuffle=True)
            >>> sampler.set_epoch(1)
            >>> list(sampler)
            rank 0: [2, 0, 4]
            rank 1: [1, 3]
            >>> sampler.set_epoch(1, skip=2)
            >>> list(sampler)
            rank 0: [0, 4]
            rank 1: [3]
        """
        self._order = self._order.resumed(epoch, skip)

    def __iter__(self) -> Iterator[int]:
        if self._world is None and place(None)[1] > 1:
            refuse_second_sharding()
        length = self._order.length()
        return map(self._order.index_at(length), self._positions(length))

    def __len__(self) -> int:
        return len(self._positions(self._order.length()))

    def _positions(self, length: int) -> range:
        rank, world_size = place(self._world)
        start = self._order.skip
        dropped = (length - start) % world_size if self._drop_last else 0
        return range(start + rank, length - dropped, world_size)
