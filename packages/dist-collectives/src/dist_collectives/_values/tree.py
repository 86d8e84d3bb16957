"""Take nestings apart and put them together, in an order that every rank shares."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._internals import pytree_rules
from . import containers
from .nodes import Node, open_node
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


def fill(like: Any, leaves: Iterator[Any], recipes: Mapping[int, containers.Recipe]) -> Any:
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
    recipe = recipes.get(id(like)) or containers.recipe_for(like, node)
    return containers.build(recipe, (kind, labels, new))


def _construct_in_graph(like: Any, node: Node) -> Any:
    """Dynamo cannot trace the search for a recipe, so this takes the usual constructor."""
    cls, (kind, labels, children) = type(like), node
    by_label: dict[Any, Any] = dict(zip(labels, children, strict=True))
    if kind == "dict":
        return cls({key: by_label[key] for key in like})
    if kind.startswith("pytree"):
        return pytree_rules(cls).unflatten_fn(children, pytree_rules(cls).flatten_fn(like)[1])
    if kind.startswith("tensordict"):
        return containers.build(containers.recipe_for(like, node), node)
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
