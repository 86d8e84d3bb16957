"""Join the ranks' batches into the one that a single process would get."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dist_collectives
from dist_collectives import ArgumentError
from dist_collectives.operations import Group, flatten, leaf_paths, pin, unflatten

from .._nestings import Path, has_dims, map_fields, without_dtensors

_IGNORED_LABEL = -100  # cross_entropy's ignore_index
_TEXT = (str, bytes, bytearray)


class _Rows(NamedTuple):
    """A field's rows from all ranks: a tensor, an array or a list."""

    whole: Any
    lengths: list[int]
    dim: int = 0
    is_padded: bool = False

    def part(self, rank: int) -> Any:
        rows = slice(sum(self.lengths[:rank]), sum(self.lengths[: rank + 1]))
        return self.whole[(*[slice(None)] * self.dim, rows) if self.dim else rows]


class Batches:
    """This rank's batch and the joined one. Each is handed out as a copy, which a run may change.

    Attributes:
        lengths: Each rank's number of rows.
        padded: The fields whose other dims differ between the ranks.
        unnamed_pads: Those of them for which the caller has named no `pad`.
        are_alike: Whether every rank has the same rows.
        may_be_sequences: Whether the rows are single integers, as the tokens of one sequence are.
        unequal: The fields that have no rows, yet differ between the ranks.
    """

    def __init__(
        self,
        batch: Any,
        dim: int | Mapping[Any, int],
        pad: float | Mapping[Any, float] | None,
        group: Group,
    ) -> None:
        self._batch, self._group, self._rank = batch, group, pin(group).rank
        self._lists: set[Path] = set()
        self._own: dict[Path, Any] = {}
        _map(batch, self._find_list, self._own.setdefault)
        self._own = {path: without_dtensors(_spell(path), x) for path, x in self._own.items()}
        for name, option in (("dim", dim), ("pad", pad)):
            for key in option if isinstance(option, Mapping) else ():
                if not any(key in path for path in self._own):
                    raise ArgumentError(f"{name} names {key!r}, which batch lacks. Remove it.")
        parts = {path: self._gather(path, x) for path, x in self._own.items()}
        rows = {
            path: self._join(path, values, _option(dim, path) or 0, _option(pad, path))
            for path, values in parts.items()
            if path in self._lists or has_dims(values[0])
        }
        varying = [path for path, values in parts.items() if not _all_equal(values)]
        # The best witness of the number of rows is a tensor that differs between the ranks.
        best = min(rows, key=lambda path: (path not in varying, path in self._lists), default=None)
        self.lengths = [0] * pin(group).size if best is None else rows[best].lengths
        self._rows = {p: r for p, r in rows.items() if p in varying or self._repeats_rows(r)}
        self._constants = {path: parts[path][0] for path in parts if path not in self._rows}
        self.padded = [_spell(path) for path, r in self._rows.items() if r.is_padded]
        self.unnamed_pads = [
            _spell(path)
            for path, r in self._rows.items()
            if r.is_padded and _option(pad, path) is None
        ]
        self.may_be_sequences = bool(self._rows) and all(
            isinstance(r.whole, Tensor) and r.whole.ndim == 1 and not r.whole.is_floating_point()
            for r in self._rows.values()
        )
        self.are_alike = bool(self._rows) and not varying
        self.unequal = [_spell(path) for path in varying if path not in rows]
        for path in varying:
            if isinstance(self._own[path], _TEXT):
                raise ArgumentError(
                    f"{_spell(path)} is text that differs between the ranks, so one process cannot "
                    "have it. Pass the same on every rank, or a list with one item for each row."
                )

    def own(self) -> Any:
        return self._build(self._own)

    def own_with_first_constants(self) -> Any:
        return self._build(self._own | self._constants)

    def own_padded(self) -> Any:
        return self._build(self._own | {p: r.part(self._rank) for p, r in self._rows.items()})

    def whole(self, scrambled: Collection[int] = ()) -> Any:
        """All ranks' rows. Those of the `scrambled` ranks get other values, but keep any counts."""
        fields = dict(self._constants)
        for path, rows in self._rows.items():
            if scrambled and isinstance(rows.whole, Tensor):
                rows = rows._replace(whole=rows.whole.clone())
                for rank in scrambled:
                    _scramble(rows.part(rank))
            fields[path] = rows.whole
        return self._build(fields)

    def _build(self, fields: dict[Path, Any]) -> Any:
        def fresh(path: Path, own: Any) -> Any:
            if path in self._lists:
                items = _map(list(fields[path]), lambda *_: False, lambda _, x: _copy(x, x))
                return tuple(items) if isinstance(own, tuple) else items
            return _copy(fields[path], own)

        return _map(self._batch, lambda path, _: path in self._lists, fresh)

    def _find_list(self, path: Path, items: Sequence[Any]) -> bool:
        """Whether a list or tuple is one field, and not a container of fields."""
        has_arrays = any(map(has_dims, flatten(items)))
        # A tuple of lists is a batch of columns, and a list of lists is a column.
        is_nested = any(isinstance(item, (list, tuple, dict)) for item in items)
        is_container = has_arrays or (is_nested and isinstance(items, tuple))
        facts = self._gather(path, (len(items), is_container))
        if len({length for length, _ in facts}) > 1 or not any(found for _, found in facts):
            self._lists.add(path)
        return path in self._lists

    def _gather(self, path: Path, x: Any) -> list[Any]:
        if not hasattr(x, "ndim"):
            return dist_collectives.all_gather_object(x, group=self._group, tag=_spell(path))
        with torch.no_grad():
            return dist_collectives.all_gather_list(x, group=self._group, tag=_spell(path))

    def _join(self, path: Path, parts: list[Any], dim: int, pad: float | None) -> _Rows:
        if path in self._lists:
            return _Rows([item for part in parts for item in part], [len(part) for part in parts])
        ndim = parts[0].ndim
        if ndim > 1 and not -ndim <= dim < ndim:
            raise ArgumentError(
                f"{_spell(path)} has no dim {dim}. Pass dim as a dict, with one for each field."
            )
        dim %= ndim  # a vector, such as the labels of time-major inputs, has only one
        is_padded = len({(*x.shape[:dim], *x.shape[dim + 1 :]) for x in parts}) > 1
        if is_padded and pad is None:
            is_signed = str(parts[0].dtype).endswith(("int64", "int32"))
            is_labels = is_signed and any((x == _IGNORED_LABEL).any() for x in parts)
            pad = _IGNORED_LABEL if is_labels else 0
        whole = dist_collectives.all_gather(
            parts[self._rank], dim=dim, pad=pad if is_padded else None, group=self._group
        )
        return _Rows(whole, [x.shape[dim] for x in parts], dim, is_padded)

    def _repeats_rows(self, field: _Rows) -> bool:
        """Whether a field that is the same on every rank has rows all the same, as a mask may."""
        if isinstance(field.whole, list):
            return field.lengths == self.lengths and isinstance([*field.whole, ""][0], _TEXT)
        return len(set(self.lengths)) == 1 and field.lengths[0] % max(self.lengths[0], 1) == 0


