"""What this process knows about one group: routes, plans, whose turn it is, and if it has ended."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
import torch.utils.data
from torch.distributed import ProcessGroup

import dist_world

from .. import _internals
from .._errors import GroupError, name_ranks
from .._transport.base import Solo
from . import replays
from .failures import FORKED, Cause, CauseFinder
from .group import Group, Pinned, Timeout, require_world_of_one, resolve_group
from .request import Plans
from .routes import GroupRoutes, Routes


class GroupState:
    """`ranks` are the members' global ranks, or 0, 1, ... in a group that was built by hand."""

    plans = Plans()  # all worlds of one share these

    def __init__(self, rank: int, ranks: Sequence[int], routes: Routes) -> None:
        self.rank, self.size, self.ranks, self.routes = rank, len(ranks), ranks, routes
        self.timeout: Callable[[], float] = float  # the group's own, which a program may change
        self.node_group: ProcessGroup | None = None

    def release(self) -> None:
        """End this thread's turn, if it has it."""


class SharedState(GroupState):
    """A group of several ranks. The calls of this process take turns on it."""

    def __init__(
        self, rank: int, ranks: Sequence[int], routes: Routes, causes: CauseFinder, name: str
    ) -> None:
        super().__init__(rank, ranks, routes)
        self.causes, self.name, self.plans = causes, name, Plans()
        self.is_registered = self.is_inherited = False
        # Only its owner can release an RLock, so a call may do that without knowing if it has it.
        self._lock = threading.RLock()
        self._caller: int | None = None
        self._ended: Cause | None = None

    def require_usable(self) -> None:
        """Raise if this process cannot make a call now."""
        if self.is_inherited:
            raise GroupError(FORKED)
        if self._ended:
            raise self._ended.group_error(f"An earlier call failed: {self._ended.text}")
        if self._caller == threading.get_ident():
            raise GroupError(
                f"A call on {self.name} was made from inside another, such as by a signal "
                "handler. Set a flag there and make the call from the main loop."
            )

    def begin(self, timeout: float) -> int | None:
        """Take the turn, and give the call's number; None if the turn did not come in time."""
        if not self._lock.acquire(True, timeout):
            return None
        if self._ended:  # by the thread that we waited for
            self.require_usable()
        self._caller = threading.get_ident()
        self.causes.calls += 1
        return self.causes.calls

    def release(self) -> None:
        if self._caller == threading.get_ident():
            self._caller = None
        try:  # noqa: SIM105 - every call comes here, and this is faster
            self._lock.release()
        except RuntimeError:
            pass
        if self._ended:
            self._disconnect(self._ended)

    def end(self, cause: Cause) -> None:
        """Refuse all further calls, and stop the other ranks from waiting for this one."""
        if not self._ended:
            self._ended = cause
            try:
                self.causes.announce(cause)
            finally:
                self._disconnect(cause)

    def _disconnect(self, cause: Cause) -> None:
        # Another thread may be using the shared memory. It comes here when its turn ends.
        if self._lock.acquire(blocking=False):
            try:
                self.routes.abort(json.dumps(cause).encode())
            finally:
                self._lock.release()


# Keyed by the group's store, so that an entry goes when its group is destroyed, even if the
# program still holds the group. A group that was built by hand is its own key.
states: "weakref.WeakKeyDictionary[object, SharedState]" = weakref.WeakKeyDictionary()
_inherited: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def _after_fork() -> None:
    _inherited.update(_internals.registered_groups())
    for state in states.values():
        state.is_inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def state_for(group: "Group | Pinned", timeout: Timeout = None) -> GroupState:
    """The state of a `group=` argument; raises if this process cannot take part."""
    resolved: Any
    if isinstance(group, Pinned):
        resolved = group.group
    elif dist_world.is_standalone():
        resolved = None
        replays.require_same_world(alone=True)
    else:
        resolved = dist.group.WORLD if group is None else group
        if group is not None and type(group) is not ProcessGroup:
            resolved = resolve_group(group, timeout)
        if _internals.in_backward():
            replays.require_same_world(alone=False)
    if resolved is None:
        if not isinstance(group, Pinned):
            require_world_of_one()
        return GroupState(0, [0], Routes(Solo()))
    store = _internals.registered_store(resolved)
    if store is None and _internals.was_registered(resolved):
        raise GroupError("This group has been destroyed. Pass a live group, or make a new one.")
    key = resolved if store is None else store
    if known := states.get(key):
        return known
    if resolved.size() == 1:
        return GroupState(0, [0 if store is None else dist.get_rank()], Routes(Solo()))
    if _is_inherited(resolved):
        raise GroupError(FORKED)
    return states.setdefault(key, _new_state(resolved, is_registered=store is not None))


def _is_inherited(group: ProcessGroup) -> bool:
    """Whether this process was forked from the one that made the group."""
    if group in _inherited or torch.utils.data.get_worker_info() is not None:
        return True
    # The fork may have come before our import. It then shows in that Gloo's threads are missing.
    with contextlib.suppress(OSError):
        uses_gloo = "gloo" in _internals.backend_names(group).values()
        return uses_gloo and len(os.listdir("/proc/self/task")) < 3
    return False


def _new_state(group: ProcessGroup, is_registered: bool) -> SharedState:
    ranks = dist.get_process_group_ranks(group) if is_registered else list(range(group.size()))
    name = "the default group" if group is dist.group.WORLD else f"the group of {name_ranks(ranks)}"
    reference = weakref.ref(group)  # or the group could never be freed
    causes = CauseFinder(lambda: _internals.own_store(reference()), group.rank(), ranks)
    routes = GroupRoutes(group, ranks, causes, _default_routes)
    state = SharedState(group.rank(), ranks, routes, causes, name)
    state.timeout, state.is_registered = routes.timeout, is_registered
    return state


def _default_routes() -> Routes | None:
    store = _internals.registered_store(dist.group.WORLD)
    return states[store].routes if store is not None and store in states else None
