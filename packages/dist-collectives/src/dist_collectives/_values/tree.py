"""Take nestings apart and put them together, in an order that every rank shares."""

import contextlib
import copy
import dataclasses
import numbers
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError

# A container's kind, the labels of its children, and the children.
Node = tuple[str, Sequence[Hashable], Sequence[Any]]
_BUILT_IN = (dict, list, tuple, type(None))


def plain_key(key: Hashable) -> Hashable:
    """Give equal dict keys, such as 1, 1.0 and numpy.int64(1), one spelling."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        return tuple(plain_key(part) for part in key)
    if isinstance(key, numbers.Integral):
        return int(key)
    if isinstance(key, complex) and not key.imag:
        return plain_key(key.real)
    if isinstance(key, float):
        return int(key) if key.is_integer() else float(key)
    return key


def _sorted_keys(mapping: Any) -> tuple[Hashable, ...]:
    if set(map(type, mapping)) == {str}:
        return tuple(sorted(mapping))
    keys = [plain_key(key) for key in mapping]
    names = sorted(key for key in keys if isinstance(key, str))
    return (*names, *sorted((key for key in keys if not isinstance(key, str)), key=repr))


def open_node(x: Any) -> Node | None:
    """One level of a nesting, or None for a leaf. `None` itself is an empty container."""
    if isinstance(x, Tensor):
        return None
    if x is None:
        return "None", (), ()
    if isinstance(x, (dict, UserDict)):
        keys = _sorted_keys(x)
        return "dict", keys, [x[key] for key in keys]
    if isinstance(x, list):
        return "list", range(len(x)), x
    if isinstance(x, tuple):
        if hasattr(x, "_fields"):
            return f"namedtuple {type(x).__name__}", x._fields, x
        return "tuple", range(len(x)), x
    if hasattr(type(x), "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(x))
        return f"dataclass {type(x).__name__}", names, [getattr(x, name) for name in names]
    return None


def collect(x: Any, leaves: list[Any], form: list[Hashable]) -> bool:
    """Append the leaves of `x` to `leaves`, and what identifies its nesting to `form`.

    It returns whether all containers are built-in ones, which can always be rebuilt.
    """
    node = open_node(x)
    if node is None:
        leaves.append(x)
        form.append(None)
        return True
    form.append(node[:2])
    built_in = type(x) in _BUILT_IN
    if set(map(type, node[2])) == {Tensor}:  # saves a loop in Python
        leaves += node[2]
        form += [None] * len(node[2])
        return built_in
    for child in node[2]:
        if not collect(child, leaves, form):
            built_in = False
    return built_in


def flatten(x: Any) -> list[Any]:
    """The leaves of a nesting, with dicts in the order of their keys."""
    if isinstance(x, Tensor):
        return [x]
    leaves: list[Any] = []
    collect(x, leaves, [])
    return leaves


def unflatten(like: Any, leaves: Sequence[Any]) -> Any:
    """A copy of the nesting `like` that holds `leaves`, given in the order of `flatten`."""
    return _fill(like, iter(leaves))


def _fill(like: Any, leaves: Iterator[Any]) -> Any:
    node = open_node(like)
    if node is None:
        return next(leaves)
    if like is None:
        return None
    kind, labels, old = node
    new = [next(leaves) if isinstance(child, Tensor) else _fill(child, leaves) for child in old]
    if type(like) is list:
        return new
    if type(like) in (tuple, torch.Size):
        return tuple(new)
    if isinstance(like, (list, tuple)):
        return _sequence_like(like, new)
    by_label: dict[Any, Any] = dict(zip(labels, new, strict=True))
    if type(like) is dict:
        return {key: by_label[key] for key in like}
    if torch.compiler.is_compiling():  # Dynamo cannot trace copy.copy
        return type(like)(by_label) if kind == "dict" else type(like)(**by_label)
    try:
        return _edited_copy(like, by_label, is_dict=kind == "dict")
    except Exception:  # it is immutable
        ways = [lambda: type(like)({key: by_label[key] for key in like})]
        return _first_that_holds(like, new, ways if kind == "dict" else [])


def _edited_copy(like: Any, children: dict[Any, Any], is_dict: bool) -> Any:
    """A copy keeps a default_factory or a state dict's metadata, and skips __post_init__."""
    result = copy.copy(like)
    if result is like:
        raise TypeError("editing it would change the input")
    for label, child in children.items():
        if is_dict:
            result[label] = child
        else:
            object.__setattr__(result, label, child)
    return result


def _sequence_like(like: Any, children: list[Any]) -> Any:
    cls = type(like)
    if torch.compiler.is_compiling():
        return cls(*children) if hasattr(like, "_fields") else cls(children)
    ways = [lambda: cls(children), lambda: cls(*children)]
    if isinstance(like, tuple) and not getattr(like, "__dict__", None):
        ways.insert(0, lambda: tuple.__new__(cls, children))  # it has nothing but its items
    return _first_that_holds(like, children, ways)


def _first_that_holds(like: Any, children: list[Any], ways: Sequence[Callable[[], Any]]) -> Any:
    """A constructor may mean something else by its arguments, so its result is compared."""
    for build in ways:
        with contextlib.suppress(Exception):
            result = build()
            node = open_node(result)
            if node and _contents(node[2]) == _contents(children):
                return result
    raise ArgumentError(
        f"A {type(like).__name__} cannot be rebuilt with other values in it. "
        "Convert it to a plain dict, list or tuple first."
    )


def _contents(children: Sequence[Any]) -> tuple[list[int], list[Hashable]]:
    leaves: list[Any] = []
    form: list[Hashable] = []
    collect(list(children), leaves, form)
    return list(map(id, leaves)), form


def walk(x: Any, path: str) -> Iterator[tuple[str, str | None, Any]]:
    """Every container and leaf, parents first: its path, its kind (None for a leaf), itself."""
    node = open_node(x)
    yield path, node[0] if node else None, x
    if node:
        kind, labels, children = node
        for label, child in zip(labels, children, strict=True):
            if kind == "dict":
                step = f'["{label}"]' if isinstance(label, str) else f"[{label!r}]"
            else:
                step = f"[{label}]" if isinstance(label, int) else f".{label}"
            yield from walk(child, (path + step).lstrip("."))


def leaf_paths(x: Any, name: str = "x") -> list[str]:
    """How one would write each leaf of `x` in Python, such as `x["loss"]`."""
    return [path for path, kind, _ in walk(x, name) if kind is None]
