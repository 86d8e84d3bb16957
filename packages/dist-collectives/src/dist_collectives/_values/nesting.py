"""A caller's nesting as a flat list of leaves, in an order that every rank shares, and back."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._internals import pytree_rules
from .containers import Node, Recipe, build, open_node, recipe_for
from .leaves import TEXT, Refused, Spec, as_tensor, common_forms, inspect_leaf, restore
from .spelling import spell_key

DEEPEST = 200  # which leaves the caller half of Python's stack
BUILT_IN = (dict, list, tuple, type(None), torch.Size)


class ByPath(dict[str, Any]):
    """Leaves whose keys are their whole paths, as messages show them."""


def collect(
    x: Any, leaves: list[Any], form: list[Hashable], custom: list[Any], depth: int = 0
) -> None:
    """Append the leaves of `x`, what identifies its nesting, and its containers of other types."""
    node = open_node(x)
    if node is None:
        leaves.append(x)
        form.append(None)
        return
    if depth >= DEEPEST and x is not None:
        raise ArgumentError(
            f"The value is nested more than {DEEPEST} deep, or holds itself. "
            "Pass a flatter one, or use all_gather_object or broadcast_object."
        )
    kind, labels, children = node
    if kind == "dict" and labels and type(labels[-1]) is not str:
        labels = ", ".join([spell_key(key) for key in labels])
    form.append((kind, labels))
    if type(x) not in BUILT_IN:
        custom.append(x)
    if set(map(type, children)) == {Tensor}:  # saves a loop in Python
        leaves += children
        form += [None] * len(children)
        return
    for child in children:
        collect(child, leaves, form, custom, depth + 1)


def flatten(x: Any) -> list[Any]:
    """The leaves of a nesting, with dicts in the order of their keys.

    Args:
        x: A tensor or a nesting.

    Examples:
        >>> flatten({"b": [rank, None], "a": 7})
        rank 0: [7, 0]
        rank 1: [7, 1]
    """
    if isinstance(x, Tensor):
        return [x]
    leaves: list[Any] = []
    collect(x, leaves, [], [])
    return leaves


def unflatten(like: Any, leaves: Sequence[Any]) -> Any:
    """A copy of the nesting `like` that holds `leaves`, given in the order of `flatten`.

    Args:
        like: The nesting to copy.
        leaves: Its new leaves.

    Examples:
        >>> unflatten({"b": [0, None], "a": 0}, [7, rank])
        rank 0: {'b': [0, None], 'a': 7}
        rank 1: {'b': [1, None], 'a': 7}
    """
    return leaves[0] if isinstance(like, Tensor) else fill(like, iter(leaves), {})


def fill(like: Any, leaves: Iterator[Any], recipes: Mapping[int, Recipe]) -> Any:
    """`unflatten`, given the recipes that are known already, by their containers' ids."""
    node = open_node(like)
    if node is None:
        return next(leaves)
    if like is None:
        return None
    kind, labels, old = node
    new = [
        next(leaves) if isinstance(child, Tensor) else fill(child, leaves, recipes) for child in old
    ]
    if type(like) is list:
        return new
    if type(like) in (tuple, torch.Size):
        return tuple(new)
    if type(like) is dict:
        by_label = dict(zip(labels, new, strict=True))
        return {key: by_label[key] for key in like}
    if torch.compiler.is_compiling():
        return _construct_in_graph(like, (kind, labels, new))
    recipe = recipes.get(id(like)) or recipe_for(like, node)
    return build(recipe, (kind, labels, new))


def _construct_in_graph(like: Any, node: Node) -> Any:
    """Dynamo cannot trace the search for a recipe, so this takes the usual constructor."""
    cls, (kind, labels, children) = type(like), node
    by_label: dict[Any, Any] = dict(zip(labels, children, strict=True))
    if kind == "dict":
        return cls({key: by_label[key] for key in like})
    if kind.startswith("pytree"):
        return pytree_rules(cls).unflatten_fn(children, pytree_rules(cls).flatten_fn(like)[1])
    if kind.startswith("tensordict"):
        return build(recipe_for(like, node), node)
    return cls(children) if kind in ("list", "tuple") else cls(**by_label)


def walk(x: Any, path: str) -> Iterator[tuple[str, str | None, Any]]:
    """Every container and leaf, parents first: its path, its kind (None for a leaf), itself."""
    node = open_node(x)
    yield path, node[0] if node else None, x
    if node:
        kind, labels, children = node
        for label, child in zip(labels, children, strict=True):
            if isinstance(x, ByPath):
                step = str(label)
            elif kind == "dict" or kind.startswith("tensordict"):
                step = f'["{label}"]' if isinstance(label, str) else f"[{spell_key(label)}]"
            else:
                step = f"[{label}]" if isinstance(label, int) else f".{label}"
            yield from walk(child, (path + step).lstrip("."))


def leaf_paths(x: Any, name: str = "x") -> list[str]:
    """How one would write each leaf of `x` in Python, such as `x["loss"]`.

    Args:
        x: A tensor or a nesting.
        name: How to write `x` itself.

    Examples:
        >>> print(*leaf_paths({"b": [0], "a": 7}))
        rank 0: x["a"] x["b"][0]
        rank 1: x["a"] x["b"][0]
    """
    return [path for path, kind, _ in walk(x, name) if kind is None]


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
