"""Sections: code that one rank, the leader, runs while its followers wait for the outcome.

Inside a `rank_zero_first` block the leader runs long before its followers, so a section nested in
the block cannot reach them. The leader keeps the outcomes of such sections in a journal, which it
sends when the block ends, and the followers replay them when they get there.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import dist_world
from dist_world import DistributedError, WorldError

from . import _lightning, _outcome
from ._outcome import secondary_error
from ._store_choice import store_state, unreachable
from ._waiting import RankLocation, StoreMessage, WaitTimeout, on_own_thread

# A leader that has failed must get to report it, even if a follower is stuck and never arrives.
_TIMEOUT_AFTER_FAILURE = 10.0

Journal = list[tuple[str, bytes]]  # each nested section's call site and outcome, in order
Carrier = StoreMessage | _lightning.MessageFile  # of a leader's message to its followers

_T = TypeVar("_T")

_thread = threading.local()


class _Journals(NamedTuple):
    writing: tuple[Journal, ...] = ()
    reading: tuple[Journal, ...] = ()


def _journals() -> _Journals:
    return getattr(_thread, "journals", _Journals())


class Section:
    """This rank's part in one section: it either leads and then reports, or follows."""

    def __init__(
        self, what: str, site: str, local: bool = False, timeout: float | None = None
    ) -> None:
        self._ranks = _find_participants(what, local, timeout)
        self.leads, self._message = self._ranks.leads, self._ranks.message
        self._what = what
        self._site = f"{what} at {site}"
        self._timeout = timeout
        self._outer = _Journals() if dist_world.is_standalone() else _journals()
        self._journal: Journal = []
        # The outcome may be read now, or later from an enclosing block's journal.
        self._has_readers = self._message is not None or bool(self._outer.writing)

    @contextmanager
    def block(self) -> Iterator[None]:
        """Surround the body of `rank_zero_first`, in which further sections may be nested."""
        before = writing, reading = _journals()
        if not self.leads:
            _thread.journals = _Journals(writing, (*reading, self._journal))
        elif self._message is not None:
            _thread.journals = _Journals((*writing, self._journal), reading)
        try:
            with dist_world.only_ranks(self._ranks.peers):
                yield
        finally:
            _thread.journals = before

    def encode(self, value: object) -> bytes | BaseException:
        """The leader's result for `succeed`, or the reason why its followers cannot have it."""
        if not self._has_readers:
            return b""
        if self._ranks.before_launch and not _lightning.is_worth_keeping(value):
            return DistributedError(
                f"Rank 0 did not keep the result of {self._site} for the ranks that it started "
                "later. Import Lightning before the call."
            )
        try:
            return _outcome.encode_result(value, self._what)
        except BaseException as error:
            return error

    def succeed(self, outcome: bytes | BaseException) -> None:
        """Give the leader's result to its followers."""
        if isinstance(outcome, bytes):
            self._report(outcome, self._timeout)
            return
        self.fail(outcome)
        # Before a launch, it concerns only ranks that may never start.
        if not (self._ranks.before_launch and isinstance(outcome, DistributedError)):
            raise outcome

    async def without_blocking(self, step: Callable[..., _T], *args: object) -> _T:
        """`succeed`, `fail` or `follow` for a task."""
        return step(*args) if self._message is None else await on_own_thread(lambda: step(*args))

    def fail(self, error: BaseException) -> None:
        """Give the leader's exception to its followers."""
        if not self._has_readers:
            return
        self._journal.clear()  # they will skip the block
        timeout = self._timeout
        if not isinstance(error, (StopIteration, StopAsyncIteration)):  # a generator's normal end
            limit = 1.0 if isinstance(error, KeyboardInterrupt) else _TIMEOUT_AFTER_FAILURE
            timeout = limit if timeout is None else min(timeout, limit)
        with suppress(WaitTimeout):  # it would hide the error
            outcome = _outcome.encode_error(error, self._what)
            self._report(outcome, timeout)

    def follow(self) -> bytes | None:
        """The leader's outcome, or None if it ran the enclosing block without coming here."""
        outcome = self._replay() if self._message is None else self._receive(self._message)
        if outcome is not None:
            self._record(outcome)
        return outcome

    def _report(self, outcome: bytes, timeout: float | None) -> None:
        self._record(outcome)
        if self._message is not None:
            data = pickle.dumps((self._what, self._site, outcome, self._journal))
            self._message.send(data, timeout)

    def _record(self, outcome: bytes) -> None:
        for journal in self._outer.writing:
            journal.append((self._site, outcome))

    def _receive(self, message: Carrier) -> bytes:
        leader, rank = self._ranks.leader, _outcome.this_rank()
        data = message.receive(self._timeout)
        if data is None:
            raise WaitTimeout(
                f"{rank} timed out after {self._timeout:g} s, waiting for {leader} to "
                f"finish {self._site}. Raise the timeout, or pass None to wait without limit."
            )
        report: tuple[str, str, bytes, Journal] = pickle.loads(data)
        what, site, outcome, self._journal = report
        if what != self._what:
            raise secondary_error(
                "disagreement",
                f"{rank} reached {self._site}, but {leader} reached {site}. "
                "Make the same calls in the same order on every rank.",
            )
        return outcome

    def _replay(self) -> bytes | None:
        if not self._outer.reading:
            raise DistributedError(
                f"{self._site} waits for a rank that does not run this code: only ranks "
                f"{sorted(dist_world.active_ranks() or ())} do. Move the call to where every rank "
                "makes it, or wrap it in dist_world.standalone() to run it on this rank alone."
            )
        for journal in reversed(self._outer.reading):
            for index, (site, outcome) in enumerate(journal):
                if site == self._site:
                    del journal[index]
                    return outcome
        return None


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


def _find_participants(what: str, local: bool, timeout: float | None) -> Participants:
    """Who leads, who follows, and what carries the leader's message to them."""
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
        message = StoreMessage(store_state(what), leader, followers)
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
        own = _lightning.own_file(os.getpid()) if everyone and _lightning.may_launch() else None
        message = None if own is None or own.full else own
        return Participants(True, leader, frozenset({0} if first else ()), message, True)
    parents_file = _lightning.file_of(os.getppid()) if _lightning.has_launched_this() else None
    if parents_file is not None and (rank is not None or local):
        peers = frozenset(range(1, size) if size and rank else ())
        return Participants(False, leader, peers, parents_file if everyone else None)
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
    state, location = store_state(what), RankLocation(local_rank, node, socket.gethostname())
    if not state.exchange_locations(location, present, timeout):
        missing = present - state.locations.keys() if state.locations else {min(present)}
        raise WaitTimeout(
            f"Ranks {sorted(missing)} did not reach {what} within {timeout:g} s. "
            "Enter it on every rank, or raise the timeout."
        )
    locations = {rank: state.locations[rank] for rank in present}
    numbered = all(each.node for each in locations.values())
    nodes = {rank: each.node if numbered else each.host for rank, each in locations.items()}
    members = frozenset(rank for rank in present if nodes[rank] == nodes[world.rank])
    leaders = frozenset(rank for rank in present if locations[rank].local_rank == 0)
    if len(members & leaders) > 1:
        raise WorldError(
            f"Ranks {sorted(members & leaders)} each have local rank 0 on the same node "
            f"({nodes[world.rank]}). Give each node its own NODE_RANK, and each of its ranks its "
            "own LOCAL_RANK."
        )
    return members, leaders
