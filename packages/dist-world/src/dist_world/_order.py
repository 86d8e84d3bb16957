"""The order of an epoch over all ranks, from which the samplers take their shares."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sized
from typing import NamedTuple, SupportsIndex

from ._arguments import flag, integer
from ._shuffle import permutation


class Order(NamedTuple):
    """It does not depend on the world, which is why an epoch can resume on another one."""

    data: Sized | SupportsIndex
    shuffle: bool
    seed: int
    epoch: int = 0
    skip: int = 0

    @classmethod
    def of(cls, data: Sized | SupportsIndex, shuffle: bool, seed: SupportsIndex) -> Order:
        if isinstance(data, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
            raise TypeError("data is a DataLoader, whose length counts batches. Pass its dataset.")
        order = cls(data, flag("shuffle", shuffle), integer("seed", seed))
        order.length()  # refuses bad data now, not at the first batch
        return order

    def resumed(self, epoch: SupportsIndex, skip: SupportsIndex, step: int = 1) -> Order:
        """``skip`` may count a short last step as a full one, of ``step`` items."""
        order = self._replace(epoch=integer("epoch", epoch, 0), skip=integer("skip", skip, 0))
        length = self.length()
        if order.skip > length + -length % step:
            raise ValueError(
                f"skip={order.skip} is beyond the end of an epoch of {length} items. "
                f"Count the items of this epoch only, and pass skip={length} if all were used."
            )
        return order

    def length(self) -> int:
        """Read at each use, since a dataset may grow between epochs."""
        data = self.data
        # The length comes first, because a tensor of one element also passes for an integer.
        if isinstance(data, Sized) and getattr(data, "ndim", None) != 0:
            return _length_of(data)
        if hasattr(data, "__index__"):
            return integer("data", data, 0)
        raise TypeError(
            f"data is a {type(data).__name__}, which has no length and is not an integer. "
            "Pass a dataset or its length, or use dist_world.shard for a stream."
        )

    def index_at(self, length: int) -> Callable[[int], int]:
        """The function from a position in this order to the index that stands there."""
        if not self.shuffle:
            return operator.index
        return permutation(length, "sampler", self.seed, self.epoch)


def _length_of(data: Sized) -> int:
    """``len(data)``, also beyond ``sys.maxsize``."""
    try:
        return len(data)
    except OverflowError:
        return data.index(data[-1]) + 1 if isinstance(data, range) else data.__len__()
