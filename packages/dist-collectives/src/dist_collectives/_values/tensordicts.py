"""The tensordict package's containers, if the program has imported it.

Its pytree rules keep the batch size of one rank's value, or guess another, and a gather changes it.
"""

import dataclasses
import sys
from typing import Any

from torch import Tensor

from .._errors import ArgumentError


def is_one(x: object) -> bool:
    """Whether it is such a container, or the class of one."""
    package = sys.modules.get("tensordict")
    return package is not None and bool(package.is_tensor_collection(x))


def _is_child(entry: object) -> bool:
    package = sys.modules["tensordict"]
    is_data = isinstance(entry, (package.NonTensorData, package.NonTensorStack))
    return isinstance(entry, Tensor) or (is_one(entry) and not is_data)


def children(x: Any) -> dict[str, Any]:
    package = sys.modules["tensordict"]
    if not (package.is_tensorclass(x) or issubclass(type(x), package.TensorDict)):
        raise ArgumentError(
            f"A {type(x).__name__} is a view of other values, and cannot be rebuilt. "
            "Call .to_tensordict() first."
        )
    return {key: entry for key, entry in x.items() if _is_child(entry)}


def state(x: Any) -> tuple[dict[str, Any], Any]:
    """All but the children; and the part of that which must be equal on all ranks."""
    package, own = sys.modules["tensordict"], children(x)
    if not _is_child(x) or any(isinstance(e, package.NonTensorStack) for _, e in x.items()):
        raise ArgumentError(
            f"A {type(x).__name__} with objects in its rows cannot be rebuilt. "
            "Leave those entries out, or use all_gather_object or broadcast_object."
        )
    if dataclasses.is_dataclass(x):
        data = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if f.name not in own}
    else:
        data = {key: x[key] for key, _ in x.items() if key not in own}
    batch, names = tuple(x.batch_size), list(x.names)
    dims = min([child.ndim for child in own.values()], default=0)
    found = {"batch": batch, "names": names, "data": data, "dims": dims, "placed": bool(x.device)}
    return found, {"dim names": names, **data} if own else {"batch size": batch, **data}


def build(cls: Any, entries: dict[str, Any], state: dict[str, Any]) -> Any:
    """A `cls` whose batch size is that of its new entries."""
    batch, names = state["batch"], state["names"]
    if shapes := [tuple(entry.shape) for entry in entries.values()]:
        is_stacked = all(len(s) > state["dims"] and s[1 : len(batch) + 1] == batch for s in shapes)
        names = [None] * is_stacked + names
        while len({shape[: len(names)] for shape in shapes}) > 1:
            names = names[:-1]
        batch = shapes[0][: len(names)]
    devices = [entry.device for entry in entries.values() if state["placed"]]
    options = {"batch_size": batch, "device": devices[0] if devices else None}
    options["names"] = names if any(names) else None
    if dataclasses.is_dataclass(cls):
        return cls(**entries, **state["data"], **options)  # type: ignore[operator]
    result = cls(entries, **options)
    for key, data in state["data"].items():
        result.set_non_tensor(key, data)
    return result
