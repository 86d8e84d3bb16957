"""The differentiable collectives that hand values from some ranks to others unchanged."""

from collections.abc import Sequence
from typing import TypeVar

from dist_collectives.operations import (
    AllToAll,
    Broadcast,
    Group,
    RingShift,
    Scatter,
    Scope,
    Timeout,
)

from .._graph.node import Tag, call, linear

T = TypeVar("T")


def all_to_all(
    chunks: Sequence[T],
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> list[T]:
    """Send `chunks[r]` to rank r, and return one chunk from each rank. Shapes may differ.

    Backward sends each gradient back the way its chunk came.

    Args:
        chunks: One value for each rank, in rank order.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)
        >>> (sum(all_to_all(x.unbind())) * (rank + 1)).backward()
        >>> x.grad
        rank 0: tensor([1., 2.])
        rank 1: tensor([1., 2.])
    """
    scope = Scope(group, timeout, check, tag)
    result: list[T] = call("all_to_all", scope, linear, AllToAll(), chunks)
    return result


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
    """The `x` of one rank, which gets the sum of all ranks' gradients.

    Args:
        x: On the other ranks None, or a value of the same form, whose gradient is zero. Anything
            but `backward()` needs such a value, with the derivatives that the source's has:
            `torch.autograd.grad`, a second derivative, forward mode and torch.func.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)
        >>> broadcast(x).backward()
        >>> x.grad
        rank 0: tensor(2.)
        rank 1: tensor(0.)
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("broadcast", scope, linear, Broadcast(src, group_src), x)
    return result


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
    """Give rank r `chunks[r]` of one rank, which gets the gradients.

    Args:
        chunks: On the other ranks None or chunks of the same form, by the rules of `broadcast`.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(3, requires_grad=True)
        >>> (scatter(x.split([1, 2]) if rank == 0 else None).sum() * (rank + 1)).backward()
        >>> x.grad
        rank 0: tensor([1., 2., 2.])
        rank 1: None
    """
    scope = Scope(group, timeout, check, tag)
    result: T = call("scatter", scope, linear, Scatter(src, group_src), chunks)
    return result


def ring_shift(
    x: T,
    shift: int = 1,
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The `x` of rank `rank - shift`, round a ring. Backward shifts the other way.

    Args:
        x: Its shapes may differ between ranks.
        shift: How many ranks further each value goes. It may be negative.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.ones(rank + 1, requires_grad=True)
        >>> (ring_shift(x).sum() * rank).backward()
        >>> x.grad
        rank 0: tensor([1.])
        rank 1: tensor([0., 0.])
    """
    result: T = call("ring_shift", Scope(group, timeout, check, tag), linear, RingShift(shift), x)
    return result
