"""The work behind every gather that joins the ranks' leaves along a dim."""

import importlib
import json
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.call import Call
from .._values import skeleton
from .._values.leaves import STRINGS, TEXT, LeafRefused, dtype_name, restore
from .._values.raw import CPU, carrier, move
from .._values.value import Value
from . import messages
from .arguments import gather_axes, whole_shape
from .base import Axis, Shapes
from .messages import EVERYONE, Received

_FIX = "Pass the same nesting, dtypes and dim on every rank, and pad= if other dims differ."


class Concatenation:
    """One call, whose `options` are set. `start` and `finish` complete `value` and `axes`."""

    def __init__(self, call: Call, value: Value, axes: Sequence[Axis], dst: int = EVERYONE) -> None:
        self._call, self.value, self.axes, self._dst = call, value, axes, dst
        self._pad: Any = call.options.get("pad")

    def start(self) -> None:
        call, value, dst = self._call, self.value, self._dst
        # dim=1 and dim=-1 may mean the same, so the ranks compare each leaf's dim instead.
        call.compared = call.options.copy()
        del call.compared["dim"]
        shapes = self._agreed_shapes() if call.size > 1 else None
        call.expect(value, shapes, optional="stack" not in call.options, fix=_FIX)
        outgoing = {} if value.x is None else {dst: messages.pack(value)}
        pattern = messages.pattern_for(dst)
        self._received: Callable[[], Received]
        if call.check:
            self._received = messages.send(call, outgoing, pattern, messages.senders_to(call, dst))
            if 0 < len(call.without_value) < call.size:
                self._learn_form()
        else:
            expected = [(value.specs, shapes) for shapes in self._promised_shapes().values()]
            self._received = messages.send_unchecked(call, outgoing, pattern, value.specs, expected)

    def _agreed_shapes(self) -> tuple[Hashable, ...]:
        """The part of each shape that must be the same on all ranks, and the dim."""
        pairs = zip(self.value.shapes, self.axes, strict=True)
        shapes: list[Hashable]
        if self._pad is not None:
            shapes = [(len(shape), axis.dim) for shape, axis in pairs]
        else:
            shapes = [(*whole_shape(shape, axis, -1), axis.is_new) for shape, axis in pairs]
        for leaf, (kind, _, _) in enumerate(self.value.specs if self.value.has_text else ()):
            if kind == STRINGS:  # it travels as one text, which has no axis
                shapes[leaf] = self._call.options["dim"]
        return tuple(shapes)

    def _promised_shapes(self) -> dict[int, Shapes]:
        """Without a handshake, the shapes that this rank gets from each, with any new dim."""
        pairs = list(zip(self.value.shapes, self.axes, strict=True))
        senders = messages.senders_to(self._call, self._dst)
        return {r: [whole_shape(s, axis, axis.sizes[r]) for s, axis in pairs] for r in senders}

    def _learn_form(self) -> None:
        """One more round, in which a rank that has a value describes it to those without."""
        call, value = self._call, self.value
        first = min(set(range(call.size)).difference(call.without_value))
        form = [*skeleton.describe(value), value.shapes] if call.rank == first else []
        notes = call.share(json.dumps([call.options["dim"], *form]).encode())
        dim, description, refusal, shapes = json.loads(notes[first])
        if refusal:
            raise ArgumentError(refusal)
        try:
            axes, *others = [
                gather_axes(shapes, given, False, None, call.rank, call.size)
                for given in [dim, *{json.loads(notes[rank])[0] for rank in call.without_value}]
            ]
        except LeafRefused:
            raise call.explain() from None
        if any(other != axes for other in others):
            raise call.explain()
        if value.x is None:
            self.value, self.axes = skeleton.Described(description), axes

    def finish(self) -> list[Any] | None:
        """The joined leaves, with a list for each text; or None if this rank gets none."""
        call = self._call
        if self._dst not in (EVERYONE, call.rank):
            return None
        received = self._received()
        shapes = self._labelled_shapes(received) if call.check else self._promised_shapes()
        ranks = range(call.size)
        self.axes = [
            Axis(dim, [shapes[r][leaf][dim] if r in shapes else 0 for r in ranks], is_new)
            for leaf, (dim, _, is_new) in enumerate(self.axes)
        ]
        return self._join(received, shapes)

    def _labelled_shapes(self, received: Received) -> dict[int, Shapes]:
        by_label = {
            label: [
                whole_shape(shape, axis, 1) if axis.is_new else shape
                for shape, axis in zip(messages.read_label(label), self.axes, strict=True)
            ]
            for label in set(received.labels)
            if label
        }
        return {rank: by_label[label] for rank, label in enumerate(received.labels) if label}

    def _join(self, received: Received, shapes: dict[int, Shapes]) -> list[Any]:
        call, specs = self._call, self.value.specs
        if len(specs) == 1 and self._pad is None and specs[0][0] not in TEXT:
            (_, dtype, place), (dim, sizes, _) = specs[0], self.axes[0]
            shape = next(iter(shapes.values()))[0]
            if math.prod(shape[:dim]) == 1:  # the ranks' bytes, end to end, are the result
                buffer = received.host if place == "cpu" else received.device
                result = buffer.view(dtype).resize_((*shape[:dim], sum(sizes), *shape[dim + 1 :]))
                return [move(result, messages.device_of(call, self.value, 0))]
        by_rank = [messages.views(received, rank, specs, leaves) for rank, leaves in shapes.items()]
        return [
            self._join_texts(leaf, [restore(part, specs[leaf][0]) for part in parts])
            if specs[leaf][0] in TEXT
            else messages.own_copy(call, self.value, leaf, self._cat(leaf, parts))
            for leaf, parts in enumerate(zip(*by_rank, strict=True))
        ]

    def _join_texts(self, leaf: int, parts: list[Any]) -> Any:
        if self.value.specs[leaf][0] != STRINGS:
            return parts
        numpy, options = importlib.import_module("numpy"), self._call.options
        join = numpy.stack if "stack" in options or not parts[0].ndim else numpy.concatenate
        try:
            return join(parts, options["dim"] if parts[0].ndim else 0)
        except ValueError as error:
            reason = f"cannot be joined ({error}). Give it the same other dims on every rank."
            raise self.value.error(leaf, reason) from None

    def _cat(self, leaf: int, parts: Sequence[Tensor]) -> Tensor:
        dim = self.axes[leaf].dim
        if self._pad is None:
            return torch.cat(tuple(parts), dim)
        lengths = [part.shape[dim] for part in parts]
        widths = {(*part.shape[:dim], sum(lengths), *part.shape[dim + 1 :]) for part in parts}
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
            padding = torch.tensor(self._pad, dtype=dtype, device=CPU)
            if dtype.is_floating_point or dtype.is_complex or padding.item() == self._pad:
                return padding.view(carrier(dtype)).item()
        except (RuntimeError, TypeError, ValueError, OverflowError):
            pass
        raise self.value.error(
            leaf,
            f"is {dtype_name(dtype)}, which cannot hold pad={self._pad}. "
            "Pass a pad that it can hold, or gather it in a call of its own.",
        )
