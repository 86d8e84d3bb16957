"""Plan how the leaves of a reduction are packed. It depends only on what ranks agree on."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._cache import size_bounded_cache
from .._values.leaves import TEXT, LeafRefused, Refused, Spec
from .dtypes import Conversion, conversion_for

# A few copies of a bucket, and what malloc keeps of earlier ones, must stay under 64 MiB.
BUCKET_BYTES = 8 << 20
# On a device each bucket waits for the one before it, and small ones do not fill the links.
_DEVICE_BYTES = 256 << 20
# In place, a bucket and its temporaries must stay under 64 MiB.
_DEVICE_IN_PLACE_BYTES = 24 << 20

Index = tuple[int | slice, ...]


class Piece(NamedTuple):
    """A whole leaf if `where` is empty, else the part `leaf[where]`."""

    leaf: int
    where: Index
    shape: tuple[int, ...]


class Bucket(NamedTuple):
    """Pieces that are reduced as one tensor. `offset` is its place in the handshake, or None."""

    conversion: Conversion
    place: str
    pieces: Sequence[Piece]
    counts: Sequence[int]
    all_scalars: bool
    offset: int | None


class Limits(NamedTuple):
    """What the call and its route allow."""

    room: int  # the bytes of CPU buckets that fit in the handshake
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


@size_bounded_cache
def by_conversion(
    specs: tuple[Spec, ...], op: str, narrow: bool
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
    leaves: Sequence[int], shapes: Sequence[Sequence[int]], most: int, whole: bool = False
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


def padded(nbytes: int) -> int:
    """Room in the handshake, which keeps the next bucket aligned for any dtype."""
    return -(-nbytes // 16) * 16


@size_bounded_cache
def plan(
    specs: tuple[Spec, ...], shapes: tuple[Sequence[int], ...], op: str, limits: Limits
) -> Sequence[Bucket]:
    """The buckets of a reduction. CPU buckets go in the handshake while there is room."""
    buckets = []
    used = 0
    for (conversion, place), leaves in by_conversion(specs, op, limits.narrow).items():
        whole = limits.keeps_whole(conversion, place)
        most = limits.bucket_bytes(place) // max(
            conversion.wire.itemsize, conversion.source.itemsize
        )
        for pieces in batches(leaves, shapes, most, whole):
            counts = [math.prod(piece.shape) for piece in pieces]
            nbytes = padded(sum(counts) * conversion.wire.itemsize)
            offset = used if place == "cpu" and 0 < nbytes <= limits.room - used else None
            used += 0 if offset is None else nbytes
            all_scalars = not any(piece.shape or piece.where for piece in pieces)
            buckets.append(Bucket(conversion, place, pieces, counts, all_scalars, offset))
    return buckets
