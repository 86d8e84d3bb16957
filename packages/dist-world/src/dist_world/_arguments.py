"""Checks of whole numbers, flags and timeouts, which may also come from NumPy or torch."""

from __future__ import annotations

import operator
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any


def integer(name: str, value: Any, least: int | None = None) -> int:
    """The argument as a Python int. A bool is refused, since it is usually a misplaced flag."""
    value = whole(name, value)
    number = None
    if not _is_bool(value):
        with suppress(TypeError):
            number = operator.index(value)
    if number is None:
        raise TypeError(f"{name}={value!r} is not an integer. Pass an int.")
    if least is not None and number < least:
        raise ValueError(f"{name}={number} is too small. Pass {least} or more.")
    return number


def whole(name: str, value: Any) -> Any:
    """The argument, or its value if it is a DTensor. One that is not replicated is refused."""
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if not isinstance(value, dtensor):
        return value
    is_member = value.device_mesh.get_coordinate() is not None
    if not (is_member and all(each.is_replicate() for each in value.placements)):
        raise TypeError(
            f"{name} is a DTensor of which this rank has only a part. "
            "Call .full_tensor() on every rank of its mesh, and pass that."
        )
    return value.to_local()


def flag(name: str, value: object) -> bool:
    """The argument as a Python bool. Text is refused, since ``"False"`` would count as true."""
    if _is_bool(value) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")


def _is_bool(value: object) -> bool:
    return isinstance(value, bool) or str(getattr(value, "dtype", "")) in ("bool", "torch.bool")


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
