"""Cut the inputs into chunks, join the chunks' outputs, and pass the gradients back again."""

import copy
from collections.abc import Iterator
from itertools import islice
from types import EllipsisType
from typing import Any, NoReturn

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import flatten, leaf_paths, unflatten

from .._nestings import Path, has_dims, map_fields, tensors_in, without_dtensors


class Rows:
    """Each of the `leaves` has `count` rows, or goes to every chunk as it is."""

    def __init__(self, inputs: Any) -> None:
        self.leaves: list[Any] = []
        self._inputs, self._counts = inputs, dict[Path, int | None]()  # None for a list of rows
        map_fields(inputs, _holds_fields, self._add)
        lengths = sorted({len(leaf) for leaf in self.leaves if _has_rows(leaf)})
        if len(lengths) != 1:
            raise ArgumentError(
                f"The inputs have {' or '.join(map(str, lengths)) or 'no dim of'} rows. Pass "
                "tensors or lists of one length, and bind anything else to the encoder, as in "
                "`lambda rows: model(rows, other)`."
            )
        self.count = lengths[0]
        self._pieces: list[tuple[Tensor, slice | EllipsisType, Tensor]] = []  # of the latest chunk
        self._gradients: dict[Tensor, Tensor] = {}

    def _add(self, path: Path, field: Any) -> None:
        if _is_list_of_rows(field):
            own, self._counts[path] = [field], None
        else:
            own = [without_dtensors("An input", leaf) for leaf in _leaves(field)]
            self._counts[path] = len(own)
        self.leaves += own

    def chunk(self, span: slice) -> Any:
        """A copy of some rows, since the second pass needs them even if the encoder writes."""
        self._pieces = []
        new = iter([self._cut(leaf, span) for leaf in self.leaves])

        def refill(path: Path, field: Any) -> Any:
            count = self._counts[path]
            return next(new) if count is None else unflatten(field, [*islice(new, count)])

        return map_fields(self._inputs, lambda path, _: path not in self._counts, refill)

    def _cut(self, leaf: Any, span: slice) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.copy(leaf[span]) if _has_rows(leaf) else leaf
        where = span if leaf.ndim else ...
        piece = leaf.detach()[where]
        if leaf.requires_grad:
            self._pieces.append((leaf, where, piece.requires_grad_()))
        return piece.clone()

    def keep_gradients(self) -> None:
        """Call this after the latest chunk's backward."""
        for leaf, where, piece in self._pieces:
            if piece.grad is not None:
                if leaf not in self._gradients:
                    self._gradients[leaf] = torch.zeros_like(leaf)
                self._gradients[leaf][where].add_(piece.grad)

    def gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and their gradients. A rank without rows must join their backward too."""
        if self.count:
            return iter(self._gradients.items())
        wanted = [leaf for leaf in self.leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        return ((leaf, torch.zeros_like(leaf)) for leaf in wanted)


def _has_rows(leaf: Any) -> bool:
    return has_dims(leaf) or type(leaf) in (list, tuple)


def _is_list_of_rows(x: Any) -> bool:
    """A tuple of numbers is taken for a setting, such as a size. A loader makes tuples of text."""
    if type(x) is list:
        return not any(isinstance(leaf, Tensor) or has_dims(leaf) for leaf in flatten(x))
    return type(x) is tuple and bool(x) and all(isinstance(item, str) for item in x)


def _holds_fields(path: Path, x: Any) -> bool:
    return type(x) in (dict, list, tuple) and not _is_list_of_rows(x)


def _leaves(x: Any) -> list[Any]:
    own = flatten(x)
    for path, leaf in zip(leaf_paths(x, type(x).__name__), own, strict=True):
        is_in_list = path.endswith("]") and path[-2].isdigit()
        if is_in_list and not has_dims(leaf):
            raise ArgumentError(
                f"{path} is in a list, which cannot be cut inside a {type(x).__name__}. "
                "Put the inputs in a plain dict, or make the list a tensor."
            )
    return own


class Outputs:
    """The outputs for `count` rows, as leaves of the loss's graph."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._leaves: list[Any] = []
        self._paths: list[str] = []
        self._nesting: Any = None

    def store(self, output: Any, span: slice) -> None:
        """Copy a chunk's output. A view, such as of a first token, would keep its base alive."""
        leaves, paths = flatten(output), leaf_paths(output, "output")
        if not span.start:
            self._leaves, self._paths = [self._allocate(leaf) for leaf in leaves], paths
            self._nesting = unflatten(output, self._leaves)
        if paths != self._paths:
            raise ArgumentError(
                f"The encoder returned {self._paths} for one chunk and {paths} for another. "
                "Return the same nesting for every chunk."
            )
        for path, whole, leaf in zip(paths, self._leaves, leaves, strict=True):
            if isinstance(whole, Tensor) and whole.ndim:
                _require_rows(path, leaf, whole, span)
                whole.detach()[span].copy_(leaf.detach())
            elif span.start and not _are_equal(whole, leaf):
                _refuse(path, "has no rows, and differs between chunks")
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                whole.requires_grad_()

    def _allocate(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.new_empty(self._count, *leaf.shape[1:]) if leaf.ndim else leaf.detach().clone()

    def whole(self) -> Any:
        """A copy, which the loss may change in place."""
        leaves = [x.clone() if isinstance(x, Tensor) else x for x in self._leaves]
        return unflatten(self._nesting, leaves)

    def without_rows(self) -> Any:
        """What the encoder would return for no rows. The 0-d tensors stay in the graph."""

        def emptied(x: Any) -> Any:
            has_rows = isinstance(x, Tensor) and x.ndim
            return x.detach()[:0].requires_grad_(x.requires_grad) if has_rows else x

        return unflatten(self._nesting, [emptied(leaf) for leaf in self._leaves])

    def have_gradients(self) -> bool:
        return any(whole.grad is not None for whole in tensors_in(self._leaves))

    def has_changed(self, output: Any, span: slice) -> bool:
        """Whether a chunk's second output differs as rounding could. If by more, it raises."""
        changed = False
        for path, whole, leaf in self._followed(output):
            if whole.ndim and _differ(first := whole.detach()[span], leaf):
                coarsest = torch.bfloat16 if torch.is_autocast_enabled("cpu") else first.dtype
                if _differ(first, leaf, coarsest):
                    _refuse_change(path)
                changed = True
        return changed

    def with_gradients(self, output: Any, span: slice) -> list[tuple[Tensor, Tensor]]:
        """The tensors of a chunk's second output that have a gradient, each with it."""
        return [
            (leaf, whole.grad[span] if whole.ndim else whole.grad)
            for _, whole, leaf in self._followed(output)
            if whole.ndim or not span.start
        ]

    def _followed(self, output: Any) -> Iterator[tuple[str, Any, Tensor]]:
        for path, whole, leaf in zip(self._paths, self._leaves, flatten(output), strict=True):
            if isinstance(leaf, Tensor) and leaf.requires_grad and whole.grad is not None:
                yield path, whole, leaf


def _refuse(path: str, reason: str) -> NoReturn:
    raise ArgumentError(
        f"The encoder's {path} {reason}, so the chunks cannot be joined. Return only tensors with "
        "one row for each input row and otherwise one shape, and compute the rest in loss_fn."
    )


def _require_rows(path: str, leaf: Any, whole: Tensor, span: slice) -> None:
    due = [span.stop - span.start, *whole.shape[1:]]
    if not isinstance(leaf, Tensor) or leaf.dtype != whole.dtype:
        _refuse(path, "changes its type between chunks")
    if list(leaf.shape) != due:
        _refuse(path, f"has shape {list(leaf.shape)} where {due} is due")


def _are_equal(first: Any, later: Any) -> bool:
    if not isinstance(first, Tensor):
        return type(first) is type(later) and (first == later) is True
    is_like = isinstance(later, Tensor) and not later.ndim and later.dtype == first.dtype
    return is_like and torch.allclose(first, later, 0, 0, equal_nan=True)


def require_repeat(second: Any, third: Any) -> None:
    pairs = zip(tensors_in(second), tensors_in(third), strict=False)
    if third is None or any(a.requires_grad and _differ(a, b) for a, b in pairs):
        _refuse_change("output")


def _differ(first: Tensor, second: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """By more than half the digits of `dtype`, or of float32 if that has fewer.

    Only on the CPU, since the host would have to wait for another device.
    """
    if not first.is_cpu:
        return False
    first, precise = first.detach(), torch.promote_types(first.dtype, torch.float32)
    change, size = (
        torch.linalg.vector_norm(x, dtype=precise) for x in (second.detach() - first, first)
    )
    return bool(change > max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) ** 0.5 * size)


def _refuse_change(path: str) -> NoReturn:
    raise ArgumentError(
        f"The encoder's {path} changed when its chunk was encoded again, so the gradients "
        "would be wrong. Draw random numbers from torch's generators, and keep any state "
        "that a forward changes in buffers."
    )
