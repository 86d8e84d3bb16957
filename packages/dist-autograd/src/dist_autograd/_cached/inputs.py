"""Cut a nesting of rows into chunks, and collect the gradients of those that need one."""

import copy
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import flatten, leaf_paths, unflatten

Rebuild = Callable[[Iterator[Any]], Any]


class Rows:
    """Each of the `leaves` has `count` rows, or goes to every chunk as it is."""

    def __init__(self, inputs: Any) -> None:
        self.leaves: list[Any] = []
        self._rebuild = _take_apart(inputs, self.leaves)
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

    def chunk(self, span: slice) -> Any:
        """A copy of some rows, since the second pass needs them even if the encoder writes."""
        self._pieces = []
        return self._rebuild(iter([self._cut(leaf, span) for leaf in self.leaves]))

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


def _is_array(x: Any) -> bool:
    return getattr(x, "ndim", 0) > 0


def _has_rows(leaf: Any) -> bool:
    return _is_array(leaf) or type(leaf) in (list, tuple)


def _is_list_of_rows(x: Any) -> bool:
    """A tuple of numbers is taken for a setting, such as a size. A loader makes tuples of text."""
    if type(x) is list:
        return not any(isinstance(leaf, Tensor) or _is_array(leaf) for leaf in flatten(x))
    return type(x) is tuple and bool(x) and all(isinstance(item, str) for item in x)


def _take_apart(x: Any, leaves: list[Any]) -> Rebuild:
    """Append the leaves of `x`. Unlike in `flatten`, a list of rows is one leaf."""
    if _is_list_of_rows(x):
        leaves.append(x)
        return next
    if type(x) is dict:
        by_key = {key: _take_apart(child, leaves) for key, child in x.items()}
        return lambda new: {key: rebuild(new) for key, rebuild in by_key.items()}
    if type(x) in (list, tuple):
        in_order = [_take_apart(child, leaves) for child in x]
        return lambda new: type(x)([rebuild(new) for rebuild in in_order])
    own = flatten(x)
    for path, leaf in zip(leaf_paths(x, type(x).__name__), own, strict=True):
        is_in_list = path.endswith("]") and path[-2].isdigit()
        if is_in_list and not _is_array(leaf):
            raise ArgumentError(
                f"{path} is in a list, which cannot be cut inside a {type(x).__name__}. "
                "Put the inputs in a plain dict, or make the list a tensor."
            )
    leaves += own
    return lambda new: unflatten(x, [next(new) for _ in own])
