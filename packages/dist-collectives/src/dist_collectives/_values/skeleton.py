"""Describe a nesting in JSON for a rank that lacks one like it, so that nothing is unpickled.

The receiver imports nothing: it uses the sender's classes only if it has defined them too.
"""

import ast
import contextlib
import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._errors import ArgumentError
from .._internals import pytree_rules
from .containers import Node, Recipe, build, is_tensordict, key_order, open_node, recipe_for
from .leaves import dtype_name
from .nesting import BUILT_IN, Value
from .spelling import NotPlain, plain_key, read_key, spell, spell_key

_SAME_FORM = "pass a value of the same form on every rank."
_UNLABELLED = ("list", "tuple", "pytree")
# Another rank can make this one call the constructors of containers, and no others.
_FITS: dict[str, Callable[[type], object]] = {
    "dict": lambda cls: issubclass(cls, Mapping),
    "list": lambda cls: issubclass(cls, Sequence),
    "tuple": lambda cls: issubclass(cls, tuple),
    "namedtuple": lambda cls: issubclass(cls, tuple),
    "dataclass": dataclasses.is_dataclass,
    "tensordict": is_tensordict,
    "pytree": pytree_rules,
}


def describe(value: Value) -> tuple[list[Any], str]:
    """The nesting and each leaf's spec; and why `Described` would fail with them, if it would."""
    specs = [(kind, dtype_name(dtype), device) for kind, dtype, device in value.specs]
    refusals: list[str] = []
    return [_outline(value.x, refusals), specs], refusals[0] if refusals else ""


def is_none(description: Sequence[Any]) -> bool:
    return bool(description[0] and description[0][0] == "None")


def _outline(x: Any, refusals: list[str]) -> Any:
    """0 for a leaf. Otherwise the kind, the labels, their order, the children and the class."""
    node = open_node(x)
    if node is None:
        return 0
    kind, labels, children = node
    order, origin = key_order(x, node), None
    names = [] if isinstance(labels, range) else list(labels)
    for key, position in zip(x, order, strict=True) if kind == "dict" else ():
        names[position] = text = spell_key(key if type(key) in (bool, float) else plain_key(key))
        if not (isinstance(key, (str, int)) or _can_read(read_key, text)):
            refusals.append(
                f"The dict key {text} cannot be sent to a rank that passed None or another "
                f"nesting. Use strings, numbers or tuples as keys, or {_SAME_FORM}"
            )
    if type(x) not in BUILT_IN:
        origin = _origin(x, node)
        if origin is None and kind not in ("dict", "list", "tuple"):
            refusals.append(
                f"A {type(x).__name__} holds more than its items and built-in data, so it cannot "
                "be sent to a rank that passed None or another nesting. Convert it to a plain "
                f"dict, or {_SAME_FORM}"
            )
    return [kind, names, order, [_outline(child, refusals) for child in children], origin]


def _origin(x: Any, node: Node) -> list[Any] | None:
    cls, way, _, mirrored, state, _ = recipe_for(x, node)
    with contextlib.suppress(NotPlain):
        if _can_read(ast.literal_eval, text := spell(state)):
            return [cls.__module__, cls.__qualname__, way, mirrored, text]
    return None


def _can_read(read: Callable[[str], object], text: str) -> bool:
    try:
        read(text)
    except (ValueError, SyntaxError):
        return False
    return True


class Described(Value):
    """A value without data that can rebuild results in another rank's form."""

    def __init__(self, description: Sequence[Any]) -> None:
        super().__init__(None)
        self._outline, specs = description
        self._classes: dict[tuple[str, str], list[type]] = {}
        self.specs = tuple((kind, getattr(torch, dtype), place) for kind, dtype, place in specs)

    def error(self, index: int, reason: str) -> ArgumentError:
        return ArgumentError(f"Leaf {index} of the other ranks' x {reason}")

    def rebuild(self, results: Sequence[Any]) -> Any:
        return self._build(self._outline, iter(self._restore(results)))

    def _build(self, outline: Any, leaves: Iterator[Any]) -> Any:
        if outline == 0:
            return next(leaves)
        kind, names, order, parts, origin = outline
        family = kind.partition(" ")[0]
        children = [self._build(part, leaves) for part in parts]
        labels: Any = tuple(map(read_key, names) if kind == "dict" else names)
        if origin:
            module, qualname, way, mirrored, state = origin
            node = kind, range(len(parts)) if family in _UNLABELLED else labels, children
            recipe = Recipe(None, way, order, mirrored, ast.literal_eval(state))
            named = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
            for cls in self._candidates(named, module, qualname):
                if isinstance(cls, type) and _FITS[family](cls):
                    with contextlib.suppress(ArgumentError):  # another class may have this name
                        return build(recipe._replace(cls=cls), node)
        if kind == "dict":
            return {labels[position]: children[position] for position in order}
        if kind == family:
            return None if kind == "None" else children if kind == "list" else tuple(children)
        return _stand_in(kind, labels, children)

    def _candidates(self, named: object, module: str, qualname: str) -> Iterator[object]:
        yield named
        if (module, qualname) not in self._classes:
            self._classes[module, qualname] = [
                cls
                for cls in _descendants(object)
                if cls.__qualname__ == qualname and cls.__module__ == module
            ]
        yield from self._classes[module, qualname]


def _stand_in(kind: str, fields: tuple[str, ...], children: list[Any]) -> Any:
    family, _, name = kind.partition(" ")
    if family == "namedtuple":
        return tuple.__new__(namedtuple(name, fields, rename=True), children)
    if family == "dataclass":
        return dataclasses.make_dataclass(name, fields)(*children)
    raise ArgumentError(
        f"Another rank sent a {name}, which this one cannot make. Import or define that class on "
        "every rank."
    )


def _descendants(cls: type) -> Iterator[type]:
    """Newest first, since a function that defines a class makes a new one on each call."""
    children: list[type] = type.__subclasses__(cls)
    for child in reversed(children):
        yield from _descendants(child)
        yield child
