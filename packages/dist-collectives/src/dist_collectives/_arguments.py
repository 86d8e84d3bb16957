"""Check the arguments that several collectives share."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._call import Call
from ._errors import ArgumentError
from ._group import name_ranks
from ._leaves import Refused
from ._ops import op_name
from ._transport.base import even_split


class Split(NamedTuple):
    """How one tensor is divided among the ranks: along `dim`, rank r has length `sizes[r]`."""

    dim: int
    sizes: Sequence[int]


def integer(name: str, number: Any) -> int:
    if type(number) is int:
        return number
    try:
        if not isinstance(number, bool):
            return operator.index(number)
    except TypeError:
        pass
    raise ArgumentError(f"{name}={number!r} is a {type(number).__name__}. Pass an integer.")


def root(call: Call, name: str, global_rank: int | None, group_rank: int | None) -> int:
    """The group rank of a `src` or `dst`, which also becomes the call's last option."""
    ranks = call.channel.ranks
    index = 0
    if global_rank is not None and group_rank is not None:
        raise ArgumentError(f"Both {name} and group_{name} were given. Pass only one of them.")
    if global_rank is not None:
        if integer(name, global_rank) not in ranks:
            raise ArgumentError(
                f"{name}={global_rank} is not in the group, which has {name_ranks(ranks)}. "
                f"Pass one of those, or group_{name}= to count within the group."
            )
        index = ranks.index(global_rank)
    elif group_rank is not None:
        index = integer(f"group_{name}", group_rank)
        if not 0 <= index < call.size:
            raise ArgumentError(
                f"group_{name}={index} is outside the group. Pass 0 to {call.size - 1}."
            )
    call.options += f"{', ' if call.options else ''}{name}={ranks[index]}"
    return index


def reduction(call: Call, op: object) -> str:
    """The name of `op`, which also becomes the call's first option."""
    name = op_name(op)
    call.options = f'op="{name}"'
    return name


def lengths(sizes: Any, size: int) -> list[int]:
    """`sizes` as one length per rank."""
    given = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if isinstance(given, (list, tuple, range)) and len(given) == size:
        checked = [integer("each of sizes", length) for length in given]
        if min(checked) >= 0:
            return checked
    raise ArgumentError(
        f"sizes={sizes!r} does not fit a group of {size}. Pass one length, 0 or more, per rank."
    )


def axis(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise Refused(f"has no dim {dim}. Pass a dim from {-ndim} to {ndim - 1}.")
    return dim % ndim


def gather_split(
    shape: Sequence[int], dim: int, stack: bool, sizes: Sequence[int] | None, rank: int, size: int
) -> Split:
    """Where a leaf is concatenated, and its lengths if they are `sizes` or else all equal."""
    if not shape or stack:
        return Split(axis(dim, len(shape) + 1) if shape else 0, [1] * size)
    dim = axis(dim, len(shape))
    if sizes is None:
        return Split(dim, [shape[dim]] * size)
    if sizes[rank] != shape[dim]:
        raise Refused(
            f"has length {shape[dim]} along dim {dim}, but sizes gives this rank {sizes[rank]}. "
            "Correct sizes, or leave it out."
        )
    return Split(dim, sizes)


def scatter_split(shape: Sequence[int], dim: int, sizes: Sequence[int] | None, size: int) -> Split:
    """How a leaf is cut up: by `sizes`, or as torch.tensor_split would."""
    if not shape:
        raise Refused("is a single number, which cannot be split. Use all_reduce for it.")
    dim = axis(dim, len(shape))
    if sizes is None:
        return Split(dim, even_split(shape[dim], size))
    if sum(sizes) != shape[dim]:
        raise Refused(
            f"has length {shape[dim]} along dim {dim}, but sizes add up to {sum(sizes)}. "
            "Correct sizes, or leave it out."
        )
    return Split(dim, sizes)


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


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
