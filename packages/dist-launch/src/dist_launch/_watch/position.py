"""Where a rank is, and whether it waits for other ranks, by its stack and torch's flight recorder.

Only this module reads anything into the names of frames. They serve the waits that torch does not
record, such as those in shared memory, in `new_group` or for a single peer.
"""

import functools
import hashlib
import inspect
import json
import linecache
import os
import site
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from .. import _clock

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
_KEPT = 32  # calls of each group, before the first that is incomplete
# In the others, the ranks' sizes and lines differ by design.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_IDLE_SHARE = 0.02  # of a core: a thread that uses less is not computing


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


def _was_seen(frame: FrameType) -> bool:
    """Whether this very frame was passed before. A reference to it would keep its tensors alive.

    So it gets a flag, which matters only to a debugger. These frames are a library's.
    """
    was_marked, frame.f_trace_lines = not frame.f_trace_lines, False
    return was_marked


def _cpu_seconds(thread: int) -> float:
    if sys.platform == "linux":
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.process_time()


def _line(frame: FrameType) -> Line:
    code, number = frame.f_code, frame.f_lineno or 0
    source = linecache.getline(code.co_filename, number).strip()
    return Line(_short(code.co_filename), number, code.co_name, source)


@functools.cache
def _installed_in() -> tuple[str, ...]:
    folders = *site.getsitepackages(), site.getusersitepackages()
    return tuple(os.path.join(folder, "") for folder in folders)


def _short(path: str) -> str:
    """Without the folder, which may differ between hosts; but with an installed package's name."""
    inside = (path.removeprefix(root) for root in _installed_in() if path.startswith(root))
    return next(inside, os.path.basename(path))


def _users_line(lines: Iterable[tuple[str, int]]) -> str:
    """The user's line among these files and numbers, which come innermost first."""
    ours = [getattr(sys.modules.get(name), "__path__", ()) for name in LIBRARIES]
    skipped = ("<", *(os.path.join(folder, "") for folders in ours for folder in folders))
    standard = os.path.join(sysconfig.get_path("stdlib"), "")
    foreign = [line for line in lines if not line[0].startswith(skipped)]
    own = [line for line in foreign if not line[0].startswith((standard, *_installed_in()))]
    return next((f"{_short(path)}:{number}" for path, number in own + foreign), "an unknown line")


def _describe_stack(frames: list[FrameType]) -> Stack:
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


class Record(NamedTuple):
    """One collective. `number` counts those of its group, and `site` is the user's line."""

    group: str  # its name, a space and its first rank
    number: int
    name: str
    sizes: str
    site: str
    is_complete: bool

    def __str__(self) -> str:
        return f"{self.name}({self.sizes}) at {self.site}"

    @property
    def title(self) -> str:
        return f"call {self.number} of group {self.group.partition(' ')[0]}"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for calls that belong together."""
        is_symmetric = any(kind in self.name for kind in _SYMMETRIC)
        return self.group, self.number, self.name, is_symmetric and (self.sizes, self.site)


class History(NamedTuple):
    """A rank's latest calls, and the ranks of each group on which one is incomplete."""

    calls: Sequence[Record] = ()
    members: Mapping[str, Sequence[int]] = {}

    @property
    def pending(self) -> Record | None:
        return next((call for call in self.calls if not call.is_complete), None)


def read_history() -> History | None:
    """None if torch records nothing here. It takes up to a tenth of a second."""
    from .._torch_private import recorded_calls

    by_group: dict[str, list[dict[str, Any]]] = {}
    for entry in recorded_calls():
        entries = by_group.setdefault(entry["group"], [])
        if entries and entry["collective_seq_id"] < entries[-1]["collective_seq_id"]:
            entries.clear()  # those were an earlier group's, of the same name
        entries.append(entry)
    kept, members = [], {}
    for group, entries in by_group.items():
        end = next((i for i, entry in enumerate(entries) if not _is_complete(entry)), None)
        if end is not None:
            members[group] = entries[end]["ranks"]
        kept += entries[-_KEPT:] if end is None else entries[max(end - _KEPT, 0) : end + 1]
    kept.sort(key=lambda entry: entry["time_created_ns"])
    return History(list(map(_record, kept)), members) if by_group else None


