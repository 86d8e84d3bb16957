"""Make the ranks' copies of a model equal, and check that they have stayed so."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import CallInfo, MismatchError
from .._internals import untransformed
from .._ops.in_place import broadcast_in_place
from .._ops.replicas import comparable, digest, digests, state_of
from .._protocol.group import Group, Scope, Tag, Timeout, name_ranks
from .._protocol.sites import call_site
from .._protocol.turn import Turn
from .types import T

# Limits that keep the second round and the message small on a thousand ranks.
_MOST_VERSIONS, _MOST_LEAVES = 8, 20


@untransformed
def broadcast_(
    x: T,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`broadcast` in place, a few megabytes at a time. Returns `x`.

    Args:
        x: A tensor, an array, a Module or a nesting of them, with the same shapes on every rank.
            A Module stands for its parameters and buffers.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> broadcast_({"centre": torch.full((2,), 1.0 + rank)}, src=1)
        rank 0: {'centre': tensor([2., 2.])}
        rank 1: {'centre': tensor([2., 2.])}
    """
    Turn("broadcast_", Scope(group, timeout, check, tag)).run(broadcast_in_place, x, src, group_src)
    return x


@untransformed
def assert_in_sync(
    x: object, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> None:
    """Raise on every rank unless `x` has the same bits on all. Only digests travel.

    Args:
        x: A Module, for its state dict and buffers; an Optimizer, for its parameters, settings and
            state; or a nesting of those, tensors, arrays, numbers and text.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Raises:
        MismatchError: It names the leaves that differ and the odd ranks. The group stays usable.

    Examples:
        >>> try:
        ...     assert_in_sync({"weight": torch.ones(3), "step": 7 + rank})
        ... except MismatchError as error:
        ...     print(str(error).splitlines()[1].strip())
        rank 0: x["step"]: rank 1 differs from rank 0
        rank 1: x["step"]: rank 1 differs from rank 0
    """
    Turn("assert_in_sync", Scope(group, timeout, True, tag)).run(_compare, x)


def _compare(turn: Turn, x: Any) -> None:
    leaves = comparable(state_of(x, whole=True))
    mine = digests(leaves) if turn.size > 1 else {}
    for leaf in leaves.values():
        if not isinstance(leaf, str) and not leaf.is_cpu:
            turn.state.routes.adopt(leaf.device)
            break
    paths = sorted(mine)
    values = [mine[path] for path in paths]
    notes = turn.agree(f"{digest(paths)} {digest(values)}".encode()).notes
    if len(set(notes)) == 1:
        return

    holders: dict[bytes, list[int]] = {}
    for rank, note in enumerate(notes):
        holders.setdefault(note, []).append(rank)
    versions = sorted(holders.values(), key=len, reverse=True)
    is_first = turn.rank in [ranks[0] for ranks in versions[:_MOST_VERSIONS]]
    same_paths = len({note.split()[0] for note in holders}) == 1
    account = [
        call_site(),
        paths if is_first and not same_paths else [],
        values if is_first else [],
    ]
    sites, named, found = zip(
        *map(json.loads, turn.share(json.dumps(account).encode())), strict=True
    )
    tables = [
        dict(zip(paths if same_paths else named[ranks[0]], found[ranks[0]], strict=True))
        for ranks in versions[:_MOST_VERSIONS]
    ]
    global_ranks = [[turn.state.ranks[rank] for rank in ranks] for ranks in versions]
    error = MismatchError(_report(tables, global_ranks))
    error.calls = {
        rank: CallInfo(turn.function, {}, site, None)
        for rank, site in zip(turn.state.ranks, sites, strict=True)
    }
    raise error


def _report(tables: Sequence[Mapping[str, str]], versions: Sequence[list[int]]) -> str:
    """`versions` are the sets of ranks that agree, largest first. The first few have a table."""
    paths = sorted({path for table in tables for path in table})
    rows = []
    for path in paths:
        holders: dict[str | None, list[int]] = {}
        for table, ranks in zip(tables, versions, strict=False):
            holders.setdefault(table.get(path), []).extend(ranks)
        if len(holders) > 1:
            rows.append(f"  {path}: {_differences(holders)}")
    lines = [f"the ranks are out of sync in {len(rows)} of {len(paths)} leaves"]
    lines += rows[:_MOST_LEAVES]
    if len(rows) > _MOST_LEAVES:
        lines.append(f"  and {len(rows) - _MOST_LEAVES} more")
    if rest := [rank for ranks in versions[len(tables) :] for rank in ranks]:
        lines.append(f"  not listed, but different again: {name_ranks(rest)}")
    lines.append(
        "Make every rank start from the same state and take the same steps. "
        "broadcast_ copies one rank's parameters and buffers to the others, and "
        "load_state_dict(broadcast_object(state_dict())) any other state."
    )
    return "\n".join(lines)


def _differences(holders: dict[str | None, list[int]]) -> str:
    missing = holders.pop(None, None)
    usual, *others = sorted(holders.values(), key=len, reverse=True)
    parts = [f"missing on {name_ranks(missing)}"] if missing else []
    if odd := [rank for ranks in others for rank in ranks]:
        verb = "differs" if len(odd) == 1 else "differ"
        parts.append(f"{name_ranks(odd)} {verb} from {name_ranks(usual)}")
    return "; ".join(parts)
