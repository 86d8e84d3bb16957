"""The rule for DTensors: a replicated one is its value, and any other is refused."""

import sys
from typing import Any

from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import flatten, leaf_paths, unflatten


def dtensor_type() -> Any:
    """For `isinstance`. A program that has not imported it has none, and that takes long."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def plain(name: str, x: Any) -> Any:
    """`x`, with each DTensor's value in its place. Gradients reach the DTensor."""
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
