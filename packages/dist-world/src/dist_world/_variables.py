"""Clean values from environment variables as people really leave them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ._errors import WorldError

Env = Mapping[str, str]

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


def text(env: Env, name: str) -> str:
    """The value without surrounding space. An unset variable reads as an empty one."""
    value = env.get(name, "")
    if not isinstance(value, str):
        raise bad(env, name, "is not a string", f"Pass {str(value)!r}")
    value = value.strip()
    return "" if value == "-1" and name in _MAY_BE_MINUS_ONE else value


def named(env: Env, *names: str) -> tuple[tuple[str, str], ...]:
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
