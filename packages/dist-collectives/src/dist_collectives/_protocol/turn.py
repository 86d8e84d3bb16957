"""One call's turn on a group, and what follows if the call raises on the way."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import torch

import dist_world
from dist_world import DistributedError

from .._errors import ArgumentError, DeviceError, MismatchError
from .._transport.base import LONGEST_TIMEOUT, Completion, Disconnected, Stalled, Transport
from .._transport.spanning_tree import Merge
from .._values.leaves import LeafRefused
from .._values.nesting import Value
from . import handshake, mismatch, replays, sites
from .failures import require_all_in
from .group import Scope, require_flag, seconds
from .handshake import INVALID, Agreement
from .request import ANY_VALUE, Header, Options, Plan, Request, Term, plain_tag, with_tag
from .state import GroupState, SharedState, state_for

T = TypeVar("T")

# After a handshake, these come from what all ranks know, so all raise them at the same point.
_ON_ALL_RANKS = (ArgumentError, DeviceError, MismatchError)
# It is not yet known if this process may use the group; the other ranks have heard nothing of
# this call; it has the group's lock.
_OPENING, _PREPARING, _IN_TURN = range(3)
_SAME_VALUE = "Pass the same nesting, dtypes and shapes on every rank."
_NO_HANDSHAKE = Agreement(())
_now = functools.lru_cache(maxsize=8)(Completion)  # a blocking one has no state


class ValuesDiffer(Exception):
    """The ranks make the same call, with values of different forms. All ranks get this."""

    def __init__(self, value: Value, headers: Sequence[Header]) -> None:
        self.value, self.headers = value, headers


class _Counts(threading.local):
    """What this thread's calls have done, from which `together` sees how far a function got."""

    turns = 0
    failures = 0


counts = _Counts()


