"""Who leads a section, who follows, and what carries the leader's message to them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

import dist_world
from dist_world import WorldError

from . import _lightning
from ._store import Message, RankLocation
from ._store_choice import store_state, unreachable
from ._waiting import WaitTimeout


class Carrier(Protocol):
    def send(self, data: bytes, timeout: float | None) -> None: ...
    def receive(self, timeout: float | None) -> bytes | None: ...


class Participants(NamedTuple):
    """This rank's part in a section.

    Attributes:
        leads: Whether this rank goes first.
        leader: How errors name the rank that does.
        peers: The ranks that run the code when this one does, as far as they are known.
        message: None if the leader has no follower here, or does not run this code.
        before_launch: Whether the only followers are those that Lightning may start later.
    """

    leads: bool
    leader: str
    peers: frozenset[int]
    message: Carrier | None
    before_launch: bool = False


def find_participants(what: str, local: bool = False, timeout: float | None = None) -> Participants:
    if not dist_world.is_initialized() and not dist_world.is_standalone():
        found = _around_a_launch(what, local)
        if found is not None:
            return found
    rank, size = dist_world.get_rank(), dist_world.get_world_size()
    present, active = frozenset(range(size)), dist_world.active_ranks()
    if active is not None:
        present = (present & active) | {rank}
    members, leaders = present, present & {0}
    if local and size > 1:
        members, leaders = _by_node(what, present, timeout)
    leader, followers = min(members & leaders, default=None), members - leaders
    message = None
    if leader is not None and followers:
        message = Message(store_state(what), leader, followers)
    peers = leaders if rank in leaders else present - leaders
    return Participants(leader == rank, f"rank {leader}", peers, message, size == 1)


def _around_a_launch(what: str, local: bool) -> Participants | None:
    """The part of a process that Lightning may launch from, or has launched. None for others."""
    first = dist_world.is_rank_zero()  # which raises if the variables are unusable
    rank, size = _known(dist_world.get_rank), _known(dist_world.get_world_size)
    everyone = dist_world.active_ranks() is None  # else this is inside a block, or on some ranks
    leader = "this node's first rank" if local else "rank 0"
    if size == 1 or _lightning.will_launch():
        if not first and not (local and os.environ.get("NODE_RANK")):
            raise unreachable(what, "rank 0 is on another node")
        own = _lightning.own_notes(os.getpid()) if everyone and _lightning.may_launch() else None
        message = None if own is None or own.full else own
        return Participants(True, leader, frozenset({0} if first else ()), message, True)
    notes = _lightning.notes_of(os.getppid()) if _lightning.has_launched_this() else None
    if notes is not None and (rank is not None or local):
        peers = frozenset(range(1, size) if size and rank else ())
        return Participants(False, leader, peers, notes if everyone else None)
    if rank is None or (size is None and _lightning.is_imported()):
        raise unreachable(what, "its launcher does not give this process's rank and size")
    return None


def _known(query: Callable[[], int]) -> int | None:
    try:
        return query()
    except WorldError:
        return None


def _by_node(
    what: str, present: frozenset[int], timeout: float | None
) -> tuple[frozenset[int], frozenset[int]]:
    """Of the ranks present, those on this node, and those that lead a node."""
    import socket  # slow to import, and rarely needed

    world, local_rank = dist_world.get_world_info(), dist_world.get_local_rank()
    if len(present) == 1 and not dist_world.is_initialized():
        return present, frozenset() if local_rank else present
    if world.local_world_size == world.world_size and local_rank == world.rank:
        return present, present & {0}
    node = ""
    if world.node_rank is not None:
        node = f"node {world.node_rank}"
    elif world.launcher == "torchrun":  # which numbers a node's ranks consecutively
        node = f"from rank {world.rank - local_rank}"
    state, place = store_state(what), RankLocation(local_rank, node, socket.gethostname())
    if not state.exchange_places(place, present, timeout):
        missing = present - state.places.keys()
        raise WaitTimeout(
            f"Ranks {sorted(missing if state.places else {min(present)})} did not reach {what} "
            f"within {timeout:g} s. Enter it on every rank, or raise the timeout."
        )
    places = {rank: state.places[rank] for rank in present}
    numbered = all(place.node for place in places.values())
    nodes = {rank: place.node if numbered else place.host for rank, place in places.items()}
    members = frozenset(rank for rank in present if nodes[rank] == nodes[world.rank])
    leaders = frozenset(rank for rank in present if places[rank].local_rank == 0)
    if len(members & leaders) > 1:
        raise WorldError(
            f"Ranks {sorted(members & leaders)} each have local rank 0 on the same node "
            f"({nodes[world.rank]}). Give each node its own NODE_RANK, and each of its ranks its "
            "own LOCAL_RANK."
        )
    return members, leaders
