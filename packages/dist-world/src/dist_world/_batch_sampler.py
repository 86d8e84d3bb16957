"""`BatchSampler`: the same global batches on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, SupportsIndex

from ._arguments import flag, integer
from ._order import Order
from ._sharding import place, refuse_second_sharding

if TYPE_CHECKING:
    from ._info import WorldInfo


class BatchSampler:
    """This rank's slice of each global batch, for a DataLoader's ``batch_sampler``.

    Each index comes once, and every rank takes as many steps. The slices, joined in rank order,
    are the batches that one process gets, except that a last batch with fewer items than ranks
    joins the one before it. Where a batch does not divide evenly, the first ranks get one item
    more. No slice is empty: if one would have to be, every rank raises ``ValueError``.

    Args:
        data: The dataset, anything else with a length, or the length itself.
        global_batch_size: The items of one step, over all ranks.
        shuffle: Whether to shuffle. The order depends only on the length, seed and epoch.
        seed: Any integer. It must be the same on every rank.
        drop_last: Leave out a last batch that is not full.
        world: Stands in for this process's rank and size, as ``get_world_info(group)`` does for a
            subgroup. By default they are asked at each ``iter()`` and ``len()``.

    Examples:
        >>> list(BatchSampler(7, global_batch_size=4))
        rank 0: [[0, 1], [4, 5]]
        rank 1: [[2, 3], [6]]
    """

    def __init__(
        self,
        data: Sized | SupportsIndex,
        global_batch_size: SupportsIndex,
        *,
        shuffle: bool = False,
        seed: SupportsIndex = 0,
        drop_last: bool = False,
        world: WorldInfo | None = None,
    ) -> None:
        self._order = Order.of(data, shuffle, seed)
        self._batch_size = integer("global_batch_size", global_batch_size, 1)
        self._drop_last = flag("drop_last", drop_last)
        self._world = world
        if world is not None:
            self._batches(self._order.length(), place(world)[1])  # refuses too many ranks now

    def set_epoch(self, epoch: SupportsIndex, *, skip: SupportsIndex = 0) -> None:
        """Choose the order and the start of the iterators that are made from now on.

        Args:
            epoch: The epoch's number, from 0. Each has its own shuffle.
            skip: How many items of this epoch all ranks together have used, on any number of
                ranks: the steps taken times their global batch size. The first batch starts
                there. It holds until the next call.

        Examples:
            >>> batches = BatchSampler(10, global_batch_size=4)
            >>> batches.set_epoch(0, skip=4)  # resume after one step
            >>> list(batches)
            rank 0: [[4, 5], [8]]
            rank 1: [[6, 7], [9]]
        """
        self._order = self._order.resumed(epoch, skip, self._batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        rank, world_size = place(self._world)
        if self._world is None and world_size > 1:
            refuse_second_sharding()
        length = self._order.length()
        starts, end = self._batches(length, world_size)
        index_at = self._order.index_at(length)

        def my_slice(start: int) -> list[int]:
            size = self._batch_size if start + self._batch_size in starts else end - start
            each, extra = divmod(size, world_size)
            first = start + rank * each + min(rank, extra)
            return list(map(index_at, range(first, first + each + (rank < extra))))

        return map(my_slice, starts)

    def __len__(self) -> int:
        return len(self._batches(self._order.length(), place(self._world)[1])[0])

    def _batches(self, length: int, world_size: int) -> tuple[range, int]:
        """The positions where the global batches start, and the one where the last ends."""
        size, start = self._batch_size, self._order.skip
        if size < world_size:
            raise ValueError(
                f"global_batch_size={size} leaves some of the {world_size} ranks without an item. "
                f"It counts the items of all ranks together, so pass {world_size} or more."
            )
        end = length - (length - start) % size if self._drop_last else length
        if 0 < end - start < world_size:
            fix = f"skip={length}" if start else "drop_last=True"
            raise ValueError(
                f"The epoch has {end - start} of its {length} items left, which makes no batch for "
                f"{world_size} ranks. Use fewer ranks, or pass {fix} to leave them out."
            )
        # A batch starts only where an item is left for every rank.
        return range(start, end - world_size + 1, size), end
