"""Decorators that run a function on some ranks and skip it on the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import dist_world

from ._wrappers import Function, decorate, kind_of, wrapper_of_kind

if TYPE_CHECKING:
    from ._wrappers import Decorator, OptionalDefault

_D = TypeVar("_D")

Mark = Callable[[Function], Function]
# Asked at each call: how to mark the function as run by some ranks only, or None to skip it.
Selector = Callable[[], Mark | None]

UNSET: Any = object()


def restrict(selector: Selector, fn: object = UNSET, default: object = None) -> Any:
    """``fn`` under this selector; without ``fn``, a decorator."""

    def wrap(fn: Function) -> Function:
        marked: dict[Mark, Function] = {}

        def select() -> Function | None:
            mark = selector()
            if mark is None:
                return None
            if mark not in marked:
                marked[mark] = mark(fn)
            return marked[mark]

        return wrapper_of_kind(kind_of(fn), select, default)

    return functools.partial(decorate, wrap=wrap) if fn is UNSET else decorate(fn, wrap)


# Plain dicts do the caching in this module, because torch.compile warns about lru_cache.
_marks: dict[tuple[range, frozenset[int]], Mark] = {}


def _mark(ranks: range, without: frozenset[int] = frozenset()) -> Mark:
    if (ranks, without) not in _marks:
        _marks[ranks, without] = dist_world.only_ranks(set(ranks) - without)
    return _marks[ranks, without]


def checked_ranks(given: Iterable[int] | int, example: str = "@on_rank(0, 2)") -> frozenset[int]:
    """One rank or several as a set, once `dist_world.only_ranks` has accepted them."""
    ranks = tuple(given) if isinstance(given, Iterable) else (given,)
    try:
        dist_world.only_ranks(ranks)
    except TypeError:
        raise TypeError(
            f"Ranks must be integers, not {ranks!r}. Write them out, as in {example}."
        ) from None
    return frozenset(map(int, ranks))


def is_among(ranks: frozenset[int]) -> bool:
    """Whether this process is one of these ranks."""
    if ranks == {0}:  # answerable even where the launcher only shows that the rank is not 0
        return dist_world.is_rank_zero()
    return dist_world.get_rank() in ranks


def including(ranks: frozenset[int]) -> Selector:
    mark = dist_world.only_ranks(ranks)
    return lambda: mark if is_among(ranks) else None


def excluding(ranks: frozenset[int]) -> Selector:
    def selector() -> Mark | None:
        if is_among(ranks):
            return None
        try:
            return _mark(range(dist_world.get_world_size()), ranks)
        except dist_world.WorldError:
            return unmarked  # without a size there is no group, so no collective can run

    return selector


def unmarked(fn: Function) -> Function:
    return fn


def _node_leaders() -> Mark | None:
    if not dist_world.is_local_rank_zero():
        return None
    try:
        world = dist_world.get_world_info()
    except dist_world.WorldError:
        if dist_world.is_initialized():
            raise
        return unmarked  # there is no group, so no collective can run
    per_node, node, nodes = world.local_world_size, world.node_rank, world.num_nodes
    if per_node and (node, nodes) == (world.rank / per_node, world.world_size / per_node):
        return _mark(range(0, world.world_size, per_node))
    # With uneven nodes, no variable says which ranks lead the other nodes.
    return _mark(range(world.rank, world.rank + 1))


_RANK_ZERO = dist_world.only_ranks([0])


def rank_zero() -> Mark | None:
    return _RANK_ZERO if dist_world.is_rank_zero() else None


def _typed(decorator: Function) -> OptionalDefault:
    """Gives the decorators below their overloads, which would otherwise be written out for each."""
    return decorator


@_typed
def rank_zero_only(fn: object = UNSET, /, *, default: object = None) -> Any:
    """Run the function on rank 0 only.

    Write ``@rank_zero_only`` or ``@rank_zero_only(default=...)``. Like the other decorators, it
    checks the rank at each call.

    Args:
        fn: A function, method, async function or generator.
        default: What a skipped call returns. A skipped generator yields nothing.

    Examples:
        >>> @rank_zero_only
        ... def save(path):
        ...     return f"saved {path}"
        >>> save("model.pt")
        rank 0: 'saved model.pt'
        rank 1: None
    """
    return restrict(rank_zero, fn, default)


@_typed
def rank_non_zero_only(fn: object = UNSET, /, *, default: object = None) -> Any:
    """Run the function on every rank but 0.

    Args:
        fn: A function, method, async function or generator.
        default: What the call returns on rank 0.

    Examples:
        >>> @rank_non_zero_only(default="skipped")
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: 'skipped'
        rank 1: 'ran'
    """
    return restrict(excluding(frozenset({0})), fn, default)


@_typed
def local_rank_zero_only(fn: object = UNSET, /, *, default: object = None) -> Any:
    """Run the function once per node, on the node's first rank.

    Args:
        fn: A function, method, async function or generator.
        default: What the call returns on the other ranks.

    Examples:
        >>> @local_rank_zero_only(default="skipped")
        ... def unpack():
        ...     return "ran"
        >>> unpack()  # two ranks on one node
        rank 0: 'ran'
        rank 1: 'skipped'
    """
    return restrict(_node_leaders, fn, default)


@overload
def on_rank(*ranks: int) -> Decorator[None]: ...
@overload
def on_rank(*ranks: int, default: _D) -> Decorator[_D]: ...
def on_rank(*ranks: int, default: object = None) -> Any:
    """Run the function on these ranks only.

    Args:
        *ranks: The global ranks that run it.
        default: What the call returns on the other ranks.

    Examples:
        >>> @on_rank(1, default="skipped")
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: 'skipped'
        rank 1: 'ran'
    """
    return restrict(including(checked_ranks(ranks)), default=default)


@overload
def not_on_rank(*ranks: int) -> Decorator[None]: ...
@overload
def not_on_rank(*ranks: int, default: _D) -> Decorator[_D]: ...
def not_on_rank(*ranks: int, default: object = None) -> Any:
    """Run the function on all ranks but these.

    Args:
        *ranks: The global ranks that skip it.
        default: What the call returns on those ranks.

    Examples:
        >>> @not_on_rank(1, default="skipped")
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: 'ran'
        rank 1: 'skipped'
    """
    return restrict(excluding(checked_ranks(ranks)), default=default)
