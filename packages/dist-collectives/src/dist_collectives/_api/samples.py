"""Gather a dataset's samples into its order, each of them once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._internals import untransformed
from .._ops import arguments
from .._ops.collectives import AllGather
from .._ops.concatenation import Joined, concatenate
from .._ops.messages import EVERYONE
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.request import Options
from .._protocol.turn import Turn
from .._values.leaves import Refused, plain_argument, to_tensor
from .._values.memory import CPU, carrier, upload
from .._values.nesting import Value
from .objects import send_object, unpickle
from .types import T

_MOST_SHOWN = 8


class _Samples(NamedTuple):
    x: Any
    indices: Tensor


@untransformed
def all_gather_samples(
    x: T,
    index: Any,
    *,
    total: int | None = None,
    pad: complex | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """Gather rows into the order of `index`, keeping the first of any that a sampler repeated.

    Args:
        x: Each leaf has one row per entry of `index`. A rank without rows may pass None.
        index: The rows' positions in the dataset.
        total: The dataset's length. It is then an error unless the ranks have every position.
        pad: Lets the other dims differ, and fills their ends.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> index = torch.tensor([[0, 2], [1, 0]])[rank]  # 3 samples, padded for 2 ranks
        >>> all_gather_samples(index * 10, index, total=3)
        rank 0: tensor([ 0, 10, 20])
        rank 1: tensor([ 0, 10, 20])
    """

    def start(turn: Turn) -> Callable[[], Joined]:
        indices = _sample_indices(() if index is None and x is None else index)
        value = Value(None) if x is None and not len(indices) else Value(_Samples(x, indices), "")
        axes = AllGather(pad=pad)._declare(turn, value)
        turn.declare(_total_option(total))
        value.refuse_gradients()
        for leaf, shape in enumerate(getattr(each, "shape", ()) for each in value.leaves):
            if not shape or shape[0] != len(indices):
                raise value.error(
                    leaf,
                    f"has shape {list(shape)}, but index has {len(indices)} entries. Pass one row "
                    "per entry, or use all_gather_samples_object for a list of items.",
                )
        return concatenate(turn, value, axes)

    like, _, rows = Turn("all_gather_samples", Scope(group, timeout, check, tag)).run(start)()
    order = _first_of_each(rows[-1] if rows else _sample_indices(()), total)
    if rows:
        rows = [_select(each, order) for each in rows]
    samples: T = like.rebuild(rows).x if rows else x
    return samples


def _select(rows: Any, order: Tensor) -> Any:
    if not isinstance(rows, Tensor):  # an array of strings
        return rows[order.tolist()]
    return rows.view(carrier(rows.dtype))[upload(order, rows.device)].view(rows.dtype).detach()


@untransformed
def all_gather_samples_object(
    items: Iterable[T],
    index: Any,
    *,
    total: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    tag: Tag = None,
) -> list[T]:
    """Gather items into the order of `index`, keeping the first of any that a sampler repeated.

    Args:
        items: One picklable item for each entry of `index`.
        index: The items' positions in the dataset.
        total: The dataset's length. It is then an error unless the ranks have every position.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> index = [[0, 2], [1, 0]][rank]  # 3 samples, padded for 2 ranks
        >>> all_gather_samples_object(["abc"[i] for i in index], index, total=3)
        rank 0: ['a', 'b', 'c']
        rank 1: ['a', 'b', 'c']
    """

    def send(turn: Turn) -> list[bytes]:
        turn.declare(_total_option(total))
        indices = _sample_indices(() if index is None else index).tolist()
        _require_ordered("items", items)
        mine = list(plain_argument("items", items)) if isinstance(items, Iterable) else []
        if len(mine) != len(indices):
            raise ArgumentError(
                f"There are {len(mine)} items, but index has {len(indices)} entries. "
                "Pass a list with one item per entry."
            )
        return send_object(turn, list(zip(indices, mine, strict=True)), EVERYONE)

    turn = Turn("all_gather_samples_object", Scope(group, timeout, True, tag))
    pairs = [pair for data in turn.run(send) for pair in unpickle(turn, data)]
    order = _first_of_each(_sample_indices([pair[0] for pair in pairs]), total)
    return [pairs[position][1] for position in order.tolist()]


def _sample_indices(index: Any) -> Tensor:
    """`index` as int64 on the CPU, where it is sorted."""
    _require_ordered("index", index)
    try:
        given = (
            to_tensor(index)
            if isinstance(index, Tensor)
            else [plain_argument("index", each) for each in index]
        )
        indices = torch.as_tensor(given, device=CPU)
        exact = not (indices.is_floating_point() or indices.is_complex())
        if indices.ndim == 1 and ((exact and indices.dtype != torch.bool) or not len(indices)):
            return indices.long()
    except Refused as reason:
        raise ArgumentError(f"index {reason}") from None
    except ArgumentError:
        raise
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ArgumentError(
        "index is not a flat sequence of integers. Pass each row's position in the dataset."
    )


def _require_ordered(name: str, values: object) -> None:
    """Sets, dicts and text can be iterated too, but not as one entry for each row."""
    if isinstance(values, (set, frozenset, Mapping, str)):
        raise ArgumentError(
            f"{name} is a {type(values).__name__}. Pass a list with one entry for each sample."
        )


def _total_option(total: int | None) -> Options:
    if total is None:
        return {}
    if (length := arguments.integer("total", total)) < 0:
        raise ArgumentError(f"total={length} is negative. Pass the length of the dataset.")
    return {"total": length}


def _first_of_each(indices: Tensor, total: int | None) -> Tensor:
    """The position of each distinct index's first occurrence, by rising index."""
    ordered, positions = indices.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    if total is not None:
        _require_all(ordered[is_first], int(total))
    return positions[is_first]


def _require_all(found: Tensor, total: int) -> None:
    outside = found[(found < 0) | (found >= total)]
    if len(outside):
        raise ArgumentError(
            f"index holds {_listed([(i, i) for i in outside[: _MOST_SHOWN + 1].tolist()])}, which "
            f"a dataset of total={total} does not have. Correct total, or the positions."
        )
    if len(found) < total:
        edges = torch.cat([found.new_tensor([-1]), found, found.new_tensor([total])])
        gaps = torch.stack([edges[:-1] + 1, edges[1:] - 1], 1)[edges.diff() > 1]
        raise ArgumentError(
            f"{total - len(found)} of {total} samples are missing: "
            f"{_listed(gaps[: _MOST_SHOWN + 1].tolist())}. Pass each row's position in the whole "
            "dataset, not in this rank's share, and use a sampler that drops nothing."
        )


def _listed(runs: list[tuple[int, int]]) -> str:
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(shown[:_MOST_SHOWN] + ["..."] * (len(shown) > _MOST_SHOWN))
