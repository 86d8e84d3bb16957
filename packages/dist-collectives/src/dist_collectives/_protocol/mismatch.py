"""The MismatchError, from each rank's account of its call."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._errors import CallInfo, MismatchError, name_ranks
from .._internals import in_backward
from .._values.leaves import describe
from .._values.nesting import Value, leaf_paths, walk
from .request import Options, Term
from .sites import call_site

_MOST_ROWS, _MOST_LEAVES, _LONGEST_CELL = 8, 3, 300

# A container or leaf: its path, how it is shown, and the part of that on which ranks must agree.
Entry = tuple[str, str, str]


class Account(NamedTuple):
    """What a rank tells the others about its call, in JSON."""

    function: str
    options: dict[str, Any]
    terms: Sequence[tuple[str, Any, str]]  # name, value and fix
    text: str
    site: str
    error: str
    in_backward: bool
    outline: Sequence[Entry]
    value_fix: str


def own_account(
    function: str,
    options: Options,
    terms: Sequence[Term],
    argument: tuple[object, str],
    entries: Sequence[Entry],
    value_fix: str,
    error: Exception | None,
) -> bytes:
    """This rank's. `argument` is the value and its name, for terms that name its leaves."""
    terms = terms if error is None else ()
    paths = leaf_paths(*argument) if any(term.names_leaves for term in terms) else []
    shown: list[tuple[str, Any, str]] = []
    for term in terms:
        value: Any = term.value
        if term.names_leaves:
            value = ", ".join(paths[leaf] for leaf in value if leaf < len(paths))
        shown.append((term.name, value, term.fix))
    text, site = call_text(function, options, shown), call_site()
    failure = "" if error is None else f"{type(error).__name__}: {error}"
    mine = Account(function, options, shown, text, site, failure, in_backward(), entries, value_fix)
    return json.dumps(mine, default=repr).encode()


def call_text(function: str, options: Options, terms: Sequence[tuple[str, Any, str]] = ()) -> str:
    parts = [f"{name}={_literal(value)}" for name, value in options.items()]
    parts += [name if value is None else f"{name}={value}" for name, value, _ in terms]
    return f"{function}({', '.join(parts)})"


def _literal(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return "..." if value is ... else str(list(value) if isinstance(value, tuple) else value)


def error_for(
    title: str,
    ranks: Sequence[int],
    notes: Sequence[bytes],
    digests: Sequence[tuple[bytes, bytes]],
    own_error: Exception | None,
) -> Exception:
    """From each rank's `own_account`; or `own_error`, if every rank has that.

    `digests` are each rank's, of its call and value. The first of equal ones has the outline.
    """
    accounts = [Account(*json.loads(note)) for note in notes]
    # Each rank has a device of its own, so `cuda:0` here says what `cuda:1` says there.
    errors = {re.sub(r"(?<=[a-z]):\d+", "", account.error) for account in accounts}
    if own_error is not None and len(errors) == 1:
        return own_error
    first: dict[tuple[bytes, bytes], Account] = {}
    accounts = [
        account._replace(outline=first.setdefault(digest, account).outline)
        for digest, account in zip(digests, accounts, strict=True)
    ]
    same_signature = len({call for call, _ in digests}) == 1
    error = MismatchError(_report(title, ranks, accounts, same_signature))
    error.calls = {
        rank: CallInfo(
            a.function, a.options | {name: v for name, v, _ in a.terms}, a.site, a.error or None
        )
        for rank, a in zip(ranks, accounts, strict=True)
    }
    return error


def versions_differ(ranks: Sequence[int], versions: Sequence[int]) -> MismatchError:
    users: dict[int, list[int]] = {}
    for rank, version in zip(ranks, versions, strict=True):
        users.setdefault(version, []).append(rank)
    found = "; ".join(f"{version} on {name_ranks(who)}" for version, who in users.items())
    return MismatchError(
        f"The ranks use different protocol versions of dist-collectives: {found}. "
        "Install the same version of dist-collectives on every host."
    )


def outline(value: Value, agreed_shapes: Sequence[Hashable] | None) -> list[Entry]:
    entries = []
    index = 0
    for path, kind, node in walk(value.x, value.name):
        if kind is not None:
            if (recipe := value.recipes.get(id(node))) and recipe.settings:
                kind += f" with {recipe.settings}"
            entries.append((path, kind, kind))
            continue
        spec = value.specs[index]
        agreed = agreed_shapes[index] if agreed_shapes else None
        shown = describe(spec, list(value.shapes[index]))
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


def _report(
    title: str, ranks: Sequence[int], accounts: Sequence[Account], same_signature: bool
) -> str:
    """One row for each set of ranks that agree, so that it stays short for a thousand."""
    outlines = {id(a.outline): a.outline for a in accounts if a.outline}
    by_path = {key: {entry[0]: entry for entry in entries} for key, entries in outlines.items()}
    same_function = len({account.function for account in accounts}) == 1
    differing = _differing_paths(list(by_path.values())) if same_function else []
    shown = {}
    for key, entries in by_path.items():
        leaves = [path for path, _, agreed in entries.values() if agreed.startswith("leaf")]
        shown[key] = _show(entries, differing or leaves)

    groups: dict[tuple[str, str, str], list[int]] = {}
    for rank, account in zip(ranks, accounts, strict=True):
        detail = account.error or shown.get(id(account.outline), "")
        groups.setdefault((_shorten(account.text), _shorten(detail), account.site), []).append(rank)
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
    return "\n".join([title, *lines, _advice(accounts, same_signature)])


def _advice(accounts: Sequence[Account], same_signature: bool) -> str:
    if any(account.error for account in accounts):
        return "Fix the error shown above, on the ranks that have it."
    if same_signature:
        return max(account.value_fix for account in accounts)  # a rank without a value has none
    if len({account.function for account in accounts}) == 1:
        terms = Counter(term for a in accounts for term in {(*map(str, t),) for t in a.terms})
        for (_, _, fix), count in sorted(terms.items()):
            if fix and count < len(accounts):
                return fix
    if any(account.in_backward for account in accounts):
        return (
            "Every rank must run the same collectives in backward: "
            "pass the results that a rank does not use to dist_autograd.attach."
        )
    return "Make every rank run the same collectives in the same order, with the same options."
