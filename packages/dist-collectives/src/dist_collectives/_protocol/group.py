"""Find the process group that a `group=` argument means, and check that it can be used here."""

import contextlib
import os
import weakref
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
import torch.utils.data
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

import dist_world

from .. import _internals
from .._errors import ArgumentError, GroupError, name_ranks
from .._internals import constant_when_compiled
from .._transport.base import LONGEST_TIMEOUT, Disconnected, Stalled
from .._transport.store import StoreMeetings
from .._values.spelling import digest
from .failures import FORKED, Cause, CauseFinder, require_all_in

Group: TypeAlias = "ProcessGroup | DeviceMesh | None"
Timeout: TypeAlias = float | timedelta | None
Tag: TypeAlias = str | int | None

ALONE, DEFAULT = "<alone>", "<default>"


class Pinned(NamedTuple):
    """A `group=` that keeps its meaning inside and outside `standalone()`, and on any thread.

    If it was made under torch.compile, `compiled` names the group, and is enough to find it again.
    """

    group: ProcessGroup | None
    rank: int
    size: int
    compiled: str = ""


class Scope(NamedTuple):
    """The keywords that all collectives share."""

    group: "Group | Pinned" = None
    timeout: Timeout = None
    check: bool = True
    tag: Tag = None


def pin(group: "Group | Pinned") -> Pinned:
    """What `group` means right now.

    Args:
        group: A `group=` argument.

    Examples:
        >>> pin(None).rank, pin(None).size
        rank 0: (0, 2)
        rank 1: (1, 2)
    """
    if isinstance(group, Pinned):
        return group
    if isinstance(group, DeviceMesh) and torch.compiler.is_compiling():
        if dist_world.is_standalone():
            return Pinned(None, 0, 1, ALONE)
        rank, size = dist_world.get_rank(group), dist_world.get_world_size(group)
        return Pinned(None, rank, size, _name_of(group))
    resolved = resolve_group(group)
    if not torch.compiler.is_compiling():
        rank, size = (0, 1) if resolved is None else (resolved.rank(), resolved.size())
        return Pinned(resolved, rank, size)
    if resolved is None:
        return Pinned(None, 0, 1, ALONE if dist_world.is_standalone() else DEFAULT)
    # Unlike the group's own methods, these make compiled code notice another group.
    rank, size = dist_world.get_rank(resolved), dist_world.get_world_size(resolved)
    return Pinned(None, rank, size, DEFAULT if group is None else resolved.group_name)


@constant_when_compiled
def _name_of(mesh: DeviceMesh) -> str:
    return str(_mesh_group(mesh, None).group_name)


def resolve_group(group: "Group | Pinned", timeout: Timeout = None) -> ProcessGroup | None:
    """The process group that a call would use now, or None in a world of one.

    `timeout` bounds the wait for the ranks of a mesh that has yet to get a group.
    """
    if isinstance(group, Pinned):
        return group.group
    if group is None:
        return dist.group.WORLD if dist_world.is_initialized() else None
    if dist_world.is_standalone():
        return None
    if isinstance(group, ProcessGroup):
        return group
    return _from_other(group, timeout)


def _from_other(group: Any, timeout: Timeout) -> ProcessGroup:
    if isinstance(group, getattr(dist, "ProcessGroupGloo", ())):
        return cast(ProcessGroup, group)  # it has the methods that we use
    if isinstance(group, DeviceMesh):
        if group.get_coordinate() is not None:
            limit = None
            if timeout is not None:
                with contextlib.suppress(ArgumentError):  # the call refuses it, on all ranks
                    limit = seconds(timeout)
            return _mesh_group(group, limit)
    elif not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise ArgumentError(
            f"group is a {type(group).__name__}. Pass a ProcessGroup, such as one from "
            "torch.distributed.new_group, a DeviceMesh, or None."
        )
    raise GroupError(
        f"Rank {dist_world.get_rank()} is not a member of this group. "
        "Make the call only on the group's ranks."
    )


def seconds(timeout: Timeout) -> float | None:
    try:
        return dist_world.timeout_seconds(timeout)
    except (TypeError, ValueError) as error:
        raise ArgumentError(str(error)) from None


