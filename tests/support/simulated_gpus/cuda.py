"""The functions of torch.cuda that a CPU build lacks. Each replaces the one of its name."""

import contextlib
import os
import types

import torch

from . import native

# The processes that started the driver and made a context. A fork inherits them, but not the GPU.
_started = types.SimpleNamespace(driver=None, context=None)


_REPLACEMENTS = []


def _replaces(owner):
    def register(function):
        _REPLACEMENTS.append((owner, function))
        return function

    return register


_in_cuda = _replaces(torch.cuda)


@_in_cuda
def device_count():
    return int(os.environ["SIMULATED_GPUS"])


@_in_cuda
def is_available():
    _started.driver = _started.driver or os.getpid()
    return device_count() > 0


@_in_cuda
def is_initialized():
    return _started.context == os.getpid()


@_in_cuda
def _lazy_init():
    is_available()
    if _started.driver != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _started.context = os.getpid()


@_in_cuda
def current_device():
    _lazy_init()
    return native().get_device()


@_in_cuda
def _exchange_device(index):
    if index < 0:
        return -1
    if index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    before = current_device()
    native().set_device(index)
    return before


@_in_cuda
def _maybe_exchange_device(index):
    return _exchange_device(index)


@_in_cuda
def set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


@_in_cuda
def get_device_properties(device=None):
    _lazy_init()
    index = torch.cuda._get_device_index(device, optional=True)
    return types.SimpleNamespace(
        name="Simulated GPU",
        uuid=f"simulated-{index}",
        major=9,
        minor=0,
        multi_processor_count=1,
        total_memory=1 << 34,
    )


@_in_cuda
def is_bf16_supported(including_emulation=True):
    return True


@_in_cuda
def current_stream(device=None):
    return torch.accelerator.current_stream(device)


@_in_cuda
def set_stream(chosen):
    torch.accelerator.set_stream(chosen)


@_in_cuda
def stream(chosen):
    return contextlib.nullcontext() if chosen is None else _on_stream(chosen)


@contextlib.contextmanager
def _on_stream(chosen):
    with torch.cuda.device(chosen.device):
        before = current_stream()
        set_stream(chosen)
        try:
            yield
        finally:
            set_stream(before)


@_in_cuda
def synchronize(device=None):
    torch.accelerator.synchronize(device)


@_in_cuda
def is_current_stream_capturing():
    return native().is_capturing()


@_in_cuda
def set_sync_debug_mode(debug_mode):
    native().set_refuse_syncs(debug_mode in ("error", 2))


@_in_cuda
def memory_reserved(device=None):
    return native().get_bytes_on_device(torch.cuda._get_device_index(device, optional=True))


@_in_cuda
def memory_allocated():
    return native().get_bytes_in_use()


@_in_cuda
def max_memory_allocated():
    return native().get_peak_bytes()


@_in_cuda
def reset_peak_memory_stats():
    native().reset_peak_bytes()


@_in_cuda
def empty_cache():
    pass


# Device kernels are CPU kernels and draw from the CPU's generator, which torch seeds and restores.


@_in_cuda
def _lazy_call(seeding, **kind):
    pass


@_in_cuda
def get_rng_state(device="cuda"):
    return torch.get_rng_state()


@_in_cuda
def set_rng_state(new_state, device="cuda"):
    pass


# A CPU build cannot construct a CUDA storage, but it can take a tensor's.


def _as_tensor(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@_replaces(torch.storage)
def _to(storage, device, non_blocking):
    return _as_tensor(storage).to(device).untyped_storage()


@_replaces(torch.UntypedStorage)
def clone(storage):
    return _as_tensor(storage).clone().untyped_storage()


@_replaces(torch.UntypedStorage)
def resize_(storage, size, on_host=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return on_host(storage, size)
    torch.ops.simulated_gpus.resize_storage(_as_tensor(storage), size)
    return storage


def install():
    native().register_devices()
    torch.cuda.Stream, torch.cuda.Event = torch.Stream, torch.Event
    for owner, function in _REPLACEMENTS:
        setattr(owner, function.__name__, function)
