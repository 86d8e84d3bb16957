"""Find the encoders' modules, notice one that was missed, and say which of them chunks affect."""

import contextlib
import functools
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from dist_collectives import ArgumentError
from dist_collectives.operations import eager

from .._internals import fsdp2_states, global_forward_pre_hooks, is_batch_norm

# Enough for a function that calls a method that uses `self.models["text"]`.
_MOST_STEPS = 6
_LONGEST_CONTAINER = 64  # a longer one holds data
# The hook always has this key, or torch.compile would compile again each time that it is added.
_KEY = -1
_watchers: list[tuple[int, Callable[[nn.Module], object]]] = []
_lock = threading.Lock()


def modules_of(encoders: Iterable[object], given: Any) -> list[list[nn.Module]]:
    """For each encoder, in one order on all ranks: those `given`, or else those that it refers to.

    Watching them run would be too late for DDP, and a rank without rows does not run them.
    """
    if given is None:
        return [_with_children(_nearby(encoder)) for encoder in encoders]
    is_many = isinstance(given, Iterable) and not isinstance(given, (nn.Module, str, set, dict))
    roots = list(given) if is_many else [given]
    for root in roots:
        if not isinstance(root, nn.Module):
            raise ArgumentError(f"modules has a {type(root).__name__}. Pass a list of modules.")
    return [_with_children([encoder, *roots]) for encoder in encoders]


def _with_children(roots: Iterable[object]) -> list[nn.Module]:
    found = (module for root in roots if isinstance(root, nn.Module) for module in root.modules())
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def watching(on_run: Callable[[nn.Module], object]) -> Iterator[None]:
    """Call this before any module runs on this thread, outside compiled code."""
    thread, hooks = threading.get_ident(), global_forward_pre_hooks()
    with _lock:
        _watchers.append((thread, on_run))
        hooks[_KEY] = _hook
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            yield
    finally:
        with _lock:
            _watchers.remove((thread, on_run))
            if not _watchers:
                del hooks[_KEY]


def _hook(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling():
        _tell_watchers(module)


@eager
def _tell_watchers(module: nn.Module) -> None:
    for thread, on_run in tuple(_watchers):
        if thread == threading.get_ident():
            on_run(module)


def generators_of(encoder: object, modules: Sequence[nn.Module]) -> list[torch.Generator]:
    attributes = [x for module in modules for x in vars(module).values()]
    return [x for x in (*_nearby(encoder), *attributes) if type(x) is torch.Generator]


def _nearby(start: object) -> Iterable[object]:
    """What a few references lead to from `start`, without entering a module."""
    seen, level = {id(start): start}, [start]
    for _ in range(_MOST_STEPS):
        found = {id(x): x for each in level for x in _referents(each)}
        level = [x for key, x in found.items() if key not in seen]
        seen |= found
    return seen.values()


def _referents(x: Any) -> Iterable[object]:
    if isinstance(x, (list, tuple, dict)):
        return () if len(x) > _LONGEST_CONTAINER else x.values() if isinstance(x, dict) else x
    if isinstance(x, functools.partial):
        return x.func, *x.args, *x.keywords.values()
    if isinstance(x, MethodType):
        return x.__self__, x.__func__
    if isinstance(x, FunctionType):
        values = [x.__globals__[name] for name in _names(x.__code__) if name in x.__globals__]
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                values.append(cell.cell_contents)
        return *values, *(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()
    if isinstance(x, (nn.Module, ModuleType, type)):
        return ()
    slots = [s for c in type(x).__mro__ if "__slots__" in vars(c) for s in vars(c).values()]
    attributes = [*getattr(x, "__dict__", {}).values()]
    attributes += [getattr(x, s.__name__, None) for s in slots if type(s) is MemberDescriptorType]
    return (*attributes, type(x).__call__) if callable(x) else attributes


def _names(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *itertools.chain.from_iterable(map(_names, inner))]


def devices_of(modules: Sequence[nn.Module], inputs: Sequence[Tensor]) -> set[torch.device]:
    """Where the encoder may compute."""
    devices = {torch.device("cpu"), *[x.device for x in inputs]}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for module in modules:
        devices.update(x.device for x in module.parameters(recurse=False))
        if isinstance(module, nn.DataParallel) and module.device_ids:
            devices.update(torch.device(module.src_device_obj.type, i) for i in module.device_ids)
    return devices


def require_initialised(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise ArgumentError(
                f"The encoder's {type(module).__name__} has no parameters yet, so its first "
                "forward cannot be repeated. Call the encoder once before."
            )


def _uses_batch_statistics(module: nn.Module) -> bool:
    return is_batch_norm(module) and (module.training or module.running_mean is None)


def that_communicate(modules: Sequence[nn.Module]) -> list[str]:
    """The kinds of module that all ranks must call equally often. Names cover other libraries."""
    kinds = {"FSDP2"} if fsdp2_states(modules) else set()
    for module in modules:
        names = {cls.__name__ for cls in type(module).__mro__}
        if "FullyShardedDataParallel" in names:
            kinds.add("FSDP")
        if "SyncBatchNorm" in names and _uses_batch_statistics(module):
            kinds.add("SyncBatchNorm")
    return sorted(kinds)


def warn_of_batch_norm(modules: Sequence[nn.Module]) -> None:
    if any(map(_uses_batch_statistics, modules)):
        _warn_once(
            "batch norm normalises each chunk separately, and updates its running statistics once "
            "for each. For gradients that do not depend on chunk_size, put it in eval mode or use "
            "LayerNorm or GroupNorm."
        )


def has_state(module: nn.Module) -> bool:
    return any(True for _ in (*module.parameters(), *module.buffers()))


def warn_of_a_miss(kind: str) -> None:
    _warn_once(f"the encoder runs a {kind} that it was not known to run. Name it in modules=.")


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("dist_autograd").warning(f"cached_backward: {text}")
