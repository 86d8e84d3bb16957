"""A rank's collectives, as torch's flight recorder has them, and where two ranks' differ."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import stacks

_KEPT = 32  # of each group, before the first that is incomplete
# In the others, the ranks' sizes and lines differ by design.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


class Record(NamedTuple):
    """One collective. `number` counts those of its group, and `site` is the user's line."""

    group: str  # its name, a space and its first rank
    number: int
    name: str
    sizes: str
    site: str
    is_complete: bool

    def __str__(self) -> str:
        return f"{self.name}({self.sizes}) at {self.site}"

    @property
    def title(self) -> str:
        return f"call {self.number} of group {self.group.partition(' ')[0]}"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for calls that belong together."""
        is_symmetric = any(kind in self.name for kind in _SYMMETRIC)
        return self.group, self.number, self.name, is_symmetric and (self.sizes, self.site)


class History(NamedTuple):
    """A rank's latest calls, and the ranks of each group on which one is incomplete."""

    calls: Sequence[Record] = ()
    members: Mapping[str, Sequence[int]] = {}

    @property
    def pending(self) -> Record | None:
        return next((call for call in self.calls if not call.is_complete), None)


def read() -> History | None:
    """None if torch records nothing here. It takes up to a tenth of a second."""
    from .._torch_private import recorded_calls

    by_group: dict[str, list[dict[str, Any]]] = {}
    for entry in recorded_calls():
        entries = by_group.setdefault(entry["group"], [])
        if entries and entry["collective_seq_id"] < entries[-1]["collective_seq_id"]:
            entries.clear()  # those were an earlier group's, of the same name
        entries.append(entry)
    kept, members = [], {}
    for group, entries in by_group.items():
        end = next((i for i, entry in enumerate(entries) if not _is_complete(entry)), None)
        if end is not None:
            members[group] = entries[end]["ranks"]
        kept += entries[-_KEPT:] if end is None else entries[max(end - _KEPT, 0) : end + 1]
    kept.sort(key=lambda entry: entry["time_created_ns"])
    return History(list(map(_record, kept)), members) if by_group else None


def _is_complete(entry: Mapping[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _record(entry: Mapping[str, Any]) -> Record:
    inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    frames = [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())]
    return Record(
        entry["group"],
        entry["collective_seq_id"],
        entry["profiling_name"].rpartition(":")[2].strip("_"),
        ", ".join(f"{dtype.lower()}{list(shape)}" for dtype, shape in list(inputs)[:4]),
        stacks.site(frames),
        _is_complete(entry),
    )


def first_difference(histories: Mapping[int, History]) -> dict[int, Record]:
    """Each rank's part in the earliest call that differs, on a group where some rank is stuck."""
    stuck = {group for history in histories.values() for group in history.members}
    calls: dict[tuple[str, int], dict[int, Record]] = {}
    for rank, history in histories.items():
        for call in history.calls:
            if call.group in stuck:
                calls.setdefault((call.group, call.number), {})[rank] = call
    differing = (
        parts
        for _, parts in sorted(calls.items())
        if len({call.identity for call in parts.values()}) > 1
    )
    return next(differing, {})
