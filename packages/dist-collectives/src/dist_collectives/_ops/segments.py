"""The buckets of a reduction that travel as bytes, end to end, in the note of its handshake.

Python adds a few numbers sooner than torch can start to, and only Python's integers cannot
overflow. So each kind of segment does its own arithmetic. Which kind a bucket gets depends only on
what the ranks compare.
"""

import functools
import math
import operator
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._transport.backend import as_real
from .._transport.base import cut, fold
from .._values.memory import CPU, read
from .._values.nesting import Value
from .buckets import Bucket, pack, store

Notes = Sequence[bytes]
Ratios = Sequence[float]
Targets = Sequence[Tensor | None] | None

_EXACT: dict[str, Callable[[Iterable[int]], int]] = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
}
_INT_BYTES = 16  # room for any sum of 64-bit integers
_ARRAY_CODES = {torch.float32: "f", torch.float64: "d"}
_LONGEST_VECTOR = 16  # Python pays for each number, and torch hardly does


class Segment(ABC):
    """A bucket whose operands lie at `span` of each rank's note."""

    def __init__(self, bucket: Bucket, start: int) -> None:
        self.bucket, self._leaves = bucket, [piece.leaf for piece in bucket.pieces]
        self.span = slice(start, start + sum(bucket.counts) * bucket.conversion.wire.itemsize)

    @abstractmethod
    def operands(self, value: Value, factor: float) -> bytes:
        """This rank's, times `factor`. With a factor of 0 they are zeros, even for a NaN."""

    @abstractmethod
    def total(self, notes: Notes, ratios: Ratios) -> Any:
        """The notes' operands folded in order, each times its ratio if there are any."""

    @abstractmethod
    def as_operands(self, total: Any) -> bytes: ...

    @abstractmethod
    def store(
        self, total: Any, divisor: float, value: Value, results: list[Any], targets: Targets
    ) -> None:
        """Put a `total` over `divisor` into `results`, or into `targets` if given."""


class Tensors(Segment):
    def operands(self, value: Value, factor: float) -> bytes:
        return read(self.bucket.conversion.load(pack(self.bucket, value.tensors), factor))

    def total(self, notes: Notes, ratios: Ratios) -> Tensor:
        conversion = self.bucket.conversion
        rows = [torch.frombuffer(bytearray(n[self.span]), dtype=conversion.wire) for n in notes]
        for row, ratio in zip(rows, ratios, strict=False):
            as_real(row).mul_(ratio)
        return fold(rows, conversion.fold)

    def as_operands(self, total: Tensor) -> bytes:
        return read(total)

    def store(
        self, total: Any, divisor: float, value: Value, results: list[Any], targets: Targets
    ) -> None:
        store(self.bucket, total, divisor, value, results, targets)


class Integers(Segment):
    """Python's own. A product outgrows its place, so it cannot be `as_operands` again."""

    def operands(self, value: Value, factor: float) -> bytes:
        return self.as_operands([value.data[leaf] for leaf in self._leaves])

    def total(self, notes: Notes, ratios: Ratios) -> list[int]:
        combine = _EXACT[self.bucket.conversion.op]
        columns = zip(*[cut(note[self.span], _INT_BYTES) for note in notes], strict=True)
        return [combine([int.from_bytes(n, "little", signed=True) for n in c]) for c in columns]

    def as_operands(self, total: list[int]) -> bytes:
        return b"".join([number.to_bytes(_INT_BYTES, "little", signed=True) for number in total])

    def store(
        self, total: Any, divisor: float, value: Value, results: list[Any], targets: Targets
    ) -> None:
        for leaf, number in zip(self._leaves, total, strict=True):
            results[leaf] = number


class Floats(Segment):
    """A sum of scalars, or of one short vector. Arrays round after each step, as the dtype does."""

    def __init__(self, bucket: Bucket, start: int, kinds: Sequence[str]) -> None:
        super().__init__(bucket, start)
        self._wire, self._dtype = bucket.conversion.wire, bucket.conversion.result
        self._code, self._is_everything = _ARRAY_CODES[self._wire], len(self._leaves) == len(kinds)
        self._is_number = [kinds[leaf] in ("python", "int") for leaf in self._leaves]
        self._read: Callable[[list[Any]], Iterable[Any]] = functools.partial(map, Tensor.item)
        self._make: Callable[[array[Any]], Any] = self._scalars
        if any(self._is_number):
            self._read, self._make = _numbers, self._numbers_or_scalars
        elif not bucket.all_scalars:
            self._read, self._make = lambda data: data[0].tolist(), self._vector
        elif len(self._leaves) == 1 and self._dtype is self._wire:
            self._make = self._scalar

    def operands(self, value: Value, factor: float) -> bytes:
        data = value.data if self._is_everything else [value.data[leaf] for leaf in self._leaves]
        numbers = self._read(data)
        if factor != 1:
            rounded = array(self._code, [factor])[0]
            numbers = map(rounded.__mul__, numbers) if factor else [0 for _ in numbers]
        return array(self._code, numbers).tobytes()

    def total(self, notes: Notes, ratios: Ratios) -> "array[Any]":
        code, span = self._code, self.span
        total: array[Any] = array(code, notes[0][span])
        if ratios:
            total = array(code, map(ratios[0].__mul__, total))
        for index in range(1, len(notes)):
            row: array[Any] = array(code, notes[index][span])
            if ratios:
                row = array(code, map(ratios[index].__mul__, row))
            total = array(code, map(operator.add, total, row))
        return total

    def as_operands(self, total: "array[Any]") -> bytes:
        return total.tobytes()

    def store(
        self, total: Any, divisor: float, value: Value, results: list[Any], targets: Targets
    ) -> None:
        if divisor != 1:
            rounded = array(self._code, [divisor])[0] or math.nan
            total = array(self._code, map(rounded.__rtruediv__, total))
        if self._is_everything:
            results[:] = self._make(total)
        else:
            for leaf, result in zip(self._leaves, self._make(total), strict=True):
                results[leaf] = result

    def _scalar(self, total: "array[Any]") -> list[Tensor]:
        return [torch.scalar_tensor(total[0], dtype=self._dtype, device=CPU)]

    def _scalars(self, total: "array[Any]") -> Any:
        numbers = torch.frombuffer(total, dtype=self._wire)
        return torch.unbind_copy(numbers if self._dtype is self._wire else numbers.to(self._dtype))

    def _vector(self, total: "array[Any]") -> list[Tensor]:
        return [torch.frombuffer(total, dtype=self._wire).to(self._dtype, copy=True)]

    def _numbers_or_scalars(self, total: "array[Any]") -> list[Any]:
        return [
            number if is_number else torch.scalar_tensor(number, dtype=torch.float64, device=CPU)
            for number, is_number in zip(total, self._is_number, strict=True)
        ]


def _numbers(data: list[Any]) -> list[Any]:
    return [each.item() if isinstance(each, Tensor) else each for each in data]


def is_exact(bucket: Bucket) -> bool:
    return bucket.conversion.python_int and bucket.conversion.op in _EXACT


def segment_for(bucket: Bucket, start: int, kinds: Sequence[str], in_place: bool) -> Segment:
    if is_exact(bucket):
        return Integers(bucket, start)
    (_, where, shape), *others = bucket.pieces
    is_vector = not (others or where) and len(shape) == 1 and shape[0] <= _LONGEST_VECTOR
    is_sum = bucket.conversion.fold == "sum" and bucket.conversion.wire in _ARRAY_CODES
    if is_sum and (bucket.all_scalars or is_vector) and not in_place:
        return Floats(bucket, start, kinds)
    return Tensors(bucket, start)
