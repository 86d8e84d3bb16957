"""Bring the values of a reduction or a gather to one form, if the handshake finds that they differ.

Numbers of different kinds take the wider type. In a reduction, a rank that passed None takes the
others' form, filled with what leaves their result unchanged.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.request import Header, nesting_digest
from .._protocol.turn import Turn
from .._values import skeleton
from .._values.leaves import TEXT, Spec, dtype_name, restore
from .._values.memory import CPU, has_float64
from .._values.nesting import Value, unflatten
from .messages import own_device

_KINDS = ["python", "numpy", "array", "tensor"]  # the result is of the last that any rank passed
_NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def convert(turn: Turn, value: Value, headers: Sequence[Header]) -> Any:
    """What this rank is to pass in place of its value. If nothing fits, all ranks raise."""
    op, digests = turn.options.get("op"), [header.value_digest for header in headers]
    form: list[Any] = []
    if digests.index(digests[turn.rank]) == turn.rank and value.x is not None:
        form = [*skeleton.describe(value), nesting_digest(value.form), value.shapes]
    notes = turn.share(json.dumps(form).encode() if form else b"")
    forms = {digest: json.loads(n) for digest, n in zip(digests, notes, strict=True) if n}
    descriptions, refusals, nestings, shapes = zip(*forms.values(), strict=True)
    idle = {rank for rank, digest in enumerate(digests) if op and digest not in forms}
    if len(set(nestings)) > 1 or (op and any(each != shapes[0] for each in shapes)):
        raise turn.explain(headers)
    given = [skeleton.Described(description) for description in descriptions]
    columns = list(zip(*[each.specs for each in given], strict=True))
    specs = list(filter(None, map(_common_spec, columns, zip(*shapes, strict=True))))
    if len(specs) < len(columns):
        raise turn.explain(headers)
    changes = [(old, new) for i, new in enumerate(specs) for old in columns[i] if old != new]
    # A library that adds terms counts on getting a tensor exactly where it passed one.
    adds_tensors = idle or any(new[0] == "tensor" != old[0] for old, new in changes)
    if not (idle or changes) or (turn.terms and adds_tensors):
        raise turn.explain(headers)
    if idle and refusals[0]:
        raise ArgumentError(refusals[0])
    if any(place != "cpu" for _, _, place in specs):
        turn.transport("device")  # which settles this rank's device
    turn.start_again(idle)
    if turn.rank in idle:
        pairs = zip(specs, shapes[0], strict=True)
        given[0].specs = tuple(specs)
        return given[0].rebuild([_neutral(turn, str(op), spec, shape) for spec, shape in pairs])
    leaves = [_widened(turn, value, index, specs[index]) for index in range(len(value.specs))]
    return unflatten(value.x, leaves)


def _common_spec(specs: Sequence[Spec], shapes: Sequence[Sequence[int]]) -> Spec | None:
    if len(set(specs)) == 1:
        return specs[0]
    tensors = {spec for spec in specs if spec[0] == "tensor"}
    if any(shapes) or len(tensors) > 1 or any(kind in TEXT for kind, _, _ in specs):
        return None
    kind = max(["python" if kind == "int" else kind for kind, _, _ in specs], key=_KINDS.index)
    dtype = functools.reduce(_wider, [torch.int64 if k == "int" else d for k, d, _ in specs])
    if (kind, dtype) == ("python", torch.int64):
        return next(spec for spec in specs if spec[0] == "int")
    return kind, dtype, tensors.pop()[2] if tensors else "cpu"


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _wider(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    if one == other or torch.bool in (one, other):
        return other if one == torch.bool else one
    widest = torch.complex128 if one.is_complex or other.is_complex else torch.float64
    if _is_integer(one) != _is_integer(other):  # torch would put an int64 into a float16
        return widest
    try:
        return torch.promote_types(one, other)
    except RuntimeError:  # it has no rules for float8 and the wide unsigned integers
        return torch.int64 if _is_integer(one) else widest


def _available(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return _NARROW[dtype] if dtype in _NARROW and not has_float64(device) else dtype


def _widened(turn: Turn, value: Value, index: int, spec: Spec) -> Any:
    (kind, dtype, place), own, tensor = spec, value.specs[index], value.tensors[index]
    if own == spec:
        return value.leaves[index]
    device = tensor.device if own[0] == "tensor" else own_device(turn, place)
    dtype = _available(dtype, device)
    if own[0] == "tensor" and own[1] != torch.uint64:
        return tensor.to(dtype)
    number = restore(tensor, "int" if own[0] == "int" else "python")
    if kind == "int":
        return int(number)
    if _is_integer(dtype) and number > torch.iinfo(dtype).max:
        fix = "Pass Python integers on every rank."
        raise value.error(index, f"is too large for the ranks' common {dtype_name(dtype)}. {fix}")
    number = number if _is_integer(dtype) else number + 0.0
    result = torch.full((), number, dtype=dtype, device=device)
    return result if kind == "tensor" else restore(result, kind)


def _neutral(turn: Turn, op: str, spec: Spec, shape: Sequence[int]) -> Tensor | int:
    kind, dtype, place = spec
    number: Any = int(op in ("prod", "all"))
    if op in ("min", "max"):
        number = _ends(spec)[op == "min"]
    if kind == "int":
        return int(number)
    device = own_device(turn, place)
    return torch.full((), number, dtype=_available(dtype, device), device=device).expand(
        tuple(shape)
    )


def _ends(spec: Spec) -> tuple[float, float]:
    """The least and the greatest value that such a leaf can have."""
    kind, dtype, _ = spec
    if kind == "int":
        return -(2**63), 2**64 - 1
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point and torch.tensor(math.inf, device=CPU).to(dtype).float().isinf():
        return -math.inf, math.inf
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max