class Turn:
    """`run` calls a function that takes these steps, of which it needs only `agree`:

        declare   the options, once they are valid
        expect    the value, which completes the request and so gives the plan
        agree     the handshake, after which it moves the data

    Whatever it raises, the ranks never go on with different calls. Before `agree`, the error takes
    the call's place in the handshake. Later, or if there is no handshake, it ends the group.
    Other modules only read its attributes.

    Args:
        argument: What the caller passed and its name, for terms that name its leaves.
        converts: Raise ValuesDiffer in place of a mismatch of the values.
        deferred: Leave the waits for the transfers to `complete`.
    """

    state: GroupState
    completion: Completion  # from `agree` on
    number = 0  # its place among the group's calls
    options: Options = {}  # noqa: RUF012 - replaced, never changed
    idle: Collection[int] = ()  # the ranks that passed None to a reduction, and do not count
    devices: frozenset[torch.device] = frozenset()  # of a deferred call's transports
    _phase = _OPENING
    _site = sites.NO_SITE
    _plan: Plan | None = None
    _value: Value | None = None
    _fix = ""

    def __init__(
        self,
        function: str,
        scope: Scope,
        terms: tuple[Term, ...] = (),
        argument: tuple[object, str] = (None, "x"),
        converts: bool = False,
        deferred: bool = False,
    ) -> None:
        self.function, self.scope, self.terms, self.check = function, scope, terms, scope.check
        self._argument, self._converts, self._deferred = argument, converts, deferred

    def run(self, body: Callable[..., T], *args: object) -> T:
        """`body(self, *args)`, in this call's turn on the group."""
        # Not a `with` block, whose exit could be interrupted before it has done anything.
        try:
            self._open()
            result = body(self, *args)
            self.state.release()
        except BaseException as error:
            self.fail(error)
            raise
        return result

    def _open(self) -> None:
        self.state = state = state_for(self.scope.group, self.scope.timeout)
        self.rank, self.size, self.timeout = state.rank, state.size, state.timeout()
        if isinstance(state, SharedState):
            state.require_usable()
            if self.check and state.routes.is_capturing():
                raise replays.handshake_error(self.function)
            active = dist_world.active_ranks()
            if active is not None and state.is_registered:
                require_all_in(active, state.ranks, self.function)
            if self.check and self.scope.tag is None:
                self._site = sites.site_digest(self.function)
        self._phase = _PREPARING

    def declare(self, options: Options) -> None:
        """Add options that the ranks compare, and that errors show."""
        self.options = {**self.options, **options} if self.options else options

    def expect(
        self,
        value: Value,
        shapes: tuple[Hashable, ...] | None,
        lay_out: Callable[..., Any] | None = None,
        facts: tuple[Hashable, ...] = (),
        compared: Options | None = None,
        optional: bool = False,
        fix: str = _SAME_VALUE,
    ) -> Any:
        """Require this nesting and these dtypes on every rank, and as much of `shapes` as given.

        `compared` stands for options that have several spellings. If the value is `optional`, None
        agrees with anything. It gives `lay_out(specs, shapes, *facts)`, which the plan keeps.
        """
        self._value, self._fix, state = value, fix, self.state
        if value.device is not None:
            state.routes.adopt(value.device)
        if not self.check:
            if state.routes.is_capturing():
                replays.require_on_device(self.function, value, state.routes)
            self.check = value.has_text  # only a handshake can tell its length
        options = tuple((self.options if compared is None else compared).items())
        form = None if optional and value.x is None else value.form
        request = self.function, options, self.terms, form, value.specs, shapes
        try:
            self._plan = plan = state.plans[request, lay_out, facts]
        except LeafRefused as reason:
            raise value.error(reason.leaf, str(reason)) from None
        return plan.layout

    def agree(
        self, note: bytes = b"", merge: Merge | None = None, any_form: bool = False
    ) -> Agreement:
        """Take the turn and shake hands. A note longer than NOTE_BYTES costs a second round."""
        state, (_, timeout, check, tag) = self.state, self.scope
        if timeout is not None:
            self._read_timeout()
        if check is not True:
            require_flag("check", check)
        self.completion = Completion(self.timeout, True) if self._deferred else _now(self.timeout)
        if not isinstance(state, SharedState):
            plain_tag(tag)
            return Agreement([note])
        if not self.check:
            plain_tag(tag)
            self._begin(state)
            return _NO_HANDSHAKE
        if (plan := self._plan) is None:
            request = Request(self.function, tuple(self.options.items()), self.terms)
            plan = state.plans[request, None, ()]
        call = plan.call_digest if tag is None else with_tag(plan.call_digest, tag)
        digests = call, plan.value_digest, self._site
        self._begin(state)
        notes, packets = handshake.meet(state.routes, digests, note, self.timeout, merge)
        return Agreement(notes) if notes else self._compare(state, packets, note, any_form)

    def _compare(
        self, state: SharedState, packets: Sequence[bytes], note: bytes, any_form: bool
    ) -> Agreement:
        """The rest of a handshake whose headers differ, or whose notes are long."""
        headers = handshake.read_headers(state, packets, self.function, self.timeout)
        calls, values, _, _, lines = zip(*headers, strict=True)
        if len(set(calls)) > 1:
            raise self.explain(headers)
        if len({*values, ANY_VALUE}) > 2 and not any_form:
            if self._converts and self._value:
                raise ValuesDiffer(self._value, headers)
            raise self.explain(headers)
        if len(set(lines)) > 1:
            notes = self.share(sites.own_note())
            if not sites.judge(notes, state.ranks, self._title(state), logs=self.rank == 0):
                self._fix = sites.FIX
                raise self.explain(headers)
        unlike = {rank for rank, value in enumerate(values) if value != values[self.rank]}
        empty = [rank for rank, value in enumerate(values) if value == ANY_VALUE and unlike]
        notes = handshake.all_notes(state.routes, packets, note, self.timeout)
        return Agreement(notes, headers, unlike, empty)

    def start_again(self, idle: Collection[int]) -> None:
        """After ValuesDiffer: give up the lock, so that a converted value can have a handshake."""
        self.state.release()
        self._phase, self._plan, self._converts, self.idle = _PREPARING, None, False, idle

    def share(self, note: bytes) -> list[bytes]:
        """Every rank's note again, later in the call."""
        return handshake.share(self.state.routes, note, self.timeout)

    def share_unchecked(
        self, note: bytes, done: Completion, merge: Merge | None = None
    ) -> list[bytes]:
        """The ranks' notes of one length, as a handshake would bring them, but perhaps padded.

        The list fills when `done` completes.
        """
        host, tree = self.transport("cpu"), self.state.routes.tree
        return tree.start_meeting(note, done, merge) if tree else host.gather_bytes(note, done)

    def transport(self, device_type: str) -> Transport:
        """The route for leaves on such a device. All ranks must ask at the same point."""
        routes = self.state.routes
        if device_type == "cpu":
            routes.open_host(self.timeout)
        elif self.check:  # without a handshake, every rank has a tensor that shows its device
            routes.open_device(self.timeout)
        transport = routes.host if device_type == "cpu" else routes.device
        if self._deferred:
            self.devices |= {transport.device}
        return transport

    def _read_timeout(self) -> None:
        limit = seconds(self.scope.timeout)
        self.timeout = self.timeout if limit is None else min(limit, LONGEST_TIMEOUT)

    def _begin(self, state: SharedState) -> None:
        self._phase = _IN_TURN
        counts.turns += 1
        number = state.begin(self.timeout)
        if number is None:
            cause = state.causes.busy(self._title(state), self.timeout)
            state.end(cause)  # this rank has now missed a call
            raise cause.error()
        self.number = number

    def explain(self, headers: Sequence[Header], error: Exception | None = None) -> Exception:
        """Fetch what each rank called. The result is `error` itself if every rank has it."""
        assert isinstance(self.state, SharedState)
        digests = [header[:2] for header in headers]
        # Ranks with equal digests have equal outlines, so only the first of them sends one.
        is_first = digests.index(digests[self.rank]) == self.rank
        outline = []
        if is_first and error is None and self._value and self._plan:
            outline = mismatch.outline(self._value, self._plan.request.shapes)
        call = self.function, self._shown_options(), self.terms
        notes = self.share(mismatch.own_account(*call, self._argument, outline, self._fix, error))
        title = f"ranks disagree on call {self.number} of {self.state.name}"
        return mismatch.error_for(title, self.state.ranks, notes, digests, error)

    def _shown_options(self) -> dict[str, Any]:
        return {**self.options} | ({} if self.scope.tag is None else {"tag": self.scope.tag})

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
        if self._phase == _OPENING:
            try:
                self._open()
            except DistributedError:  # this process cannot make the call, so no rank awaits it
                return
        state = self.state
        if not isinstance(state, SharedState):
            return
        try:
            if midway or self._phase == _IN_TURN:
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
            self._begin(state)
            digests = INVALID, INVALID, self._site
            packets = handshake.meet(state.routes, digests, b"", self.timeout)[1]
            headers = handshake.read_headers(state, packets, self.function, self.timeout)
            outcome = self.explain(headers, error)
        except BaseException as second:
            if not isinstance(second, _ON_ALL_RANKS):
                self._end_group(state, second)
            raise
        if outcome is not error:
            raise outcome from error

    def _end_group(self, state: SharedState, error: BaseException) -> None:
        cause = state.causes.left(error, self._title(state))
        try:
            if isinstance(error, (Stalled, Disconnected)):
                cause = state.causes.find(error, self._title(state), self.timeout)
                raise cause.error() from error.__cause__
        finally:
            state.end(cause)
