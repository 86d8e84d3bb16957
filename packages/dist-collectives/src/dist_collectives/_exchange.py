"""Collectives that hand values from some ranks to others unchanged."""

from collections.abc import Sequence

from . import _arguments, _routing, lowlevel
from ._call import Call, Scope
from ._eager import eager
from ._group import Group, Tag, Timeout
from ._routing import Shipment
from ._types import T
from ._value import Value


def broadcast(
    x: T | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The `x` of one rank, by default the group's first, on every rank.

    The other ranks pass None, or a value of the same form whose contents are ignored.

    Examples:
        >>> broadcast({"seed": 7} if rank == 1 else None, src=1)  # on 2 ranks
        {'seed': 7}
    """
    result: T = lowlevel.broadcast(x, Scope(group, timeout, check, tag), src, group_src)[0]
    return result


@eager
def scatter(
    chunks: Sequence[T] | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Give rank r `chunks[r]` of one rank, by default the group's first. Others may pass None.

    Examples:
        >>> chunk = scatter([torch.ones(1), torch.ones(3)] if rank == 0 else None)  # on 2 ranks
        >>> len(chunk) == [1, 3][rank]
        True
    """
    with Call("scatter", group, timeout, check, tag) as call:
        source = _arguments.root(call, "src", src, group_src)
        sends = call.rank == source
        _routing.require_template(call, "chunks", chunks, sends)
        values = _routing.chunk_values(call, chunks) if sends or chunks is not None else []
        call.expect(Value(list(chunks) if chunks else None, "chunks"), None, optional=True)
        due = {source: values[call.rank] if values else Value(None)}
        result: T = Shipment(
            call, dict(enumerate(values)) if sends else {}, due, values
        ).received()[0]
        return result


def all_to_all(
    chunks: Sequence[T],
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> list[T]:
    """Send `chunks[r]` to rank r, and return one chunk from each rank. Shapes may differ.

    Examples:
        >>> all_to_all([10 * rank, 10 * rank + 1]) == [[0, 10], [1, 11]][rank]  # on 2 ranks
        True
    """
    return lowlevel.all_to_all(chunks, Scope(group, timeout, check, tag))


def ring_shift(
    x: T,
    shift: int = 1,
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Pass `x` round a ring: the result is the `x` of rank `rank - shift`. Shapes may differ.

    Examples:
        >>> ring_shift(rank) == 1 - rank  # on 2 ranks
        True
    """
    result: T = lowlevel.ring_shift(x, shift, Scope(group, timeout, check, tag))
    return result
