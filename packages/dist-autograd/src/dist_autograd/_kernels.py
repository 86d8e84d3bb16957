"""What each loss computes from a tile. Row i's positive pair is in column `i + positive`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dist_collectives import lowlevel
from dist_collectives.lowlevel import Scope

from ._tiles import Tile

# Above this, softplus(x) is x even in float64, and below it exp(x) fits in float32.
_SOFTPLUS_IS_LINEAR = 50


class RowSoftmax:
    """Cross-entropy of each row, leaving out column `i + itself` if that is given."""

    def __init__(self, rows: Tensor, positive: int, itself: int | None = None) -> None:
        self._positive, self._itself = positive, itself
        self._row_sums = rows.new_full((len(rows),), -torch.inf)  # in log space
        self._positives = rows.new_zeros(len(rows))

    def _mask(self, tile: Tile) -> None:
        if self._itself is not None:
            tile.diagonal(self._itself).fill_(-torch.inf)

    def _add(self, tile: Tile) -> None:
        self._mask(tile)
        positives = tile.diagonal(self._positive)
        first = max(tile.rows.start, tile.columns.start - self._positive)
        self._positives[first : first + len(positives)] = positives
        sums = self._row_sums[tile.rows]
        torch.logaddexp(sums, tile.logits.logsumexp(1), out=sums)

    def total(self, tiles: Iterator[Tile]) -> Tensor:
        for tile in tiles:
            self._add(tile)
        return (self._row_sums - self._positives).sum()

    def gradient(self, tile: Tile) -> Tensor:
        self._mask(tile)
        tile.logits.sub_(self._row_sums[tile.rows, None]).exp_()
        tile.diagonal(self._positive).sub_(1)
        return tile.logits


class TwoWaySoftmax(RowSoftmax):
    """Cross-entropy of each row and of each column, with each logit computed once for both."""

    def __init__(self, rows: Tensor, columns: int, positive: int, scope: Scope) -> None:
        super().__init__(rows, positive)
        self._column_sums = rows.new_full((columns,), -torch.inf)
        self._scope = scope

    def _add(self, tile: Tile) -> None:
        super()._add(tile)
        sums = self._column_sums[tile.columns]
        torch.logaddexp(sums, tile.logits.logsumexp(0), out=sums)

    def total(self, tiles: Iterator[Tile]) -> Tensor:
        by_rows = super().total(tiles)
        # Each rank has seen only its own rows of every column.
        peak = lowlevel.all_reduce(self._column_sums, "max", self._scope)
        scaled = lowlevel.all_reduce((self._column_sums - peak).exp_(), "sum", self._scope)
        self._column_sums = peak + scaled.log_()
        mine = self._column_sums[self._positive : self._positive + len(self._positives)]
        return by_rows.add_((mine - self._positives).sum())

    def gradient(self, tile: Tile) -> Tensor:
        by_columns = (tile.logits - self._column_sums[tile.columns]).exp_()
        super().gradient(tile).add_(by_columns)
        tile.diagonal(self._positive).sub_(1)
        return tile.logits


class Sigmoid:
    """Binary cross-entropy of every pair."""

    def __init__(self, rows: Tensor, positive: int) -> None:
        self._positive = positive
        self._row_sums = rows.new_zeros(len(rows))

    def total(self, tiles: Iterator[Tile]) -> Tensor:
        for tile in tiles:
            tile.diagonal(self._positive).neg_()
            self._row_sums[tile.rows] += softplus(tile.logits, 1, _SOFTPLUS_IS_LINEAR).sum(1)
        return self._row_sums.sum()

    def gradient(self, tile: Tile) -> Tensor:
        positives = tile.diagonal(self._positive).neg_()
        tile.logits.sigmoid_()
        positives.neg_()
        return tile.logits
