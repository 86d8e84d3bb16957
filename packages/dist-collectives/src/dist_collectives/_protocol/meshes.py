"""The process group of all ranks of a DeviceMesh, in row order.

torch has one only for each dim, and can flatten several only if all ranks of the job take part.
"""

import os
import weakref
from typing import Any

import torch.distributed as dist
import torch.utils.data
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

import dist_world

from .. import _internals
from .._errors import ArgumentError, GroupError, name_ranks
from .._transport.base import LONGEST_TIMEOUT, Disconnected, Stalled
from .._transport.store import StoreMeetings
from .._values.spelling import digest
from .failures import FORKED, Cause, CauseFinder, require_all_in

Ranks = tuple[int, ...]

# Reading a mesh's ranks takes longer than a small call.
_ranks: "weakref.WeakKeyDictionary[DeviceMesh, Ranks]" = weakref.WeakKeyDictionary()
# By the default group's store, so that they go with it: each group, or why it could not be made.
_made: "weakref.WeakKeyDictionary[object, dict[Ranks, Any]]" = weakref.WeakKeyDictionary()


def group_of(mesh: DeviceMesh, seconds: float | None) -> ProcessGroup:
    """One that torch has, if it fits. Otherwise the mesh's ranks make one, in their first call."""
    world = dist.group.WORLD
    if world is None or (store := _internals.registered_store(world)) is None:
        raise GroupError("This mesh's groups have been destroyed. Make a new mesh.")
    ranks = _ranks.get(mesh)
    if ranks is None or world.rank() not in ranks:
        ranks = _ranks[mesh] = tuple(mesh.mesh.flatten().tolist())
    if len(ranks) in mesh.shape:
        own: ProcessGroup = mesh.get_group(mesh.shape.index(len(ranks)))
        if _internals.registered_store(own) is None or ranks == _members(own):
            return own
    if len(ranks) == world.size() and ranks == _members(world):
        return world
    made = _made.setdefault(store, {})
    if ranks not in made:
        made[ranks] = _new_group(world, store, ranks, seconds)
        if isinstance(made[ranks], Cause):
            raise made[ranks].error()
    if isinstance(known := made[ranks], Cause):
        raise known.group_error(f"An earlier call failed: {known.text}")
    return _internals.group_named(known)


def _members(group: ProcessGroup) -> Ranks:
    return tuple(dist.get_process_group_ranks(group))


def _new_group(
    world: ProcessGroup, store: _internals.Store, ranks: Ranks, seconds: float | None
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
    seconds = own if seconds is None else min(seconds, LONGEST_TIMEOUT)
    # The name is the same in every run, as it is part of what torch.compile caches.
    name = f"mesh-{digest(ranks).hex()}"
    store, rank = _internals.PrefixStore(name, store), ranks.index(world.rank())
    causes = CauseFinder(lambda: store, rank, ranks)
    causes.calls = 1
    try:
        meetings = StoreMeetings(store, rank, len(ranks), causes.on_slow)
        token = meetings.meet(os.urandom(8), seconds)[0].hex()  # an earlier run left other keys
    except (Stalled, Disconnected) as error:
        cause = causes.find(error, f"the first call on the mesh of {name_ranks(ranks)}", seconds)
        causes.announce(cause)
        return cause
    causes.reset()
    _internals.new_subgroup(world, list(ranks), name, _internals.own_connection(token, own), own)
    return name