def _is_complete(entry: Mapping[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _record(entry: Mapping[str, Any]) -> Record:
    inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    frames = [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())]
    return Record(
        entry["group"],
        entry["collective_seq_id"],
        entry["profiling_name"].rpartition(":")[2].strip("_"),
        ", ".join(f"{dtype.lower()}{list(shape)}" for dtype, shape in list(inputs)[:4]),
        _users_line(frames),
        _is_complete(entry),
    )


class Answer(NamedTuple):
    """One rank's state.

    Attributes:
        waited: The seconds for which it has been where it is.
        waits: Whether torch's records, or else its stack, show a wait for other ranks.
        issued: How many collectives it has issued on the accelerator, for each of its groups.
        is_reportable: Whether a wait here would be long and new enough to report.
    """

    stack: Stack
    waited: float
    waits: bool
    issued: dict[str, int]
    is_reportable: bool = False
    history: History = History()

    @property
    def place(self) -> str:
        where = [self.stack.call * self.waits, *(line[:2] for line in self.stack.lines)]
        return hashlib.blake2b(json.dumps(where).encode(), digest_size=6).hexdigest()


def parse_answer(text: bytes) -> Answer:
    (call, lines, inside, is_loading), *facts, (calls, members) = json.loads(text)
    stack = Stack(call, [Line(*line) for line in lines], inside and Line(*inside), is_loading)
    return Answer(stack, *facts)._replace(history=History([Record(*c) for c in calls], members))


class Position:
    """Where the watched thread is, and since when."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._progress: object = None
        self._cpu = self.looked = self._since = 0.0
        self.waits = self.is_answered = self._is_idle = False
        self._kind: Kind = "other"
        self._has_pending: bool | None = None  # None until the records have been read here
        self.issued: dict[str, int] = {}
        self.waited = 0.0

    def look(self) -> bool:
        """Whether the rank has moved since the last look."""
        from .._torch_private import collective_counts

        frames, now = frames_of(self._thread), _clock.current.now()
        kind, frame = classify(frames)
        on_host, self.issued = collective_counts()
        cpu = _cpu_seconds(self._thread)
        self._is_idle = cpu - self._cpu <= _IDLE_SHARE * (now - self.looked)
        self._kind = kind = "other" if kind == "backward" and not self._is_idle else kind
        progress = (kind,) if kind == "call" else (kind, on_host, self.issued)
        is_new_call = kind in ("call", "backward") and not _was_seen(frame)
        if has_moved := is_new_call or progress != self._progress:
            self._since, self.is_answered, self._has_pending = now, False, None
        self._progress, self._cpu, self.looked, self.waited = progress, cpu, now, now - self._since
        # On an accelerator, the counts tell a backward that waits from one that computes.
        uses_gloo = bool(on_host) and not any(self.issued.values())
        self.waits = kind == "call" or (kind != "other" and uses_gloo)
        return has_moved

    def may_wait(self) -> bool:
        """Ask only after a long stay. The records are then read once, since none can be added."""
        if self.waits or any(self.issued.values()):
            return True
        if self._is_idle and self._has_pending is None:
            self._has_pending = self.answer().waits
        return self._is_idle and bool(self._has_pending)

    def answer(self) -> Answer:
        stack, history = _describe_stack(frames_of(self._thread)), read_history()
        if history is None:
            return Answer(stack, self.waited, self.waits, self.issued)
        # A backward that waits for other ranks has an incomplete call.
        waits = history.pending is not None or (self.waits and self._kind != "backward")
        return Answer(stack, self.waited, waits, self.issued, history=history)
