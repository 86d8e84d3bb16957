"""Make subgroups. The ranks first agree on all that torch would leave them to agree on."""

import json
import os
import socket
import time
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

import dist_world

from .. import _internals
from .._errors import ArgumentError
from .._internals import untransformed
from .._protocol.group import Group, Scope, Tag, Timeout, resolve_group
from .._protocol.turn import Turn
from .._transport.base import Stalled
from .._values.leaves import plain_argument
from .._values.spelling import digest

Color = int | str | tuple["Color", ...]

# By parent, since only the calls on one group come in the same order on every rank.
_splits: "weakref.WeakKeyDictionary[ProcessGroup, int]" = weakref.WeakKeyDictionary()


@untransformed
def split_group(
    color: Color | None, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> ProcessGroup | None:
    """A new process group of the ranks that pass this `color`, in the order of `group`.

    Every rank of `group` calls this, and no other rank needs to. The new group has the backend and
    the timeout of `group`.

    Args:
        color: An integer, a string or a tuple of those. A rank that passes None joins no group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Returns:
        None if `color` is None. As a `group=` that means the default group, so such a rank must
        skip the calls. Without a process group it is None too, and means the same world of one.

    Examples:
        >>> all_gather(rank, group=split_group(rank % 2))
        rank 0: [0]
        rank 1: [1]
    """

    def split(turn: Turn) -> ProcessGroup | None:
        key = None if color is None else digest(_plain(color)).hex()
        return _new_group(turn, _agree(turn, key))

    return Turn("split_group", Scope(group, timeout, True, tag)).run(split)


@untransformed
def node_group(
    *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> ProcessGroup | None:
    """A process group of the ranks on this node, made on the first call and then reused.

    It has the backend and the timeout of `group`. Without a process group it is None, which as a
    `group=` means the same world of one.

    Args:
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> all_gather(rank, group=node_group())
        rank 0: [0, 1]
        rank 1: [0, 1]
    """

    def split(turn: Turn) -> ProcessGroup | None:
        known = turn.state.node_group
        is_live = known is not None and _internals.registered_store(known) is not None
        node = digest((socket.gethostname(), dist_world.get_world_info().node_rank)).hex()
        if turn.size == 1:
            turn.agree()
            return resolve_group(group)
        notes = _agree(turn, node, is_live)
        if not all(note.is_live for note in notes):
            turn.state.node_group = _new_group(turn, notes)
        return turn.state.node_group

    return Turn("node_group", Scope(group, timeout, True, tag)).run(split)


def _plain(color: Any) -> Color:
    if isinstance(color, tuple):
        return tuple(map(_plain, color))
    plain = plain_argument("color", color).item() if getattr(color, "shape", None) == () else color
    if isinstance(plain, int):
        return int(plain)
    if isinstance(plain, str):
        return str.__str__(plain)
    raise ArgumentError(
        f"color={color!r} is a {type(color).__name__}. "
        "Pass an integer such as rank // 2, a string, a tuple of those, or None."
    )


class _Note(NamedTuple):
    key: str | None  # equal on the ranks of one new group
    is_live: bool  # the rank still has the group that an earlier call made
    token: str  # random on the first rank, since the store may hold the keys of an earlier run


def _agree(turn: Turn, key: str | None, is_live: bool = False) -> list[_Note]:
    parent = resolve_group(turn.scope.group)
    if parent is not None and _internals.registered_store(parent) is None:
        raise ArgumentError(
            "torch cannot split a group that was built by hand. Pass one from new_group."
        )
    mine = _Note(key, is_live, "" if turn.rank else os.urandom(8).hex())
    return [_Note(*json.loads(note)) for note in turn.agree(json.dumps(mine).encode()).notes]


def _new_group(turn: Turn, notes: list[_Note]) -> ProcessGroup | None:
    parent, key = resolve_group(turn.scope.group), notes[turn.rank].key
    if parent is not None and dist.get_backend(parent) == "mpi":
        joining = [note for note in notes if note.key is not None]
        if len(joining) < dist.get_world_size():
            raise ArgumentError(
                "The MPI backend makes groups only with all ranks of the job. "
                "Split the default group, and give every rank a color."
            )
    if parent is None:
        return None
    # The name is the same in every run, as it is part of what torch.compile caches.
    number = _splits[parent] = _splits.get(parent, 0) + 1
    ranks = [rank for rank, note in zip(turn.state.ranks, notes, strict=True) if note.key == key]
    name, made = f"split-{parent.group_name}-{number}-{ranks[0]}", None
    if key is not None:
        seconds = turn.timeout or _internals.own_timeout(parent, "cpu")  # alone, a call has none
        store = _internals.own_connection(notes[0].token, seconds)
        started = time.monotonic()
        try:
            made = _internals.new_subgroup(parent, ranks, name, store, seconds)
        except RuntimeError as error:
            if time.monotonic() - started < seconds:
                raise
            raise Stalled from error
    if turn.size > 1:
        turn.share(b"")  # so that no rank goes on if another has failed
    return made
