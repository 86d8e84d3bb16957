"""Describe a nesting in JSON for a rank that passed None, so that nothing is unpickled."""

import ast
import dataclasses
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import _leaves, _tree
from ._errors import ArgumentError
from ._value import Value


def sketch(value: Value) -> list[Any]:
    """The nesting with its keys in their own order, each leaf's spec, and `value.recording`."""
    specs = [(kind, _leaves.dtype_name(dtype), device) for kind, dtype, device in value.specs]
    return [_draw(value.x), specs, value.recording()]


def _draw(x: Any) -> Any:
    node = _tree.open_node(x)
    if node is None:
        return 0
    kind, labels, children = node
    if kind == "dict":
        keys = [repr(key if type(key) in (bool, float) else _tree.plain_key(key)) for key in x]
        name = "OrderedDict" if isinstance(x, OrderedDict) else kind
        return [name, keys, [_draw(child) for child in x.values()]]
    drawn = [_draw(child) for child in children]
    if " " in kind:
        return [kind.split()[0], labels, drawn, type(x).__module__, type(x).__qualname__]
    return [kind, None, drawn]


def blank(drawing: Sequence[Any]) -> Value:
    """A value without data that can rebuild results in the sketched form."""
    value = Value(None)
    value.x = _build(drawing[0])
    value.specs = tuple((kind, getattr(torch, dtype), device) for kind, dtype, device in drawing[1])
    return value


def recording(drawing: Sequence[Any]) -> list[int]:
    return list(drawing[2])


def _build(drawing: Any) -> Any:
    if drawing == 0:
        return 0
    kind, labels, drawn, *origin = drawing
    children = [_build(child) for child in drawn]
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
