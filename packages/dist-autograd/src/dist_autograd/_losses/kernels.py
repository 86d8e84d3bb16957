"""What each loss computes from its matrix `scale * rows @ columns.T`, one tile at a time.

Backward computes each tile again, so the matrix never exists and memory is linear in the batch.
Only a matrix that is a single tile is kept.

Tiles arrive in the dtype of the products, and their probabilities and gradients are stored in it.
All arithmetic and every sum is in the dtype of `rows`, which is float32 or better.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dist_collectives import all_reduce_
from dist_collectives.operations import Op, Scope

# A tile has the area of a square with this side. On a CPU it should stay in cache; on a GPU it
# must be large enough to hide the launches.
_CPU_SIDE, _DEVICE_SIDE = 512, 6144
# GPUs multiply half precision fastest when lengths are multiples of this.
_ALIGNMENT = 8


class Diagonal(NamedTuple):
    """The entries `(row + i, column + i)` of the matrix, for `i` below `length`."""

    row: int
    column: int
    length: int


class Tile(NamedTuple):
    rows: slice
    columns: slice
    values: Tensor

    def along(self, diagonals: Iterable[Diagonal]) -> Iterator[tuple[slice, Tensor]]:
        """For each diagonal that crosses this tile: the rows where it does, and a view of it."""
        height, width = self.values.shape
        for row, column, length in diagonals:
            top, left = row - self.rows.start, column - self.columns.start
            start, stop = max(0, -top, -left), min(length, height - top, width - left)
            if start < stop:
                square = self.values[top + start : top + stop, left + start : left + stop]
                yield slice(row + start, row + stop), square.diagonal()


def is_one_tile(rows: Tensor, columns: Tensor) -> bool:
    return 0 < len(rows) * len(columns) <= _side(rows) ** 2


def _side(rows: Tensor) -> int:
    return _CPU_SIDE if rows.is_cpu else _DEVICE_SIDE


def tiles(rows: Tensor, columns: Tensor, scale: Tensor | float) -> Iterator[Tile]:
    """The matrix in the dtype of `columns`, from left to right and then from top to bottom."""
    side = _side(rows)
    height, width = len(rows), len(columns)
    if not is_one_tile(rows, columns):
        height = max(min(height, side), 1)
        width = max(side**2 // height // _ALIGNMENT * _ALIGNMENT, side)
    for top in range(0, len(rows), height):
        scaled = (rows[top : top + height] * scale).to(columns.dtype)
        for left in range(0, len(columns), width):
            across = slice(left, left + width)
            yield Tile(slice(top, top + height), across, scaled @ columns[across].T)


def backpropagate(
    gradients: Iterable[Tile],
    rows: Tensor,
    columns: Tensor,
    d_rows: Tensor | None,
    d_columns: Tensor | None,
) -> None:
    """Fill in the gradients of `rows @ columns.T`, given those of its tiles."""
    if d_columns is not None:
        rows = rows.to(columns.dtype)
        if not len(rows):
            d_columns.zero_()
    for down, across, gradient in gradients:
        if d_rows is not None:
            _add_product(d_rows[down], gradient, columns[across], is_first=across.start == 0)
        if d_columns is not None:
            _add_product(d_columns[across], gradient.T, rows[down], is_first=down.start == 0)


def _add_product(total: Tensor, x: Tensor, y: Tensor, is_first: bool) -> None:
    if total.dtype == x.dtype:
        total.addmm_(x, y, beta=0 if is_first else 1)
    elif is_first:
        total.copy_(x @ y)
    else:
        total.add_(x @ y)


# Above this, softplus(x) is x even in float64, and below it exp(x) fits in float32.
_SOFTPLUS_IS_LINEAR = 50


class Ids(NamedTuple):
    """The id of each column. Any int64 is an id, so `is_given` tells the columns that have none."""

    values: Tensor
    is_given: Tensor


class Matrix(NamedTuple):
    """This rank's part of a loss's matrix, from which its kernel is made."""

    rows: Tensor
    start: int  # the first of this rank's own columns
    columns: int
    bias: Tensor | float
    ids: Ids | None


class Kernel(ABC):
    """One evaluation of a loss. The positive pairs lie on `_positives`, one in each row."""

    def __init__(self, matrix: Matrix) -> None:
        self._dtype = matrix.rows.dtype
        self._positives = [Diagonal(0, matrix.start, len(matrix.rows))]

    def prepare(self, tile: Tile) -> Tile:
        """The logits, from a tile of products that it may overwrite. Nothing else changes them."""
        return tile

    @abstractmethod
    def add(self, logits: Tile) -> None:
        """Take in the next tile."""

    @abstractmethod
    def total(self, scope: Scope) -> Tensor:
        """The sum of the loss's terms over all ranks."""

    @abstractmethod
    def gradient(self, logits: Tile, dtype: torch.dtype) -> Tile:
        """The derivative of the total by this tile."""


