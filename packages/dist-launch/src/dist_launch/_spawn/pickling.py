"""Pickling what goes to the ranks and what comes back."""

from __future__ import annotations

import dis
import functools
import importlib
import io
import linecache
import logging
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import machinery
from importlib.util import spec_from_file_location
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from .._errors import LaunchError
from .._join import devices

if TYPE_CHECKING:
    import torch

_READS_IN_A_CLASS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_Definition = type | types.FunctionType
_Name = tuple[str, ...]  # a module, and attributes from there
# Gives what ``__reduce__`` would, or None to leave the object to the usual rules.
Reducer = Callable[[Any], tuple[Any, ...] | None]


class Packed(NamedTuple):
    data: bytes
    definitions: list[_Definition]  # the classes and functions that had to go by value
    descriptors: tuple[int, ...] = ()  # the open files that `data` refers to


def pack(obj: object, reducer: Reducer | None = None) -> Packed:
    """Pickle for a rank."""
    main = sys.modules.get("__mp_main__")
    if main and main.__name__ == "__mp_main__":  # the script, as a multiprocessing worker has it
        cloudpickle.register_pickle_by_value(main)
    body = io.BytesIO()
    pickler = _Pickler(body, to_cpu=False, reducer=reducer)
    pickler.dump(obj)
    definitions = list(pickler.definitions.values())
    pickler.dump(definitions)  # the memo is shared, so these are the very objects that obj uses
    cached: dict[str, Any] = {name: linecache.cache.get(name, ()) for name in pickler.filenames}
    # An entry with lines and no modification time has no file behind it.
    sources = {name: entry for name, entry in cached.items() if len(entry) > 1 and entry[1] is None}
    return Packed(pickle.dumps((pickler.locations, sources)) + body.getvalue(), definitions)


def unpack(data: bytes) -> tuple[Any, list[_Definition]]:
    """The rank's side of `pack`."""
    stream = io.BytesIO(data)
    locations, sources = pickle.load(stream)
    sys.meta_path.append(LocationFinder(locations))  # as a last resort
    linecache.cache.update(sources)  # a notebook cell has no file for a traceback to quote
    unpickler = pickle.Unpickler(stream)
    obj, definitions = unpickler.load(), unpickler.load()
    for definition in definitions:
        # Plain pickle, as in torch.save or all_gather_object, looks for them there.
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    return obj, definitions


@dataclass(eq=False)
class LocationFinder:
    """For ``sys.meta_path``: imports modules from given files; "" is a package without one."""

    locations: Mapping[str, str]
    loader: type[machinery.SourceFileLoader] | None = None

    def find_spec(self, name: str, *_: object) -> machinery.ModuleSpec | None:
        if (path := self.locations.get(name)) is None:
            return None
        if not path:
            return machinery.ModuleSpec(name, None, is_package=True)
        loader = self.loader(name, path) if self.loader else None
        return spec_from_file_location(name, path, loader=loader)


def pack_reply(obj: object, definitions: Sequence[_Definition]) -> bytes:
    """Pickle for the caller, with tensors on the CPU."""
    stream = io.BytesIO()
    _Pickler(stream, to_cpu=True, known=definitions).dump(obj)
    return stream.getvalue()


def pack_exception(error: BaseException, definitions: Sequence[_Definition]) -> tuple[bytes, ...]:
    """Pickles of an exception: itself, then one with text in the place of what cannot travel."""

    def portable(value: object) -> object:
        try:
            pack_reply(value, definitions)
        except Exception:
            return repr(value)
        return value

    class Portable:
        def __reduce__(self) -> tuple[Any, ...]:
            state = {name: portable(value) for name, value in vars(error).items()}
            return _rebuild_exception, (type(error), tuple(map(portable, error.args))), state

    pickles = []
    for form in (error, Portable()):
        with suppress(Exception):
            pickles.append(pack_reply(form, definitions))
    return tuple(pickles)


