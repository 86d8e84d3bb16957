"""Who this process is right now: `standalone` first, then the live group, then the environment."""

from __future__ import annotations

import os
import sys
from typing import Any, Protocol

from ._detect import NODE_FIELDS, choose, matching
from ._errors import WorldError
from ._launchers import FORCE, NAMED
from ._scopes import is_standalone

_FORCE = FORCE.encode()
_OTHER_RANKS = tuple(name.encode() for launcher in NAMED for name in launcher.variables("rank"))


class Group(Protocol):
    """A ``ProcessGroup`` or a ``DeviceMesh``, named without importing torch."""

    def size(self) -> int: ...


def is_initialized() -> bool:
    """Whether a torch process group is live. It is ``False`` inside `standalone`.

    Examples:
        >>> is_initialized()
        True
        >>> with standalone():
        ...     print(is_initialized())
        False
    """
    return not is_standalone() and dist_if_initialized() is not None


def get_rank(group: Group | None = None) -> int:
    """This process's rank in the job, or in ``group``. A process on its own is rank 0.

    Args:
        group: A ``ProcessGroup`` or a ``DeviceMesh`` that this rank belongs to. A mesh of any
            number of dims stands for all its ranks, in row order.

    Examples:
        >>> get_rank()
        rank 0: 0
        rank 1: 1
    """
    if is_standalone():
        return 0
    dist = dist_if_initialized()
    if group is not None:
        return place_in(group, dist)[0]
    if dist is not None:
        return int(dist.get_rank())
    place = _from_torchrun()
    return place[0] if place else choose(os.environ).require("rank")


def get_world_size(group: Group | None = None) -> int:
    """The number of ranks in the job, or in ``group``. A process on its own is a world of 1.

    Args:
        group: A ``ProcessGroup`` or a ``DeviceMesh`` that this rank belongs to. A mesh of any
            number of dims stands for all its ranks, in row order.

    Examples:
        >>> get_world_size()
        2
    """
    if is_standalone():
        return 1
    dist = dist_if_initialized()
    if group is not None:
        return place_in(group, dist)[1]
    if dist is not None:
        return int(dist.get_world_size())
    place = _from_torchrun()
    return place[1] if place else choose(os.environ).require("world_size")


def get_local_rank() -> int:
    """This process's rank on its node. Raises `WorldError` if no launcher gives it.

    Examples:
        >>> get_local_rank()  # two ranks on one node
        rank 0: 0
        rank 1: 1
    """
    return _node_fact("local_rank")


def get_local_world_size() -> int:
    """The number of ranks on this node. Raises `WorldError` if no launcher gives it.

    Examples:
        >>> get_local_world_size()  # two ranks on one node
        2
    """
    return _node_fact("local_world_size")


def is_rank_zero() -> bool:
    """Whether this is the job's first process: true once per job, not once per node.

    Examples:
        >>> is_rank_zero()
        rank 0: True
        rank 1: False
    """
    if is_standalone():
        return True
    dist = dist_if_initialized()
    if dist is not None:
        return bool(dist.get_rank() == 0)
    place = _from_torchrun()
    if place:
        return place[0] == 0
    reading = choose(os.environ)
    if reading.rank is not None:
        return reading.rank == 0
    # Lightning gives no rank beyond its first node, but rank 0 is not there.
    return not reading.fields()["node_rank"] and reading.require("rank") == 0


def is_local_rank_zero() -> bool:
    """Whether this is its node's first process. Raises `WorldError` if no launcher says.

    Examples:
        >>> is_local_rank_zero()  # two ranks on one node
        rank 0: True
        rank 1: False
    """
    return get_local_rank() == 0


def dist_if_initialized() -> Any:
    """``torch.distributed`` if it has a default group, which it cannot before it is imported."""
    dist = sys.modules.get("torch.distributed")
    # The function is missing from builds without distributed support, and during the import.
    if dist is None or not hasattr(dist, "is_initialized"):
        return None
    # torch.compile takes is_initialized() and get_rank() for constants. Reading this makes it
    # compile again when the default group changes.
    dist.group.WORLD  # noqa: B018
    return dist if dist.is_initialized() else None


