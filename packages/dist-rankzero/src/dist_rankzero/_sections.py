"""Sections: code that one rank, the leader, runs while its followers wait for the outcome.

Inside a `rank_zero_first` block the leader runs long before its followers, so a section nested in
the block cannot reach them. The leader keeps the outcomes of such sections in a journal, which it
sends when the block ends, and the followers replay them when they get there.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import dist_world
from dist_world import DistributedError

from . import _lightning, _outcome
from ._outcome import following
from ._participants import Participants
from ._waiting import WaitTimeout, in_thread

# A leader that has failed must get to report it, even if a follower is stuck and never arrives.
_TIMEOUT_AFTER_FAILURE = 10.0

Journal = list[tuple[str, bytes]]  # each nested section's call site and outcome, in order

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
        self, what: str, site: str, ranks: Participants, timeout: float | None = None
    ) -> None:
        self.leads = ranks.leads
        self._what = what
        self._site = f"{what} at {site}"
        self._ranks = ranks
        self._timeout = timeout
        self._outer = _Journals() if dist_world.is_standalone() else _journals()
        self._journal: Journal = []
        self._message = ranks.message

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
        if self._message is None and not self._outer.writing:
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
        return step(*args) if self._message is None else await in_thread(lambda: step(*args))

    def fail(self, error: BaseException) -> None:
        """Give the leader's exception to its followers."""
        if self._message is None and not self._outer.writing:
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
        outcome = self._replay() if self._message is None else self._receive()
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

    def _receive(self) -> bytes:
        assert self._message is not None
        leader, rank = self._ranks.leader, _outcome.this_rank()
        data = self._message.receive(self._timeout)
        if data is None:
            raise WaitTimeout(
                f"{rank} timed out after {self._timeout:g} s, waiting for {leader} to "
                f"finish {self._site}. Raise the timeout, or pass None to wait without limit."
            )
        report: tuple[str, str, bytes, Journal] = pickle.loads(data)
        what, site, outcome, self._journal = report
        if what != self._what:
            raise following(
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
