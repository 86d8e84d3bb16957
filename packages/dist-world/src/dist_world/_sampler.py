"""`Sampler`: each index on exactly one rank. And what it has in common with `BatchSampler`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, Generic, SupportsIndex, TypeVar

from ._arguments import flag
from ._info import WorldInfo, get_world_info
from ._order import Order
from ._queries import Group
from ._sharding import place, refuse_second_sharding

_T = TypeVar("_T")
# Where this rank's steps start in the order, and the function that gives the item of a step.
Steps = tuple[range, Callable[[int], _T]]


class Share(Generic[_T]):
    """What both samplers do with their order and their place."""

    _order: Order
    _drop_last: bool
    _world: WorldInfo | None
    # Pickles of earlier releases lack these two.
    _group: Group | None = None
    _chosen: Order | None = None  # by the latest set_epoch

    def __getstate__(self) -> dict[str, Any]:
        if self._group is None:
            return vars(self)
        return vars(self) | {"_group": None, "_world": get_world_info(self._group)}

    def _place(self) -> tuple[int, int]:
        return place(self._world, self._group)

    def _steps(self, order: Order, rank: int, world_size: int) -> Steps[_T]:
        raise NotImplementedError

    def _used(self, order: Order, starts: range, calls: int) -> int:
        """The items that all ranks have used, when each has called `next` so many times."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[_T]:
        rank, world_size = self._place()
        if self._world is None and world_size > 1:
            refuse_second_sharding()
        return _Pass(self, rank, world_size)


class _Pass(Iterator[_T]):
    """An iterator that knows its position. torchdata's StatefulDataLoader saves and restores it."""

    def __init__(self, sampler: Share[_T], rank: int, world_size: int) -> None:
        self._sampler, self._place = sampler, (rank, world_size)
        self._start(sampler._order)

    def _start(self, order: Order) -> None:
        self._starts, self._item_at = self._sampler._steps(order, *self._place)
        self._order, self._left, self._calls = order, iter(self._starts), 0

    def __next__(self) -> _T:
        self._calls += 1
        return self._item_at(next(self._left))

    def state_dict(self) -> dict[str, int]:
        """The state of all ranks, if each has taken as many steps as this one."""
        used = self._sampler._used(self._order, self._starts, self._calls)
        return self._order._replace(skip=used).state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._start(self._order.loaded(state))
        # That loader has restored the sampler only now, over the epoch that the program chose.
        # If it had finished this pass, it starts that epoch next.
        if self._sampler._chosen:
            self._sampler._order = self._sampler._chosen


class Sampler(Share[int]):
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
        world: Stands in for this process's rank and size. By default they are asked at each
            ``iter()`` and ``len()``.
        group: The data-parallel group or mesh; by default all ranks. Ranks that have the same
            place in their groups get the same indices.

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
        group: Group | None = None,
    ) -> None:
        self._order = Order.of(data, shuffle, seed)
        self._drop_last = flag("drop_last", drop_last)
        self._world, self._group = world, group
        if world is not None or group is not None:
            self._place()  # refuses a bad one now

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
        self._order = self._chosen = self._order.resumed(epoch, skip)

    def state_dict(self) -> dict[str, int]:
        """The epoch and the position at which a new iterator starts, as plain numbers.

        The sampler does not follow its iterators, since a loader's workers read ahead.
        """
        return self._order.state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go to the epoch and the position of a state, which may come from any number of ranks.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is for data of another length, or for another order.
        """
        self._order = self._order.loaded(state)

    def __len__(self) -> int:
        return len(self._positions(self._order, *self._place()))

    def _steps(self, order: Order, rank: int, world_size: int) -> Steps[int]:
        return self._positions(order, rank, world_size), order.index_at()

    def _used(self, order: Order, starts: range, calls: int) -> int:
        is_over = calls > len(starts) or (self._drop_last and 0 < calls == len(starts))
        return order.length() if is_over else order.skip + calls * starts.step

    def _positions(self, order: Order, rank: int, world_size: int) -> range:
        length = order.length()
        dropped = (length - order.skip) % world_size if self._drop_last else 0
        return range(order.skip + rank, length - dropped, world_size)
