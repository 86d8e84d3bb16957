"""Make the backwards of collectives run in one order on every rank.

Autograd has a thread for the CPU and one for each device, and which of two collectives they reach
first depends on timing. On a single thread the order is fixed: the reverse of forward. So while
two collectives await their backward, the thread that made them keeps backward to itself.

dist_world's marks need the same setting. Both note on the thread object that they have changed it,
and the last to need it restores it.
"""

import threading

import torch

import dist_world

from . import _internals

_state = threading.local()


class AwaitingBackward:
    """Exists from a collective's forward until its graph is used up or dropped."""

    _peers: set[int] = set()  # noqa: RUF012 - for one whose __init__ was interrupted

    def __init__(self) -> None:
        self._peers = _state.__dict__.setdefault("awaiting", set())
        self._peers.add(id(self))
        if len(self._peers) > 1:
            _state.shared = shared = vars(threading.current_thread())
            shared["_orders_backwards"] = True
            if torch.autograd.is_multithreading_enabled():
                torch.autograd.set_multithreading_enabled(False)
                shared["_stopped_multithreading"] = True

    def after_backward(self) -> "AwaitingBackward | None":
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
        shared = getattr(_state, "shared", None)  # _state is None during exit
        if not shared or len(_state.awaiting) > 1 or _internals.in_backward():
            return
        shared["_orders_backwards"] = False
        is_marked = dist_world.is_standalone() or dist_world.active_ranks() is not None
        if not is_marked and shared.pop("_stopped_multithreading", False):
            torch.autograd.set_multithreading_enabled(True)
