"""The work behind every gather that joins the ranks' leaves along a dim."""

import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _arguments, _parcels, _sketch
from ._arguments import Split, resized
from ._call import Call
from ._errors import ArgumentError
from ._leaves import Refused, dtype_name
from ._memory import CPU, carrier, move
from ._parcels import EVERYONE, Delivery, Shapes
from ._value import Value


class Concatenation:
    """Checks a gather's arguments when made, and moves the data in `run`."""

    def __init__(
        self,
        call: Call,
        x: Any,
        dim: int = 0,
        stack: bool = False,
        pad: complex | None = None,
        sizes: Sequence[int] | None = None,
        *,
        splits: Sequence[Split] | None = None,
        name: str = "x",
    ) -> None:
        self.call, self.stack, self.pad = call, bool(stack), pad
        self.dim = _arguments.integer("dim", dim)
        call.options = f"dim={self.dim}" + (", stack=True" if stack else "")
        if pad is not None:
            self.pad = pad = pad.item() if hasattr(pad, "item") else pad
            if not isinstance(pad, (int, float, complex)):
                raise ArgumentError(f"pad={pad!r} is not a number. Pass one, such as pad=0.")
            call.options += f", pad={pad}"
        if sizes is not None:
            if stack:
                raise ArgumentError("sizes= has no meaning with stack=True. Pass only one of them.")
            sizes = _arguments.lengths(sizes, call.size)
            call.options += f", sizes={sizes}"
            if x is None and sizes[call.rank]:
                raise ArgumentError("x is None, but sizes gives this rank rows. Make its size 0.")
        self.value = Value(x, name)
        self.splits = splits or self._plan(self.value, self.value.shapes, sizes)

    def _plan(self, value: Value, shapes: Shapes, sizes: Sequence[int] | None) -> list[Split]:
        rank, size = self.call.rank, self.call.size
        splits: list[Split] = []
        try:
            for shape in shapes:
                splits.append(
                    _arguments.gather_split(shape, self.dim, self.stack, sizes, rank, size)
                )
        except Refused as reason:
            raise value.error(len(splits), str(reason)) from None
        return splits

    def _as_rows(self, shapes: Shapes) -> list[Sequence[int]]:
        """Shapes with the new dim of length 1 that stacked leaves and numbers get."""
        return [
            (*shape[:dim], 1, *shape[dim:]) if self.stack or not shape else shape
            for shape, (dim, _) in zip(shapes, self.splits, strict=True)
        ]

    def _agreed_shapes(self) -> tuple[Hashable, ...]:
        """The part of each shape that must be the same on all ranks."""
        shapes = self.value.shapes
        if self.pad is not None:
            return tuple(map(len, shapes))
        return tuple(
            tuple(shape) if self.stack or not shape else resized(shape, dim, -1)
            for shape, (dim, _) in zip(shapes, self.splits, strict=True)
        )

    def run(self, dst: int = EVERYONE) -> list[Tensor] | None:
        """The joined leaves, or None if this rank gets none. It completes `value` and `splits`."""
        call, value = self.call, self.value
        receives = dst in (EVERYONE, call.rank)
        call.expect(value, self._agreed_shapes(), optional=not self.stack)
        parcels = {} if value.x is None else {dst: _parcels.pack(value)}
        if call.check:
            delivery = _parcels.deliver(call, parcels, _parcels.pattern_for(dst))
            labels = {
                r: _parcels.read_label(label) for r, label in enumerate(delivery.labels) if label
            }
            if 0 < len(call.without_value) < call.size:
                self._learn_form(labels)
            shapes = {rank: self._as_rows(label) for rank, label in labels.items()}
        else:
            mine = self._as_rows(value.shapes)
            shapes = {
                rank: [
                    resized(s, dim, n[rank]) for s, (dim, n) in zip(mine, self.splits, strict=True)
                ]
                for rank in range(call.size if receives else 0)
            }
            expected = [(value.specs, leaves) for leaves in shapes.values()]
            delivery = _parcels.deliver_unchecked(
                call, parcels, _parcels.pattern_for(dst), value.specs, expected
            )
        if not receives:
            return None
        self.splits = [
            Split(dim, [shapes[r][leaf][dim] if r in shapes else 0 for r in range(call.size)])
            for leaf, (dim, _) in enumerate(self.splits)
        ]
        return self._join(delivery, shapes)

    def _learn_form(self, labels: dict[int, Shapes]) -> None:
        """One more round, in which a rank that has a value describes it to those without."""
        call = self.call
        first = min(set(range(call.size)).difference(call.without_value))
        note = json.dumps(_sketch.sketch(self.value)).encode() if call.rank == first else b""
        blank = _sketch.blank(json.loads(call.share(note)[first]))  # if it fails, on every rank
        if self.value.x is None and labels:
            self.value, self.splits = blank, self._plan(blank, labels[first], None)

    def _join(self, delivery: Delivery, shapes: dict[int, list[Sequence[int]]]) -> list[Tensor]:
        specs = self.value.specs
        if len(specs) == 1 and self.pad is None:
            (_, dtype, place), (dim, sizes) = specs[0], self.splits[0]
            shape = next(iter(shapes.values()))[0]
            if math.prod(shape[:dim]) == 1:  # the ranks' bytes, end to end, are the result
                buffer = delivery.host if place == "cpu" else delivery.device
                result = buffer.view(dtype).resize_(resized(shape, dim, sum(sizes)))
                return [move(result, _parcels.device_of(self.call, self.value, 0))]
        by_rank = [_parcels.views(delivery, rank, specs, leaves) for rank, leaves in shapes.items()]
        return [
            _parcels.land(self.call, self.value, leaf, self._cat(leaf, parts))
            for leaf, parts in enumerate(zip(*by_rank, strict=True))
        ]

    def _cat(self, leaf: int, parts: Sequence[Tensor]) -> Tensor:
        dim = self.splits[leaf].dim
        lengths = [part.shape[dim] for part in parts]
        widths = {resized(part.shape, dim, sum(lengths)) for part in parts}
        if len(widths) == 1:
            return torch.cat(tuple(parts), dim)
        result = parts[0].new_empty([max(extents) for extents in zip(*widths, strict=True)])
        result.fill_(self._padding(leaf))
        for block, part in zip(result.split_with_sizes(lengths, dim), parts, strict=True):
            block[tuple(map(slice, part.shape))].copy_(part)
        return result

    def _padding(self, leaf: int) -> Any:
        """`pad` in the leaf's dtype, as the number with those bits in its carrier dtype."""
        dtype = self.value.specs[leaf][1]
        try:
            padding = torch.tensor(self.pad, dtype=dtype, device=CPU)
            if dtype.is_floating_point or dtype.is_complex or padding.item() == self.pad:
                return padding.view(carrier(dtype)).item()
        except (RuntimeError, TypeError, ValueError, OverflowError):
            pass
        raise self.value.error(
            leaf,
            f"is {dtype_name(dtype)}, which cannot hold pad={self.pad}. "
            "Pass a pad that it can hold, or gather it in a call of its own.",
        )

    def result(self, dst: int = EVERYONE) -> Any:
        """`run`, in the form of `x`."""
        joined = self.run(dst)
        return None if joined is None else self.value.rebuild(joined)
