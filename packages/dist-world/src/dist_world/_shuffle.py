"""Random permutations that are computed one position at a time.

Checkpoints rely on these orders, so no later release may change a constant or a step here.
"""

from __future__ import annotations

import math
from collections.abc import Callable

# Up to here the order is a table, because a Feistel network mixes very small digits badly.
_LONGEST_TABLE = 256


def hashed(purpose: str, key: tuple[int, ...], *, count: int, size: int) -> list[int]:
    """``count`` random numbers of ``size`` bytes, the same on every machine and Python version."""
    import hashlib  # slow to import, and most programs shuffle nothing

    text = " ".join([purpose, *map(hex, key)])  # str() refuses very long ints
    data = hashlib.shake_128(text.encode()).digest(count * size)
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]


def permutation(length: int, purpose: str, *key: int) -> Callable[[int], int]:
    """A function that maps ``range(length)`` onto itself, in an order that the arguments choose."""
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
