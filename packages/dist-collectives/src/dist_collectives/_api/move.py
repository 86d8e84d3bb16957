"""Collectives that hand values from some ranks to others unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from .._ops.collectives import AllToAll, Broadcast, RingShift, Scatter
from .._ops.compile import result
from .._ops.running import Pending
from .._protocol.group import Group, Scope, Tag, Timeout
from .types import Keywords, T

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
    """The `x` of one rank, on every rank.

    Args:
        x: On the other ranks None, or a value of the same form whose contents are ignored.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> broadcast({"seed": 7} if rank == 1 else None, src=1)
        rank 0: {'seed': 7}
        rank 1: {'seed': 7}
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
    """Give rank r `chunks[r]` of one rank.

    Args:
        chunks: One value per rank, whose shapes may differ. The other ranks may pass None.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> scatter([torch.arange(1), torch.arange(3)] if rank == 0 else None)
        rank 0: tensor([0])
        rank 1: tensor([0, 1, 2])
    """
    chunk: T = result(Scatter(src, group_src), chunks, Scope(group, timeout, check, tag))
    return chunk


@overload
def all_to_all(chunks: Sequence[T], **options: Unpack[Keywords]) -> list[T]: ...
@overload
def all_to_all(
    chunks: Sequence[T], *, async_op: Literal[True], **options: Unpack[Keywords]
) -> Pending[list[T]]: ...
@overload
def all_to_all(chunks: Sequence[T], *, async_op: bool, **options: Unpack[Keywords]) -> Any: ...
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

    Args:
        chunks: One value for each rank, in rank order.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.
        async_op: Do not wait for the transfer. Return a `Pending`, whose `wait()` gives the result.

    Examples:
        >>> all_to_all([10 * rank, 10 * rank + 1])
        rank 0: [0, 10]
        rank 1: [1, 11]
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

    Args:
        x: Any value, or None.
        shift: How many ranks further each value goes. It may be negative.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> ring_shift(10 * rank)
        rank 0: 10
        rank 1: 0
    """
    value: T = result(RingShift(shift), x, Scope(group, timeout, check, tag))
    return value