def unpack_reply(data: bytes, definitions: Sequence[_Definition]) -> Any:
    """The caller's side of `pack_reply`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _callers_own.__name__):
                return definitions.__getitem__
            # A rank that has run the script again knows it under that name.
            return super().find_class("__main__" if module == "__mp_main__" else module, name)

    return Unpickler(io.BytesIO(data)).load()


def patch_multiprocessing() -> None:
    """Let workers that are not forked, a DataLoader's say, receive what has no importable name."""
    from multiprocessing.context import get_spawning_popen
    from multiprocessing.reduction import ForkingPickler

    def reducer_override(_: object, obj: object) -> Any:
        # Only as a worker starts: on a queue, a name is enough and much cheaper.
        if not (isinstance(obj, _Definition) and _is_unimportable(obj) and get_spawning_popen()):
            return NotImplemented
        if obj.__module__ == "__mp_main__" and is_in_main(obj):
            return NotImplemented  # this rank has run the script, and so will the worker
        return _unpack_one, (pack(obj).data,)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


def _unpack_one(data: bytes) -> object:
    return unpack(data)[0]


def from_main(qualname: str) -> object:
    """What the script defines under this name, or None."""
    found: object = sys.modules["__main__"]
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def is_in_main(definition: _Definition) -> bool:
    return from_main(definition.__qualname__) is definition


def _is_unimportable(definition: _Definition) -> bool:
    return definition.__module__ in ("__main__", "__mp_main__") or "<" in definition.__qualname__


def _callers_own(index: int) -> None:
    """Stands for a class that came from the caller; `unpack_reply` supplies the original.

    Sent back by value, a class would have its methods overwritten in the caller by copies.
    """
    raise pickle.UnpicklingError(f"Only the caller of spawn knows definition {index}.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        *,
        to_cpu: bool,
        known: Sequence[object] = (),
        reducer: Reducer | None = None,
    ) -> None:
        super().__init__(file)
        self.definitions: dict[int, _Definition] = {}
        self.filenames: set[str] = set()
        self.locations: dict[str, str] = {}
        self._to_cpu = to_cpu
        self._reducer = reducer
        self._known = {id(definition): index for index, definition in enumerate(known)}
        self._storages: dict[int, StorageBytes] = {}

    def reducer_override(self, obj: Any) -> Any:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        if isinstance(obj, dtensor) and not self._to_cpu:  # the new ranks are not in its mesh
            return _value_of(obj).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if self._reducer and (reduced := self._reducer(obj)):
            return reduced
        if isinstance(obj, type) and id(obj) in self._known:
            return _callers_own, (self._known[id(obj)],)
        if name := _name_of(obj):
            self._locate(name[0])
            return _resolve_name, name
        if isinstance(obj, types.ModuleType):
            self._locate(obj.__name__)
        elif isinstance(obj, _Definition):
            self._locate(obj.__module__)
            if _is_unimportable(obj):
                self.definitions[id(obj)] = obj
            if isinstance(obj, types.FunctionType):
                return _with_globals_of_class_bodies(obj, super().reducer_override(obj))
        elif isinstance(obj, types.CodeType):
            # cloudpickle would drop the file's name, and with it the lines of every traceback.
            self.filenames.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, logging.Logger) and not self._to_cpu:
            # By name alone, it would lose what the script's top level set, such as a rank filter.
            filters = [each for each in obj.filters if _can_pickle(each)]
            return _rebuild_logger, (obj.name, obj.level, filters)
        elif isinstance(obj, BaseException):
            # Pickle would call the class with ``args``, which a custom __init__ seldom expects.
            reduce, init = type(obj).__reduce__, type(obj).__init__
            if isinstance(init, types.FunctionType) and not isinstance(reduce, types.FunctionType):
                _, args, *state = tuple(obj.__reduce__())
                return (_rebuild_exception, (type(obj), args), *state)
        elif type(obj).__module__ == "torch.storage":
            return self._reduce_storage(obj)
        return super().reducer_override(obj)

    def _locate(self, name: object) -> None:
        """Note where a module and its parents lie, in case ``sys.path`` does not lead there."""
        while isinstance(name, str) and name and name != "__main__" and name not in self.locations:
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            if namespace.get("__file__") or "__path__" in namespace:
                self.locations[name] = namespace.get("__file__") or ""
            name = name.rpartition(".")[0]

    def _reduce_storage(self, obj: Any) -> Any:
        """Torch's own way unties ips, fails on newer dtypes, and loads onto the sender's GPU."""
        import torch

        from .._torch_private import typed, untyped

        if type(obj) not in (torch.TypedStorage, torch.UntypedStorage):
            return NotImplemented
        storage = untyped(obj)
        content = self._storages.setdefault(id(storage), StorageBytes(storage, self._to_cpu))
        return typed, (content, torch.uint8 if obj is storage else obj.dtype)


