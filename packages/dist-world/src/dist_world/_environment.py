"""Reading the environment: variables as people really leave them, and the parent processes.

The parents are asked where the variables alone leave a doubt. That needs Linux's ``/proc``.
Elsewhere, and for variables that are not this process's, it finds nothing.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise

from ._errors import WorldError

Env = Mapping[str, str]
Variables = tuple[tuple[str, str], ...]  # names and values

# A name or IPv4 address, or an IPv6 address with or without brackets.
_HOST = r"[\w.-]+|[\w.%-]*(:[\w.%-]*){2,}|\[[\w.%-]*(:[\w.%-]*){2,}\]"


# Scripts set these to -1 to say "not distributed".
_MAY_BE_MINUS_ONE = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "GROUP_RANK",
)

_INTERPRETER = r"-?((a|ba|c|da|fi|k|mk|tc|z)?sh|nu|xonsh|i?python[\d.]*)"
_OPTIONS_WITH_A_VALUE = ("--rcfile", "--init-file", "-o", "-O", "-W", "-X")


def text(env: Env, name: str) -> str:
    """The value without surrounding space. An unset variable reads as an empty one."""
    value = env.get(name, "")
    if not isinstance(value, str):
        raise bad(env, name, "is not a string", f"Pass {str(value)!r}")
    value = value.strip()
    return "" if value == "-1" and name in _MAY_BE_MINUS_ONE else value


def with_values(env: Env, *names: str) -> Variables:
    """Each name with its value."""
    return tuple([(name, text(env, name)) for name in names])


def number(env: Env, name: str, *, signed: bool = False) -> int | None:
    """The value as a whole number, or ``None`` if it is unset."""
    value = text(env, name)
    if not value:
        return None
    digits = value.removeprefix("-") if signed else value
    # int() alone would also take "1_0" and the digits of other scripts.
    if digits.isascii() and digits.isdigit() and len(digits) <= 20:
        return int(value)
    raise bad(env, name, "is not a whole number", "Set it to a number from 0 up, or unset it")


def host(env: Env, name: str) -> str | None:
    """The value as a single host, or ``None`` if it is unset."""
    value = text(env, name)
    if value and not re.fullmatch(_HOST, value):
        raise bad(env, name, "is not a host", "Set it to one host name or address, with no port")
    return value or None


def host_in_file(env: Env, name: str, line: int) -> str | None:
    """The host on this line, counted from 1, of the file that the variable names."""
    path = text(env, name)
    if not path:
        return None
    fix = "Set MASTER_ADDR to the host of rank 0"
    try:
        with open(path, encoding="utf-8") as file:
            hosts = [words[0] for words in map(str.split, file) if words]
    except FileNotFoundError:
        return None  # schedulers may write it on the job's first node only
    except (OSError, ValueError) as error:
        raise bad(env, name, f"cannot be read ({error})", fix) from None
    if len(hosts) < line:
        raise bad(env, name, f"has no host on line {line}", fix)
    return hosts[line - 1]


def bad(env: Env, name: str, problem: str, fix: str) -> WorldError:
    """An error that gives the variable, its value, what is wrong with it and the fix."""
    shown = repr(env.get(name))
    if len(shown) > 200:
        shown = shown[:200] + "..."
    if "$" in shown:
        problem += " (it looks like a reference that no shell expanded)"
    return WorldError(f"{name}={shown} {problem}. {fix}.")


def _cached_constant(question: Callable[..., bool]) -> Callable[..., bool]:
    cached = functools.cache(question)

    def ask(*args: Hashable) -> bool:  # torch.compile would look through the cache's own wrapper
        return cached(*args)

    # As torch.compiler.assume_constant_result does: the compiler cannot trace reading a file.
    vars(ask)["_dynamo_marked_constant"] = True
    return ask


@_cached_constant
def typed_at_a_prompt(task: Variables, task_pid: int | None) -> bool:
    """Whether an interpreter that reads a terminal stands between the task and this process."""
    pids = [pid for pid, _ in _process_and_parents(task)]
    # tmux and nohup cut the line of parents.
    if task_pid is not None and _has(_initial_variables(task_pid), task):
        pids.append(task_pid)
    return any(map(_is_prompt, pids))


@_cached_constant
def set_within(task: Variables, variables: Variables) -> bool:
    """Whether some process of the task began without these variables, so that the task set them."""
    return any(not _has(first, variables) for _, first in _process_and_parents(task))


def _process_and_parents(task: Variables) -> Iterator[tuple[int, dict[str, str]]]:
    """This process and its parents, as far as they began with the task's variables."""
    pid = os.getpid()
    with suppress(OSError):
        while _has(first := _initial_variables(pid), task):
            yield pid, first
            pid = int(_read(pid, "stat").rpartition(")")[2].split()[1])


def _has(found: dict[str, str], variables: Variables) -> bool:
    return all(found.get(name, "").strip() == value for name, value in variables)


def _initial_variables(pid: int) -> dict[str, str]:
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
