"""Printing, logging and warning once per job instead of once per rank."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import dist_world

from ._decorators import checked_ranks, is_among


class RankFilter(logging.Filter):
    """A logging filter that passes everything from some ranks, and only warnings from the others.

    It adds ``%(rank)s`` to each record, which is ``"?"`` where the launcher gives no rank. On a
    handler it covers every logger that the handler serves.

    Args:
        ranks: The global ranks whose records all pass.
        all_ranks_level: Records of this level or higher pass on every rank.

    Examples:
        >>> import io, logging
        >>> handler = logging.StreamHandler(out := io.StringIO())
        >>> handler.addFilter(RankFilter())
        >>> logging.basicConfig(
        ...     level="INFO", format="[%(rank)s] %(message)s", handlers=[handler], force=True
        ... )
        >>> logging.info("starting")
        >>> logging.warning("slow disk")
        >>> out.getvalue().splitlines()
        rank 0: ['[0] starting', '[0] slow disk']
        rank 1: ['[1] slow disk']
    """

    def __init__(
        self, ranks: Iterable[int] = (0,), all_ranks_level: int | str = logging.WARNING
    ) -> None:
        super().__init__()
        self._ranks = checked_ranks(ranks, "RankFilter(ranks=(0, 2))")
        level = all_ranks_level
        if isinstance(level, str):  # dictConfig passes a filter's arguments on as they are
            level = logging.getLevelName(level.upper())
        if not isinstance(level, int):
            raise ValueError(
                f"all_ranks_level={all_ranks_level!r} is not a logging level. "
                "Pass one such as logging.WARNING or 'WARNING'."
            )
        self._all_ranks_level = level

    def filter(self, record: logging.LogRecord) -> bool:
        """Add the rank to the record, and say whether to show it.

        Args:
            record: The record that a logger or a handler is about to emit.

        Examples:
            >>> import logging
            >>> record = logging.makeLogRecord({"levelno": logging.INFO})
            >>> RankFilter().filter(record), record.rank
            rank 0: (True, 0)
            rank 1: (False, 1)
        """
        # A broken environment must not hide messages, least of all the one that reports it.
        try:
            rank: int | str = dist_world.get_rank()
        except dist_world.WorldError:
            rank = "?"
        vars(record).setdefault("rank", rank)  # a record from a queue keeps its sender's
        try:
            return record.levelno >= self._all_ranks_level or is_among(self._ranks)
        except dist_world.WorldError:
            return True


class _LoggerFilter(RankFilter):
    """Also puts the rank into the message while logging is unconfigured, and so has no format."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not super().filter(record):
            return False
        rank = vars(record)["rank"]
        if rank != 0 and not logging.getLogger(record.name).hasHandlers():
            record.msg = f"[rank {rank}] {record.msg}"
        return True


def get_logger(name: str | None = None) -> logging.Logger:
    """``logging.getLogger(name)`` with a `RankFilter`, unless it has one already.

    Args:
        name: The logger's name. ``None`` is the root logger.

    Examples:
        >>> import io, logging
        >>> logging.basicConfig(stream=(out := io.StringIO()), level="INFO", force=True)
        >>> log = get_logger("train")
        >>> log.info("starting")
        >>> log.warning("slow disk")
        >>> out.getvalue().splitlines()
        rank 0: ['INFO:train:starting', 'WARNING:train:slow disk']
        rank 1: ['WARNING:train:slow disk']
    """
    logger = logging.getLogger(name)
    if not any(isinstance(existing, RankFilter) for existing in logger.filters):
        logger.addFilter(_LoggerFilter())
    return logger


def rank_zero_logger() -> logging.Logger:
    """The logger for messages that are already known to come from rank 0."""
    logger = logging.getLogger("dist_rankzero")
    logger.addFilter(_from_rank_zero)
    return logger


def _from_rank_zero(record: logging.LogRecord) -> bool:
    vars(record).setdefault("rank", 0)
    return True


def rank_zero_print(*values: object, **kwargs: Any) -> None:
    """``print``, on rank 0 only.

    Args:
        *values: What to print.
        **kwargs: As for ``print``, such as ``file`` and ``flush``.

    Examples:
        >>> import io
        >>> rank_zero_print("epoch", 3, file=(out := io.StringIO()))
        >>> out.getvalue().splitlines()
        rank 0: ['epoch 3']
        rank 1: []
    """
    if dist_world.is_rank_zero():
        print(*values, **kwargs)


def rank_zero_debug(msg: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    """``Logger.debug`` of the logger ``dist_rankzero``, on rank 0 only.

    Args:
        msg: The message, or a ``%`` format for ``args``.
        *args: The values for that format.
        stacklevel: Which line the record names. 1 is the line of this call.
        **kwargs: As for ``Logger.debug``, such as ``exc_info``.

    Examples:
        >>> import io, logging
        >>> logging.basicConfig(stream=(out := io.StringIO()), level="DEBUG", force=True)
        >>> rank_zero_debug("step %d", 3)
        >>> out.getvalue().splitlines()
        rank 0: ['DEBUG:dist_rankzero:step 3']
        rank 1: []
    """
    if dist_world.is_rank_zero():
        rank_zero_logger().debug(msg, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_info(msg: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    """``Logger.info`` of the logger ``dist_rankzero``, on rank 0 only.

    Args:
        msg: The message, or a ``%`` format for ``args``.
        *args: The values for that format.
        stacklevel: Which line the record names. 1 is the line of this call.
        **kwargs: As for ``Logger.info``, such as ``exc_info``.

    Examples:
        >>> import io, logging
        >>> logging.basicConfig(stream=(out := io.StringIO()), level="INFO", force=True)
        >>> rank_zero_info("epoch %d", 3)
        >>> out.getvalue().splitlines()
        rank 0: ['INFO:dist_rankzero:epoch 3']
        rank 1: []
    """
    if dist_world.is_rank_zero():
        rank_zero_logger().info(msg, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_warn(
    message: str | Warning, category: type[Warning] = UserWarning, stacklevel: int = 1
) -> None:
    """``warnings.warn``, on rank 0 only.

    Args:
        message: The text, or a warning object.
        category: The warning's class.
        stacklevel: Which line the warning names. 1 is the line of this call.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     rank_zero_warn("no validation set")
        >>> [warning.message for warning in caught]
        rank 0: [UserWarning('no validation set')]
        rank 1: []
    """
    if dist_world.is_rank_zero():
        warnings.warn(message, category, stacklevel=stacklevel + 1)


def rank_zero_deprecation(
    message: str | Warning, category: type[Warning] = DeprecationWarning, stacklevel: int = 1
) -> None:
    """`rank_zero_warn` with ``DeprecationWarning`` as the category.

    Args:
        message: The text, or a warning object.
        category: The warning's class.
        stacklevel: Which line the warning names. 1 is the line of this call.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     rank_zero_deprecation("use fit()")
        >>> [warning.message for warning in caught]
        rank 0: [DeprecationWarning('use fit()')]
        rank 1: []
    """
    rank_zero_warn(message, category, stacklevel + 1)
