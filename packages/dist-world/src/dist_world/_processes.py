"""What the processes above this one show, where the variables alone leave a doubt.

It needs Linux's ``/proc``. Elsewhere, and for variables that are not this process's, it finds
nothing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise

Variables = tuple[tuple[str, str], ...]  # names and values

_INTERPRETER = r"-?((a|ba|c|da|fi|k|mk|tc|z)?sh|nu|xonsh|i?python[\d.]*)"
_OPTIONS_WITH_A_VALUE = ("--rcfile", "--init-file", "-o", "-O", "-W", "-X")

_answers: dict[tuple[object, ...], bool] = {}


def _asked_once(question: Callable[..., bool]) -> Callable[..., bool]:
    def ask(*args: object) -> bool:
        if (question, args) not in _answers:
            _answers[question, args] = question(*args)
        return _answers[question, args]

    # As torch.compiler.assume_constant_result does: the compiler cannot trace reading a file.
    vars(ask)["_dynamo_marked_constant"] = True
    return ask


@_asked_once
def typed_at_a_prompt(task: Variables, task_pid: int | None) -> bool:
    """Whether an interpreter that reads a terminal stands between the task and this process."""
    pids = [pid for pid, _ in _lineage(task)]
    # tmux and nohup cut the line of parents.
    if task_pid is not None and _has(_first_variables(task_pid), task):
        pids.append(task_pid)
    return any(map(_is_prompt, pids))


@_asked_once
def set_within(task: Variables, variables: Variables) -> bool:
    """Whether some process of the task began without these variables, so that the task set them."""
    return any(not _has(first, variables) for _, first in _lineage(task))


def _lineage(task: Variables) -> Iterator[tuple[int, dict[str, str]]]:
    """This process and its parents, as far as they began with the task's variables."""
    pid = os.getpid()
    with suppress(OSError):
        while _has(first := _first_variables(pid), task):
            yield pid, first
            pid = int(_read(pid, "stat").rpartition(")")[2].split()[1])


def _has(found: dict[str, str], variables: Variables) -> bool:
    return all(found.get(name, "").strip() == value for name, value in variables)


def _first_variables(pid: int) -> dict[str, str]:
    try:
        return dict(entry.partition("=")[::2] for entry in _read(pid, "environ").split("\0"))
    except OSError:
        return {}


def _is_prompt(pid: int) -> bool:
    try:
        words = _read(pid, "cmdline").rstrip("\0").split("\0")
        terminal = os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/")
    except OSError:
        return False
    if words[1:] and os.path.basename(words[1]).startswith("ipython"):
        del words[0]
    # A script, or a command after -c or -m, runs on every task.
    has_program = any(
        before not in _OPTIONS_WITH_A_VALUE and re.match(r"[^-+]|-[A-Za-z]*[cm]|--command", word)
        for before, word in pairwise(words)
    )
    is_interpreter = re.fullmatch(_INTERPRETER, os.path.basename(words[0])) is not None
    return terminal and is_interpreter and not has_program


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
