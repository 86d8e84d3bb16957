"""`mute_other_ranks`: a stand-in for ``sys.stdout`` that drops what some ranks write."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import dist_world

from ._decorators import checked_ranks, is_among


def mute_other_ranks(keep: Iterable[int] = (0,)) -> ExitStack:
    """Drop what all ranks but these write to ``sys.stdout``. ``print`` and stderr stay as they are.

    The rank is looked up at each write, and nothing is dropped while it is unknown. Whatever holds
    the stream from before the call, such as a logging handler, is not muted.

    Args:
        keep: The global ranks that still print. Under several calls, a rank must be in them all.

    Returns:
        A context manager. The muting starts at the call, and ends with its ``with`` block or at
        its ``close()``.

    Examples:
        >>> import contextlib, io
        >>> with contextlib.redirect_stdout(io.StringIO()) as out, mute_other_ranks():
        ...     print("starting")
        >>> out.getvalue().splitlines()
        rank 0: ['starting']
        rank 1: []
    """
    ranks = checked_ranks(keep, "mute_other_ranks(keep=(0, 2))")
    block = ExitStack()
    if sys.stdout is not None:  # as under pythonw, where print does nothing
        stream = sys.stdout if isinstance(sys.stdout, _Muted) else _Muted(sys.stdout, [])
        stream._keeps.append(ranks)
        sys.stdout = stream
        block.callback(_unmute, stream, ranks)
    return block


def _unmute(stream: _Muted, ranks: frozenset[int]) -> None:
    stream._keeps.remove(ranks)
    # A stream that the program has put in since stays. What still holds ours writes through it.
    if not stream._keeps and sys.stdout is stream:
        sys.stdout = stream._stream


class _Muted:
    """A text stream that writes on the ranks in all of ``keeps``, and is otherwise ``stream``."""

    def __init__(self, stream: IO[Any], keeps: list[frozenset[int]]) -> None:
        self._stream = stream
        self._keeps = keeps

    def write(self, data: Any, /) -> int:
        return self._stream.write(data) if self._is_kept() else self._size(data)

    def writelines(self, lines: Iterable[Any], /) -> None:
        for line in lines:
            self.write(line)

    @property
    def buffer(self) -> _MutedBuffer:
        # A stream without one raises AttributeError here, as it would unmuted.
        return _MutedBuffer(self.__getattr__("buffer"), self._keeps)

    def __enter__(self) -> _Muted:
        self._stream.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stream.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        # Plain self._stream would recurse while copy or pickle builds an empty instance.
        return getattr(super().__getattribute__("_stream"), name)

    def _is_kept(self) -> bool:
        try:
            return all(map(is_among, tuple(self._keeps)))  # another thread may change the list
        except dist_world.WorldError:
            return True  # a broken environment must not hide output

    def _size(self, data: Any) -> int:
        # Libraries tell text streams from binary ones by this error.
        if not isinstance(data, str):
            raise TypeError(f"write() argument must be str, not {type(data).__name__}")
        return len(data)


class _MutedBuffer(_Muted):
    """The same for the bytes under a text stream."""

    def _size(self, data: Any) -> int:
        return memoryview(data).nbytes
