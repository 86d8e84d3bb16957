"""What a forward reads or changes besides its inputs: autocast, generators, the model's state."""

import contextlib
import dataclasses
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_SKIPPED_DRAWS = 1009


@contextlib.contextmanager
def no_autocast(devices: Iterable[torch.device]) -> Iterator[None]:
    """For code that chooses its own precision, and for backward."""
    with contextlib.ExitStack() as stack:
        for kind in {device.type for device in devices}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class RandomState:
    """The global generators of Python, NumPy and torch on `devices`, and any `others`."""

    def __init__(self, devices: Iterable[torch.device], others: Iterable[torch.Generator]) -> None:
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and numpy.get_state()
        self._devices: dict[torch.device, Tensor] = {}
        self._others: dict[torch.Generator, Tensor] = {}
        self.add(devices, others)

    def add(self, devices: Iterable[torch.device], others: Iterable[torch.Generator]) -> None:
        """Save those that it does not have yet, as they are now."""
        for device in devices:
            if device not in self._devices and device.type not in ("cpu", "meta"):
                self._devices[device] = torch.get_device_module(device).get_rng_state(device)
        self._others |= {each: each.get_state() for each in others if each not in self._others}

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self._others.items():
            generator.set_state(state)

    def torch_states(self) -> list[Tensor]:
        on_devices = [torch.get_device_module(each).get_rng_state(each) for each in self._devices]
        return [each.get_state() for each in (torch.default_generator, *self._others)] + on_devices

    def digest(self) -> int:
        """Equal on two ranks whose generators are in one state."""
        numbers = [tuple(state.tolist()) for state in self.torch_states()]
        return hash(tuple(numbers))

    def other_digest(self) -> int:
        """The same for Python's and NumPy's."""
        numpy = self._numpy and sys.modules["numpy.random"].get_state()
        # Only numbers: the hash of None differs between interpreters.
        return hash((random.getstate()[1], (*numpy[1].tolist(), numpy[2]) if numpy else ()))

    def advance(self) -> None:
        """Draw from each, so that a run gets other numbers."""
        for generator in (torch.default_generator, *self._others):
            torch.rand(_SKIPPED_DRAWS, generator=generator, device=generator.device)
        for device in self._devices:
            torch.rand(_SKIPPED_DRAWS, device=device)
        random.seed(random.random())
        if self._numpy:
            sys.modules["numpy.random"].rand(_SKIPPED_DRAWS)


_Attribute = tuple[nn.Module, str]


class Buffers:
    """Copies of the modules' buffers, as they are now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._copies: dict[_Attribute, Tensor] = {}
        self.add(modules)

    def add(self, modules: Iterable[nn.Module]) -> None:
        buffers = {
            (module, name): buffer
            for module in modules
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not buffer.requires_grad
        }
        copies = {buffer: buffer.clone() for buffer in set(buffers.values())}  # ties are kept
        self._copies |= {attribute: copies[buffer] for attribute, buffer in buffers.items()}

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, the modules read and update the copies, and the real buffers stay as they are."""
        real: dict[_Attribute, Tensor] = {}
        try:
            for attribute, copy in self._copies.items():
                now = getattr(*attribute, None)
                # One that has been replaced by another kind, such as a longer table, is a cache.
                if isinstance(now, Tensor) and _form(now) == _form(copy):
                    real[attribute] = now
                    setattr(*attribute, copy)
            yield
        finally:
            for attribute, buffer in real.items():
                setattr(*attribute, buffer)


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.device


class ModelState:
    """A model's attributes: the objects that they name, and what those hold."""

    def __init__(self, model: nn.Module) -> None:
        self.generators: list[torch.Generator] = []
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._save(model)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, x: object) -> None:
        if id(x) in self._seen:
            return
        self._seen.add(id(x))
        children: Collection[object] = ()
        if isinstance(x, Tensor):
            self._save_tensor(x)
        elif isinstance(x, torch.Generator):
            self.generators.append(x)
        elif isinstance(x, DistributedDataParallel):  # its attributes must match its reducer
            children = list(x.children())
        elif isinstance(x, (nn.Module, types.SimpleNamespace)) or dataclasses.is_dataclass(x):
            children = [getattr(x, "__dict__", None)]
        elif isinstance(x, dict):
            items = dict(x)
            self._undo.append(lambda: _refill_dict(x, items))
            children = items.values()
        elif isinstance(x, (list, deque, set)):
            children = list(x)
            fill = x.update if isinstance(x, set) else x.extend
            self._undo += [x.clear, lambda: fill(children)]
        elif isinstance(x, tuple):
            children = x
        for child in children:
            self._save(child)

    def _save_tensor(self, tensor: Tensor) -> None:
        memory, values = tensor.data, tensor.detach().clone()
        is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
        grad = tensor.grad if is_leaf else None

        def undo() -> None:
            if is_leaf and not tensor.is_leaf:  # it was updated in place from a graph
                tensor.detach_()
            if tensor.layout is torch.strided and not tensor.is_inference():
                tensor.data = memory
            overwrite(tensor, values)
            if is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad

        self._undo.append(undo)


def _refill_dict(x: dict[Any, Any], items: dict[Any, Any]) -> None:
    # Some dicts refuse every change, so one that is as it was is left alone.
    if list(x) != list(items) or any(x[key] is not value for key, value in items.items()):
        x.clear()
        for key, value in items.items():
            x[key] = value


def is_equal(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and torch.equal(a.to_dense(), b.to_dense())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place where that is possible, so that views of `tensor` follow."""
    if tensor.shape != values.shape:
        tensor.data = values.clone()
    elif not is_equal(tensor, values):  # an expanded tensor cannot be written, nor can it change
        tensor.data.copy_(values)
