"""Collectives that hand values from some ranks to others unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from .._ops.dispatch import result
from .._ops.eager import Pending
from .._ops.move import AllToAll, RingShift
from .._ops.rooted import Broadcast, Scatter
from .._protocol.group import Group, Scope, Tag, Timeout
from .types import Options, T

if TYPE_CHECKING:
    from typing_extensions import Unpack


def broadcast(
    x: T | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The `x` of one rank, by default the group's first, on every rank.

    The other ranks pass None, or a value of the same form whose contents are ignored.

    Examples:
        >>> broadcast({"seed": 7} if rank == 1 else None, src=1)  # on 2 ranks
        {'seed': 7}
    """
    value: T = result(Broadcast(src, group_src), x, Scope(group, timeout, check, tag))
    return value


def scatter(
    chunks: Sequence[T] | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Give rank r `chunks[r]` of one rank, by default the group's first. Others may pass None.

    Examples:
        >>> chunk = scatter([torch.ones(1), torch.ones(3)] if rank == 0 else None)  # on 2 ranks
        >>> len(chunk) == [1, 3][rank]
        True
    """
    chunk: T = result(Scatter(src, group_src), chunks, Scope(group, timeout, check, tag))
    return chunk


@overload
def all_to_all(chunks: Sequence[T], **options: Unpack[Options]) -> list[T]: ...
@overload
def all_to_all(
    chunks: Sequence[T], *, async_op: Literal[True], **options: Unpack[Options]
) -> Pending[list[T]]: ...
@overload
def all_to_all(chunks: Sequence[T], *, async_op: bool, **options: Unpack[Options]) -> Any: ...
def all_to_all(
    chunks: Sequence[T],
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
    async_op: bool = False,
) -> list[T] | Pending[list[T]]:
    """Send `chunks[r]` to rank r, and return one chunk from each rank. Shapes may differ.

    Examples:
        >>> all_to_all([10 * rank, 10 * rank + 1]) == [[0, 10], [1, 11]][rank]  # on 2 ranks
        True
    """
    received: list[T] = result(AllToAll(), chunks, Scope(group, timeout, check, tag), async_op)
    return received


def ring_shift(
    x: T,
    shift: int = 1,
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Pass `x` round a ring: the result is the `x` of rank `rank - shift`. Shapes may differ.

    Examples:
        >>> ring_shift(rank) == 1 - rank  # on 2 ranks
        True
    """
    value: T = result(RingShift(shift), x, Scope(group, timeout, check, tag))
    return value
