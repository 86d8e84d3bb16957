"""Dict keys and other plain data as text that is the same in every process."""

import ast
import enum
import hashlib
import numbers
import os
import types
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

_LITERALS = (type(None), bool, int, float, complex, str, bytes, types.EllipsisType)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_DEEPEST = 32


class NotPlain(Exception):
    """The object has no text by which ranks could compare it."""


def digest(data: object) -> bytes:
    """Eight bytes that stand for its `repr`."""
    return hashlib.blake2b(repr(data).encode(errors="backslashreplace"), digest_size=8).digest()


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
    if isinstance(key, float) or (isinstance(key, numbers.Real) and key == float(key)):
        return int(float(key)) if float(key).is_integer() else float(key)
    return key


def spell_key(key: Hashable) -> str:
    """The `repr` of a plain key, but with sets in an order that no hash seed changes."""
    if isinstance(key, tuple):
        return _tuple([spell_key(part) for part in key])
    if isinstance(key, frozenset):
        return f"frozenset({{{', '.join(sorted([spell_key(plain_key(part)) for part in key]))}}})"
    return repr(key)


def read_key(text: str) -> Any:
    """The reverse of `spell_key`. It raises a ValueError or a SyntaxError for other objects."""
    return _read(ast.parse(text, mode="eval").body)


def _read(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_read, node.elts))
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "frozenset":
        return frozenset(_read(part) for each in node.args for part in getattr(each, "elts", ()))
    return ast.literal_eval(node)


def _tuple(parts: list[str]) -> str:
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


def spell(x: Any, depth: int = 0) -> str:
    """The contents of `x`. Built-in data comes out as a Python literal."""
    cls = type(x)
    if cls in _LITERALS or isinstance(x, (enum.Enum, numbers.Number, os.PathLike, torch.dtype)):
        return repr(x)
    if isinstance(x, torch.device):
        return f"device({x.type})"  # each rank has its own index
    if isinstance(x, _NAMED):
        return x.__qualname__
    if depth > _DEEPEST or isinstance(x, torch.Tensor):
        raise NotPlain
    if isinstance(x, dict):
        items = sorted(f"{spell(k, depth + 1)}: {spell(v, depth + 1)}" for k, v in x.items())
        text = f"{{{', '.join(items)}}}"
    elif isinstance(x, (list, tuple, set, frozenset)):
        items = [spell(item, depth + 1) for item in x]
        if isinstance(x, (set, frozenset)):
            text = f"{{{', '.join(sorted(items))}}}" if items else "set()"
        else:
            text = _tuple(items) if isinstance(x, tuple) else f"[{', '.join(items)}]"
    elif found := attributes(x):
        text = spell(found, depth + 1)
    else:
        raise NotPlain
    is_built_in = cls in (dict, OrderedDict, list, tuple, torch.Size, set)
    return text if is_built_in else f"{cls.__qualname__}({text})"


def attributes(x: object) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(getattr(x, "__dict__", ()))
    for cls in type(x).__mro__:
        for name, slot in vars(cls).items() if vars(cls).get("__slots__") else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(x, name):
                found[name] = getattr(x, name)
    return found
