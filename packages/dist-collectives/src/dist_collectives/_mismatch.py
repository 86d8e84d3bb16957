"""The message of a MismatchError, from each rank's account of its call."""

import os
import sys
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import NamedTuple

from . import _leaves, _tree
from ._group import name_ranks
from ._value import Value

_LIBRARIES = ("dist_collectives", "dist_autograd", "dist_rankzero", "torch", "contextlib")
_MOST_ROWS, _MOST_LEAVES, _LONGEST_CELL = 8, 3, 300

# A container or leaf: its path, how it is shown, and the part of that on which ranks must agree.
Entry = tuple[str, str, str]


class Account(NamedTuple):
    call: str
    site: str
    error: str
    outline: Sequence[Entry]


def call_site() -> str:
    """The user's line that led here."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if frame is None:
        return "(autograd thread)"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def outline(value: Value, agreed_shapes: Sequence[Hashable] | None) -> list[Entry]:
    entries = []
    index = 0
    for path, kind, _ in _tree.walk(value.x, value.name):
        if kind is not None:
            entries.append((path, kind, kind))
            continue
        spec = value.specs[index]
        agreed = agreed_shapes[index] if agreed_shapes else None
        shown = _leaves.describe(spec, list(value.shapes[index]))
        entries.append((path, shown, f"leaf {spec} {agreed}"))
        index += 1
    return entries


def _differing_paths(outlines: Sequence[dict[str, Entry]]) -> list[str]:
    paths = dict.fromkeys(path for entries in outlines for path in entries)
    return [
        path
        for path in paths
        if len({entries[path][2] if path in entries else None for entries in outlines}) > 1
    ]


def _show(entries: dict[str, Entry], paths: Sequence[str]) -> str:
    cells = [
        f"{path}: {entries[path][1] if path in entries else 'missing'}"
        for path in paths[:_MOST_LEAVES]
    ]
    if len(paths) > _MOST_LEAVES:
        cells.append(f"and {len(paths) - _MOST_LEAVES} more")
    return ", ".join(cells)


def _shorten(cell: str) -> str:
    half = _LONGEST_CELL // 2
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[:half]} ... {cell[-half:]}"


def report(title: str, ranks: Sequence[int], accounts: Sequence[Account]) -> str:
    """One row for each set of ranks that agree, so that it stays short for a thousand."""
    outlines = {id(a.outline): a.outline for a in accounts if a.outline}
    by_path = {key: {entry[0]: entry for entry in entries} for key, entries in outlines.items()}
    same_function = len({account.call.partition("(")[0] for account in accounts}) == 1
    differing = _differing_paths(list(by_path.values())) if same_function else []
    shown = {}
    for key, entries in by_path.items():
        leaves = [path for path, _, agreed in entries.values() if agreed.startswith("leaf")]
        shown[key] = _show(entries, differing or leaves)

    groups: dict[tuple[str, str, str], list[int]] = {}
    for rank, account in zip(ranks, accounts, strict=True):
        detail = account.error or shown.get(id(account.outline), "")
        groups.setdefault((_shorten(account.call), _shorten(detail), account.site), []).append(rank)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    rows = [(name_ranks(members), *cells) for cells, members in ordered[:_MOST_ROWS]]
    widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
    lines = [
        "  " + "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w).rstrip()
        for row in rows
    ]
    if len(ordered) > _MOST_ROWS:
        rest = [rank for _, members in ordered[_MOST_ROWS:] for rank in members]
        lines.append(f"  {name_ranks(rest)}  {len(ordered) - _MOST_ROWS} other variants")
    return "\n".join([title, *lines, _advice(accounts, same_function and bool(differing))])


def _advice(accounts: Sequence[Account], values_differ: bool) -> str:
    calls = [account.call for account in accounts]
    if any(account.error for account in accounts):
        return "Fix the error shown above, on the ranks that have it."
    if any('tag="backward of' in call for call in calls):
        return (
            "Every rank must run the same collectives in backward: "
            "pass the results that a rank does not use to dist_autograd.attach."
        )
    if len({call.partition("requires_grad")[1:] for call in calls}) > 1:
        return "Make the same leaves require gradients on every rank, even on one without rows."
    if len(set(calls)) > 1 or not values_differ:
        return "Make every rank run the same collectives in the same order, with the same options."
    if calls[0].startswith(("all_gather(", "all_gather_samples(")):
        return "Pass the same nesting and dtypes on every rank, and pad= if other dims differ."
    return "Pass the same nesting, dtypes and shapes on every rank."
