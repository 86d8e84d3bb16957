"""Make FSDP2 reduce once around any number of backwards."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from .. import _internals


@contextlib.contextmanager
def reducing_once(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, gradients add up unsharded. Then those reduce whose modules were set to."""
    states = _internals.fsdp2_states(modules)
    reducing = [g for state in states for g in _internals.fsdp2_groups(state) if g.reduce_grads]
    try:
        for group in reducing:
            group.reduce_grads = False
        yield
    finally:
        for group in reducing:
            group.reduce_grads = True
    if reducing:
        _internals.fsdp2_finish_backward(states)
