"""Find the process group that a `group=` argument means, and check that it can be used here."""

import contextlib
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

import dist_world

from .._errors import ArgumentError, GroupError
from .._internals import constant_when_compiled
from . import meshes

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
    return str(meshes.group_of(mesh, None).group_name)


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
            return meshes.group_of(group, limit)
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
