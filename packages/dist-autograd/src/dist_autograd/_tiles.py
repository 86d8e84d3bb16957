"""The matrix `scale * rows @ columns.T` of a loss, one tile at a time, and its backward.

Backward computes each tile again, so the matrix never exists and memory is linear in the batch.
Only a matrix that is a single tile is kept.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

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
