"""Simulated GPUs: `cuda:N` tensors and an "nccl" backend on the CPU build of torch.

`nox -s tests-cuda-simulated` turns them on; docs/contributing.md says what they can show.

    native/    streams, memory, devices, operators and NCCL's queue, in C++
    cuda.py    the functions of torch.cuda
    nccl.py    NCCL's rules, over Gloo
    startup/   loads those into each process that imports torch
"""

import contextlib
import ctypes
import dataclasses
import functools
import os

_LIBRARY = os.environ.get("SIMULATED_GPUS_LIBRARY")
ACTIVE = _LIBRARY is not None


@functools.cache
def native():
    """The functions at the end of native/library.cpp."""
    library = ctypes.CDLL(_LIBRARY)
    library.is_capturing.restype = ctypes.c_bool
    library.take_events.restype = ctypes.c_char_p
    for name in ("address", "bytes_in_use", "bytes_on_device", "peak_bytes"):
        getattr(library, f"get_{name}").restype = ctypes.c_int64
    library.take_early_frees.restype = ctypes.c_int64
    return library


@dataclasses.dataclass
class Trace:
    """What this process asked of its GPUs, on any thread."""

    syncs: list[str] = dataclasses.field(default_factory=list)  # what the host waited for
    kernels: list[str] = dataclasses.field(default_factory=list)
    nccl: list[str] = dataclasses.field(default_factory=list)  # such as "allreduce_"
    extra_bytes: int = 0  # the most device memory in use, beyond that at the start


@contextlib.contextmanager
def _switched_on(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)


@contextlib.contextmanager
def trace():
    """Gives a Trace, which is filled in when the block ends."""
    library, seen = native(), Trace()
    library.take_events()
    library.reset_peak_bytes()
    before = library.get_bytes_in_use()
    with _switched_on(library.set_tracing):
        yield seen
    seen.extra_bytes = library.get_peak_bytes() - before
    lists = {"sync": seen.syncs, "kernel": seen.kernels, "nccl": seen.nccl}
    for line in library.take_events().decode().splitlines():
        kind, _, detail = line.partition(" ")
        lists[kind].append(detail)


def take_early_frees():
    """How many blocks were freed, since the last call, under another stream's queued work."""
    return native().take_early_frees() if ACTIVE else 0


def capture():
    """Refuses what the capture of a CUDA graph refuses. The work is queued, with no replay."""
    return _switched_on(native().set_capturing)


def without_float64():
    """The devices refuse float64 and complex128 with a TypeError, as Apple's MPS does."""
    return _switched_on(native().set_refuse_float64)
