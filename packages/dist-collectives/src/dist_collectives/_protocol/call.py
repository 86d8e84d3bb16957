"""One call, from its arguments to the end of its turn, and what follows if it raises on the way."""

import contextlib
import json
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from enum import Enum, auto
from typing import TypeVar

import torch

import dist_world
from dist_world import DistributedError

from .._errors import ArgumentError, DeviceError, GroupError, MismatchError
from .._internals import in_backward
from .._transport.base import Completion, Disconnected, Stalled, Transport
from .._values.value import Value
from . import capture, handshake, mismatch, sites
from .group import Scope, name_ranks, require_flag, seconds
from .handshake import ANY_VALUE, INVALID
from .signature import (
    HEADER,
    Options,
    Signature,
    Term,
    call_digest,
    plain_tag,
    value_digest,
    with_tag,
)
from .state import GroupState, SharedState, state_for

T = TypeVar("T")

_LONGEST_TIMEOUT = 1e8  # backends overflow on infinity
# After a handshake, these come from what all ranks know, so all raise them at the same point.
_ON_ALL_RANKS = (ArgumentError, DeviceError, MismatchError)


class ValuesDiffer(Exception):
    """The ranks make the same call, with values of different forms. All ranks get this."""


class _Phase(Enum):
    OPENING = auto()  # it is not yet known if this process may use the group
    PREPARING = auto()  # the other ranks have heard nothing of this call
    IN_TURN = auto()


class _Counts(threading.local):
    """What this thread's calls have done, from which `together` sees how far a function got."""

    turns = 0
    failures = 0


counts = _Counts()


