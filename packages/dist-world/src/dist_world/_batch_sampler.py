"""`BatchSampler`: this rank's slice of each global batch."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import SupportsIndex

from ._arguments import flag, integer
from ._info import WorldInfo
from ._order import Order
from ._queries import Group
from ._sampler import Share, Steps


class BatchSampler(Share[list[int]]):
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
        world: Stands in for this process's rank and size. By default they are asked at each
            ``iter()`` and ``len()``.
        group: The data-parallel group or mesh; by default all ranks. Ranks that have the same
            place in their groups get the same indices.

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
        group: Group | None = None,
    ) -> None:
        self._order = Order.of(data, shuffle, seed)
        self._batch_size = integer("global_batch_size", global_batch_size, 1)
        self._drop_last = flag("drop_last", drop_last)
        self._world, self._group = world, group
        if world is not None or group is not None:
            self._batches(self._order, self._place()[1])  # refuses too many ranks now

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
        self._order = self._chosen = self._order.resumed(epoch, skip, self._batch_size)

    def state_dict(self, steps: SupportsIndex = 0) -> dict[str, int]:
        """The epoch and a position in it, as plain numbers that are the same on every rank.

        Args:
            steps: How many batches of this pass have been used. A resumed pass counts from 0 again.
                The sampler cannot count them, since a loader's workers read ahead.

        Examples:
            >>> batches = BatchSampler(10, global_batch_size=4)
            >>> batches.load_state_dict(batches.state_dict(steps=2))
            >>> list(batches)
            rank 0: [[8]]
            rank 1: [[9]]
        """
        order, steps = self._order, integer("steps", steps, 0)
        starts = self._batches(order, self._place()[1])[0] if steps else range(0)
        if steps and not starts[steps - 1 :]:
            raise ValueError(
                f"steps={steps} is beyond the end of a pass of {len(starts)} batches. Count only "
                "those since the latest set_epoch or load_state_dict."
            )
        return order._replace(skip=self._used(order, starts, steps)).state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go to the epoch and the position of a state, which may come from any number of ranks.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is for data of another length, or for another order.
        """
        self._order = self._order.loaded(state)

    def _steps(self, order: Order, rank: int, world_size: int) -> Steps[list[int]]:
        starts, end = self._batches(order, world_size)
        index_at = order.index_at()

        def my_slice(start: int) -> list[int]:
            size = self._batch_size if start + self._batch_size in starts else end - start
            each, extra = divmod(size, world_size)
            first = start + rank * each + min(rank, extra)
            return list(map(index_at, range(first, first + each + (rank < extra))))

        return starts, my_slice

    def __len__(self) -> int:
        return len(self._batches(self._order, self._place()[1])[0])

    def _used(self, order: Order, starts: range, calls: int) -> int:
        if not calls:
            return order.skip
        return starts[calls] if starts[calls:] else order.length()

    def _batches(self, order: Order, world_size: int) -> tuple[range, int]:
        """The positions where the global batches start, and the one where the last ends."""
        size, start, length = self._batch_size, order.skip, order.length()
        if size < world_size:
            raise ValueError(
                f"global_batch_size={size} leaves some of the {world_size} ranks without an item. "
                f"It counts the items of all ranks together, so pass {world_size} or more."
            )
        end = length - (length - start) % size if self._drop_last else length
        if 0 < end - start < world_size:
            fix = f"skip={length} to set_epoch" if start else "drop_last=True"
            raise ValueError(
                f"The epoch has {end - start} of its {length} items left, which makes no batch for "
                f"{world_size} ranks. Use fewer ranks, or pass {fix} to leave them out."
            )
        # A batch starts only where an item is left for every rank.
        return range(start, end - world_size + 1, size), end
