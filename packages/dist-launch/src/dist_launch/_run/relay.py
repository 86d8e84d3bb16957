"""Passing a rank's output to a caller whose streams are not files, or who wants it prefixed."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable
from multiprocessing.connection import wait
from threading import Event

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_CHUNK = 1 << 16


def relay(source: int, prefix: str, emit: Callable[[str], None], finished: Event) -> None:
    """Emit what is written to a pipe, with the prefix before every line."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pending = ""
    while data := _read(source, finished):
        pending += decoder.decode(data)
        if prefix:
            # A carriage return counts, or a progress bar would not show until it was done.
            end = max(pending.rfind("\n"), pending.rfind("\r")) + 1
            text = "".join(prefix + line for line in _LINE.findall(pending[:end]))
        else:
            # A full read has probably cut a line in two.
            end = (len(data) == _CHUNK and pending.rfind("\n") + 1) or len(pending)
            text = pending[:end]
        pending = pending[end:]
        if text:
            emit(text)
    if pending := pending + decoder.decode(b"", final=True):
        emit(f"{prefix}{pending}\n" if prefix else pending)


def _read(source: int, finished: Event) -> bytes:
    """The next chunk. A process out of our reach may hold the pipe open after the launch."""
    while True:
        is_last = finished.is_set()
        if wait([source], 0 if is_last else 0.5):
            return os.read(source, _CHUNK)
        if is_last:
            return b""