def require_flag(name: str, value: object) -> None:
    if isinstance(value, (str, bytes)):  # as from a command line, where "False" would count as true
        raise ArgumentError(f"{name}={value!r} is text. Pass True or False.")


def require_world_of_one() -> None:
    """Without a group, acting alone is right only if no launcher started other ranks."""
    if not dist_world.is_standalone() and (size := dist_world.get_world_size()) > 1:
        raise GroupError(
            f"The launcher started {size} ranks, but this process has no process group. Call "
            "dist_launch.init() or torch.distributed.init_process_group() first. If a trainer such "
            "as Lightning makes the group, call this after its launch instead. To act alone, as in "
            "a DataLoader worker, use `with dist_world.standalone():`."
        )


Ranks = tuple[int, ...]

# Reading a mesh's ranks takes longer than a small call.
_mesh_ranks: "weakref.WeakKeyDictionary[DeviceMesh, Ranks]" = weakref.WeakKeyDictionary()
# By the default group's store, so that they go with it: each group, or why it could not be made.
_mesh_groups: "weakref.WeakKeyDictionary[object, dict[Ranks, Any]]" = weakref.WeakKeyDictionary()


def _mesh_group(mesh: DeviceMesh, limit: float | None) -> ProcessGroup:
    """The group of all its ranks, in row order. They make one in their first call, unless one fits.

    torch has one only for each dim, and can flatten several only if all ranks of the job take part.
    """
    world = dist.group.WORLD
    if world is None or (store := _internals.registered_store(world)) is None:
        raise GroupError("This mesh's groups have been destroyed. Make a new mesh.")
    ranks = _mesh_ranks.get(mesh)
    if ranks is None or world.rank() not in ranks:
        ranks = _mesh_ranks[mesh] = tuple(mesh.mesh.flatten().tolist())
    if len(ranks) in mesh.shape:
        own: ProcessGroup = mesh.get_group(mesh.shape.index(len(ranks)))
        if _internals.registered_store(own) is None or ranks == _members(own):
            return own
    if len(ranks) == world.size() and ranks == _members(world):
        return world
    made = _mesh_groups.setdefault(store, {})
    if ranks not in made:
        made[ranks] = _new_mesh_group(world, store, ranks, limit)
        if isinstance(made[ranks], Cause):
            raise made[ranks].error()
    if isinstance(known := made[ranks], Cause):
        raise known.group_error(f"An earlier call failed: {known.text}")
    return _internals.group_named(known)


def _members(group: ProcessGroup) -> Ranks:
    return tuple(dist.get_process_group_ranks(group))


def _new_mesh_group(
    world: ProcessGroup, store: _internals.Store, ranks: Ranks, limit: float | None
) -> str | Cause:
    """Its name. The ranks first meet through the store, which can tell who is missing."""
    if torch.utils.data.get_worker_info() is not None:
        raise GroupError(FORKED)
    if (active := dist_world.active_ranks()) is not None:
        require_all_in(active, ranks, "A call on this mesh")
    if dist.get_backend(world) == "mpi":
        raise ArgumentError(
            "The MPI backend makes groups only with all ranks of the job. "
            "Make one with torch.distributed.new_group, and pass that."
        )
    own = _internals.own_timeout(world, next(iter(_internals.backend_names(world))))
    limit = own if limit is None else min(limit, LONGEST_TIMEOUT)
    # The name is the same in every run, as it is part of what torch.compile caches.
    name = f"mesh-{digest(ranks).hex()}"
    store, rank = _internals.PrefixStore(name, store), ranks.index(world.rank())
    causes = CauseFinder(lambda: store, rank, ranks)
    causes.calls = 1
    try:
        meetings = StoreMeetings(store, rank, len(ranks), causes.on_slow)
        token = meetings.meet(os.urandom(8), limit)[0].hex()  # an earlier run left other keys
    except (Stalled, Disconnected) as error:
        cause = causes.find(error, f"the first call on the mesh of {name_ranks(ranks)}", limit)
        causes.announce(cause)
        return cause
    causes.reset()
    _internals.new_subgroup(world, list(ranks), name, _internals.own_connection(token, own), own)
    return name
