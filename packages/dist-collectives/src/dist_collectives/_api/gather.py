"""Collectives that bring the ranks' values together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from .._internals import untransformed
from .._ops.collectives import AllGather, Gather
from .._ops.compile import result
from .._ops.messages import EVERYONE, deliver
from .._ops.running import Pending
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.turn import Turn
from .._values.nesting import Value
from .types import K, Keywords, Number, T, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _AllGather(Keywords, total=False):
    dim: int
    stack: bool
    pad: complex | None
    sizes: Sequence[int] | None


class _Gather(Keywords, total=False):
    group_dst: int | None
    dim: int


@overload
def all_gather(x: Tensor, **options: Unpack[_AllGather]) -> Tensor: ...
@overload
def all_gather(x: Number, **options: Unpack[_AllGather]) -> list[Number]: ...
@overload
def all_gather(x: Tensors, **options: Unpack[_AllGather]) -> Tensors: ...
@overload
def all_gather(x: dict[K, Number], **options: Unpack[_AllGather]) -> dict[K, list[Number]]: ...
@overload
def all_gather(
    x: Tensor, *, async_op: Literal[True], **options: Unpack[_AllGather]
) -> Pending[Tensor]: ...
@overload
def all_gather(
    x: object, *, async_op: Literal[True], **options: Unpack[_AllGather]
) -> Pending[Any]: ...
@overload
def all_gather(x: object, *, async_op: bool = False, **options: Unpack[_AllGather]) -> Any: ...
def all_gather(
    x: Any,
    *,
    dim: int = 0,
    stack: bool = False,
    pad: complex | None = None,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
    async_op: bool = False,
) -> Any:
    """Concatenate each leaf over the ranks, in rank order, and give every rank the result.

    Args:
        x: Lengths along `dim` may differ and may be 0. A rank with nothing may pass None.
        dim: The dim to join along.
        stack: Join along a new dim instead. Every rank must then pass a value.
        pad: Lets the other dims differ, and fills their ends.
        sizes: With `check=False`, each rank's length if they differ.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.
        async_op: Do not wait for the transfer. Return a `Pending`, whose `wait()` gives the result.

    Returns:
        The nesting of `x`. A 0-d tensor gives shape `(world_size,)`, and a number or a text gives
        a list.

    Examples:
        >>> all_gather(torch.arange(rank + 1))
        rank 0: tensor([0, 0, 1])
        rank 1: tensor([0, 0, 1])
        >>> all_gather({"seen": 10 * rank}, async_op=True).wait()
        rank 0: {'seen': [0, 10]}
        rank 1: {'seen': [0, 10]}
    """
    scope = Scope(group, timeout, check, tag)
    return result(AllGather(dim=dim, stack=stack, pad=pad, sizes=sizes), x, scope, async_op)


@overload
def gather(x: Tensor, dst: int | None = None, **options: Unpack[_Gather]) -> Tensor | None: ...
@overload
def gather(
    x: Number, dst: int | None = None, **options: Unpack[_Gather]
) -> list[Number] | None: ...
@overload
def gather(x: Tensors, dst: int | None = None, **options: Unpack[_Gather]) -> Tensors | None: ...
@overload
def gather(x: object, dst: int | None = None, **options: Unpack[_Gather]) -> Any: ...
def gather(
    x: Any,
    dst: int | None = None,
    *,
    group_dst: int | None = None,
    dim: int = 0,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> Any:
    """`all_gather` to one rank. The others get None.

    Args:
        x: Lengths along `dim` may differ and may be 0. A rank with nothing may pass None.
        dst: The global rank that gets the result; by default the group's first.
        group_dst: The same, counted within the group.
        dim: The dim to join along.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> gather(torch.arange(rank + 1), dst=1)
        rank 0: None
        rank 1: tensor([0, 0, 1])
    """
    return result(Gather(dst, group_dst, dim), x, Scope(group, timeout, check, tag))


@untransformed
def all_gather_list(
    x: T, *, group: Group = None, timeout: Timeout = None, check: bool = True, tag: Tag = None
) -> list[T]:
    """Every rank's `x`, in rank order. Nestings and shapes may differ freely.

    Args:
        x: Any value, or None.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> [t.shape for t in all_gather_list(torch.ones(rank + 1, 3 - rank))]
        rank 0: [torch.Size([1, 3]), torch.Size([2, 2])]
        rank 1: [torch.Size([1, 3]), torch.Size([2, 2])]
        >>> all_gather_list({"words": ["cat", "dog"][rank:]})
        rank 0: [{'words': ['cat', 'dog']}, {'words': ['dog']}]
        rank 1: [{'words': ['cat', 'dog']}, {'words': ['dog']}]
    """

    def start(turn: Turn) -> Callable[[], tuple[list[Any], Sequence[int]]]:
        value = Value(x)
        value.refuse_gradients()
        turn.expect(value, None, optional=True)
        due = dict.fromkeys(range(turn.size), value)
        return deliver(turn, {EVERYONE: value}, due, [value], "shared", any_form=True)

    return Turn("all_gather_list", Scope(group, timeout, check, tag)).run(start)()[0]
