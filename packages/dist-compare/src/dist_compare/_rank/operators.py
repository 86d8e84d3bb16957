"""Watch torch's operators: record random draws, or give one process those of all ranks."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

from .._records import Draw, Draws, Record
from .._tensors import CPU, generator_state, is_dtensor
from .session import script_line

_HALVES = torch.bfloat16, torch.float16
_GATHERS = "allgather_", "_allgather_base_"


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own work and a loader's, whose draws are not the step's."""
    with _python_dispatch._disable_current_modes(), torch.no_grad():
        yield


class Watcher(_python_dispatch.TorchDispatchMode):
    """Calls `on_draw` with each draw's place and result, which it may overwrite."""

    supports_higher_order_operators = True

    def __init__(self, on_draw: Callable[[str, Draw], None], record: Record) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_draw, self._record = on_draw, record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, record = func.__name__.partition(".")[0], self._record
        if isinstance(result, Tensor):
            if result.dtype in _HALVES and record.precision is not torch.bfloat16:
                record.precision = result.dtype
            is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
            if is_random and not (result.is_meta or is_dtensor(result)):
                numbers = [x for x in args if isinstance(x, (int, float))]
                if name == "multinomial":  # its first number is a length, as in a shape
                    del numbers[:1]
                state = generator_state(result.device, (kwargs or {}).get("generator"))
                self._on_draw(f"{name} at {script_line()}", Draw(result, repr(numbers), state))
        elif name in _GATHERS:  # FSDP's are flat, and those of objects are bytes
            tensors = [x for x in _pytree.tree_leaves(args[1]) if isinstance(x, Tensor)]
            record.has_gather |= any(x.is_floating_point() and x.ndim > 1 for x in tensors)
        return result


def keep(draws: Draws, place: str, draw: Draw) -> None:
    draws.setdefault(place, []).append(
        draw._replace(values=draw.values.detach().to(CPU, copy=True))
    )


class Replayer:
    """Overwrites each draw with the ranks' draws that have the same place and number.

    `choices` are lists of the ranks' draws, in the order of the rows. It uses the first that fits.
    """

    def __init__(
        self, choices: Sequence[Sequence[Draws]], record: Record, in_sequence: bool
    ) -> None:
        self._choices, self._record, self._in_sequence = choices, record, in_sequence
        self._counts = Counter[str]()

    def __call__(self, place: str, draw: Draw) -> None:
        number = self._counts[place]
        self._counts[place] += 1
        for ranks in self._choices:
            lists = [each[place] for each in ranks if place in each]
            if self._in_sequence and lists:  # one rank's micro-batch after the other
                found = lists[number % len(lists)][number // len(lists) :][:1]
            else:
                found = [each[number] for each in lists if number < len(each)]
            if found and all(each.settings == draw.settings for each in found):
                parts, target = [each.values for each in found], draw.values.detach()
                if all(p.shape == target.shape and p.equal(parts[0]) for p in parts):
                    target.copy_(parts[0])
                    return
                if join_rows(parts, target):
                    self._record.joined.add(place)
                    return
        self._record.unreplayed.add(place)


def join_rows(parts: Sequence[Tensor], target: Tensor) -> bool:
    """Along the dim whose lengths add up. In the others, a rank's batch may have less padding."""
    if any(part.ndim != target.ndim for part in parts):
        return False
    lengths = list(zip(*[part.shape for part in parts], strict=True))
    for dim in range(target.ndim):
        due = [sum(each) if at == dim else max(each) for at, each in enumerate(lengths)]
        if due == list(target.shape):
            for part, rows in zip(parts, torch.split(target, [*lengths[dim]], dim), strict=True):
                rows[tuple(map(slice, part.shape))].copy_(part)
            return True
    return False
