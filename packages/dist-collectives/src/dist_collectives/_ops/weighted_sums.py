"""A meter's totals and weights, in forms that cannot overflow."""

import decimal
import math
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

# On the host: a total and a weight. They are floats, unless a sum of those could leave their range.
Sum = tuple[float, float] | tuple[Decimal, Decimal]
NOTHING: Sum = 0.0, 0.0

_LEAST, _MOST = 1e-140, 1e140
_WIDE = decimal.Context(prec=40, traps=[])


def weighted(value: float, weight: float) -> Sum:
    if not weight:
        return NOTHING
    if _LEAST < weight < _MOST and (_LEAST < abs(value) < _MOST or not value or math.isnan(value)):
        return value * weight, weight
    factor, wide = widened((value, weight))
    return _WIDE.multiply(factor, wide), wide


def added(a: Sum, b: Sum) -> Sum:
    if isinstance(a[0], float) and isinstance(b[0], float):
        return a[0] + b[0], a[1] + b[1]
    a, b = widened(a), widened(b)
    return _WIDE.add(a[0], b[0]), _WIDE.add(a[1], b[1])


def widened(sums: Sum | tuple[str, str]) -> tuple[Decimal, Decimal]:
    return _WIDE.create_decimal(sums[0]), _WIDE.create_decimal(sums[1])


def mean_of(sums: Sum) -> float:
    if not sums[1]:
        return math.nan
    return sums[0] / sums[1] if isinstance(sums[0], float) else float(_WIDE.divide(*sums))


class Updates(NamedTuple):
    """Some updates together.

    `host` has every key of those updates. A device's tensor has a row of means and a row of
    weights, with a column for each key that the meter had then seen on a device.
    """

    number: int
    host: dict[str, Sum]
    devices: dict[torch.device, Tensor]

    def plus(self, later: "Updates") -> "Updates":
        host, devices = {**self.host}, {**self.devices}
        for key, sums in later.host.items():
            host[key] = added(host[key], sums) if key in host else sums
        for device, table in later.devices.items():
            devices[device] = _merged(devices[device], table) if device in devices else table
        return Updates(self.number + later.number, host, devices)


def _merged(earlier: Tensor, later: Tensor) -> Tensor:
    if missing := later.shape[1] - earlier.shape[1]:
        earlier = torch.nn.functional.pad(earlier, (0, missing))
    means, weights = torch.stack([earlier, later], 1)
    total = weights.sum(0)
    return torch.stack([(means * (weights / total)).sum(0).where(total != 0, 0.0), total])
