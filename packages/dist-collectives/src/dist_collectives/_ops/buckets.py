"""How the leaves of a reduction are packed, which depends only on what ranks agree on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._values.leaves import TEXT, LeafRefused, Refused, Spec
from .._values.memory import flat, move
from .._values.nesting import Value
from .arithmetic import Conversion, conversion_for
from .base import Shapes

# A call holds a few copies of a bucket, and malloc keeps some of the earlier ones.
BUCKET_BYTES = 8 << 20
# On a device each bucket waits for the one before it, and small ones do not fill the links.
_DEVICE_BYTES = 256 << 20
# In place, the caller is short of memory.
_DEVICE_IN_PLACE_BYTES = 24 << 20

Index = tuple[int | slice, ...]


class Piece(NamedTuple):
    """A whole leaf if `where` is empty, else the part `leaf[where]`."""

    leaf: int
    where: Index
    shape: tuple[int, ...]


class Bucket(NamedTuple):
    """Pieces that are reduced as one tensor."""

    conversion: Conversion
    place: str
    pieces: Sequence[Piece]
    counts: Sequence[int]
    all_scalars: bool


class Limits(NamedTuple):
    """What the call and its route allow."""

    stays_on_device: bool = False  # device leaves do not travel through the host
    in_place: bool = False
    contiguous: bool = True  # in place, the backend can reduce large device leaves where they are
    narrow: bool = False  # the device has no float64 for a mean of integers

    def bucket_bytes(self, place: str) -> int:
        if place == "cpu" or not self.stays_on_device:
            return BUCKET_BYTES
        return _DEVICE_IN_PLACE_BYTES if self.in_place else _DEVICE_BYTES

    def keeps_whole(self, conversion: Conversion, place: str) -> bool:
        """Whether a leaf of any size can be one transfer, as it needs no working memory."""
        if place != "cpu" and self.stays_on_device:
            return self.contiguous and conversion.is_native
        return place == "cpu" and not self.in_place and conversion.is_native


def by_conversion(
    specs: Sequence[Spec], op: str, narrow: bool
) -> dict[tuple[Conversion, str], list[int]]:
    """The leaves that share a conversion and a device type."""
    groups: dict[tuple[Conversion, str], list[int]] = {}
    for leaf, (kind, dtype, place) in enumerate(specs):
        if kind in TEXT:
            raise LeafRefused(
                leaf,
                f"is a {kind}, which has no arithmetic. "
                "Leave it out, or use all_gather or all_gather_object for it.",
            )
        try:
            conversion = conversion_for(op, dtype, kind == "int", narrow and place != "cpu")
            groups.setdefault((conversion, place), []).append(leaf)
        except Refused as reason:
            raise LeafRefused(leaf, str(reason)) from None
    return groups


def _cut(shape: tuple[int, ...], most: int) -> Iterator[tuple[Index, tuple[int, ...]]]:
    """Parts of at most `most` elements, which are views whatever the strides."""
    if math.prod(shape) <= most:
        yield (), shape
    elif rows := most // math.prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield (slice(start, start + rows),), (min(rows, shape[0] - start), *shape[1:])
    else:
        for row in range(shape[0]):
            for where, part in _cut(shape[1:], most):
                yield (row, *where), part


def batches(
    leaves: Sequence[int], shapes: Shapes, most: int, whole: bool = False
) -> list[list[Piece]]:
    """These leaves in lots of at most `most` elements. With `whole`, a larger one is not cut."""
    lots: list[list[Piece]] = [[]]
    filled = 0
    for leaf in leaves:
        extents = tuple(shapes[leaf])
        for where, shape in [((), extents)] if whole else _cut(extents, most):
            if lots[-1] and filled + math.prod(shape) > most:
                lots.append([])
                filled = 0
            lots[-1].append(Piece(leaf, where, shape))
            filled += math.prod(shape)
    return lots


def buckets_of(specs: Sequence[Spec], shapes: Shapes, op: str, limits: Limits) -> Iterator[Bucket]:
    for (conversion, place), leaves in by_conversion(specs, op, limits.narrow).items():
        whole = limits.keeps_whole(conversion, place)
        most = limits.bucket_bytes(place) // max(
            conversion.wire.itemsize, conversion.source.itemsize
        )
        for pieces in batches(leaves, shapes, most, whole):
            counts = [math.prod(piece.shape) for piece in pieces]
            all_scalars = not any(piece.shape or piece.where for piece in pieces)
            yield Bucket(conversion, place, pieces, counts, all_scalars)


def pack(bucket: Bucket, tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensors[leaf][where] if where else tensors[leaf] for leaf, where, _ in bucket.pieces]
    if len(parts) == 1:
        return flat(parts[0])
    if bucket.place != "cpu":
        parts = [part.to(parts[0].device) for part in parts]
    packed = parts[0].new_empty(sum(bucket.counts))  # out= also keeps autocast away
    if bucket.all_scalars:
        return torch.stack(parts, out=packed)
    return torch.cat([part.reshape(-1) for part in parts], out=packed)


def store(
    bucket: Bucket,
    total: Tensor,
    divisor: float | Tensor,
    value: Value,
    results: list[Any],
    targets: Sequence[Tensor | None] | None,
) -> None:
    """Finish a bucket's total, and put its parts into `results`, or into `targets` if given."""
    device = value.tensors[bucket.pieces[0].leaf].device
    total = bucket.conversion.finish(move(total, device), divisor)
    if targets is None:
        _unpack(bucket, total, value, results)
    else:
        _write(bucket, total, targets)


def _write(bucket: Bucket, total: Tensor, targets: Sequence[Tensor | None]) -> None:
    parts = total.split_with_sizes(bucket.counts)
    for (leaf, where, shape), part in zip(bucket.pieces, parts, strict=True):
        target = targets[leaf]
        if target is not None and target[where].data_ptr() != part.data_ptr():
            target[where].copy_(part.view(shape))


def _unpack(bucket: Bucket, total: Tensor, value: Value, results: list[Any]) -> None:
    """Give each result memory of its own, so that keeping or saving one does not keep them all."""
    parts: Any = [total]
    if len(bucket.pieces) > 1 and bucket.all_scalars:
        parts = torch.unbind_copy(total)  # type: ignore[func-returns-value]
        if bucket.place == "cpu":
            for piece, part in zip(bucket.pieces, parts, strict=True):
                results[piece[0]] = part
            return
    elif len(bucket.pieces) > 1:
        parts = torch.split_with_sizes_copy(total, bucket.counts)  # type: ignore[func-returns-value]
    for (leaf, where, shape), part in zip(bucket.pieces, parts, strict=True):
        if where:
            if results[leaf][where].data_ptr() != part.data_ptr():
                results[leaf][where].copy_(part.view(shape))
            continue
        if part.ndim != len(shape):
            part.resize_(shape)  # unlike a view, this may be edited in any autograd mode
        results[leaf] = move(part, value.tensors[leaf].device)