class RowSoftmax(Kernel):
    """Cross-entropy of each row."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        rows = matrix.rows
        self._own_columns = slice(matrix.start, matrix.start + len(rows))
        self._row_sums = rows.new_empty(len(rows))  # in log space
        self._positive_logits = rows.new_empty(len(rows))
        self._positive_gradients = rows.new_empty(0)

    def add(self, logits: Tile) -> None:
        for rows, entries in logits.along(self._positives):
            self._positive_logits[rows].copy_(entries)
        _add_log_sums(self._row_sums[logits.rows], logits.values, 1, logits.columns.start == 0)

    def total(self, scope: Scope) -> Tensor:
        terms = self._row_sums - self._positive_logits
        total: Tensor = reduce_in_place(terms.sum(), "sum", scope)
        self._positive_gradients = terms.neg_().expm1_()
        return total

    def _probabilities(self, logits: Tile, dtype: torch.dtype) -> Tensor:
        return _exp_of_difference(logits.values, self._row_sums[logits.rows, None], dtype)

    def gradient(self, logits: Tile, dtype: torch.dtype) -> Tile:
        result = logits._replace(values=self._probabilities(logits, dtype))
        # In half precision, a probability near 1 has lost its distance from 1.
        for rows, entries in result.along(self._positives):
            entries.copy_(self._positive_gradients[rows])
        return result


class PartnerSoftmax(RowSoftmax):
    """The rows are those of `a`, then those of `b`. Each picks its partner, and not itself."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        start, n = matrix.start, len(matrix.rows) // 2
        self._positives = [Diagonal(0, start + n, n), Diagonal(n, start, n)]
        self._itself = Diagonal(0, start, 2 * n)

    def prepare(self, tile: Tile) -> Tile:
        for _, entries in tile.along([self._itself]):
            entries.fill_(_left_out(entries))
        return tile


class RowSoftmaxWithIds(RowSoftmax):
    """Each row leaves out the other columns that have the id of its positive, if there are ids."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        self._ids = matrix.ids

    def prepare(self, tile: Tile) -> Tile:
        if self._ids is None:
            return tile
        ids, is_given = self._ids
        repeats = ids[self._own_columns][tile.rows, None] == ids[tile.columns]
        repeats &= is_given[tile.columns]
        for _, entries in tile._replace(values=repeats).along(self._positives):
            entries.fill_(False)
        tile.values.masked_fill_(repeats, _left_out(tile.values))
        return tile


class TwoWaySoftmax(RowSoftmax):
    """Cross-entropy of each row and of each column, with each logit computed once for both."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        self._column_sums = matrix.rows.new_empty(matrix.columns)
        if not len(matrix.rows):
            self._column_sums.fill_(-(2.0**62))  # the log of nothing, within int64

    def add(self, logits: Tile) -> None:
        super().add(logits)
        _add_log_sums(self._column_sums[logits.columns], logits.values, 0, logits.rows.start == 0)

    def total(self, scope: Scope) -> Tensor:
        # Each rank has seen only its own rows of every column, so a column's term has two parts:
        # from the positive logit up to the ranks' largest sum, and from there to the whole sum.
        # That peak need not be exact, and a maximum of integers needs no kernels for NaNs.
        peaks = reduce_in_place(self._column_sums.long(), "max", scope).to(self._dtype)
        terms = torch.stack([self._row_sums, peaks[self._own_columns]]).sub_(self._positive_logits)
        mine = peaks.new_empty(len(peaks) + 1)  # the terms ride along, to save a call
        torch.sub(self._column_sums, peaks, out=mine[:-1]).exp_()
        torch.sum(terms, (0, 1), out=mine[-1])
        everyone = reduce_in_place(mine, "sum", scope)
        self._column_sums = peaks.add_(everyone[:-1].log_())
        torch.sub(self._column_sums[self._own_columns], self._positive_logits, out=terms[1])
        self._positive_gradients = terms.neg_().expm1_().sum(0)
        return everyone.sum().clamp_min_(0)  # the two parts of a term of 0 may round below it

    def _probabilities(self, logits: Tile, dtype: torch.dtype) -> Tensor:
        by_columns = _exp_of_difference(logits.values, self._column_sums[logits.columns], dtype)
        return by_columns.add_(super()._probabilities(logits, dtype))


class Sigmoid(Kernel):
    """Binary cross-entropy of every pair."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        self._bias = matrix.bias
        self._row_sums = matrix.rows.new_zeros(len(matrix.rows))

    def prepare(self, tile: Tile) -> Tile:
        logits = tile._replace(values=tile.values.to(self._dtype).add_(self._bias))
        return self._negate_positives(logits)

    def add(self, logits: Tile) -> None:
        self._row_sums[logits.rows].add_(softplus(logits.values, 1, _SOFTPLUS_IS_LINEAR).sum(1))

    def total(self, scope: Scope) -> Tensor:
        return reduce_in_place(self._row_sums.sum(), "sum", scope)

    def gradient(self, logits: Tile, dtype: torch.dtype) -> Tile:
        values = torch.sigmoid(logits.values, out=torch.empty_like(logits.values, dtype=dtype))
        return self._negate_positives(logits._replace(values=values))

    def _negate_positives(self, tile: Tile) -> Tile:
        for _, entries in tile.along(self._positives):
            entries.neg_()
        return tile


def reduce_in_place(x: Tensor, op: Op, scope: Scope) -> Tensor:
    return all_reduce_(x, op, **scope._asdict())


def _left_out(logits: Tensor) -> float:
    return torch.finfo(logits.dtype).min  # a tile's row of only -inf would give NaN


def _add_log_sums(sums: Tensor, logits: Tensor, dim: int, is_first: bool) -> None:
    """`logsumexp` in the dtype of `sums`, in fewer kernels and without a converted copy."""
    peaks = logits.amax(dim).to(sums.dtype)
    shares = _exp_of_difference(logits, peaks.unsqueeze(dim), logits.dtype)
    above_peaks = shares.sum(dim, dtype=sums.dtype).log_()
    if is_first:
        torch.add(peaks, above_peaks, out=sums)
    else:
        torch.logaddexp(sums, above_peaks.add_(peaks), out=sums)


def _exp_of_difference(logits: Tensor, sums: Tensor, dtype: torch.dtype) -> Tensor:
    difference = logits - sums
    if dtype == difference.dtype:
        return difference.exp_()
    return torch.exp(difference, out=torch.empty_like(difference, dtype=dtype))
