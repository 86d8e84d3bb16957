"""What the ranks of one call must agree on, and the plan that a group keeps for it."""

import numbers
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._values.leaves import Spec
from .._values.spelling import digest, plain_key

# Raise it with any change in what ranks send one another. The first release counts as 0.
PROTOCOL_VERSION = 3
HEADER = struct.Struct("<8s8sIB3s")

Options = dict[str, Hashable]
ANY_VALUE = bytes(8)

_MOST_PLANS = 512
_MOST_CHARACTERS = 1 << 20  # in the text of their requests, since a value may have any size


class Term(NamedTuple):
    """Something that the ranks must agree on, which a library adds to a call.

    Attributes:
        name: How an error shows it.
        value: A number, a string, None or a tuple of those.
        fix: The last sentence of the error, if the ranks differ in this.
        names_leaves: The value is a tuple of positions in `flatten(x)`, to be shown as paths.
    """

    name: str
    value: Hashable = None
    fix: str = ""
    names_leaves: bool = False


class Request(NamedTuple):
    """A call without its data, its tag and any length that may differ between ranks.

    It is read from the arguments in every call, so a plan that is found by it cannot be stale.

    Attributes:
        form: The value's nesting. None agrees with any value.
        shapes: For each leaf, as much of its shape as must agree.
    """

    function: str
    options: tuple[tuple[str, Hashable], ...]
    terms: tuple[Term, ...]
    form: Hashable = None
    specs: tuple[Spec, ...] = ()
    shapes: tuple[Any, ...] | None = None


class Header(NamedTuple):
    """How a request opens a handshake's packet, in every version."""

    call_digest: bytes
    value_digest: bytes
    note_bytes: int
    version: int
    site_digest: bytes  # of the caller's line


def header_of(packet: bytes) -> Header:
    return Header._make(HEADER.unpack_from(packet))


class Plan(NamedTuple):
    """What follows from a request: the digests that ranks compare, and how its data is packed."""

    request: Request
    call_digest: bytes
    value_digest: bytes
    layout: Any


# A request or the tuple that equals it, a function or None, and that function's other arguments.
_Key = tuple[tuple[Any, ...], Callable[..., object] | None, tuple[Hashable, ...]]


class Plans(dict[_Key, Plan]):
    """A group's plans, each made on first use. All are dropped when they outgrow a limit.

    A layout is `lay_out(specs, shapes, *facts)`, and must depend on nothing else.
    """

    _characters = 0

    def __missing__(self, key: _Key) -> Plan:
        request, lay_out, facts = Request(*key[0]), key[1], key[2]
        function, options, terms, form, specs, shapes = request
        # Equal requests share a plan, so 1 and 1.0, or a torch.Size and its tuple, have one text.
        call = repr(plain_key((function, options, tuple([term[:2] for term in terms]))))
        value = repr((form, specs, [tuple(s) if isinstance(s, tuple) else s for s in shapes or ()]))
        layout = lay_out(specs, shapes, *facts) if lay_out else None
        plan = Plan(request, digest(call), ANY_VALUE if form is None else digest(value), layout)
        if len(self) >= _MOST_PLANS or self._characters > _MOST_CHARACTERS:
            self.clear()
            self._characters = 0
        self._characters += len(call) + len(value)
        self[key] = plan
        return plan


def with_tag(call_digest: bytes, tag: object) -> bytes:
    """Not part of a plan, since a backward's tag is new in every step."""
    return digest((call_digest.hex(), tag if type(tag) is str else plain_key(plain_tag(tag))))


def nesting_digest(form: Hashable) -> str:
    """Equal for values that differ only in their leaves."""
    return digest(form).hex()


def plain_tag(tag: object) -> Hashable:
    if isinstance(tag, tuple):
        return repr(plain_key(tag))
    if tag is None or isinstance(tag, (str, int, float)):
        return tag
    if isinstance(tag, numbers.Real):  # NumPy's
        return int(tag) if isinstance(tag, numbers.Integral) else float(tag)
    raise ArgumentError(f"tag is a {type(tag).__name__}. Pass a string or a number.")
