"""Calls that are a handshake and nothing more: they keep ranks in step or tell them their place."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, overload

import dist_world

from .._errors import ArgumentError, MismatchError
from .._internals import untransformed
from .._ops import arguments
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.turn import Turn
from .._values.leaves import plain_argument
from .types import K, T


class Span(NamedTuple):
    """This rank's rows within a gather are `start:stop`, out of `total`."""

    start: int
    stop: int
    total: int


@untransformed
def barrier(*, group: Group = None, timeout: Timeout = None, tag: Tag = None) -> None:
    """Wait until every rank has called this. It does not wait for work queued on a GPU.

    Args:
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> barrier(timeout=60)
    """
    Turn("barrier", Scope(group, timeout, True, tag)).run(Turn.agree)


@untransformed
def batch_span(n: int, *, group: Group = None, timeout: Timeout = None, tag: Tag = None) -> Span:
    """Where this rank's `n` rows lie in the result of `all_gather`.

    Args:
        n: This rank's number of rows.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> batch_span([3, 2][rank])
        rank 0: Span(start=0, stop=3, total=5)
        rank 1: Span(start=3, stop=5, total=5)
    """

    def span(turn: Turn) -> Span:
        rows = arguments.integer("n", n)
        if rows < 0:
            raise ArgumentError(f"n={rows} is negative. Pass this rank's number of rows.")
        counts = [int(note) for note in turn.agree(b"%d" % rows).notes]
        start = sum(counts[: turn.rank])
        return Span(start, start + rows, sum(counts))

    return Turn("batch_span", Scope(group, timeout, True, tag)).run(span)


@overload
def lockstep(
    iterable: Iterable[T], *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> Iterator[T]: ...
@overload
def lockstep(
    iterable: Iterable[T], *, fill: K, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> Iterator[T | K]: ...
def lockstep(
    iterable: Iterable[T],
    *,
    fill: object = ...,
    group: Group = None,
    timeout: Timeout = None,
    tag: Tag = None,
) -> Iterator[object]:
    """Yield this rank's items, so that all ranks take the same number of steps.

    It stops when any rank's items run out. The longer ranks have then drawn one item that they do
    not yield. If one rank's iterable raises, every rank raises.

    Args:
        iterable: This rank's items, such as a DataLoader.
        fill: Go on until all ranks' items have run out, and yield this where they have. It may be
            any object, even None. Pass it on every rank or on none.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> list(lockstep(["abc", "de"][rank]))
        rank 0: ['a', 'b']
        rank 1: ['d', 'e']
        >>> list(lockstep(["abc", "de"][rank], fill=None))
        rank 0: ['a', 'b', 'c']
        rank 1: ['d', 'e', None]
    """
    items = _items(iterable)
    while step := _step(items, fill, Scope(group, timeout, True, tag)):
        yield step.pop()


def _items(iterable: Iterable[T]) -> Iterator[T]:
    """Defers `iter`, so that its errors also reach every rank."""
    for item in plain_argument("iterable", iterable):  # noqa: UP028 - `yield from` would close the caller's generator
        yield item


@untransformed
def _step(items: Iterator[object], fill: object, scope: Scope) -> list[object]:
    step, failure = [], None
    try:  # before the call, since the iterable may make calls of its own
        step.append(next(items))
    except StopIteration:
        pass
    except Exception as error:
        failure = error

    def agree(turn: Turn) -> list[object]:
        if failure is not None:
            raise failure
        turn.declare({} if fill is ... else {"fill": ...})
        have_more = turn.agree(b"more" if step else b"").notes
        if fill is ...:
            return step if all(have_more) else []
        return step or [fill] * any(have_more)

    return Turn("lockstep", scope).run(agree)


def in_turns(
    n: int = 1, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> contextlib.AbstractContextManager[None]:
    """A `with` block that `n` ranks run at a time, in rank order, such as to load a large file.

    All ranks leave it together. If it raises on one rank, the others raise `MismatchError`, and
    those whose turn had not come do not run it. A collective inside is refused if it needs a rank
    that is waiting.

    Args:
        n: How many ranks run the block at a time.
        group: The ranks that take turns; by default all. Pass `node_group()` for each node's.
        timeout: How long to wait for one turn; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> with in_turns():
        ...     print("loading")
        rank 0: loading
        rank 1: loading
    """
    return _in_turns(n, Scope(group, timeout, True, tag))


@contextlib.contextmanager
def _in_turns(n: int, scope: Scope) -> Iterator[None]:
    rank, ranks, n = _meet_in_turns(n, scope)
    own_turn, turns = rank // n, -(-len(ranks) // n)
    for _ in range(own_turn):
        _meet_in_turns(n, scope)
    waiting = {*ranks[: own_turn * n], *ranks[(own_turn + 1) * n :]}
    running = {*range(dist_world.get_world_size())} - waiting | {dist_world.get_rank()}
    try:
        with dist_world.only_ranks(running) if waiting else contextlib.nullcontext():
            yield
    except BaseException as error:
        with contextlib.suppress(MismatchError):  # the others get that
            Turn("in_turns", scope).fail(error)
        raise
    for _ in range(own_turn, turns):
        _meet_in_turns(n, scope)


@untransformed
def _meet_in_turns(n: int, scope: Scope) -> tuple[int, Sequence[int], int]:
    def meet(turn: Turn) -> tuple[int, Sequence[int], int]:
        if (size := arguments.integer("n", n)) < 1:
            raise ArgumentError(f"n={size} lets no rank run. Pass 1 or more.")
        turn.declare({"n": size})
        turn.agree()
        return turn.rank, turn.state.ranks, size

    return Turn("in_turns", scope).run(meet)
