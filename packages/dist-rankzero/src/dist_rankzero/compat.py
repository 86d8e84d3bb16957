"""The names of Lightning and TorchOpt, for projects that are moving over.

Unlike the originals:

- The rank is the job's, read at each call under any launcher. Lightning's runs a function once per
  node until `.rank` is assigned: for that, use `dist_rankzero.local_rank_zero_only`.
- Variables that contradict each other raise `WorldError`, and a rank such as `"0"` `TypeError`.
- A skipped async function can be awaited, and a skipped generator yields nothing.
- A collective of dist-collectives in a decorated function raises instead of hanging.
- Assigning `rank_zero_only.rank` overrides the rank for this module alone, and turns that check
  off, until you assign `None` or delete it. Lightning's trainer does not assign ours.
- Add 1 to a `stacklevel` above 3, or 2 for `rank_zero_deprecation`.
- `log` is named `dist_rankzero`, and has no handler or level of its own.
- The argument of `rank_zero_only` is `fn`, as in Lightning. TorchOpt names it `func`.
"""

from __future__ import annotations

import functools
import logging
import warnings
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

import dist_world

from ._decorators import Mark, Selector, checked_ranks, excluding, including, restrict, unmarked
from ._messages import rank_zero_logger

if TYPE_CHECKING:
    from collections.abc import Callable

    from ._wrappers import Decorator

