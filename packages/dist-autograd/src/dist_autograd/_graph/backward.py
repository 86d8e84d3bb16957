"""Make the backwards of collectives meet their counterparts, in one order on every rank.

Autograd has a thread for the CPU and one for each device, and which of two collectives they reach
first depends on timing. On a single thread the order is fixed: the reverse of forward. So while
two collectives await their backward, the thread that made them keeps backward to itself.
"""

import threading

from dist_collectives.operations import Pinned, Scope
from dist_world.lowlevel import keep_backward_on_this_thread

from .. import _internals

_state = threading.local()


class Backward:
    """What the node of one call holds in order to communicate in backward."""

    def __init__(self, name: str, number: int | str, group: Pinned, scope: Scope) -> None:
        # The number is the forward's, so the backwards of two calls cannot be confused.
        self.name = name
        self.scope = Scope(group, scope.timeout, scope.check, f"backward of {name} {number}")
        self._awaiting = _Awaiting() if group.size > 1 else None

    def begin(self) -> Scope:
        """The scope of the backward's collectives."""
        if self._awaiting:
            self._awaiting = self._awaiting.after_backward()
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

    def after_backward(self) -> "_Awaiting | None":
        """Call this in backward, and hold what it returns instead."""
        if _internals.backward_keeps_graph():
            return self
        # Autograd undoes any change of the setting that is made inside a backward. It drops its
        # callbacks after that, and this object with them.
        _internals.after_backward(self._hold)
        return None

    def _hold(self) -> None:
        pass

    def __del__(self) -> None:
        self._peers.discard(id(self))
        is_ordering = getattr(_state, "is_ordering", False)  # _state is None during exit
        if is_ordering and len(_state.awaiting) < 2 and not _internals.in_backward():
            _state.is_ordering = False
            keep_backward_on_this_thread(__name__, False)
