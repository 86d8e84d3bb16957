"""Turn autocast off, for code that chooses its own precision and for backward."""

import contextlib
from collections.abc import Iterable, Iterator

import torch


@contextlib.contextmanager
def no_autocast(devices: Iterable[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in {device.type for device in devices}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
