"""A caller's nesting, seen as a flat list of leaves."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .containers import Recipe, recipe_for
from .leaves import TEXT, Refused, Spec, as_tensor, common_forms, inspect_leaf, restore
from .nodes import open_node
from .tree import collect, fill, leaf_paths


def leaf_error(x: Any, name: str, index: int, reason: str) -> ArgumentError:
    """An error about one leaf, which opens with its path."""
    return ArgumentError(f"{leaf_paths(x, name)[index]} {reason}")


def recording(leaves: Sequence[Any]) -> list[int]:
    """The leaves whose use autograd would record now."""
    if not torch.is_grad_enabled():
        return []
    return [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]


class Value:
    """The leaves of `x`, and what it takes to give a result the form of `x`.

    Attributes:
        data: Each leaf as a tensor or a Python number. Text is a tensor of its bytes.
        shapes: Text counts as one item, of shape `()`.
        recipes: How to rebuild each container that is not a built-in one, by its id.
        device: That of the first leaf that is not on the CPU.
    """

    form: tuple[Any, ...] = (None,)  # the nesting
    recipes: dict[int, Recipe] = {}  # noqa: RUF012 - replaced, never changed
    device: torch.device | None = None
    has_text = False
    _only_tensors = True
    _tensors: list[Tensor] | None = None

    def __init__(self, x: Any, name: str = "x", *, in_place: bool = False) -> None:
        self.x, self.name = x, name
        if type(x) is Tensor:
            try:
                data, spec, shape = inspect_leaf(x)
            except Refused as reason:
                raise self.error(0, str(reason)) from None
            self.leaves: list[Any] = [x]
            self.data: list[Any] = [data]
            self.specs: tuple[Spec, ...] = (spec,)
            self.shapes: tuple[Sequence[int], ...] = (shape,)
            if spec[2] != "cpu":
                self.device = data.device
            return
        form: list[Hashable] = []
        self._custom: list[Any] = []
        self.leaves = []
        collect(x, self.leaves, form, self._custom)  # holding those keeps their ids unique
        if self._custom and not in_place:
            nodes = [(each, open_node(each)) for each in self._custom]
            self.recipes = {id(each): recipe_for(each, node) for each, node in nodes if node}
            form += filter(None, [self.recipes[id(each)].settings for each in self._custom])
        self.form, self.data = tuple(form), self.leaves
        self.specs, self.shapes = common_forms(self.leaves) or self._inspect()

    def _inspect(self) -> tuple[tuple[Spec, ...], tuple[Sequence[int], ...]]:
        self.data, specs, shapes = [], [], []
        try:
            for leaf in self.leaves:
                data, spec, shape = inspect_leaf(leaf)
                self.data.append(data)
                specs.append(spec)
                shapes.append(shape)
                if spec[0] != "tensor":
                    self._only_tensors, self.has_text = False, self.has_text or spec[0] in TEXT
                elif spec[2] != "cpu" and self.device is None:
                    self.device = data.device
        except Refused as reason:
            raise self.error(len(specs), str(reason)) from None
        return tuple(specs), tuple(shapes)

    @property
    def tensors(self) -> list[Tensor]:
        """`data` as plain, detached tensors. Making them costs more than adding a few numbers."""
        if self._tensors is None:
            self._tensors = list(map(as_tensor, self.data, self.specs))
        return self._tensors

    def error(self, index: int, reason: str) -> ArgumentError:
        return leaf_error(self.x, self.name, index, reason)

    def refuse_gradients(self) -> None:
        """Gathering features without their gradient trains the wrong model silently."""
        for index, leaf in enumerate(self.leaves if torch.is_grad_enabled() else ()):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                raise self.error(
                    index,
                    "is recording gradients, which this gather would drop. Use "
                    "dist_autograd.all_gather to keep them, or pass .detach() to drop them.",
                )

    def rebuild(self, results: Sequence[Any]) -> Any:
        """One result per leaf, in the nesting and the kinds of leaf of `x`."""
        if isinstance(self.x, Tensor):
            return results[0]
        leaves = results if self._only_tensors else self._restore(results)
        is_flat = type(self.x) is dict and len(self.form) == len(leaves) + 1  # as metrics are
        if is_flat and type(keys := self.form[0][1]) is tuple:
            result = self.x.copy()
            result.update(zip(keys, leaves, strict=True))
            return result
        return fill(self.x, iter(leaves), self.recipes)

    def _restore(self, results: Sequence[Any]) -> list[Any]:
        leaves = list(results)
        for index, spec in enumerate(self.specs):
            if spec[0] != "tensor" and isinstance(leaves[index], Tensor):
                leaves[index] = restore(leaves[index], spec[0])
        return leaves
