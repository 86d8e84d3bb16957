"""Make every rank run the backwards of the same collectives, in the same order.

Autograd has a thread for the CPU and one for each device, and which of two collectives they reach
first depends on timing. On a single thread the order is fixed: the reverse of forward. So while
two collectives await their backward, the thread that made them keeps backward to itself.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import Pinned, Scope, flatten
from dist_world.lowlevel import keep_backward_on_this_thread

from .. import _internals
from .._nestings import without_dtensors
from .step import may_have_derivative

_state = threading.local()


def attach(loss: Tensor, *tensors: Tensor | Sequence[Any] | Mapping[Any, Any] | None) -> Tensor:
    """`loss` unchanged, but its backward also reaches `tensors`, with a gradient of zero.

    A rank that does not use a collective's result must still join its backward: attach it.

    Args:
        loss: This rank's loss.
        *tensors: Results of collectives, or nestings of them.

    Examples:
        >>> x = torch.ones(1, requires_grad=True)
        >>> gathered = all_gather(x)
        >>> loss = gathered.sum() if rank == 0 else torch.zeros(())
        >>> attach(loss, gathered).backward()
        >>> x.grad
        rank 0: tensor([1.])
        rank 1: tensor([1.])
    """
    if not isinstance(loss, Tensor):
        raise ArgumentError(
            f"loss is a {type(loss).__name__}. Pass a tensor, such as torch.zeros(())."
        )
    result: Tensor = without_dtensors("loss", loss).clone()
    for leaf in flatten(without_dtensors("tensors", tensors)):
        if isinstance(leaf, (Iterator, Set, ValuesView, torch.nn.Module)):
            raise ArgumentError(
                f"attach would ignore a {type(leaf).__name__}. Pass a list or a dict of tensors."
            )
        if may_have_derivative(leaf):
            # The sum of no elements is zero even if the tensor holds inf or NaN.
            zero = leaf.unsqueeze(0)[:0].sum().real
            if zero.device != loss.device:
                # Copying it, or its gradient back, would wait for a GPU. Copying none of it won't.
                zero = zero.float()[None][:0].to(loss.device).sum()
            result = result + (zero.to(loss.dtype) if loss.is_floating_point() else zero)
    return result


class Backward:
    """What the node of one call holds in order to communicate in backward."""

    def __init__(self, name: str, number: int | str, group: Pinned, scope: Scope) -> None:
        # The number is the forward's, so the backwards of two calls cannot be confused.
        self.name = name
        self.scope = Scope(group, scope.timeout, scope.check, f"backward of {name} {number}")
        self._awaiting = _Awaiting() if group.size > 1 else None

    def begin(self) -> Scope:
        """The scope of the backward's collectives."""
        if self._awaiting and not _internals.backward_keeps_graph():
            # Autograd undoes any change of the setting that is made inside a backward. It drops its
            # callbacks after that, and this object with them.
            _internals.after_backward(self._awaiting.hold)
            self._awaiting = None
        return self.scope


class _Awaiting:
    """Exists from a collective's forward until its graph is used up or dropped."""

    _peers: set[int] = set()  # noqa: RUF012 - for one whose __init__ was interrupted

    def __init__(self) -> None:
        self._peers = _state.__dict__.setdefault("awaiting", set())
        self._peers.add(id(self))
        if len(self._peers) > 1:
            _state.is_ordering = True
            keep_backward_on_this_thread(__name__, True)

    def hold(self) -> None:
        """A callback that does nothing but keep this alive."""

    def __del__(self) -> None:
        self._peers.discard(id(self))
        is_ordering = getattr(_state, "is_ordering", False)  # _state is None during exit
        if is_ordering and len(_state.awaiting) < 2 and not _internals.in_backward():
            _state.is_ordering = False
            keep_backward_on_this_thread(__name__, False)
