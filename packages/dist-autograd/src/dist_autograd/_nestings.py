"""Walk nestings, to find or replace their tensors, their DTensors or a batch's fields."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import flatten, leaf_paths, unflatten

Path = tuple[Any, ...]


def has_dims(leaf: Any) -> bool:
    """Whether it is a tensor or an array, and not 0-d."""
    return getattr(leaf, "ndim", 0) > 0


def tensors_in(x: Any) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [t for t in flatten(x) if isinstance(t, Tensor)]


def with_tensors(x: Any, tensors: Sequence[Tensor]) -> Any:
    """`x`, with `tensors` in place of `tensors_in(x)`."""
    if isinstance(x, Tensor):
        return tensors[0]
    rest = iter(tensors)
    return unflatten(x, [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in flatten(x)])


def dtensor_type() -> Any:
    """For `isinstance`. A program that has not imported it has none, and that takes long."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def without_dtensors(name: str, x: Any) -> Any:
    """`x`, with each DTensor's value in its place. Gradients reach the DTensor.

    A replicated one is its value, and any other is refused.
    """
    if type(x) in (Tensor, int, float) or x is None or not (kind := dtensor_type()):
        return x
    leaves = flatten(x)
    if not any(isinstance(leaf, kind) for leaf in leaves):
        return x
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, kind):
            is_member = leaf.device_mesh.get_coordinate() is not None
            if not (is_member and all(each.is_replicate() for each in leaf.placements)):
                raise ArgumentError(
                    f"{leaf_paths(x, name)[index]} is a DTensor of which this rank has only a "
                    "part. Call .full_tensor() on every rank of its mesh, and pass that."
                )
            leaves[index] = leaf.to_local()
    return unflatten(x, leaves)


def map_fields(
    x: Any, opens: Callable[[Path, Any], bool], change: Callable[[Path, Any], Any], path: Path = ()
) -> Any:
    """A copy of `x` with each field changed. All ranks visit them in one order.

    `opens` says which dicts, dataclasses, lists and tuples hold fields, and are not fields. So
    unlike in `flatten`, a list of rows can be one field.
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