def _resolve_name(module: str, *attributes: str) -> object:
    return functools.reduce(getattr, attributes, importlib.import_module(module))


def _name_of(obj: object) -> _Name | None:
    """For what cannot or must not be copied, such as torch's settings and operators."""
    for name in _possible_names(obj):
        with suppress(Exception):
            if name[0] in sys.modules and name[0] != "__main__" and _resolve_name(*name) is obj:
                return name
    return None


def _possible_names(obj: Any) -> Iterator[_Name]:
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


def _value_of(dtensor: Any) -> Any:
    import torch

    is_member = dtensor.device_mesh.get_coordinate() is not None
    if not (is_member and all(each.is_replicate() for each in dtensor.placements)):
        raise LaunchError(
            "The function or its arguments hold a DTensor of which this process has only a part. "
            "Call .full_tensor() on every rank of its mesh, and pass that."
        )
    value = dtensor.detach().to_local().requires_grad_(dtensor.requires_grad)
    is_parameter = isinstance(dtensor, torch.nn.Parameter)
    return torch.nn.Parameter(value, dtensor.requires_grad) if is_parameter else value


def _with_globals_of_class_bodies(function: types.FunctionType, reduced: Any) -> Any:
    """cloudpickle misses them, since the body of a class reads them by another instruction."""
    if reduced is NotImplemented:
        return reduced
    known = function.__globals__
    read = {name: known[name] for name in _read_by_class_bodies(function.__code__) if name in known}
    if not read:
        return reduced
    make, arguments, state, _, _, set_state = reduced
    return make, arguments, (set_state, state, read), None, None, _set_state_and_globals


def _read_by_class_bodies(code: types.CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            steps = dis.get_instructions(inner)
            yield from (step.argval for step in steps if step.opname in _READS_IN_A_CLASS)
            yield from _read_by_class_bodies(inner)


def _set_state_and_globals(function: types.FunctionType, state: tuple[Any, Any, Any]) -> None:
    set_state, own, read = state
    set_state(function, own)
    function.__globals__.update(read)


class StorageBytes:
    """Pickles as the bytes of a storage, once however many tensors view it."""

    def __init__(self, storage: torch.UntypedStorage, to_cpu: bool) -> None:
        self.storage = storage
        self.to_cpu = to_cpu

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        data = bytearray(self.storage.nbytes())
        if data:
            source = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
            torch.frombuffer(data, dtype=torch.uint8).copy_(source.set_(self.storage))
        return _rebuild_storage, (data, "cpu" if self.to_cpu else self.storage.device.type)


def _rebuild_storage(data: bytearray, kind: str) -> torch.UntypedStorage:
    import torch

    is_ours = kind != "cpu" and kind == devices.default_kind()
    device = kind if is_ours and devices.device_module(kind).is_available() else "cpu"  # no index
    tensor = torch.empty(len(data), dtype=torch.uint8, device=device)
    if data:
        tensor.copy_(torch.frombuffer(data, dtype=torch.uint8))
        data.clear()  # the unpickler would keep it to the end, beside all the others
    return tensor.untyped_storage()


def _rebuild_exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    """Make an exception as its nearest built-in base would, without its own constructor."""
    base: Any = kind
    while base.__module__ != "builtins":
        base = base.__base__  # of several bases, the one that gives the object its layout
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _can_pickle(obj: object) -> bool:
    try:
        cloudpickle.dumps(obj)
    except Exception:
        return False
    return True


def _rebuild_logger(name: str, level: int, filters: list[Any]) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.filters = logger.filters or filters
    return logger
