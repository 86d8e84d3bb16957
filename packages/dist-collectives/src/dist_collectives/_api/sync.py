"""Calls that are a handshake and nothing more: they keep ranks in step or tell them their place."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._errors import ArgumentError
from .._internals import untransformed
from .._ops import arguments
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.turn import Turn
from .types import T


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


def lockstep(
    iterable: Iterable[T], *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> Iterator[T]:
    """Yield this rank's items until any rank's run out, so that all take the same number of steps.

    The longer ranks have then drawn one item that they do not yield. If one rank's iterable
    raises, every rank raises.

    Args:
        iterable: This rank's items, such as a DataLoader.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> list(lockstep(["abc", "de"][rank]))
        rank 0: ['a', 'b']
        rank 1: ['d', 'e']
    """
    items = _items(iterable)
    while step := _step(items, Scope(group, timeout, True, tag)):
        yield step.pop()


def _items(iterable: Iterable[T]) -> Iterator[T]:
    """Defers `iter`, so that its errors also reach every rank."""
    for item in iterable:  # noqa: UP028 - `yield from` would close the caller's generator
        yield item


@untransformed
def _step(items: Iterator[T], scope: Scope) -> list[T]:
    step, failure = [], None
    try:  # before the call, since the iterable may make calls of its own
        step.append(next(items))
    except StopIteration:
        pass
    except Exception as error:
        failure = error

    def agree(turn: Turn) -> list[T]:
        if failure is not None:
            raise failure
        return step if all(turn.agree(b"more" if step else b"").notes) else []

    return Turn("lockstep", scope).run(agree)
