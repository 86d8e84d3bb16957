"""Sections: code that one rank, the leader, runs while its followers wait for the outcome.

Inside a `rank_zero_first` block the leader runs long before its followers, so a section nested in
the block cannot reach them. The leader keeps the outcomes of such sections in a journal, which it
sends when the block ends, and the followers replay them when they get there.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import dist_world
from dist_world import DistributedError

from . import _outcome
from ._store import Message, Wait, store_state

# A leader that has failed must get to report it, even if a follower is stuck and never arrives.
_TIMEOUT_AFTER_FAILURE = 10.0

Journal = list[tuple[str, bytes]]  # each nested section's call site and outcome, in order

_thread = threading.local()


class WaitTimeout(DistributedError, TimeoutError):
    """A rank waited for others for longer than ``timeout``."""


class _Journals(NamedTuple):
    writing: tuple[Journal, ...] = ()
    reading: tuple[Journal, ...] = ()


def _journals() -> _Journals:
    return getattr(_thread, "journals", _Journals())


class Participants(NamedTuple):
    """The ranks of a section. ``leader`` is None if this rank's leader does not run this code."""

    leader: int | None
    followers: frozenset[int]
    peers: frozenset[int]  # the ranks that run the code when this one does


def find_participants(
    what: str, local: bool = False, timeout: float | None = None
) -> Wait[Participants]:
    rank, size = dist_world.get_rank(), dist_world.get_world_size()
    present, active = frozenset(range(size)), dist_world.active_ranks()
    if active is not None:
        present = (present & active) | {rank}
    if len(present) > 1 and not dist_world.is_initialized():
        raise DistributedError(
            f"{what} has to reach {len(present)} ranks, but no process group is initialised. "
            "Call dist_launch.init() or torch.distributed.init_process_group() first, or use "
            "dist_world.standalone() if each rank is meant to act alone."
        )
    members, leaders = present, present & {0}
    if local and size > 1:
        members, leaders = yield from _by_node(what, present, timeout)
    peers = leaders if rank in leaders else present - leaders
    return Participants(min(members & leaders, default=None), members - leaders, peers)


def _by_node(
    what: str, present: frozenset[int], timeout: float | None
) -> Wait[tuple[frozenset[int], frozenset[int]]]:
    """Of the ranks present, those on this node, and those that lead a node."""
    world, local_rank = dist_world.get_world_info(), dist_world.get_local_rank()
    if not dist_world.is_initialized():
        return present, frozenset() if local_rank else present
    if world.local_world_size == world.world_size and local_rank == world.rank:
        return present, present & {0}
    if world.node_rank is not None:
        node = f"node {world.node_rank}"
    elif world.launcher == "torchrun":  # which numbers a node's ranks consecutively
        node = f"from rank {world.rank - local_rank}"
    else:
        import socket  # slow to import, and rarely needed

        node = socket.gethostname()
    state = store_state()
    if not (yield from state.exchange_nodes(world.rank, node, local_rank, present, timeout)):
        raise WaitTimeout(
            f"Ranks {sorted(present - state.nodes.keys())} did not reach {what} within "
            f"{timeout:g} s. Enter it on every rank, or raise the timeout."
        )
    members = frozenset(rank for rank in present if state.nodes[rank][0] == node)
    leaders = frozenset(rank for rank in present if state.nodes[rank][1] == 0)
    if len(members & leaders) > 1:
        raise dist_world.WorldError(
            f"Ranks {sorted(members & leaders)} each have local rank 0 on the same node ({node}). "
            "Give each node its own NODE_RANK, and each of its ranks its own LOCAL_RANK."
        )
    return members, leaders


class Section:
    """This rank's part in one section: it either leads and then reports, or follows."""

    def __init__(
        self, what: str, site: str, ranks: Participants, timeout: float | None = None
    ) -> None:
        self.leads = ranks.leader == dist_world.get_rank()
        self._what = what
        self._site = f"{what} at {site}"
        self._ranks = ranks
        self._timeout = timeout
        self._outer = _Journals() if dist_world.is_standalone() else _journals()
        self._journal: Journal = []
        self._message = None
        if ranks.leader is not None and ranks.followers:
            self._message = Message(ranks.leader, ranks.followers)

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

    def succeed(self, value: object) -> Wait[None]:
        """Give the leader's result to its followers."""
        if self._message is None and not self._outer.writing:
            return
        try:
            outcome = _outcome.encode_result(value, self._what)
        except BaseException as error:
            yield from self.fail(error)
            raise
        yield from self._report(outcome, self._timeout)

    def fail(self, error: BaseException) -> Wait[None]:
        """Give the leader's exception to its followers."""
        if self._message is None and not self._outer.writing:
            return
        self._journal.clear()  # they will skip the block
        timeout = self._timeout
        if not isinstance(error, (StopIteration, StopAsyncIteration)):  # a generator's normal end
            limit = 1.0 if isinstance(error, KeyboardInterrupt) else _TIMEOUT_AFTER_FAILURE
            timeout = limit if timeout is None else min(timeout, limit)
        yield from self._report(_outcome.encode_error(error, self._what), timeout)

    def follow(self) -> Wait[bytes | None]:
        """The leader's outcome, or None if it ran the enclosing block without coming here."""
        outcome = self._replay() if self._message is None else (yield from self._receive())
        if outcome is not None:
            self._record(outcome)
        return outcome

    def _report(self, outcome: bytes, timeout: float | None) -> Wait[None]:
        self._record(outcome)
        if self._message is not None:
            data = pickle.dumps((self._what, self._site, outcome, self._journal))
            yield from self._message.send(data, timeout)

    def _record(self, outcome: bytes) -> None:
        for journal in self._outer.writing:
            journal.append((self._site, outcome))

    def _receive(self) -> Wait[bytes]:
        assert self._message is not None
        leader, rank = self._ranks.leader, dist_world.get_rank()
        data = yield from self._message.receive(self._timeout)
        if data is None:
            raise WaitTimeout(
                f"Rank {rank} timed out after {self._timeout:g} s, waiting for rank {leader} to "
                f"finish {self._site}. Raise the timeout, or pass None to wait without limit."
            )
        report: tuple[str, str, bytes, Journal] = pickle.loads(data)
        what, site, outcome, self._journal = report
        if what != self._what:
            raise DistributedError(
                f"Rank {rank} reached {self._site}, but rank {leader} reached {site}. "
                "Make the same calls in the same order on every rank."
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
