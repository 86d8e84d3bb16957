"""Checks of whole numbers and flags, which may also come from NumPy or torch."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any


def integer(name: str, value: Any, least: int | None = None) -> int:
    """The argument as a Python int. A bool is refused, since it is usually a misplaced flag."""
    number = None
    if not _is_bool(value):
        with suppress(TypeError):
            number = operator.index(value)
    if number is None:
        raise TypeError(f"{name}={value!r} is not an integer. Pass an int.")
    if least is not None and number < least:
        raise ValueError(f"{name}={number} is too small. Pass {least} or more.")
    return number


def flag(name: str, value: object) -> bool:
    """The argument as a Python bool. Text is refused, since ``"False"`` would count as true."""
    if _is_bool(value) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")


def _is_bool(value: object) -> bool:
    return isinstance(value, bool) or str(getattr(value, "dtype", "")) in ("bool", "torch.bool")
