"""The errors that a collective raises, and how they name ranks."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from dist_world import DistributedError

_MOST_RUNS = 6


class CallInfo(NamedTuple):
    """What one rank called.

    Attributes:
        function: Its name, such as `"all_reduce"`.
        options: The arguments that ranks compare, such as `{"op": "mean"}`.
        site: The file and line, such as `"train.py:88"`.
        error: What the call raised on that rank before the handshake, or None.
    """

    function: str
    options: Mapping[str, Any]
    site: str
    error: str | None


class ArgumentError(DistributedError, ValueError, TypeError):
    """An argument is invalid, in the same way on every rank. The group stays usable."""


class MismatchError(DistributedError):
    """The ranks made different calls, or only some were valid. The group stays usable.

    Attributes:
        calls: Each rank's call, by global rank. It is empty if the ranks' protocols differ.
    """

    calls: Mapping[int, CallInfo] = MappingProxyType({})


class CollectiveTimeout(DistributedError, TimeoutError):
    """A rank did not arrive in time. This ends the group.

    Attributes:
        absent: The global ranks that did not arrive. It is empty if they are not known.
    """

    absent: Sequence[int] = ()


class GroupError(DistributedError):
    """The group cannot serve this call: it is missing or ended, or a rank is dead or excluded.

    Attributes:
        lost_rank: The global rank that died or left a call, if that is the cause and it is known.
    """

    lost_rank: int | None = None


class DeviceError(GroupError):
    """The ranks do not each have a device of their own. The group stays usable."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in few characters, such as `ranks 0, 2-7`."""
    members = set(ranks)
    firsts = sorted(rank for rank in members if rank - 1 not in members)
    lasts = sorted(rank for rank in members if rank + 1 not in members)
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(members)} in all)"]
    return f"rank{'s' * (len(members) != 1)} {', '.join(runs)}"