__all__ = [
    "log",
    "not_on_rank",
    "on_rank",
    "rank_all",
    "rank_non_zero_only",
    "rank_zero_debug",
    "rank_zero_deprecation",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_D = TypeVar("_D")

_ZERO = frozenset({0})

log = logging.getLogger("dist_rankzero")
"""The logger of `rank_zero_info` and `rank_zero_debug`. Its own methods log on every rank."""


def _ranks(given: tuple[int, ...]) -> frozenset[int]:
    """No process has a negative rank, such as an option's default of -1."""
    return checked_ranks(tuple(rank for rank in given if not _is_negative(rank)))


def _is_negative(rank: object) -> bool:
    return isinstance(rank, int) and rank < 0


class _RankZeroOnly:
    """Run the function on rank 0 only, and return ``default`` elsewhere.

    ``rank_zero_only.rank`` reads the rank. Assigning to it overrides the rank for this module;
    assigning ``None``, or ``del``, ends the override.
    """

    def __init__(self) -> None:
        self.__name__ = self.__qualname__ = "rank_zero_only"
        self._assigned: int | None = None

    @property
    def rank(self) -> int:
        """The rank that this module goes by."""
        override = self._override()
        return dist_world.get_rank() if override is None else override

    @rank.setter
    def rank(self, value: int | None) -> None:
        self._assigned = None if value is None else min(_ranks((value,)), default=value)

    @rank.deleter
    def rank(self) -> None:
        self._assigned = None

    def _override(self) -> int | None:
        return None if dist_world.is_standalone() else self._assigned

    @overload
    def __call__(self, fn: Callable[_P, _T]) -> Callable[_P, _T | None]: ...
    @overload
    def __call__(self, fn: Callable[_P, _T], default: _D) -> Callable[_P, _T | _D]: ...
    def __call__(self, fn: object, default: object = None) -> Any:
        return restrict(_selector(_ZERO, True), fn, default)


rank_zero_only = _RankZeroOnly()
"""Run the function on rank 0 only. ``rank_zero_only.rank`` reads or overrides the rank.

Args:
    fn (Callable): The function to decorate.
    default (object): What the call returns on the other ranks.

Examples:
    >>> work = rank_zero_only(lambda: "ran", "skipped")
    >>> rank_zero_only.rank, work()
    rank 0: (0, 'ran')
    rank 1: (1, 'skipped')
"""


def _selector(ranks: frozenset[int], inside: bool) -> Selector:
    real = including(ranks) if inside else excluding(ranks)

    def selector() -> Mark | None:
        override = rank_zero_only._override()
        if override is None:
            return real()
        # An assigned rank says nothing of which real ranks run the function.
        return unmarked if (override in ranks) == inside else None

    return selector


_on_zero = _selector(_ZERO, True)


def on_rank(*ranks: int) -> Decorator[None]:
    """Run the function on these ranks only. On the others, the call returns ``None``.

    Args:
        *ranks: The global ranks that run it. A negative rank matches no process.

    Examples:
        >>> @on_rank(1)
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: None
        rank 1: 'ran'
    """
    decorator: Decorator[None] = restrict(_selector(_ranks(ranks), True))
    return decorator


def not_on_rank(*ranks: int) -> Decorator[None]:
    """Run the function on all ranks but these, where the call returns ``None``.

    Args:
        *ranks: The global ranks that skip it. A negative rank matches no process.

    Examples:
        >>> @not_on_rank(1)
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: 'ran'
        rank 1: None
    """
    decorator: Decorator[None] = restrict(_selector(_ranks(ranks), False))
    return decorator


def rank_non_zero_only(func: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Run the function on every rank but 0.

    Args:
        func: The function to decorate.

    Examples:
        >>> @rank_non_zero_only
        ... def work():
        ...     return "ran"
        >>> work()
        rank 0: None
        rank 1: 'ran'
    """
    return not_on_rank(0)(func)


def rank_all(func: _T) -> _T:
    """Return the function unchanged, so that it runs on every rank.

    Args:
        func: The function to decorate.

    Examples:
        >>> @rank_all
        ... def work():
        ...     return 10 * rank
        >>> work()
        rank 0: 0
        rank 1: 10
    """
    return func


def _levels_up(stacklevel: int, default: int) -> int:
    """Lightning's stacklevel counts its own wrappers. Up to the default, it is the calling line."""
    return max(stacklevel - default, 0) + 2


class _Warn(Protocol):
    @overload
    def __call__(self, message: str | Warning, stacklevel: int = ..., **kwargs: Any) -> None: ...
    @overload
    def __call__(
        self,
        message: str | Warning,
        category: type[Warning] | None,
        stacklevel: int = ...,
        source: object = None,
        **kwargs: Any,
    ) -> None: ...


def _or_as_warnings_warn(warn: Callable[..., None]) -> _Warn:
    """Also take the arguments in the order of ``warnings.warn``, where the category is second."""

    @functools.wraps(warn)
    def either(*args: Any, **kwargs: Any) -> None:
        if 1 < len(args) < 5 and (args[1] is None or isinstance(args[1], type)):
            named = dict(zip(("message", "category", "stacklevel", "source"), args, strict=False))
            warn(**named, **kwargs)
        else:
            warn(*args, **kwargs)

    return either


def rank_zero_debug(*args: Any, stacklevel: int = 4, **kwargs: Any) -> None:
    """Log at the level DEBUG to the logger ``dist_rankzero``, on rank 0 only.

    Args:
        *args: The message, and the values for its ``%`` format.
        stacklevel: Which line the record names. Up to 4 it is the line of this call.
        **kwargs: As for ``Logger.debug``.

    Examples:
        >>> import io, logging
        >>> logging.basicConfig(stream=(out := io.StringIO()), level="DEBUG", force=True)
        >>> rank_zero_debug("step %d", 3)
        >>> out.getvalue().splitlines()
        rank 0: ['DEBUG:dist_rankzero:step 3']
        rank 1: []
    """
    if _on_zero():
        rank_zero_logger().debug(*args, stacklevel=_levels_up(stacklevel, 4), **kwargs)


def rank_zero_info(*args: Any, stacklevel: int = 4, **kwargs: Any) -> None:
    """Log at the level INFO to the logger ``dist_rankzero``, on rank 0 only.

    Args:
        *args: The message, and the values for its ``%`` format.
        stacklevel: Which line the record names. Up to 4 it is the line of this call.
        **kwargs: As for ``Logger.info``.

    Examples:
        >>> import io, logging
        >>> logging.basicConfig(stream=(out := io.StringIO()), level="INFO", force=True)
        >>> rank_zero_info("epoch %d", 3)
        >>> out.getvalue().splitlines()
        rank 0: ['INFO:dist_rankzero:epoch 3']
        rank 1: []
    """
    if _on_zero():
        rank_zero_logger().info(*args, stacklevel=_levels_up(stacklevel, 4), **kwargs)


@_or_as_warnings_warn
def rank_zero_warn(message: str | Warning, stacklevel: int = 4, **kwargs: Any) -> None:
    """Warn on rank 0 only. It also takes the arguments of ``warnings.warn``, in that order.

    Args:
        message: The text, or a warning object.
        stacklevel: Which line the warning names. Up to 4 it is the line of this call.
        **kwargs: As for ``warnings.warn``, such as ``category``.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     rank_zero_warn("no validation set", RuntimeWarning)
        >>> [warning.message for warning in caught]
        rank 0: [RuntimeWarning('no validation set')]
        rank 1: []
    """
    if _on_zero():
        warnings.warn(message, stacklevel=_levels_up(stacklevel, 4) + 1, **kwargs)


@_or_as_warnings_warn
def rank_zero_deprecation(message: str | Warning, stacklevel: int = 5, **kwargs: Any) -> None:
    """Warn on rank 0 only, by default in the category ``rank_zero_deprecation.category``.

    Args:
        message: The text, or a warning object.
        stacklevel: Which line the warning names. Up to 5 it is the line of this call.
        **kwargs: As for ``warnings.warn``, such as ``category``.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     rank_zero_deprecation("use fit()")
        >>> [warning.message for warning in caught]
        rank 0: [DeprecationWarning('use fit()')]
        rank 1: []
    """
    if _on_zero():
        kwargs.setdefault("category", vars(rank_zero_deprecation)["category"])
        warnings.warn(message, stacklevel=_levels_up(stacklevel, 5) + 1, **kwargs)


vars(rank_zero_deprecation)["category"] = DeprecationWarning
