"""Sections under Lightning's own launcher, where the other ranks do not exist yet.

The process that the user started runs the script up to the launch, and then starts the others,
which run it again from the top. So it keeps its messages in a memory file, which goes with the
process, and its children read them from there in the same order.
"""

from __future__ import annotations

import functools
import os
import sys
import zlib
from contextlib import suppress

import dist_world

ADVICE = (
    "Under Lightning, make the call after fabric.launch(), or in a hook such as setup(). Do not "
    "initialise a process group yourself: Lightning has to make it."
)

# A program that runs alone cannot know whether it will launch, so what it keeps is bounded.
_MOST_MESSAGES = 1000
_MOST_BYTES = 64 << 20


def is_imported() -> bool:
    return not sys.modules.keys().isdisjoint(("lightning", "lightning_fabric", "pytorch_lightning"))


def is_worth_keeping(result: object) -> bool:
    """A program that has no use for Lightning should not pay for pickling what may be large."""
    return result is None or isinstance(result, (int, float, str, os.PathLike)) or is_imported()


def is_in_use() -> bool:
    """Its launcher is the one that numbers the nodes and not the ranks."""
    return is_imported() or ("NODE_RANK" in os.environ and "RANK" not in os.environ)


def may_launch() -> bool:
    """Whether Lightning would start more ranks from this process: it goes by this variable."""
    return os.environ.get("LOCAL_RANK", "").strip() in ("", "-1")


def will_launch() -> bool:
    """Whether the variables describe a node, as for Lightning, and not yet one of its ranks."""
    with suppress(dist_world.WorldError):
        dist_world.get_local_rank()
        return False
    return is_in_use()


def has_launched_this() -> bool:
    """Whether this process has what Lightning gives a child, and no other launcher's rank."""
    if may_launch() or "NODE_RANK" not in os.environ:
        return False
    try:
        world = dist_world.get_world_info()
    except dist_world.WorldError:  # as beyond the first node
        return not dist_world.is_local_rank_zero()
    return world.launcher == "lightning" and world.local_rank != 0


def _file_name(pid: int) -> str:
    """It names the script too, since a child that runs another has no use for the messages."""
    script = os.path.realpath(getattr(sys.modules.get("__main__"), "__file__", None) or "/")
    return f"dist_rankzero-{pid}-{zlib.crc32(os.fsencode(script)):08x}"


class MessageFile:
    """The messages of one launching process, as it writes them or as a child reads them."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._count = 0
        self._offset = 0

    @property
    def full(self) -> bool:
        return self._count >= _MOST_MESSAGES

    def send(self, data: bytes, timeout: float | None) -> None:
        entry, written = len(data).to_bytes(8, "little") + data, 0
        if self._offset + len(entry) <= _MOST_BYTES:
            with suppress(OSError):
                written = os.pwrite(self._fd, entry, self._offset)
        self._offset += written
        # After a gap, the children would take each message for the one before.
        self._count = self._count + 1 if written == len(entry) else _MOST_MESSAGES

    def receive(self, timeout: float | None) -> bytes:
        size = int.from_bytes(os.pread(self._fd, 8, self._offset), "little")
        data = os.pread(self._fd, size, self._offset + 8)
        if not size or len(data) < size:
            raise dist_world.DistributedError(
                "The process that launched this rank did not finish this call before the launch, "
                f"or had kept {_MOST_MESSAGES} results or {_MOST_BYTES >> 20} MiB already. {ADVICE}"
            )
        self._offset += 8 + size
        return data


@functools.cache
def own_file(pid: int) -> MessageFile | None:
    """By ``pid``, so that a forked child does not write into its parent's."""
    with suppress(OSError):
        if sys.platform == "linux":
            return MessageFile(os.memfd_create(_file_name(pid)))
    return None


@functools.cache
def file_of(parent: int) -> MessageFile | None:
    folder, wanted = f"/proc/{parent}/fd", f"/memfd:{_file_name(parent)} (deleted)"
    with suppress(OSError):
        for fd in os.listdir(folder):
            with suppress(FileNotFoundError):  # closed meanwhile
                if os.readlink(f"{folder}/{fd}") == wanted:
                    return MessageFile(os.open(f"{folder}/{fd}", os.O_RDONLY))
    return None
