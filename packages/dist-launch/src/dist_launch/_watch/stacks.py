"""What a rank's stack says: whether it waits for other ranks, in which call, and from where.

Only this module reads anything into the names of frames. It serves the waits that torch does not
record, such as those in shared memory, in `new_group` or for a single peer.
"""

import functools
import inspect
import linecache
import os
import site as sites
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Literal, NamedTuple

# "call" waits for certain. The next two wait if nothing moves: DDP waits in backward, without a
# frame of its own, and so does the handle of an async call.
Kind = Literal["call", "backward", "handle", "other"]

_WAITING = (
    "dist_collectives.",
    "torch.distributed.distributed_c10d",
    "torch.distributed._functional_collectives",
    "torch.distributed.nn.",
    "torch.distributed.utils",
    "torch.nn.parallel.distributed",
)
_PASSING_ON = ("torch._ops", "torch.futures", "torch.overrides", "torch.utils._device")
LIBRARIES = (
    "torch",
    "dist_world",
    "dist_rankzero",
    "dist_collectives",
    "dist_autograd",
    "dist_launch",
)
_WRAPPERS = ("wrapper", "inner", "decorate_context")


class Line(NamedTuple):
    file: str
    number: int
    function: str
    source: str

    def __str__(self) -> str:
        source = f": {self.source}" if self.source else ""
        return f"{self.file}:{self.number} in {self.function}{source}"


class Stack(NamedTuple):
    """`lines` are the user's, innermost first. `inside` is the library's line that they led to."""

    call: str
    lines: list[Line]
    inside: Line | None
    is_loading: bool = False  # that library is a DataLoader's iterator


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names


def _is_library(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in LIBRARIES


def _is_installed(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_installed_in())


def _is_backward(frame: FrameType) -> bool:
    return _module(frame).startswith("torch.autograd") and "backward" in frame.f_code.co_name


def frames_of(thread: int) -> list[FrameType]:
    """Innermost first. They hold the program's tensors, so do not keep them."""
    running = sys._current_frames()
    del running[threading.get_ident()]  # a cycle through this frame would keep them all
    frames = [frame for frame, _ in traceback.walk_stack(running[thread])]
    if _is_backward(frames[0]):  # a GPU's part of it runs on threads that Python did not start
        for top in running.values():
            others = [frame for frame, _ in traceback.walk_stack(top)]
            if _module(others[-1]).startswith("torch.autograd"):
                return others + frames
    return frames


def classify(frames: list[FrameType]) -> tuple[Kind, FrameType]:
    """The kind of place, and a frame that lasts as long as the wait there."""
    relevant = [f for f in frames if not (_is_standard(f) or _module(f).startswith(_PASSING_ON))]
    if not relevant:
        return "other", frames[0]
    frame = relevant[0]
    # A generator of ours only draws from the user's iterable, which may have no frame of its own.
    if _module(frame).startswith(_WAITING) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        for outer in relevant:
            if not _module(outer).startswith(_WAITING):
                break
            if not outer.f_code.co_flags & inspect.CO_GENERATOR:  # which outlasts its calls
                frame = outer
        return "call", frame
    if _is_backward(frame):
        return "backward", frame
    # threading's waits have frames of their own, and torch's handles have none.
    is_bare = frame is frames[0] or _module(frames[0]) == "torch.futures"
    is_rpc = any(_module(each).startswith("torch.distributed.rpc") for each in frames)
    if is_bare and not is_rpc and ".wait()" in _line(frame).source:
        return "handle", frame
    return "other", frame


def was_seen(frame: FrameType) -> bool:
    """Whether this very frame was passed before. A reference to it would keep its tensors alive.

    So it gets a flag, which matters only to a debugger. These frames are a library's.
    """
    was_marked, frame.f_trace_lines = not frame.f_trace_lines, False
    return was_marked


def cpu_seconds(thread: int) -> float:
    if sys.platform == "linux":
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.process_time()


def _line(frame: FrameType) -> Line:
    code, number = frame.f_code, frame.f_lineno or 0
    source = linecache.getline(code.co_filename, number).strip()
    return Line(_short(code.co_filename), number, code.co_name, source)


@functools.cache
def _installed_in() -> tuple[str, ...]:
    folders = *sites.getsitepackages(), sites.getusersitepackages()
    return tuple(os.path.join(folder, "") for folder in folders)


def _short(path: str) -> str:
    """Without the folder, which may differ between hosts; but with an installed package's name."""
    inside = (path.removeprefix(root) for root in _installed_in() if path.startswith(root))
    return next(inside, os.path.basename(path))


def site(lines: Iterable[tuple[str, int]]) -> str:
    """The user's line among these files and numbers, which come innermost first."""
    ours = [getattr(sys.modules.get(name), "__path__", ()) for name in LIBRARIES]
    skipped = ("<", *(os.path.join(folder, "") for folders in ours for folder in folders))
    standard = os.path.join(sysconfig.get_path("stdlib"), "")
    foreign = [line for line in lines if not line[0].startswith(skipped)]
    own = [line for line in foreign if not line[0].startswith((standard, *_installed_in()))]
    return next((f"{_short(path)}:{number}" for path, number in own + foreign), "an unknown line")


def describe(frames: list[FrameType]) -> Stack:
    from .._torch_private import is_loader_iterator

    launcher = [
        i for i, frame in enumerate(frames) if _module(frame).startswith("dist_launch._run")
    ]
    frames = frames[: launcher[0]] if launcher and launcher[0] else frames
    foreign = [frame for frame in frames if not (_is_standard(frame) or _is_library(frame))]
    own = [frame for frame in foreign if not _is_installed(frame)] or foreign
    below = frames[: frames.index(foreign[0])] if foreign else frames
    named = [
        frame
        for frame in below
        if _is_library(frame) and frame.f_code.co_name[0] not in "_<"
        if frame.f_code.co_name not in _WRAPPERS
    ]
    inner = next((frame for frame in frames if not _is_standard(frame)), frames[0])
    return Stack(
        _call_name(named[-1]) if named else "",
        list(map(_line, own)),
        None if inner in own else _line(inner)._replace(source=""),
        inner not in own and is_loader_iterator(inner.f_locals.get("self")),
    )


def _call_name(frame: FrameType) -> str:
    module, code = _module(frame), frame.f_code
    name = getattr(code, "co_qualname", code.co_name)
    package = "torch.distributed" if module.startswith("torch.distributed") else module
    return name if "." in name else f"{package.partition('._')[0]}.{name}"
