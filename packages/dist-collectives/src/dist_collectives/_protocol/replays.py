"""Refuse a call that a CUDA graph or an activation checkpoint would repeat wrongly.

A graph's replay repeats only the device's work. A checkpoint runs its function again in backward,
with the first run's random state and autocast, but it knows nothing of `standalone()`. So a call
that acts alone leaves a mark on the checkpoints around it, and a repeated call looks for that mark.
"""

import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType

import torch.distributed as dist

from .._errors import GroupError
from .._internals import checkpoint_of, starts_backward
from .._values.nesting import Value
from .routes import Routes
from .sites import is_library

# The lines that lead from a checkpoint to a call. They tell the calls of one checkpoint apart, as
# the checkpointed function may have a standalone() block of its own.
Path = tuple[tuple[CodeType, int], ...]

_alone: "weakref.WeakKeyDictionary[object, set[Path]]" = weakref.WeakKeyDictionary()


def require_same_world(alone: bool) -> None:
    """For a call under `standalone()`, which is `alone`, or any other that is made in backward."""
    if not (alone or _alone):
        return
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    for checkpoint, is_repeat, path in _enclosing_checkpoints():
        if not is_repeat:
            if alone:
                _alone.setdefault(checkpoint, set()).add(path)
        elif checkpoint not in _alone if alone else path in _alone.get(checkpoint, ()):
            first, now = ("outside", "inside") if alone else ("inside", "outside")
            raise GroupError(
                f"This call was checkpointed {first} dist_world.standalone(), and backward repeats "
                f"it {now}, which would give wrong gradients. "
                f"Call backward() {first} the block too."
            )


def _enclosing_checkpoints() -> Iterator[tuple[object, bool, Path]]:
    path: list[tuple[CodeType, int]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and not starts_backward(frame):
        if found := checkpoint_of(frame):
            yield *found, tuple(path)
        elif not is_library(frame):
            path.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back


def handshake_error(function: str) -> GroupError:
    return GroupError(
        f"A checked {function} cannot be captured in a CUDA graph, as its handshake runs on the "
        "host. Pass check=False, or move the call out of the capture."
    )


def require_on_device(function: str, value: Value, routes: Routes) -> None:
    for index, (_, _, place) in enumerate(value.specs):
        if place == "cpu":
            reason = "is on the CPU, so a replay of this graph would not send it again."
            fix = "Pass tensors on the device, or move the call out of the capture."
            raise GroupError(str(value.error(index, f"{reason} {fix}")))
    if value.specs and routes.device.device.type == "cpu":
        raise GroupError(
            f"This {function} cannot be captured in a graph, as the group sends device "
            'tensors through the host. Use the "nccl" backend, or move it out of the capture.'
        )