class Call:
    """`run` calls a function that validates, describes the call, calls `agree` and moves the data.

    Whatever it raises, the ranks never go on with different calls. Before `agree`, the error takes
    the call's place in the handshake. Later, or if there is no handshake, it ends the group.
    """

    state: GroupState
    completion: Completion  # from `agree` on
    opening: handshake.Opening | None = None  # likewise, if there is a handshake
    number = 0  # its place among the group's calls
    options: Options = {}  # noqa: RUF012 - replaced, never changed
    compared: Options | None = None  # in place of `options`, if they have several spellings
    any_form = False  # the ranks' values may differ in every way
    may_convert = False  # if they differ, `agree` raises ValuesDiffer in place of the mismatch
    digests: Sequence[bytes] = ()  # of each rank's value, unless all headers were equal
    unlike: Collection[int] = ()  # the ranks whose digest is not this rank's
    without_value: Sequence[int] = ()  # the ranks that passed None
    idle: Collection[int] = ()  # the ranks that passed None to a reduction, and do not count
    devices: frozenset[torch.device] = frozenset()  # of a deferred call's transports
    value: Value | None = None  # from `expect` on
    _site = sites.NO_SITE
    _phase = _Phase.OPENING
    _shapes: Sequence[Hashable] | None = None
    _value_digest, _value_fix = ANY_VALUE, ""
    _packets: Sequence[bytes] = ()

    def __init__(
        self, function: str, scope: Scope, terms: Sequence[Term] = (), deferred: bool = False
    ) -> None:
        self.function, self.scope, self.terms, self.deferred = function, scope, terms, deferred
        self.check = scope.check
        self.argument: tuple[object, str] = (None, "x")  # whose leaves the terms name

    def run(self, body: Callable[..., T], *args: object) -> T:
        """`body(self, *args)`, in this call's turn on the group."""
        # Not a `with` block, whose exit could be interrupted before it has done anything.
        try:
            self._open()
            result = body(self, *args)
            if isinstance(self.state, SharedState):
                self.state.release()
        except BaseException as error:
            self.fail(error)
            raise
        return result

    def _open(self) -> None:
        self.state = state = state_for(self.scope.group)
        self.rank, self.size, self.timeout = state.rank, state.size, state.timeout()
        if isinstance(state, SharedState):
            state.require_usable()
            if self.check and state.routes.is_capturing():
                raise capture.handshake_error(self.function)
            active = dist_world.active_ranks()
            if active is not None and state.is_registered:
                self._require_all_in(active)
            if self.check and self.scope.tag is None:
                self._site = sites.site_digest(self.function)
        self._phase = _Phase.PREPARING

    def _require_all_in(self, active: frozenset[int]) -> None:
        if excluded := [rank for rank in self.state.ranks if rank not in active]:
            raise GroupError(
                f"{self.function} would wait for ever for {name_ranks(excluded)}: it is inside "
                f"code that only {name_ranks(active)} run. Move it out of that code, or use "
                "`with dist_world.standalone():` to act alone."
            )

    def expect(
        self,
        value: Value,
        shapes: tuple[Hashable, ...] | None,
        *,
        optional: bool = False,
        fix: str = "Pass the same nesting, dtypes and shapes on every rank.",
    ) -> None:
        """Require this nesting and these dtypes on every rank, and as much of `shapes` as given.

        If the value is `optional`, None agrees with anything.
        """
        self.value, self._shapes, self._value_fix = value, shapes, fix
        if value.device is not None:
            self.state.routes.adopt(value.device)
        if not self.check:
            if self.state.routes.is_capturing():
                capture.require_on_device(self.function, value, self.state.routes)
            self.check = value.has_text  # only a handshake can tell its length
        if self.size > 1 and self.check and not (optional and value.x is None):
            self._value_digest = value_digest(value.form, value.specs, shapes)

    def transport(self, device_type: str) -> Transport:
        """The route for leaves on such a device. All ranks must ask at the same point."""
        routes = self.state.routes
        if device_type == "cpu":
            routes.open_host(self.timeout)
        elif self.check:  # without a handshake, every rank has a tensor that shows its device
            routes.open_device(self.timeout)
        transport = routes.host if device_type == "cpu" else routes.device
        if self.deferred:
            self.devices |= {transport.device}
        return transport

    def agree(self, note: bytes = b"", fold: handshake.Fold | None = None) -> list[bytes]:
        """The handshake: every rank's note. One longer than NOTE_BYTES costs a second round.

        Given `fold`, there may be fewer notes, which have the same total.
        """
        if self.scope.timeout is not None:
            self._read_timeout()
        if self.scope.check is not True:
            require_flag("check", self.scope.check)
        tag = None if self.scope.tag is None else plain_tag(self.scope.tag)
        self.completion = Completion(self.timeout, self.deferred)
        state = self.state
        if not isinstance(state, SharedState):
            return [note]
        if not self.check:
            self._begin(state)
            return []
        options = self.options if self.compared is None else self.compared
        terms = tuple([term[:2] for term in self.terms]) if self.terms else ()
        digest = call_digest(Signature(self.function, tuple(options.items()), terms))
        if tag is not None:
            digest = with_tag(digest, tag)
        self.opening = handshake.opening(digest + self._value_digest, len(note), fold)
        return self.shake_hands(state, self.opening, note) or self.resolve(note)

    def shake_hands(
        self, state: SharedState, opening: handshake.Opening, note: bytes
    ) -> list[bytes] | None:
        """The notes, if one round is enough for them. Otherwise go on with `resolve`."""
        self._begin(state)
        header = opening.header + self._site
        packet = header + note if opening.note_fits else header
        self._packets = packets = state.routes.meet(packet, self.timeout, opening.merge)
        return handshake.equal_notes(packets, header, len(note)) if opening.note_fits else None

    def resolve(self, note: bytes) -> list[bytes]:
        """The rest of a handshake whose headers differ, or whose notes are long."""
        self._require_one_version()
        calls, values, _, _, lines = zip(*map(HEADER.unpack_from, self._packets), strict=True)
        self.digests = values
        if len(set(calls)) > 1:
            raise self.explain()
        if len({*values, ANY_VALUE}) > 2 and not self.any_form:
            raise ValuesDiffer if self.may_convert else self.explain()
        if len(set(lines)) > 1:
            self._compare_lines()
        self.unlike = {rank for rank, value in enumerate(values) if value != self._value_digest}
        self.without_value = [rank for rank, value in enumerate(values) if value == ANY_VALUE]
        return handshake.notes(self.state, self._packets, note, self.timeout)

    def _compare_lines(self) -> None:
        assert isinstance(self.state, SharedState)
        notes, title = self.share(sites.own_note()), self._title(self.state)
        if not sites.judge(notes, self.state.ranks, title, speaks=self.rank == 0):
            self._value_fix = sites.FIX
            raise self.explain()

    def start_again(self) -> None:
        """After ValuesDiffer: end this turn, so that a converted value can have a handshake."""
        assert isinstance(self.state, SharedState)
        self.state.release()
        self._phase, self.may_convert = _Phase.PREPARING, False

    def share(self, note: bytes) -> list[bytes]:
        """Every rank's note again, later in the call."""
        return handshake.share(self.state, note, self.timeout)

    def _read_timeout(self) -> None:
        limit = seconds(self.scope.timeout)
        self.timeout = self.timeout if limit is None else min(limit, _LONGEST_TIMEOUT)

    def _begin(self, state: SharedState) -> None:
        self._phase = _Phase.IN_TURN
        counts.turns += 1
        number = state.begin(self.timeout)
        if number is None:
            cause = state.blame.busy(self._title(state), self.timeout)
            state.end(cause)  # this rank has now missed a call
            raise cause.error()
        self.number = number

    def _require_one_version(self) -> None:
        if error := handshake.version_error(self.state, self._packets, self.function, self.timeout):
            raise error

    def explain(self, error: Exception | None = None) -> Exception:
        """Fetch what each rank called. The result is `error` itself if every rank has it."""
        assert isinstance(self.state, SharedState)
        digests = [packet[:16] for packet in self._packets]
        # Ranks with equal digests have equal outlines, so only the first of them sends one.
        speaks = digests.index(digests[self.rank]) == self.rank and error is None
        mine = self._account(error, with_outline=speaks)
        notes = self.share(json.dumps(mine, default=repr).encode())
        accounts = [mismatch.Account(*json.loads(note)) for note in notes]
        if error is not None and mismatch.all_have_one_error(accounts):
            return error
        first: dict[bytes, mismatch.Account] = {}
        accounts = [
            account._replace(outline=first.setdefault(digest, account).outline)
            for digest, account in zip(digests, accounts, strict=True)
        ]
        title = f"ranks disagree on call {self.number} of {self.state.name}"
        same_signature = len({digest[:8] for digest in digests}) == 1
        return mismatch.error_for(title, self.state.ranks, accounts, same_signature)

    def _shown_options(self) -> Options:
        return self.options if self.scope.tag is None else {**self.options, "tag": self.scope.tag}

    def _account(self, error: Exception | None, with_outline: bool) -> mismatch.Account:
        options = self._shown_options()
        terms = mismatch.readable(self.terms, *self.argument) if error is None else []
        return mismatch.Account(
            self.function,
            options,
            terms,
            mismatch.call_text(self.function, options, terms),
            sites.call_site(),
            "" if error is None else f"{type(error).__name__}: {error}",
            in_backward(),
            mismatch.outline(self.value, self._shapes) if with_outline and self.value else [],
            self._value_fix,
        )

    def _title(self, state: SharedState) -> str:
        which = f"call {self.number}" if self.number else "a call"
        return (
            f"{which} of {state.name}, {mismatch.call_text(self.function, self._shown_options())}"
        )

    def complete(self) -> None:
        """Wait for the transfers of a deferred call."""
        try:
            self.completion.finish()
        except BaseException as error:
            if isinstance(self.state, SharedState):
                self._end_group(self.state, error)
            raise

    def fail(self, error: BaseException, midway: bool = False) -> None:
        """Keep the ranks in step. It raises what the caller should see, if that is not `error`."""
        counts.failures += 1
        if self._phase is _Phase.OPENING:
            try:
                self._open()
            except DistributedError:  # this process cannot make the call, so no rank awaits it
                return
        state = self.state
        if not isinstance(state, SharedState):
            return
        try:
            if midway or self._phase is _Phase.IN_TURN:
                if not isinstance(error, _ON_ALL_RANKS):
                    self._end_group(state, error)
            elif self.check and isinstance(error, Exception):
                self._fail_together(state, error)
            elif not isinstance(error, DistributedError):
                self._end_group(state, error)
        finally:
            state.release()

    def _fail_together(self, state: SharedState, error: Exception) -> None:
        try:
            with contextlib.suppress(ArgumentError):
                self._read_timeout()
            self.shake_hands(state, handshake.opening(INVALID + INVALID, 0), b"")
            self._require_one_version()
            outcome = self.explain(error)
        except BaseException as second:
            if not isinstance(second, _ON_ALL_RANKS):
                self._end_group(state, second)
            raise
        if outcome is not error:
            raise outcome from error

    def _end_group(self, state: SharedState, error: BaseException) -> None:
        cause = state.blame.left(error, self._title(state))
        try:
            if isinstance(error, (Stalled, Disconnected)):
                cause = state.blame.find(error, self._title(state), self.timeout)
                raise cause.error() from error.__cause__
        finally:
            state.end(cause)
