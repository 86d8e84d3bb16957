"""Leaving a process group: queued work is finished, and nothing else waits long for a peer."""

import ctypes
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from .. import _clock
from . import devices

TIMEOUT = 5.0
_LONGEST_PAUSE = 0.25

# Groups that were destroyed while a model, say, still referred to them.
_destroyed: list[weakref.ref[object]] = []


def leak_groups() -> None:
    """Keep the groups' destructors from ever running, as they wait for any call still queued."""
    from .._torch_private import process_groups

    for group in (*process_groups(), *(ref() for ref in _destroyed)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    _destroyed.clear()


def finish_queued_work(have_all_finished: Callable[[], bool]) -> None:
    """A call that has returned may only be queued, and a slower rank needs this rank's part.

    The wait ends at the groups' timeout, or soon after every rank has come this far.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return
    from .._torch_private import has_queued_gloo_calls, longest_timeout

    started, limit = _clock.current.now(), longest_timeout()
    gpus, on_gloo, thread = devices.in_use(), has_queued_gloo_calls(), None
    if gpus:
        thread = _start_or_call(lambda: [module.synchronize(index) for module, index in gpus])
    elif on_gloo is None and not have_all_finished():
        gc.collect()  # only Gloo's destructor can tell, and a dead model may still hold the group
        thread = _start_or_call(lambda: _destroy(abort=False))
    pause = 0.001
    while on_gloo or (thread and thread.is_alive()):
        waited = _clock.current.now() - started
        if pause >= _LONGEST_PAUSE and have_all_finished():
            limit = min(limit, waited + TIMEOUT)
        if waited >= limit:
            return
        time.sleep(_clock.current.real_seconds(pause))
        pause, on_gloo = min(2 * pause, _LONGEST_PAUSE), on_gloo and has_queued_gloo_calls()


def _start_or_call(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, name="dist-launch-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit; the backends' timeouts still hold
        action()
    return thread


def destroy_groups(*, failed: bool, on_devices: bool) -> None:
    """Destroy the default group and its subgroups, in a thread that is not waited for long."""
    if failed:
        leak_groups()
    run_with_timeout(lambda: _destroy(abort=failed and on_devices), TIMEOUT)


def _destroy(*, abort: bool) -> None:
    import torch.distributed as dist

    from .._torch_private import abort_groups, process_groups

    groups = process_groups()
    if abort:
        with suppress(Exception):  # it must not hide the failure that is being handled
            abort_groups()
    if dist.is_initialized():
        dist.destroy_process_group()
    _destroyed[:] = [ref for ref in _destroyed if ref()] + list(map(weakref.ref, groups))
    while groups:
        del groups[0]


def run_with_timeout(action: Callable[[], object], seconds: float) -> None:
    """Do something that may block for good, and wait only so long for it."""
    thread = threading.Thread(target=action, name="dist-launch-teardown", daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit; then the exit must do
        thread.start()
        thread.join(seconds)
