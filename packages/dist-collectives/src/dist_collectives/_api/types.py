"""Types of the public overloads."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from torch import Tensor

from .._protocol.group import Group, Tag, Timeout

T = TypeVar("T")
K = TypeVar("K")
Number = TypeVar("Number", int, float, complex)
Tensors = TypeVar("Tensors", bound=Mapping[Any, Tensor] | Sequence[Tensor])


class Keywords(TypedDict, total=False):
    """The keywords that every function taking `x` or `chunks` shares."""

    group: Group
    timeout: Timeout
    check: bool
    tag: Tag
