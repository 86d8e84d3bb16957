"""Type variables of the public overloads."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
K = TypeVar("K")
Number = TypeVar("Number", int, float, complex)
Tensors = TypeVar("Tensors", bound=Mapping[Any, Tensor] | Sequence[Tensor])