def torch_worker() -> Any:
    """torch's own record of this DataLoader worker, or ``None`` outside one."""
    query = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return None if query is None else query()


def _from_torchrun() -> tuple[int, int] | None:
    """A short cut past `choose` for its commonest input, since decorators ask on every call."""
    # A miss in os.environ raises and catches two exceptions, so this reads the dict behind it.
    # Where that is absent or holds no bytes, the long way gives the same answer.
    raw = getattr(os.environ, "_data", {})
    rank, size = raw.get(b"RANK", b""), raw.get(b"WORLD_SIZE", b"")
    local_rank, node = raw.get(b"LOCAL_RANK") or b"0", raw.get(b"NODE_RANK") or b"0"
    digits = str(rank + size + local_rank + node, "latin-1") if rank and size else ""
    if not digits.isdecimal() or len(digits) >= 20 or _FORCE in raw:
        return None
    if not raw.get(b"TORCHELASTIC_RUN_ID"):  # a job script may have set them
        for name in _OTHER_RANKS:
            if name in raw:
                return None
    place = int(rank), int(size)
    return place if int(local_rank) + int(node) <= place[0] < place[1] else None


def place_in(group: Any, dist: Any) -> tuple[int, int]:
    """This process's rank in a group, and the group's size."""
    try:
        return _place_in_registered(group, dist)
    except (WorldError, ValueError, TypeError):
        if not _is_built_by_hand(group):
            raise
    return group.rank(), group.size()


def _is_built_by_hand(group: Any) -> bool:
    """torch names each group that it makes, and the name outlives its destruction."""
    dist = sys.modules.get("torch.distributed")
    if not isinstance(group, getattr(dist, "ProcessGroup", ())):
        return isinstance(group, getattr(dist, "ProcessGroupGloo", ()))
    try:
        return not getattr(group, "group_name", "")
    except RuntimeError:
        return True


def _place_in_registered(group: Any, dist: Any) -> tuple[int, int]:
    is_mesh = isinstance(
        group, getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", ())
    )
    # A worker that was not forked has no process group, but its copy of a mesh has a coordinate.
    if dist is None and not (is_mesh and torch_worker() is not None):
        raise WorldError(
            f"group={group!r} was given, but no process group is initialised. "
            "Initialise one first, or pass group=None."
        )
    if is_mesh:
        if (coordinate := group.get_coordinate()) is not None:
            rank = 0
            for dim, index in enumerate(coordinate):
                rank = rank * group.size(dim) + index
            return rank, group.size()
    elif isinstance(group, dist.ProcessGroup):
        # Recent torch.compile would keep one group's rank for the next group that it is called
        # with, unless it sees id(). Old versions tell groups apart, and cannot trace id().
        if hasattr(dist, "all_gather_single"):
            id(group)
        return dist.get_rank(group), dist.get_world_size(group)
    elif not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise TypeError(
            f"group={group!r} is not a group. Pass a ProcessGroup, a DeviceMesh, or None."
        )
    raise WorldError(
        f"Rank {get_rank()} is not a member of the group that it passed. "
        "Make this call on the group's own ranks only."
    )


def _node_fact(field: str) -> int:
    dist = dist_if_initialized()
    if is_standalone() or (dist is not None and dist.get_world_size() == 1):
        return NODE_FIELDS[field]
    if dist is None:
        return choose(os.environ).require(field)
    rank, size = dist.get_rank(), dist.get_world_size()
    reading = matching(os.environ, rank, size)
    if reading is None:
        raise WorldError(
            f"{field} is unknown: the process group makes this rank {rank} of {size}, and no "
            "launcher's variables say the same. Set RANK, WORLD_SIZE, LOCAL_RANK and "
            "LOCAL_WORLD_SIZE in each process, or start the processes with torchrun or dist_launch."
        )
    return reading.require(field)
