"""The names of what cannot or must not be copied, such as torch's settings and operators."""

import functools
import importlib
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Name = tuple[str, ...]  # a module, and attributes from there


def resolve(module: str, *attributes: str) -> object:
    return functools.reduce(getattr, attributes, importlib.import_module(module))


def name_of(obj: object) -> Name | None:
    for name in _candidates(obj):
        with suppress(Exception):
            if name[0] in sys.modules and name[0] != "__main__" and resolve(*name) is obj:
                return name
    return None


def _candidates(obj: Any) -> Iterator[Name]:
    kind = type(obj)
    home = str(kind.__module__)
    if issubclass(kind, types.ModuleType):
        if kind is not types.ModuleType:  # cloudpickle takes only plain modules
            yield (obj.__name__,)
            yield tuple(obj.__name__.split("."))  # torch.ops.aten cannot be imported
            yield from ((name,) for name, module in sys.modules.copy().items() if module is obj)
    elif issubclass(kind, type):
        if home.startswith("pybind11"):  # renamed in part, as SDPBackend is
            yield obj.__module__, obj.__name__
    elif home == "torch._ops":
        yield "torch", "ops", *str(obj).split(".")
    elif home.startswith("torch.backends"):
        for name, module in sys.modules.copy().items():
            if name.startswith("torch.backends"):
                # Such a module is a wrapper, with members of its class's and of the real module's.
                for holder in (module, type(module), getattr(module, "m", module)):
                    yield from ((name, key) for key, value in vars(holder).items() if value is obj)
