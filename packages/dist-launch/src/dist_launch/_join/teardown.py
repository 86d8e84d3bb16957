"""Leaving a process group without ever waiting long for a peer."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

TIMEOUT = 5.0

# Groups that were destroyed while a model, say, still referred to them.
_destroyed: list[weakref.ref[object]] = []


def leak_groups() -> None:
    """Keep the groups' destructors from ever running, as they wait for any call still queued."""
    from .._torch_private import process_groups

    for group in (*process_groups(), *(ref() for ref in _destroyed)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    _destroyed.clear()


def destroy_groups(*, failed: bool, on_devices: bool) -> None:
    """Destroy the default group and its subgroups, in a thread that is not waited for long."""
    import torch.distributed as dist

    from .._torch_private import abort_groups, process_groups

    def destroy() -> None:
        groups = process_groups()
        if failed and on_devices:
            with suppress(Exception):  # it must not hide the failure that is being handled
                abort_groups()
        if dist.is_initialized():
            dist.destroy_process_group()
        _destroyed[:] = [ref for ref in _destroyed if ref()] + list(map(weakref.ref, groups))
        while groups:
            del groups[0]

    if failed:
        leak_groups()
    run_with_timeout(destroy, TIMEOUT)


def run_with_timeout(action: Callable[[], object], seconds: float) -> None:
    """Do something that may block for good, and wait only so long for it."""
    thread = threading.Thread(target=action, name="dist-launch-teardown", daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit; then the exit must do
        thread.start()
        thread.join(seconds)