def _map(x: Any, is_field: Callable[[Path, Any], bool], change: Callable[[Path, Any], Any]) -> Any:
    """Change each leaf, and each list or tuple that `is_field`."""

    def opens(path: Path, node: Any) -> bool:
        if type(node) in (list, tuple):
            return not is_field(path, node)
        is_record = dataclasses.is_dataclass(node) and not hasattr(
            node, "batch_size"
        )  # tensorclass
        is_named = isinstance(node, tuple) and hasattr(node, "_fields")
        return is_record or is_named or isinstance(node, (dict, UserDict))

    def change_leaves(path: Path, node: Any) -> Any:
        if type(node) in (list, tuple):
            return change(path, node)
        keys = [(key.strip('[]"'),) if key else () for key in leaf_paths(node, "")]
        leaves = zip(keys, flatten(node), strict=True)
        return unflatten(node, [change((*path, *key), leaf) for key, leaf in leaves])

    return map_fields(x, opens, change_leaves)


def _option(option: Any, path: Path) -> Any:
    """The value for a field: the one for all, or that of its innermost name."""
    if not isinstance(option, Mapping):
        return option
    return next((option[key] for key in reversed(path) if key in option), None)


def _spell(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def _all_equal(values: list[Any]) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if hasattr(a, "ndim"):
            return bool(a.shape == getattr(b, "shape", None) and (a == b).all())
        return bool(a == b)

    first, *others = map(flatten, values)
    return all(len(other) == len(first) and all(map(equal, first, other)) for other in others)


def _copy(x: Any, own: Any) -> Any:
    if isinstance(x, Tensor):
        return x.detach().clone().requires_grad_(own.requires_grad)
    return x.copy() if hasattr(x, "ndim") else x


def _scramble(x: Tensor) -> None:
    """Move each value on by one place, apart from the commonest, which may be padding."""
    if x.numel() and x.is_signed() and not x.is_complex():
        moves = (
            (x != x.flatten().cpu().double().mode().values.item())
            & (x != 0)
            & (x != _IGNORED_LABEL)
        )
        x[moves] = x[moves].roll(1)
