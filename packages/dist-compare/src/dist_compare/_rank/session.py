"""What the hooks of one rank share, and how they stop the script."""

import dataclasses
import functools
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from .._records import MOST_OTHER_BYTES, Record, Run, Step

LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<",
)


class Session:
    """`step` is the one that is under way. `recorded` is empty unless this is a replay."""

    def __init__(self, run: Run, rank: int) -> None:
        self.run, self.rank, self.pid = run, rank, os.getpid()
        self.record, self.step = Record(), Step()
        first = dataclasses.replace(run, name="ranks")
        self.recorded = [first.read(each) for each in range(run.ranks)]
        self.has_begun = False  # an optimizer or a loader is in use, so the model has been built
        self._progress = os.dup(2)  # the script's own output will go to a file
        self._written = 0

    def show(self, text: str) -> None:
        if self.rank == 0:
            with suppress(OSError):
                os.write(self._progress, f"dist-compare: {self.run.title}: {text}\n".encode())

    def save(self) -> None:
        size = self.record.write(self.run.path(self.rank, "record"))
        if not self.record.obstacle:
            self.require_room(size, is_kept=False)

    def require_room(self, size: int, is_kept: bool = True) -> None:
        if (self._written + size) * self.run.nprocs > MOST_OTHER_BYTES:
            self.give_up(
                f"The samples and random draws to record exceed {MOST_OTHER_BYTES / 1e9:g} GB. "
                "Pass fewer --steps, or give the script a smaller batch."
            )
        self._written += size * is_kept

    def give_up(self, obstacle: str) -> NoReturn:
        self.record.obstacle = obstacle
        self.save()
        leave()


def leave() -> NoReturn:
    """At once. An exception would run the script's `finally` blocks, which may save a model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(0)


def script_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The first of these lines that is in the script's own code; by default the running ones."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        path = frame.f_code.co_filename
        if package not in ("dist_compare", "dist_launch") and not path.startswith(LIBRARIES):
            return f"{os.path.basename(path)}:{line}"
    return "a library"


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` by `wrapper`, whose first argument is the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
