"""A short cut for the commonest reduction: the sum or mean of a few floats on the CPU.

Python adds a few numbers sooner than torch can start to. Whether the short cut applies depends
only on what the handshake compares, so all ranks take it or none.
"""

import functools
import operator
from array import array
from typing import Any

import torch

from .._protocol.call import Call
from .._protocol.handshake import NOTE_BYTES
from .._values.raw import CPU
from .._values.value import Value

_ARRAY_CODES = {
    ("tensor", torch.float32, "cpu"): "f",
    ("tensor", torch.float64, "cpu"): "d",
    ("python", torch.float64, "cpu"): "d",
}


def _add(code: str, notes: list[bytes]) -> bytes:
    totals: array[Any] = array(code, notes[0])
    for note in notes[1:]:
        totals = array(code, map(operator.add, totals, array(code, note)))
    return totals.tobytes()


_ADD = {code: functools.partial(_add, code) for code in "fd"}


def applies(value: Value, op: str) -> bool:
    specs = value.specs
    return (
        op in ("sum", "mean")
        and 0 < len(specs) <= NOTE_BYTES // 8
        and specs[0] in _ARRAY_CODES
        and not any(value.shapes)
        and specs.count(specs[0]) == len(specs)
    )


def reduce(call: Call, value: Value, op: str) -> Any:
    """One result per leaf. The arrays round after each step, as the dtype would."""
    kind, dtype, _ = spec = value.specs[0]
    code = _ARRAY_CODES[spec]
    call.expect(value, value.shapes)
    note = array(code, map(torch.Tensor.item, value.tensors)).tobytes()
    totals: array[Any] = array(code, _ADD[code](call.agree(note, _ADD[code])))
    if op == "mean":
        totals = array(code, [total / call.size for total in totals])
    if kind == "python":
        return totals.tolist()
    if len(totals) == 1:
        return [torch.scalar_tensor(totals[0], dtype=dtype, device=CPU)]
    return torch.unbind_copy(torch.frombuffer(totals, dtype=dtype))
