"""A short cut for the commonest reduction: the sum or mean of a few floats on the CPU.

Python adds a few numbers sooner than torch can start to. Whether the short cut applies depends
only on what the handshake compares, so all ranks take it or none. A training loop repeats such a
call, so the first one leaves a plan, and the later ones only have to read their numbers.
"""

import functools
import operator
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._protocol.call import Call
from .._protocol.handshake import NOTE_BYTES, Opening
from .._protocol.signature import Options
from .._protocol.state import SharedState
from .._values.leaves import Spec, common_spec, common_specs
from .._values.raw import CPU
from .._values.value import Value
from .weights import equal_share

_ARRAY_CODES = {
    ("tensor", torch.float32, "cpu"): "f",
    ("tensor", torch.float64, "cpu"): "d",
    ("python", torch.float64, "cpu"): "d",
}
_FLOAT: Spec = ("python", torch.float64, "cpu")
_LONGEST_VECTOR = 16  # Python pays for each number, and torch hardly does
_MOST_PLANS = 128
_NDIM = operator.attrgetter("ndim")


class _Plan(NamedTuple):
    """For a number, a short vector or a flat dict of numbers. `keys` are in the note's order."""

    opening: Opening | None  # None in a world of one
    options: Options
    keys: Sequence[str] | None
    is_vector: bool


_plans: dict[Hashable, _Plan] = {}


def _add(code: str, notes: list[bytes]) -> bytes:
    totals: array[Any] = array(code, notes[0])
    for note in notes[1:]:
        totals = array(code, map(operator.add, totals, array(code, note)))
    return totals.tobytes()


_ADD = {code: functools.partial(_add, code) for code in "fd"}


def _is_short_vector(shape: Sequence[int]) -> bool:
    """Such as the usual `torch.tensor([total, count])`."""
    return len(shape) == 1 and 0 < shape[0] <= _LONGEST_VECTOR


def applies(value: Value, op: str) -> bool:
    specs = value.specs
    return (
        op in ("sum", "mean")
        and 0 < len(specs) <= NOTE_BYTES // 8
        and specs[0] in _ARRAY_CODES
        and (not any(value.shapes) or (len(specs) == 1 and _is_short_vector(value.shapes[0])))
        and specs.count(specs[0]) == len(specs)
    )


def reduce(call: Call, value: Value, op: str) -> Any:
    """One result per leaf. The arrays round after each step, as the dtype would."""
    spec = value.specs[0]
    code = _ARRAY_CODES[spec]
    call.expect(value, value.shapes)
    factor, divisor = equal_share(call, op)
    is_vector = bool(value.shapes[0])
    numbers = value.tensors[0].tolist() if is_vector else map(Tensor.item, value.tensors)
    notes = call.agree(_note(code, numbers, factor), _ADD[code])
    if (key := _plan_key(call, value.x, op)) and key[-1] == spec:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        keys = value.form[0] and value.form[0][1]
        _plans[key] = _Plan(call.opening, call.options, keys, is_vector)
    return _results(notes, spec, divisor, is_vector)


def _plan_key(call: Call, x: Any, op: object) -> tuple[Any, ...] | None:
    """All that a call's plan depends on, with the spec last; None if it cannot have one."""
    scope = call.scope
    is_plain = scope.tag is None and scope.timeout is None and scope.check is True
    if call.terms or not is_plain or type(op) is not str:
        return None
    if type(x) is Tensor:
        spec = common_spec(x) if x.ndim < 2 else None
        if spec is None or (x.ndim and not _is_short_vector(x.shape)):
            return None
        return call.function, call.size > 1, op, x.shape, spec
    keys, leaves = (tuple(x), list(x.values())) if type(x) is dict else (None, [x])
    if not 0 < len(leaves) <= NOTE_BYTES // 8 or (keys and set(map(type, keys)) != {str}):
        return None
    if type(leaves[0]) is float:
        spec = _FLOAT if set(map(type, leaves)) == {float} else None
    else:
        specs = common_specs(leaves)
        spec = specs[0] if specs and not any(map(_NDIM, leaves)) else None
    return spec and (call.function, call.size > 1, op, keys, spec)


def repeat(call: Call, x: Any, op: object) -> Any:
    """The result of a checked, unweighted `all_reduce` if it has a plan, and otherwise None."""
    state, key = call.state, _plan_key(call, x, op)
    plan = _plans.get(key)
    if key is None or plan is None:
        return None
    opening, options, keys, is_vector = plan
    spec, leaves = key[-1], [x] if keys is None else map(x.__getitem__, keys)
    numbers = x.tolist() if is_vector else leaves if spec is _FLOAT else map(Tensor.item, leaves)
    factor, divisor = equal_share(call, "mean") if op == "mean" else (1, 1)
    note = _note(_ARRAY_CODES[spec], numbers, factor)
    call.options = options
    notes: list[bytes] | None = [note]
    if opening and isinstance(state, SharedState):
        notes = call.shake_hands(state, opening, note)
    if notes is None:
        value = Value(x)
        call.expect(value, value.shapes)
        notes = call.resolve(note)
    results = _results(notes, spec, divisor, is_vector)
    return results[0] if keys is None else x | dict(zip(keys, results, strict=True))


def _note(code: str, numbers: Iterable[Any], factor: Any) -> bytes:
    return array(code, numbers if factor == 1 else [n * factor for n in numbers]).tobytes()


def _results(notes: list[bytes], spec: Spec, divisor: Any, is_vector: bool) -> Any:
    (kind, dtype, _), code = spec, _ARRAY_CODES[spec]
    totals: array[Any] = array(code, _add(code, notes) if len(notes) > 1 else notes[0])
    if divisor != 1:
        totals = array(code, [total / divisor for total in totals])
    if kind == "python":
        return totals.tolist()
    if is_vector:
        return [torch.frombuffer(totals, dtype=dtype).clone()]
    if len(totals) == 1:
        return [torch.scalar_tensor(totals[0], dtype=dtype, device=CPU)]
    return torch.unbind_copy(torch.frombuffer(totals, dtype=dtype))
