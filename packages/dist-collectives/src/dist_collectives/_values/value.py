"""A caller's nesting, seen as a flat list of tensors."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .containers import recipe_for
from .leaves import TEXT, Refused, Spec, common_specs, restore, to_tensor
from .nodes import open_node
from .tree import collect, leaf_paths, unflatten

_SHAPE = operator.attrgetter("shape")


def leaf_error(x: Any, name: str, index: int, reason: str) -> ArgumentError:
    """An error about one leaf, which opens with its path."""
    return ArgumentError(f"{leaf_paths(x, name)[index]} {reason}")


def recording(leaves: Sequence[Any]) -> list[int]:
    """The leaves whose use autograd would record now."""
    if not torch.is_grad_enabled():
        return []
    return [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]


class Value:
    """The leaves of `x` as tensors, and what it takes to give a result the form of `x`.

    Text counts as one item of shape `()`, and its tensor has its bytes. `settings` has the text of
    what a container holds beside its children, by the container's id.
    """

    __slots__ = (
        "device",
        "form",
        "has_text",
        "leaves",
        "name",
        "settings",
        "shapes",
        "specs",
        "tensors",
        "x",
    )

    def __init__(self, x: Any, name: str = "x", *, in_place: bool = False) -> None:
        self.x, self.name, self.has_text = x, name, False
        self.device: torch.device | None = None  # of the first leaf that is not on the CPU
        self.settings: dict[int, str] = {}
        if type(x) is Tensor:
            self.leaves: list[Any] = [x]
            self.form: tuple[Any, ...] = (None,)
        else:
            self.leaves, form, custom = [], list[Hashable](), list[Any]()
            collect(x, self.leaves, form, custom)
            for container in () if in_place else custom:
                node = open_node(container)
                if node and (text := recipe_for(container, node).settings):
                    self.settings[id(container)] = text
                    form.append(text)
            self.form = tuple(form)
        self.tensors: list[Tensor] = self.leaves
        self.specs = (len(self.leaves) > 3 and common_specs(self.leaves)) or self._convert()
        self.shapes: tuple[Sequence[int], ...] = tuple(map(_SHAPE, self.tensors))
        if self.has_text:
            pairs = zip(self.specs, self.shapes, strict=True)
            self.shapes = tuple([() if spec[0] in TEXT else shape for spec, shape in pairs])

    def _convert(self) -> tuple[Spec, ...]:
        self.tensors, specs = [], []
        try:
            for leaf in self.leaves:
                tensor, spec = to_tensor(leaf)
                self.tensors.append(tensor)
                specs.append(spec)
                if spec[2] != "cpu" and self.device is None:
                    self.device = tensor.device
                elif spec[0] in TEXT:
                    self.has_text = True
        except Refused as reason:
            raise self.error(len(specs), str(reason)) from None
        return tuple(specs)

    def error(self, index: int, reason: str) -> ArgumentError:
        return leaf_error(self.x, self.name, index, reason)

    def refuse_gradients(self) -> None:
        """Gathering features without their gradient trains the wrong model silently."""
        for index in recording(self.leaves):
            raise self.error(
                index,
                "is recording gradients, which this gather would drop. Use "
                "dist_autograd.all_gather to keep them, or pass .detach() to drop them.",
            )

    def rebuild(self, results: Sequence[Any]) -> Any:
        """One result per leaf, in the nesting and the kinds of leaf of `x`."""
        if isinstance(self.x, Tensor):
            return results[0]
        leaves = results if self.tensors is self.leaves else self._restore(results)
        is_flat = type(self.x) is dict and len(self.form) == len(leaves) + 1  # as metrics are
        if is_flat and type(keys := self.form[0][1]) is tuple:
            result = self.x.copy()
            result.update(zip(keys, leaves, strict=True))
            return result
        return unflatten(self.x, leaves)

    def _restore(self, results: Sequence[Any]) -> list[Any]:
        leaves = list(results)
        for index, spec in enumerate(self.specs):
            if spec[0] != "tensor" and isinstance(leaves[index], Tensor):
                leaves[index] = restore(leaves[index], spec[0])
        return leaves
