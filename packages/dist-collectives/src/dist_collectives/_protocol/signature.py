"""What the ranks of one call must agree on, and its digests. Only an error turns it into text."""

import hashlib
import numbers
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .._cache import size_bounded_cache
from .._errors import ArgumentError
from .._values.spelling import plain_key

# Raise it with any change in what ranks send one another. The first release counts as 0.
PROTOCOL_VERSION = 2
# It opens a call's packet, and never changes: the digest of the call, the digest of the value, the
# length of the note that follows, the version, and the digest of the caller's line.
HEADER = struct.Struct("<8s8sIB3s")

Options = dict[str, Hashable]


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


class Signature(NamedTuple):
    """A call, apart from its value and its tag."""

    function: str
    options: tuple[tuple[str, Hashable], ...]
    terms: tuple[tuple[str, Hashable], ...]


def version_of(packet: bytes) -> int:
    return int(HEADER.unpack_from(packet)[3])


def _hash(data: object) -> bytes:
    return hashlib.blake2b(repr(data).encode(errors="backslashreplace"), digest_size=8).digest()


# Arguments that are equal share an entry of these caches, so they must give one digest. That
# holds for 1 and 1.0, and for a torch.Size and its tuple.
@size_bounded_cache
def call_digest(signature: Signature) -> bytes:
    return _hash(plain_key(signature))


@size_bounded_cache
def value_digest(form: Hashable, specs: Hashable, shapes: Sequence[Hashable] | None) -> bytes:
    return _hash((form, specs, [tuple(s) if isinstance(s, tuple) else s for s in shapes or ()]))


def with_tag(digest: bytes, tag: Hashable) -> bytes:
    """Not cached, since a backward's tag is new in every step."""
    return _hash((digest, plain_key(tag)))


def nesting_digest(form: Hashable) -> str:
    """Equal for values that differ only in their leaves."""
    return value_digest(form, (), None).hex()


def plain_tag(tag: object) -> Hashable:
    if isinstance(tag, tuple):
        return repr(plain_key(tag))
    if tag is None or isinstance(tag, (str, int, float)):
        return tag
    if isinstance(tag, numbers.Real):  # NumPy's
        return int(tag) if isinstance(tag, numbers.Integral) else float(tag)
    raise ArgumentError(f"tag is a {type(tag).__name__}. Pass a string or a number.")
