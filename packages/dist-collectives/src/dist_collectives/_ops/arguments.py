"""Check the arguments that several collectives share."""

import operator
from collections.abc import Sequence
from typing import Any

from .._errors import ArgumentError, name_ranks
from .._protocol.turn import Turn
from .._transport.base import even_split
from .._values.leaves import LeafRefused, plain_argument
from .base import Axis, Shapes


def integer(name: str, number: Any) -> int:
    if type(number) is int:
        return number
    number = plain_argument(name, number)
    try:
        if not isinstance(number, bool):
            return operator.index(number)
    except TypeError:
        pass
    raise ArgumentError(f"{name}={number!r} is a {type(number).__name__}. Pass an integer.")


def root(turn: Turn, name: str, global_rank: int | None, group_rank: int | None) -> int:
    """The group rank of a `src` or `dst`, which also becomes the call's last option."""
    ranks = turn.state.ranks
    index = 0
    if global_rank is not None and group_rank is not None:
        raise ArgumentError(f"Both {name} and group_{name} were given. Pass only one of them.")
    if global_rank is not None:
        if (global_rank := integer(name, global_rank)) not in ranks:
            raise ArgumentError(
                f"{name}={global_rank} is not in the group, which has {name_ranks(ranks)}. "
                f"Pass one of those, or group_{name}= to count within the group."
            )
        index = ranks.index(global_rank)
    elif group_rank is not None:
        index = integer(f"group_{name}", group_rank)
        if not 0 <= index < turn.size:
            raise ArgumentError(
                f"group_{name}={index} is outside the group. Pass 0 to {turn.size - 1}."
            )
    turn.declare({name: ranks[index]})
    return index


def lengths(sizes: Any, size: int) -> tuple[int, ...]:
    """`sizes` as one length per rank."""
    given = plain_argument("sizes", sizes).tolist() if hasattr(sizes, "tolist") else sizes
    if isinstance(given, (list, tuple, range)) and len(given) == size:
        checked = [integer("each of sizes", length) for length in given]
        if min(checked) >= 0:
            return tuple(checked)
    raise ArgumentError(
        f"sizes={sizes!r} does not fit a group of {size}. Pass one length, 0 or more, per rank."
    )


def padding(pad: Any) -> complex:
    number = plain_argument("pad", pad).item() if hasattr(pad, "item") else pad
    if not isinstance(number, (int, float, complex)):
        raise ArgumentError(f"pad={pad!r} is not a number. Pass one, such as pad=0.")
    return number


def _positive(dim: int, ndim: int, leaf: int) -> int:
    if not -ndim <= dim < ndim:
        raise LeafRefused(leaf, f"has no dim {dim}. Pass a dim from {-ndim} to {ndim - 1}.")
    return dim % ndim


def gather_axes(
    shapes: Shapes, dim: int, stack: bool, sizes: Sequence[int] | None, rank: int, size: int
) -> list[Axis]:
    """Where each leaf is concatenated, and its lengths if they are `sizes` or else all equal."""
    axes = []
    for leaf, shape in enumerate(shapes):
        if stack or not shape:
            axes.append(
                Axis(_positive(dim, len(shape) + 1, leaf) if shape else 0, [1] * size, True)
            )
            continue
        at = _positive(dim, len(shape), leaf)
        if sizes is not None and sizes[rank] != shape[at]:
            raise LeafRefused(
                leaf,
                f"has length {shape[at]} along dim {at}, but sizes gives this rank {sizes[rank]}. "
                "Correct sizes, or leave it out.",
            )
        axes.append(Axis(at, [shape[at]] * size if sizes is None else sizes, False))
    return axes


def scatter_axes(shapes: Shapes, dim: int, sizes: Sequence[int] | None, size: int) -> list[Axis]:
    """How each leaf is cut up: by `sizes`, or as torch.tensor_split would."""
    axes = []
    for leaf, shape in enumerate(shapes):
        if not shape:
            raise LeafRefused(leaf, "has no dims, so it cannot be split. Use all_reduce for it.")
        at = _positive(dim, len(shape), leaf)
        if sizes is not None and sum(sizes) != shape[at]:
            raise LeafRefused(
                leaf,
                f"has length {shape[at]} along dim {at}, but sizes add up to {sum(sizes)}. "
                "Correct sizes, or leave it out.",
            )
        axes.append(Axis(at, even_split(shape[at], size) if sizes is None else sizes, False))
    return axes


def whole_shape(part: Sequence[int], axis: Axis, length: int) -> tuple[int, ...]:
    """The shape of parts like this one when they are joined to that length."""
    return (*part[: axis.dim], length, *part[axis.dim + (0 if axis.is_new else 1) :])


def part_shape(whole: Sequence[int], axis: Axis, rank: int) -> tuple[int, ...]:
    length = () if axis.is_new else (axis.sizes[rank],)
    return (*whole[: axis.dim], *length, *whole[axis.dim + 1 :])


def one_per_rank(chunks: Any, size: int) -> Sequence[Any]:
    if not isinstance(chunks, (list, tuple)):
        raise ArgumentError(
            f"chunks is a {type(chunks).__name__}. Pass a list with one entry per rank, "
            f"such as x.tensor_split({size})."
        )
    if len(chunks) != size:
        raise ArgumentError(
            f"chunks has {len(chunks)} entries for a group of {size}. Pass one per rank."
        )
    return chunks
