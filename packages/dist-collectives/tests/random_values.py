"""Seeded random nestings, and what one process would compute from all ranks' values."""

import collections
import dataclasses
import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
REAL = [*FLOATS, *INTEGERS, torch.bool]
DTYPES = [*REAL, torch.complex64, torch.complex128]
NUMPY = {torch.float16, torch.float32, torch.float64, torch.bool, *INTEGERS, *DTYPES[-2:]}
NUMBERS = {torch.int64: int, torch.float64: float, torch.bool: bool, torch.complex128: complex}


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Record:
    one: object
    other: object


class Table(Mapping):
    def __init__(self, entries):
        self._entries = dict(entries)

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Registered:
    def __init__(self, parts):
        self.parts = list(parts)

    def __iter__(self):
        return iter(self.parts)


_pytree.register_pytree_node(Registered, lambda x: (x.parts, None), lambda xs, _: Registered(xs))
MAPPINGS = [dict, dict, collections.OrderedDict, Table]
SEQUENCES = [list, list, tuple, collections.deque, Registered]


class Leaf:
    """The part of a leaf that ranks share."""

    def __init__(self, rng, dtypes, least_dims, text=False):
        self.dtype = rng.choice(dtypes)
        self.shape = [rng.choice([0, 1, 2, 3, 3, 17]) for _ in range(rng.randint(least_dims, 3))]
        kinds = ["tensor"] * 3 + ["array"] * (self.dtype in NUMPY)
        if not self.shape:
            kinds += ["numpy"] * (self.dtype in NUMPY) + ["python"] * 3 * (self.dtype in NUMBERS)
        self.kind = rng.choice(kinds)
        self.on_host = rng.random() < 0.3
        if text and rng.random() < 0.2:
            self.kind, self.shape = rng.choice(["str", "bytes"]), []

    def draw(self, rng, shape):
        if self.kind in ("str", "bytes"):
            text = "".join(rng.choices("a\0é€😀", k=rng.choice([0, 1, 5, 900])))
            return text if self.kind == "str" else text.encode()
        generator = torch.Generator().manual_seed(rng.getrandbits(32))

        def integers(low, high):
            return torch.randint(low, high, shape, generator=generator, device="cpu")

        tensor = integers(-3, 4) if self.dtype.is_signed else integers(0, 4)
        if self.dtype.is_complex:
            tensor = tensor + 1j * integers(-3, 4)
        tensor = _restride(rng, tensor.to(self.dtype))
        if self.kind == "tensor":
            return tensor if self.on_host else tensor.to(torch.get_default_device())
        array = tensor.resolve_conj().numpy()
        return (
            array if self.kind == "array" else array[()] if self.kind == "numpy" else array.item()
        )


def _restride(rng, tensor):
    """The same values, laid out in another way."""
    how = rng.choice(["plain", "transposed", "gaps", "conjugated"])
    if how == "transposed" and tensor.ndim > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if how == "gaps":
        return tensor.new_zeros((*tensor.shape, 3))[..., 1].copy_(tensor)
    if how == "conjugated" and tensor.is_complex():
        return tensor.conj().resolve_conj().conj()
    return tensor


def random_form(rng, dtypes=DTYPES, least_dims=0, depth=2, text=False):
    kind = rng.choice(["leaf"] * 3 + ["keys", "items", "items", "pair", "record"] * (depth > 0))
    if kind == "leaf":
        return Leaf(rng, dtypes, least_dims, text)
    count = 2 if kind in ("pair", "record") else rng.randint(0, 3)
    children = [
        None if rng.random() < 0.1 else random_form(rng, dtypes, least_dims, depth - 1, text)
        for _ in range(count)
    ]
    if kind == "keys":
        keys = rng.sample(
            ["a", "b", 7, (1, "x"), None, frozenset(), frozenset([("y", 2), 3])], count
        )
        return rng.choice(MAPPINGS)(zip(keys, children, strict=True))
    if kind == "items":
        return rng.choice(SEQUENCES)(children)
    return (Pair if kind == "pair" else Record)(*children)


