"""The order of an epoch over all ranks, and the random permutations that shuffle it.

Checkpoints rely on these orders, so no later release may change a constant or a step of a shuffle.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sized
from typing import NamedTuple, SupportsIndex

from ._arguments import flag, integer, whole

_STATE_VERSION = 1
_STATE_KEYS = "version", "length", "shuffle", "seed", "epoch", "skip"

# Up to here the order is a table, because a Feistel network mixes very small digits badly.
_LONGEST_TABLE = 256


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
        data = whole("data", data)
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

    def state(self) -> dict[str, int]:
        """A stored format: every later release must load it."""
        length = self.length()
        facts = length, int(self.shuffle), self.seed, self.epoch, min(self.skip, length)
        return dict(zip(_STATE_KEYS, (_STATE_VERSION, *facts), strict=True))

    def loaded(self, state: object) -> Order:
        """The state's epoch and position, if they mean the same items in this order."""
        if not isinstance(state, Mapping):
            raise TypeError(
                f"state is a {type(state).__name__}. Pass what a sampler's state_dict() returned, "
                "or resume with set_epoch(epoch, skip=) if the checkpoint has none."
            )
        if state.get("version", _STATE_VERSION) != _STATE_VERSION:
            raise ValueError(
                f"The state has version {state['version']!r}, and this dist-world reads version "
                f"{_STATE_VERSION}. Upgrade dist-world."
            )
        if missing := [key for key in _STATE_KEYS if key not in state]:
            raise ValueError(
                f"The state lacks {', '.join(missing)}. Pass a sampler's state_dict()."
            )
        restart = "or start afresh with set_epoch(epoch)."
        if (length := integer("length", state["length"])) != self.length():
            raise ValueError(
                f"The state is for data of {length} items, but this sampler's has {self.length()}. "
                f"Pass the data that it was saved with, {restart}"
            )
        shuffle, seed = bool(state["shuffle"]), integer("seed", state["seed"])
        if shuffle != self.shuffle or (shuffle and seed != self.seed):
            raise ValueError(
                f"This sampler has another order than the state, so items would repeat. "
                f"Pass it shuffle={shuffle} and seed={seed}, {restart}"
            )
        return self.resumed(state["epoch"], state["skip"])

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

    def index_at(self) -> Callable[[int], int]:
        """The function from a position in this order to the index that stands there."""
        if not self.shuffle:
            return operator.index
        return permutation(self.length(), "sampler", self.seed, self.epoch)


def _length_of(data: Sized) -> int:
    """``len(data)``, also beyond ``sys.maxsize``."""
    try:
        return len(data)
    except OverflowError:
        return data.index(data[-1]) + 1 if isinstance(data, range) else data.__len__()


def hashed(purpose: str, key: tuple[int, ...], *, count: int, size: int) -> list[int]:
    """``count`` random numbers of ``size`` bytes, the same on every machine and Python version."""
    import hashlib  # slow to import, and most programs shuffle nothing

    text = " ".join([purpose, *map(hex, key)])  # str() refuses very long ints
    data = hashlib.shake_128(text.encode()).digest(count * size)
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]


def permutation(length: int, purpose: str, *key: int) -> Callable[[int], int]:
    """A function that maps ``range(length)`` onto itself, in an order that the arguments choose.

    It computes one position at a time, so a long order takes no memory.
    """
    key = (length, *key)
    if length > _LONGEST_TABLE:
        return _feistel(length, purpose, key)
    draws = hashed(purpose, key, count=length, size=8)
    return sorted(range(length), key=draws.__getitem__).__getitem__


def _feistel(length: int, purpose: str, key: tuple[int, ...]) -> Callable[[int], int]:
    """Write a position as two digits, and add a random function of each to the other in turn."""
    # With two odd bases, every step would be an even permutation.
    low_base = math.isqrt(length) // 2 * 2
    high_base = -(-length // low_base)
    # Each function is a quadratic with random fixed-point coefficients, so that its values at any
    # three digits are independent. Their fractions have enough bits to survive a digit's square.
    bits = high_base.bit_length()
    point = 2 * bits + 8
    # After three turns each, positions that share a digit keep their distance too often, by about
    # one part in the base. That shows only with small digits, and large ones are slower.
    turns = 4 if length < 2**32 else 3
    numbers = hashed(purpose, key, count=6 * turns, size=(point + bits) // 8 + 3)
    rounds = [numbers[at : at + 6] for at in range(0, len(numbers), 6)]

    def index_at(position: int) -> int:
        while True:
            high, low = divmod(position, low_base)
            for a, b, c, d, e, f in rounds:
                high = (high + (((a * low + b) * low + c) >> point)) % high_base
                low = (low + (((d * high + e) * high + f) >> point)) % low_base
            position = high * low_base + low
            # The digits reach a little past the end. Going on from there keeps it one to one.
            if position < length:
                return position

    return index_at
