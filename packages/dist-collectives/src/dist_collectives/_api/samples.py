"""The `index` and `total` of the two `_samples` gathers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._ops import arguments
from .._protocol.request import Options
from .._values.leaves import Refused, plain_argument, to_tensor
from .._values.memory import CPU

_MOST_SHOWN = 8


def sample_indices(index: Any) -> Tensor:
    """`index` as int64 on the CPU, where it is sorted."""
    require_ordered("index", index)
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


def require_ordered(name: str, values: object) -> None:
    """Sets, dicts and text can be iterated too, but not as one entry for each row."""
    if isinstance(values, (set, frozenset, Mapping, str)):
        raise ArgumentError(
            f"{name} is a {type(values).__name__}. Pass a list with one entry for each sample."
        )


def total_option(total: int | None) -> Options:
    if total is None:
        return {}
    if (length := arguments.integer("total", total)) < 0:
        raise ArgumentError(f"total={length} is negative. Pass the length of the dataset.")
    return {"total": length}


def first_of_each(indices: Tensor, total: int | None) -> Tensor:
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
