"""Weighted means of metrics over many updates and all ranks, in forms that cannot overflow."""

import decimal
import functools
import json
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, GroupError
from .._internals import untransformed
from .._ops import arguments
from .._ops.arithmetic import as_weight, valid_weight
from .._ops.collectives import AllGather, AllReduce
from .._ops.running import run
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.request import Term
from .._protocol.turn import Turn
from .._values.leaves import Refused, to_tensor
from .._values.memory import CPU, is_capturing
from .._values.spelling import digest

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


_STATE_VERSION = 1
_SAME_STATE = "Load the same state on every rank, and reset the meter on all ranks or on none."


class _Sums(NamedTuple):
    """What a pickle of version 0.2 has in place of `Updates`, with totals on its devices."""

    updates: int
    host: dict[str, Sum]
    devices: dict[torch.device, Tensor]

    def converted(self) -> Updates:
        tables = {
            device: torch.stack([(totals / weights).where(weights != 0, 0.0), weights])
            for device, (totals, weights) in self.devices.items()
        }
        return Updates(self.updates, self.host, tables)


class Meter:
    """Weighted means of metrics, over this meter's updates on all ranks.

    Args:
        window: Count only each rank's last so many calls of `update`. By default all count.

    Examples:
        >>> meter = Meter()
        >>> meter.update({"loss": torch.tensor([1.0, 5.0][rank])}, weight=[3, 1][rank])
        >>> if rank == 1:
        ...     meter.update({"accuracy": 0.5})
        >>> meter.compute()
        rank 0: {'accuracy': 0.5, 'loss': 2.0}
        rank 1: {'accuracy': 0.5, 'loss': 2.0}
    """

    # What all ranks had counted before `load_state_dict`, oldest first. The first rank adds it.
    _loaded: Sequence[dict[str, Sum]] = ()

    def __init__(self, window: int | None = None) -> None:
        if window is not None and (window := arguments.integer("window", window)) < 1:
            raise ArgumentError(f"window={window} holds no update. Pass 1 or more, or None.")
        self._sums: deque[Updates] = deque(maxlen=window)
        self._columns: dict[str, None] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        parts = [each.converted() if isinstance(each, _Sums) else each for each in state["_sums"]]
        self._sums = deque(parts, self._sums.maxlen)

    @untransformed
    def update(self, values: Mapping[str, Any], *, weight: float | Tensor = 1) -> None:
        """Count these values. It neither communicates nor waits for a device, and keeps no graph.

        Args:
            values: Real numbers or 0-d tensors by name. Names may differ between calls and ranks.
            weight: How much they count, such as the number of samples. With 0 they do not count,
                even if they are NaN.
        """
        own, scalars = _scalar("weight", _single(valid_weight(weight, "mean"))), _scalars(values)
        host: dict[str, Sum] = {}
        kinds: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for key, value in scalars.items():
            if isinstance(value, float):
                if isinstance(own, float):
                    host[key] = weighted(value, own)
                    continue
                value = torch.full_like(as_weight(own, "mean"), value)
            host[key] = NOTHING
            kinds.setdefault((value.device, value.dtype), {})[key] = value
        sums = Updates(1, host, {})
        for (device, _), tensors in kinds.items():
            sums = sums.plus(Updates(0, {}, {device: self._weigh(tensors, own, device)}))
        # Adding sums of equal length keeps rounding small, also on a device without float64.
        while not self._sums.maxlen and self._sums and self._sums[-1].number == sums.number:
            sums = self._sums.pop().plus(sums)
        self._sums.append(sums)

    def _weigh(
        self, tensors: dict[str, Tensor], own: float | Tensor, device: torch.device
    ) -> Tensor:
        if is_capturing(device.type):
            raise GroupError(
                "A replay of this graph would not update the meter. Update it outside."
            )
        weight = as_weight(own, "mean", device).to(device)
        if isinstance(own, Tensor):  # it could not be checked without a wait
            weight = weight.where(weight >= 0, math.nan)
        self._columns.update(dict.fromkeys(tensors))
        no_value, no_weight = next(iter(tensors.values())).new_zeros(()), weight.new_zeros(())
        values = torch.stack([tensors.get(key, no_value) for key in self._columns])
        weights = torch.stack([weight if key in tensors else no_weight for key in self._columns])
        return torch.stack([values.to(weights.dtype).where(weights != 0, 0.0), weights])

    @untransformed
    def compute(
        self, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
    ) -> dict[str, float]:
        """The mean of every name that any rank has counted, in sorted order. All ranks call this.

        A name whose weights are all 0 has the mean NaN. The meter stays as it was.

        Args:
            group: The ranks that take part; by default all.
            timeout: How long to wait for them; by default the group's own timeout.
            tag: A label that must be the same on every rank.
        """
        scope = Scope(group, timeout, True, tag)
        sums = self._of_all_ranks("compute", scope, self._totals)
        return {name: mean_of(each) for name, each in sums.items()}

    @untransformed
    def state_dict(
        self, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
    ) -> dict[str, Any]:
        """All ranks' totals, as plain data that is the same on every rank. All ranks call this.

        Args:
            group: The ranks that take part; by default all. Pass the same as to `compute`.
            timeout: How long to wait for them; by default the group's own timeout.
            tag: A label that must be the same on every rank.

        Examples:
            >>> meter, resumed = Meter(), Meter()
            >>> meter.update({"loss": [1.0, 9.0][rank]})
            >>> resumed.load_state_dict(meter.state_dict())
            >>> resumed.update({"loss": [2.0, 4.0][rank]})
            >>> resumed.compute()
            rank 0: {'loss': 4.0}
            rank 1: {'loss': 4.0}
        """
        window = self._sums.maxlen or 0

        def by_age(rank: int) -> dict[str, Sum]:
            parts = (
                [*self._kept(rank), *map(self._on_host, self._sums)]
                if window
                else [self._totals(rank)]
            )
            return {
                f"{age} {k}": v for age, part in enumerate(parts[::-1]) for k, v in part.items()
            }

        sums = self._of_all_ranks("state_dict", Scope(group, timeout, True, tag), by_age)
        rows = [[int(age), name, *sums[key]] for key in sums for age, name in [key.split(" ", 1)]]
        # One text, since torch.distributed.checkpoint loads only the keys that a new meter has.
        return {
            "version": _STATE_VERSION,
            "window": window,
            "totals": json.dumps(rows, default=str),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start again from the totals of a state, which may come from any number of ranks.

        It does not communicate. Every rank must load the same state.

        Args:
            state: What `state_dict` returned.
        """
        fix = "Pass what a Meter's state_dict() returned."
        if not isinstance(state, Mapping):
            raise ArgumentError(f"state is a {type(state).__name__}. {fix}")
        if state.get("version", _STATE_VERSION) != _STATE_VERSION:
            raise ArgumentError(
                f"The state has version {state['version']!r}, and this dist-collectives reads "
                f"version {_STATE_VERSION}. Upgrade dist-collectives."
            )
        parts: dict[int, dict[str, Sum]] = {}
        try:
            window = state["window"] or None
            for age, name, total, weight in json.loads(state["totals"]):
                sums = total, weight
                parts.setdefault(age, {})[name] = sums if type(total) is float else widened(sums)
        except (KeyError, TypeError, ValueError):
            raise ArgumentError(f"The state is not a Meter's. {fix}") from None
        if window != self._sums.maxlen:
            raise ArgumentError(
                f"The state is for window={window}, but this meter has window={self._sums.maxlen}. "
                f"Load it into a Meter(window={window})."
            )
        self.reset()
        self._loaded = [parts.get(age, {}) for age in range(max(parts, default=-1), -1, -1)]

    def _kept(self, rank: int) -> list[dict[str, Sum]]:
        """This rank's share of the loaded parts that are still in the window."""
        window, count = self._sums.maxlen, len(self._loaded)
        first = max(count + len(self._sums) - window, 0) if window else 0
        return list(self._loaded[first:]) if rank == 0 else []

    def _totals(self, rank: int) -> dict[str, Sum]:
        loaded = [Updates(0, part, {}) for part in self._kept(rank)]
        return self._on_host(
            functools.reduce(Updates.plus, [*loaded, *self._sums], Updates(0, {}, {}))
        )

    def _on_host(self, sums: Updates) -> dict[str, Sum]:
        for table in sums.devices.values():
            columns = zip(self._columns, *table.tolist(), strict=False)
            found = {
                key: weighted(mean, weight) for key, mean, weight in columns if key in sums.host
            }
            sums = sums.plus(Updates(0, found, {}))
        return sums.host

    def _of_all_ranks(
        self, method: str, scope: Scope, own_sums: Callable[[int], dict[str, Sum]]
    ) -> dict[str, Sum]:
        """The ranks' sums added up, in the order of their keys."""

        def agree(turn: Turn) -> tuple[dict[str, Sum], bool]:
            mine = own_sums(turn.rank)
            keys, are_floats = sorted(mine), all(isinstance(s[0], float) for s in mine.values())
            notes = set(turn.agree(b"%d" % are_floats + digest(keys)).notes)
            if len({note[1:] for note in notes}) > 1:
                lists = set(turn.share(json.dumps(keys).encode()))
                keys = sorted({key for note in lists for key in json.loads(note)})
            return {key: mine.get(key, NOTHING) for key in keys}, min(notes).startswith(b"1")

        terms = (Term("loaded", digest(self._loaded).hex(), _SAME_STATE),) if self._loaded else ()
        own, are_floats = Turn(f"Meter.{method}", scope, terms).run(agree)
        if are_floats:
            table = torch.tensor([*own.values()], dtype=torch.float64, device=CPU)
            rows = map(tuple, run(AllReduce(), table, scope).result.tolist())
            return dict(zip(own, rows, strict=True))
        text = json.dumps([*own.values()], default=str)
        columns = zip(*map(json.loads, run(AllGather(), text, scope).result), strict=True)
        sums = [functools.reduce(added, map(widened, parts), NOTHING) for parts in columns]
        return dict(zip(own, sums, strict=True))

    def reset(self) -> None:
        """Forget this rank's updates, and any state that it has loaded."""
        self._loaded = ()
        self._sums.clear()
        self._columns.clear()


def _single(weight: Any) -> Any:
    return weight.reshape(()) if isinstance(weight, Tensor) else weight


def _scalars(values: Any) -> dict[str, float | Tensor]:
    if not isinstance(values, Mapping):
        raise ArgumentError(
            f'values is a {type(values).__name__}. Pass a dict, such as {{"loss": loss}}.'
        )
    for key in values:
        if not isinstance(key, str):
            raise ArgumentError(f"values has the key {key!r}. Use strings as names.")
    return {str.__str__(key): _scalar(f'values["{key}"]', value) for key, value in values.items()}


def _scalar(name: str, value: Any) -> float | Tensor:
    """A Python float, unless reading the value would wait for a device."""
    if isinstance(value, (float, int)):
        return float(value)
    if getattr(value, "shape", None) == ():
        try:
            tensor = to_tensor(value)
        except Refused as reason:
            raise ArgumentError(f"{name} {reason}") from None
        if not tensor.is_complex():
            return float(tensor) if tensor.is_cpu else tensor
    what = type(value).__name__ + (
        f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    )
    raise ArgumentError(
        f"{name} is a {what}, not one real number. Pass a number or a 0-d tensor, "
        "such as a mean with weight= for its number of samples."
    )
