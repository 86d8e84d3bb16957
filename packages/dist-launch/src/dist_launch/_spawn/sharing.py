"""Giving ranks what multiprocessing gives its children: shared memory, queues, locks and pipes.

Such objects pickle themselves only while multiprocessing starts a process, so `_FakePopen` stands
in for that process, and notes the descriptors that they ask it to pass on.
"""

import functools
import io
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import context, resource_tracker
from multiprocessing.reduction import ForkingPickler
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.synchronize import SemLock
from typing import Any

from .._errors import LaunchError
from .._run import rank
from . import pickling

# multiprocessing has rules for these too, which lose what cloudpickle keeps.
_PLAIN = (functools.partial, types.MethodType)


@dataclass
class _Descriptor:
    index: int

    def detach(self) -> int:
        return rank.descriptors[self.index]


class _FakePopen:
    """It has the two members of multiprocessing's ``Popen`` that pickling uses."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(fd)
        return len(self.descriptors) - 1


def pack(obj: object, reducer: pickling.Reducer | None = None, *, nprocs: int) -> pickling.Packed:
    """`pickling.pack`, except that what is made to be shared is not copied."""
    import torch
    import torch.multiprocessing

    popen = _FakePopen()
    reducers = ForkingPickler(io.BytesIO()).dispatch_table

    def reduce(obj: Any) -> Any:
        if reducer and (reduced := reducer(obj)):
            return reduced
        if isinstance(obj, pickling.StorageBytes):
            if obj.storage.device.type != "cpu" or not obj.storage.is_shared():
                return None
            # By that strategy each pickle holds one reference, which one receiver gives up.
            by_name = torch.multiprocessing.get_sharing_strategy() == "file_system"  # type: ignore[no-untyped-call]
            share = reducers[torch.UntypedStorage]
            return [share(obj.storage) for _ in range(nprocs if by_name else 1)].pop()
        if isinstance(obj, SharedMemory):
            tracker = resource_tracker.getfd()
            assert tracker is not None
            return _attach, (_Descriptor(popen.duplicate_for_child(tracker)), obj.name)
        # Before Python 3.11.5, a lock without a name would crash the rank that uses it.
        if isinstance(obj, SemLock) and vars(obj)["_semlock"].name is None:
            raise LaunchError(
                "A queue, lock or value was made for forked processes, and the workers are not "
                "forks of this one. Make it with multiprocessing.get_context('spawn')."
            )
        kind = type(obj)
        # Torch's rules would move every tensor into shared memory.
        is_copied = kind in _PLAIN or kind.__module__.partition(".")[0] == "torch"
        return reducers[kind](obj) if kind in reducers and not is_copied else None

    set_popen: Callable[[Any], None] = context.set_spawning_popen
    set_popen(popen)
    try:
        packed = pickling.pack(obj, reduce)
    finally:
        set_popen(None)
    return packed._replace(descriptors=tuple(popen.descriptors))


def _attach(tracker: _Descriptor, name: str) -> SharedMemory:
    """With a tracker of its own, a rank would remove the memory when it exits."""
    resource_tracker._resource_tracker._fd = tracker.detach()  # type: ignore[attr-defined]
    return SharedMemory(name)
