"""Open one level of a nesting, with its children in an order that every rank shares."""

import array
import dataclasses
from collections import UserDict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._errors import ArgumentError
from .._internals import pytree_rules
from . import tensordicts
from .spelling import plain_key, spell_key

# A container's kind, the labels of its children, and the children. The kind is "None", "dict",
# "list" or "tuple"; or "namedtuple", "dataclass", "tensordict" or "pytree" and a class's name.
Node = tuple[str, Sequence[Hashable], Sequence[Any]]

_LEAVES = (Tensor, float, int, str, bytes, bytearray, range, memoryview, array.array)


def open_node(x: Any) -> Node | None:
    """One level of a nesting, or None for a leaf. `None` itself is an empty container."""
    if isinstance(x, _LEAVES):
        return None
    if x is None:
        return "None", (), ()
    if isinstance(x, (dict, UserDict)):
        return _open_mapping(x)
    if isinstance(x, (list, deque)):
        return "list", range(len(x)), x
    cls = type(x)
    if isinstance(x, tuple):
        if hasattr(x, "_fields"):
            return f"namedtuple {cls.__name__}", x._fields, x
        return "tuple", range(len(x)), x
    if tensordicts.is_one(x):
        return f"tensordict {cls.__name__}", *_open_mapping(tensordicts.children(x))[1:]
    if rules := pytree_rules(cls):
        children = list(rules.flatten_fn(x)[0])
        return f"pytree {cls.__name__}", range(len(children)), children
    if hasattr(cls, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(x))
        return f"dataclass {cls.__name__}", names, [getattr(x, name) for name in names]
    if isinstance(x, Mapping):
        return _open_mapping(x)
    return ("list", range(len(x)), list(x)) if isinstance(x, Sequence) else None


def _open_mapping(x: Mapping[Any, Any]) -> Node:
    keys = tuple(sorted(x)) if set(map(type, x)) == {str} else _sorted_keys(x)
    return "dict", keys, [x[key] for key in keys]


def _sorted_keys(x: Mapping[Any, Any]) -> tuple[Hashable, ...]:
    """Strings first. Ranks know the other keys only by their text."""
    keys = [plain_key(key) for key in x]
    by_text: dict[str, Hashable] = {}
    for key in keys:
        if not isinstance(key, str):
            text = spell_key(key)
            if text in by_text:
                raise ArgumentError(
                    f"A dict has several keys that print as {text}, so the ranks cannot match "
                    "them. Use strings, numbers or tuples as keys, or give each its own repr."
                )
            by_text[text] = key
    names = sorted([key for key in keys if isinstance(key, str)])
    return (*names, *[by_text[text] for text in sorted(by_text)])


def key_order(x: Any, node: Node) -> Sequence[int]:
    """The positions among the children of a container's keys, in its own order."""
    kind, labels, _ = node
    if kind != "dict" and not kind.startswith("tensordict"):
        return ()
    positions = {label: position for position, label in enumerate(labels)}
    return [positions[key] for key in (x if kind == "dict" else tensordicts.children(x))]
