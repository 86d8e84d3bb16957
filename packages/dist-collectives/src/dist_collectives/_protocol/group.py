"""Find the process group that a `group=` argument means, and check that it can be used here."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

import dist_world

from .._errors import ArgumentError, GroupError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "ProcessGroup | DeviceMesh | None"
Timeout: TypeAlias = float | timedelta | None
Tag: TypeAlias = str | int | None

ALONE, DEFAULT = "<alone>", "<default>"
_MOST_RUNS = 6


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
    resolved = resolve_group(group)
    if not torch.compiler.is_compiling():
        rank, size = (0, 1) if resolved is None else (resolved.rank(), resolved.size())
        return Pinned(resolved, rank, size)
    if resolved is None:
        return Pinned(None, 0, 1, ALONE if dist_world.is_standalone() else DEFAULT)
    # Unlike the group's own methods, these make compiled code notice another group.
    rank, size = dist_world.get_rank(resolved), dist_world.get_world_size(resolved)
    return Pinned(None, rank, size, DEFAULT if group is None else resolved.group_name)


def resolve_group(group: "Group | Pinned") -> ProcessGroup | None:
    """The process group that a call would use now, or None in a world of one."""
    if isinstance(group, Pinned):
        return group.group
    if group is None:
        return dist.group.WORLD if dist_world.is_initialized() else None
    if dist_world.is_standalone():
        return None
    if isinstance(group, ProcessGroup):
        return group
    return _from_other(group)


def _from_other(group: Any) -> ProcessGroup:
    if isinstance(group, getattr(dist, "ProcessGroupGloo", ())):
        return cast(ProcessGroup, group)  # it has the methods that we use
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ArgumentError(
                f'group is a DeviceMesh of {group.ndim} dimensions. Pass one, as in mesh["dp"].'
            )
        if group.get_coordinate() is not None:
            resolved: ProcessGroup = group.get_group()
            return resolved
    elif not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise ArgumentError(
            f"group is a {type(group).__name__}. Pass a ProcessGroup, such as one from "
            "torch.distributed.new_group, a one-dimensional DeviceMesh, or None."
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


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in few characters, such as `ranks 0, 2-7`."""
    members = set(ranks)
    firsts = sorted(rank for rank in members if rank - 1 not in members)
    lasts = sorted(rank for rank in members if rank + 1 not in members)
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(members)} in all)"]
    return f"rank{'s' * (len(members) != 1)} {', '.join(runs)}"
