"""The meaning of a ``timeout`` argument."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta


def timeout_seconds(timeout: float | timedelta | None) -> float | None:
    """Check a ``timeout`` argument and return it in seconds; ``None`` stays ``None``.

    Args:
        timeout: Seconds, a ``timedelta`` or ``None``. Zero and infinity are allowed.

    Raises:
        ValueError: The timeout is negative or NaN.
        TypeError: The timeout has another type.

    Examples:
        >>> from datetime import timedelta
        >>> timeout_seconds(timedelta(minutes=2))
        120.0
    """
    if timeout is None:
        return None
    import datetime  # here, since most programs that import this package pass no timeout
    import numbers

    fix = "Pass seconds (zero or more), a timedelta, or None."
    if isinstance(timeout, datetime.timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, (int, float, numbers.Real)) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"timeout={timeout!r} is a {type(timeout).__name__}. {fix}")
    if not seconds >= 0:  # also true of NaN
        raise ValueError(f"timeout={timeout!r} is not a length of time. {fix}")
    return seconds