def each(function, form, *values):
    """Apply `function(leaf, *values' leaves)` throughout a form."""
    if form is None or isinstance(form, Leaf):
        return form and function(form, *values)
    if isinstance(form, Mapping):
        return type(form)({k: each(function, form[k], *(v[k] for v in values)) for k in form})
    if isinstance(form, Record):
        return Record(**each(function, vars(form), *map(vars, values)))
    children = [each(function, *leaves) for leaves in zip(form, *values, strict=True)]
    return Pair(*children) if isinstance(form, Pair) else type(form)(children)


def draw(rng, form, ragged=None):
    """One rank's value. `ragged` is a dim whose length is this rank's own, or "all"."""

    def leaf(spec):
        shape = list(spec.shape)
        for dim in range(len(shape)):
            if ragged == "all" or (ragged is not None and dim == ragged % len(shape)):
                shape[dim] = rng.choice([0, 1, 2, 5])
        return spec.draw(rng, shape)

    value = each(leaf, form)
    if isinstance(value, Mapping):  # each rank has its own order of keys
        value = type(value)(rng.sample(list(value.items()), len(value)))
    return value


def cases(count):
    return (random.Random(seed) for seed in range(count))


def _wide(x):
    """As NumPy's float64 or complex128, in which these small numbers are exact."""
    if isinstance(x, torch.Tensor):
        x = x.cpu().resolve_conj().to(torch.complex128 if x.is_complex() else torch.float64).numpy()
    return np.asarray(x, dtype=complex if np.iscomplexobj(x) else float)


def _like(leaf, array, dtype, own):
    tensor = torch.from_numpy(np.array(array))
    tensor = (tensor if dtype.is_floating_point or dtype.is_complex else tensor.long()).to(dtype)
    if leaf.kind == "tensor":
        return tensor.to(own.device)
    if leaf.kind == "python":
        return tensor.tolist()
    return tensor.numpy() if leaf.kind == "array" else tensor.numpy()[()]


def concatenated(form, values, dim=0, stack=False, pad=None):
    def leaf(spec, *parts):
        if spec.kind in ("python", "numpy", "str", "bytes"):
            return list(parts)
        arrays = [_wide(part) for part in parts]
        if pad is not None and spec.shape:
            widest = np.max([array.shape for array in arrays], axis=0)
            gaps = [widest - array.shape for array in arrays]
            for gap in [] if stack else gaps:
                gap[dim] = 0
            arrays = [
                np.pad(array, [(0, n) for n in gap], constant_values=pad)
                for array, gap in zip(arrays, gaps, strict=True)
            ]
        join = np.stack if stack or not spec.shape else np.concatenate
        return _like(spec, join(arrays, dim if spec.shape else 0), spec.dtype, parts[0])

    return each(leaf, form, *values)


def reduced(form, values, op, weights=None, part=lambda array: array):
    def leaf(spec, *parts):
        stacked = np.stack([_wide(part) for part in parts])
        dtype, exact = spec.dtype, spec.dtype in (*INTEGERS, torch.bool)
        if op in ("any", "all"):
            dtype = torch.bool
        elif exact and op == "mean":
            dtype = torch.float64
        elif dtype == torch.bool and op in ("sum", "prod"):
            dtype = torch.int64
        if weights:
            total = np.tensordot(weights, stacked, 1) / sum(weights)
        else:
            total = getattr(np, op)(stacked, axis=0)
        return _like(spec, part(total), dtype, parts[0])

    return each(leaf, form, *values)


def assert_same(got, expected, tolerance=0.0):
    """Equal in nesting, kinds, dtypes, devices and shapes, and in values up to rounding."""
    assert type(got) is type(expected)
    if isinstance(expected, Record):
        assert_same(vars(got), vars(expected), tolerance)
    elif isinstance(expected, (str, bytes)):
        assert got == expected
    elif isinstance(expected, Mapping):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_same(got[key], expected[key], tolerance)
    elif isinstance(expected, tuple(SEQUENCES)):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other, tolerance)
    elif expected is not None:
        for attribute in ("dtype", "shape", "device"):
            assert getattr(got, attribute, None) == getattr(expected, attribute, None)
        dtype = getattr(expected, "dtype", None)
        coarse = "float8" in str(dtype) or "float16" in str(dtype)
        tolerance = math.sqrt(tolerance) * 130 if coarse else tolerance
        np.testing.assert_allclose(_wide(got), _wide(expected), tolerance, tolerance)
