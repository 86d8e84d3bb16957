"""What a forward reads and changes besides its inputs, saved so that it can be repeated."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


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
