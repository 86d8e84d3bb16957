"""Describe a nesting in JSON for a rank that passed None, so that nothing is unpickled."""

import ast
import dataclasses
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._errors import ArgumentError
from .leaves import dtype_name
from .tree import open_node, plain_key
from .value import Value


def describe(value: Value) -> list[Any]:
    """The nesting with its keys in their own order, and each leaf's spec."""
    specs = [(kind, dtype_name(dtype), device) for kind, dtype, device in value.specs]
    return [_outline(value.x), specs]


def refusal(value: Value) -> str:
    """Why `build` would refuse the description of `value`, or "" if it would not."""
    try:
        for kind, labels in filter(None, value.form):
            for key in labels if kind == "dict" else ():
                if not isinstance(key, (str, int)):
                    _key(repr(key))
    except ArgumentError as error:
        return str(error)
    return ""


def is_none(skeleton: Sequence[Any]) -> bool:
    return bool(skeleton[0] and skeleton[0][0] == "None")


def _outline(x: Any) -> Any:
    node = open_node(x)
    if node is None:
        return 0
    kind, labels, children = node
    if kind == "dict":
        keys = [repr(key if type(key) in (bool, float) else plain_key(key)) for key in x]
        name = "OrderedDict" if isinstance(x, OrderedDict) else kind
        return [name, keys, [_outline(child) for child in x.values()]]
    parts = [_outline(child) for child in children]
    if " " in kind:
        return [kind.split()[0], labels, parts, type(x).__module__, type(x).__qualname__]
    return [kind, None, parts]


def build(skeleton: Sequence[Any]) -> Value:
    """A value without data that can rebuild results in the described form."""
    outline, specs = skeleton
    value = Value(None)
    value.x = _build(outline)
    value.specs = tuple((kind, getattr(torch, dtype), device) for kind, dtype, device in specs)
    return value


def _build(outline: Any) -> Any:
    if outline == 0:
        return 0
    kind, labels, parts, *origin = outline
    children = [_build(child) for child in parts]
    if kind == "None":
        return None
    if kind in ("list", "tuple"):
        return children if kind == "list" else tuple(children)
    if kind in ("dict", "OrderedDict"):
        items = zip(map(_key, labels), children, strict=True)
        return dict(items) if kind == "dict" else OrderedDict(items)
    cls = _find_class(kind, tuple(labels), *origin)
    if kind == "namedtuple":
        return tuple.__new__(cls, children)
    record = object.__new__(cls)
    for label, child in zip(labels, children, strict=True):
        object.__setattr__(record, label, child)
    return record


def _key(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ArgumentError(
            f"The dict key {text} cannot be sent to a rank that passed None. Use strings, "
            "numbers or tuples as keys, or pass a value of the same form on every rank."
        ) from None


def _find_class(kind: str, fields: tuple[str, ...], module: str, qualname: str) -> Any:
    """The sender's class if this process has defined it, else a stand-in. It imports nothing."""

    def fits(cls: Any) -> bool:
        if not isinstance(cls, type) or cls.__qualname__ != qualname:
            return False
        if dataclasses.is_dataclass(cls):
            return kind == "dataclass" and fields == tuple(f.name for f in dataclasses.fields(cls))
        return kind == "namedtuple" and getattr(cls, "_fields", None) == fields

    named = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    if fits(named):
        return named
    for cls in _descendants(tuple if kind == "namedtuple" else object):
        if fits(cls) and cls.__module__ == module:
            return cls
    name = qualname.rpartition(".")[2]
    if kind == "namedtuple":
        return namedtuple(name, fields, rename=True)
    return dataclasses.make_dataclass(name, fields)


def _descendants(cls: type) -> Iterator[type]:
    """Newest first, since a function that defines a class makes a new one on each call."""
    children: list[type] = type.__subclasses__(cls)
    for child in reversed(children):
        yield from _descendants(child)
        yield child
