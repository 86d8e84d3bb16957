"""The core of the losses: a function of `scale * rows @ columns.T + bias`, one tile at a time.

Backward computes each tile again, so the matrix never exists and memory is linear in the batch.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives import ArgumentError

# A CPU tile should stay in cache; a GPU needs large ones to hide the launches.
_CPU_SIDE, _DEVICE_SIDE = 512, 4096


class Tile(NamedTuple):
    rows: slice
    columns: slice
    logits: Tensor

    def diagonal(self, offset: int) -> Tensor:
        """The logits of this tile where column == row + offset, as a view."""
        return self.logits.diagonal(self.rows.start + offset - self.columns.start)


class Kernel(Protocol):
    """What a loss does with the tiles, which it may overwrite."""

    def total(self, tiles: Iterator[Tile]) -> Tensor:
        """This rank's share of the loss."""

    def gradient(self, tile: Tile) -> Tensor:
        """The derivative of the sum of all ranks' shares by the tile's logits."""


def _tiles(rows: Tensor, columns: Tensor, scale: Tensor, bias: Tensor | None) -> Iterator[Tile]:
    side = _CPU_SIDE if rows.is_cpu else _DEVICE_SIDE
    for top in range(0, len(rows), side):
        scaled = rows[top : top + side] * scale
        for left in range(0, len(columns), side):
            logits = scaled @ columns[left : left + side].T
            if bias is not None:
                logits += bias
            yield Tile(slice(top, top + side), slice(left, left + side), logits)


class _Tiled(Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, rows: Tensor, columns: Tensor, scale: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(rows, columns, scale, bias)
        with torch.autocast(rows.device.type, enabled=False):
            return kernel.total(_tiles(rows, columns, scale, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ArgumentError(
                "The tiled losses have no second derivative, so they refuse create_graph=True. "
                "Write the loss in plain torch over dist_autograd.all_gather, which has one."
            )
        rows, columns, scale, bias = ctx.saved_tensors
        _, for_rows, for_columns, for_scale, for_bias = ctx.needs_input_grad
        d_rows = torch.zeros_like(rows) if for_rows or for_scale else None
        d_columns = torch.zeros_like(columns) if for_columns else None
        d_bias = rows.new_zeros(len(rows)) if for_bias else None
        with torch.autocast(rows.device.type, enabled=False):
            for tile in _tiles(rows, columns, scale, bias):
                d_logits = ctx.kernel.gradient(tile)
                if d_rows is not None:
                    d_rows[tile.rows].addmm_(d_logits, columns[tile.columns])
                if d_columns is not None:
                    d_columns[tile.columns].addmm_(d_logits.T, rows[tile.rows])
                if d_bias is not None:
                    d_bias[tile.rows] += d_logits.sum(1)
            d_scale = None
            if for_scale and d_rows is not None:
                d_scale = (d_rows[:, None] @ rows[:, :, None]).sum() * grad
        return (
            None,
            None if d_rows is None else d_rows.mul_(scale * grad),
            None if d_columns is None else d_columns.mul_(scale * grad),
            d_scale,
            None if d_bias is None else d_bias.sum() * grad,
        )


def tiled(
    kernel: Kernel, rows: Tensor, columns: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """This rank's share of a loss. Its gradient is right once the shares are summed over ranks."""
    share: Tensor = _Tiled.apply(kernel, rows, columns, scale, bias)  # type: ignore[no-untyped-call]
    return share
