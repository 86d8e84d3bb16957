"""Walk the outer containers of a batch. Unlike in `flatten`, a list of rows can be one field."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def map_fields(
    x: Any, opens: Callable[[Path, Any], bool], change: Callable[[Path, Any], Any], path: Path = ()
) -> Any:
    """A copy of `x` with each field changed. All ranks visit them in one order.

    `opens` says which dicts, dataclasses, lists and tuples hold fields, and are not fields.
    """

    def inner(key: Any, child: Any) -> Any:
        return map_fields(child, opens, change, (*path, key))

    if not opens(path, x):
        return change(path, x)
    if isinstance(x, (dict, UserDict)):
        result = copy.copy(x)
        for key in sorted(x, key=repr):
            result[key] = inner(key, x[key])
        return result
    if dataclasses.is_dataclass(x):
        record = copy.copy(x)
        for field in dataclasses.fields(x):
            object.__setattr__(record, field.name, inner(field.name, getattr(x, field.name)))
        return record
    if hasattr(x, "_fields"):
        return type(x)(*map(inner, x._fields, x))
    return type(x)(map(inner, range(len(x)), x))
