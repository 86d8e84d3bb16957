"""One collective call: its turn on the group, its handshake, and failing together."""

import contextlib
import functools
import hashlib
import json
import re
import struct
from collections.abc import Hashable, Sequence
from types import TracebackType
from typing import NamedTuple

import dist_world

from . import _mismatch
from ._channel import channel_for
from ._errors import ArgumentError, DeviceError, GroupError, MismatchError
from ._group import Group, Pinned, Tag, Timeout, name_ranks
from ._memory import empty_bytes, read, wrap
from ._transport.base import PACKET_BYTES, Transport
from ._transport.negotiation import OFFER_BYTES
from ._value import Value

_HEADER = struct.Struct("<8s8sQ")  # digest of the call, digest of the value, length of the note
_HEADER_BYTES = _HEADER.size
NOTE_BYTES = PACKET_BYTES - OFFER_BYTES - _HEADER_BYTES
_ANY_VALUE = bytes(8)
_INVALID = b"\xff" * 8
_LONGEST_TIMEOUT = 1e8  # backends overflow on infinity


@functools.lru_cache(maxsize=256)
def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()


@functools.lru_cache(maxsize=64)
def _value_digest(form: Hashable, specs: Hashable, shapes: Sequence[Hashable] | None) -> bytes:
    # A torch.Size and its tuple are one key of this cache, so they must give one text.
    plain = [tuple(shape) if isinstance(shape, tuple) else shape for shape in shapes or ()]
    return _digest.__wrapped__(repr((form, specs, plain)))


def _without_device_numbers(text: str) -> str:
    """Each rank has a device of its own, so `cuda:0` here says what `cuda:1` says there."""
    return re.sub(r"(?<=[a-z]):\d+", "", text)


class Scope(NamedTuple):
    """The keywords that all collectives share."""

    group: "Group | Pinned" = None
    timeout: Timeout = None
    check: bool = True
    tag: Tag = None


class Call:
    """The context of one call. Validate, `expect` the value, `agree`, then move the data.

    An exception before `agree` reaches every rank through the handshake. After it, only errors
    that all ranks raise alike leave the group usable.
    """

    def __init__(
        self,
        name: str,
        group: "Group | Pinned",
        timeout: Timeout,
        check: bool = True,
        tag: Tag = None,
    ) -> None:
        self.channel = channel = channel_for(group)
        self.rank, self.size, self.check = channel.rank, channel.size, check
        self.timeout = channel.timeout
        self.name, self.options = name, ""
        self.without_value: list[int] = []  # the ranks that passed None, if others did not
        self._tag, self._given_timeout = tag, timeout
        self._value: Value | None = None
        self._shapes: Sequence[Hashable] | None = None
        self._value_digest = _ANY_VALUE
        self._started = False
        channel.require_usable()
        if check and channel.is_capturing():
            raise GroupError(
                f"A checked {name} cannot be captured in a CUDA graph, as its handshake runs on "
                "the host. Pass check=False, or move the call out of the capture."
            )
        active = dist_world.active_ranks()
        if active is not None and channel.size > 1:
            excluded = [rank for rank in channel.ranks if rank not in active]
            if excluded:
                raise GroupError(
                    f"{name} would wait for ever for {name_ranks(excluded)}: it is inside code "
                    f"that only {name_ranks(active)} run. Move it out of that code, or use "
                    "`with dist_world.standalone():` to act alone."
                )

    @property
    def text(self) -> str:
        """The call as messages show it. Ranks must agree on it to the letter."""
        if self._tag is None:
            return f"{self.name}({self.options})"
        tag = f'tag="{self._tag}"' if isinstance(self._tag, str) else f"tag={self._tag!r}"
        return f"{self.name}({self.options}{', ' if self.options else ''}{tag})"

    def expect(
        self, value: Value, shapes: tuple[Hashable, ...] | None, *, optional: bool = False
    ) -> None:
        """Require this nesting and these dtypes on every rank, and as much of `shapes` as given.

        If the value is `optional`, None agrees with anything.
        """
        self._value, self._shapes = value, shapes
        if self.size > 1 and self.check and not (optional and value.x is None):
            self._value_digest = _value_digest(value.form, value.specs, shapes)
        if value.device is not None:
            self.channel.adopt(value.device)
        if not self.check and self.channel.is_capturing():
            self._require_capturable(value)

    def _require_capturable(self, value: Value) -> None:
        for index, (_, _, place) in enumerate(value.specs):
            if place == "cpu":
                reason = "is on the CPU, so a replay of this graph would not send it again."
                fix = "Pass tensors on the device, or move the call out of the capture."
                raise GroupError(str(value.error(index, f"{reason} {fix}")))
        if value.specs and self.channel.device.device.type == "cpu":
            raise GroupError(
                f"This {self.name} cannot be captured in a graph, as the group sends device "
                'tensors through the host. Use the "nccl" backend, or move it out of the capture.'
            )

    def transport(self, device_type: str) -> Transport:
        """The route for leaves on such a device. All ranks must ask at the same point."""
        if device_type == "cpu":
            self.channel.open_host(self.timeout)
            return self.channel.host
        if self.check:  # without a handshake, every rank has a tensor that shows its device
            self.channel.open_device(self.timeout)
        return self.channel.device

    def agree(self, note: bytes = b"") -> list[bytes]:
        """The handshake: every rank's note. One longer than NOTE_BYTES costs a second round."""
        if self._given_timeout is not None:
            self._read_timeout()
        if self._tag is not None and not isinstance(self._tag, (str, int, float, tuple)):
            raise ArgumentError(f"tag is a {type(self._tag).__name__}. Pass a string or a number.")
        call_digest = _digest(self.text)
        self._begin()
        if not self.check:
            return []
        if self.size == 1:
            return [note]
        packets = self._meet(call_digest, self._value_digest, note)
        if len({packet[:_HEADER_BYTES] for packet in packets}) == 1 and len(note) <= NOTE_BYTES:
            return [packet[_HEADER_BYTES : _HEADER_BYTES + len(note)] for packet in packets]
        values = [packet[8:16] for packet in packets]
        same_call = all(packet.startswith(call_digest) for packet in packets)
        if not same_call or len({*values, _ANY_VALUE}) > 2:
            raise self._explain(packets, None)
        self.without_value = [rank for rank, digest in enumerate(values) if digest == _ANY_VALUE]
        return self._notes(packets, note)

    def share(self, note: bytes) -> list[bytes]:
        """Every rank's note again, later in the call."""
        return self._notes(self._meet(_INVALID, _ANY_VALUE, note), note)

    def _read_timeout(self) -> None:
        try:
            seconds = dist_world.timeout_seconds(self._given_timeout)
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        self.timeout = self.timeout if seconds is None else min(seconds, _LONGEST_TIMEOUT)

    def _begin(self) -> None:
        self.channel.begin()
        self._started = True

    def _meet(self, call_digest: bytes, value_digest: bytes, note: bytes) -> list[bytes]:
        header = _HEADER.pack(call_digest, value_digest, len(note))
        return self.channel.meet(header + note if len(note) <= NOTE_BYTES else header, self.timeout)

    def _notes(self, packets: Sequence[bytes], mine: bytes) -> list[bytes]:
        lengths = [_HEADER.unpack_from(packet)[2] for packet in packets]
        start = _HEADER_BYTES
        if max(lengths) <= NOTE_BYTES:
            return [p[start : start + length] for p, length in zip(packets, lengths, strict=True)]
        host = self.channel.host
        everything = empty_bytes(sum(lengths), host.device)
        host.gather(wrap(mine).to(host.device), everything, lengths, self.timeout)
        return [read(note) for note in everything.cpu().split_with_sizes(lengths)]

    def _explain(self, packets: Sequence[bytes], error: Exception | None) -> Exception:
        """Fetch what each rank called. Unchanged `error` if it is the same on every rank."""
        digests = [packet[:16] for packet in packets]
        # Ranks with equal digests have equal outlines, so only the first of them sends one.
        speaks = digests.index(digests[self.rank]) == self.rank and error is None
        outline = _mismatch.outline(self._value, self._shapes) if speaks and self._value else []
        mine = _mismatch.Account(
            self.text,
            _mismatch.call_site(),
            f"{type(error).__name__}: {error}" if error else "",
            outline,
        )
        notes = self.share(json.dumps(mine).encode())
        accounts = [_mismatch.Account(*json.loads(note)) for note in notes]
        if error and len({_without_device_numbers(account.error) for account in accounts}) == 1:
            return error
        first: dict[bytes, _mismatch.Account] = {}
        accounts = [
            account._replace(outline=first.setdefault(digest, account).outline)
            for digest, account in zip(digests, accounts, strict=True)
        ]
        title = f"ranks disagree on call {self.channel.calls} of {self.channel.name}"
        return MismatchError(_mismatch.report(title, self.channel.ranks, accounts))

    def __enter__(self) -> "Call":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._started:
            in_step = error is None or isinstance(
                error, (ArgumentError, DeviceError, MismatchError)
            )
            self.channel.finish(
                None if in_step else error, "" if in_step else self.text, self.timeout
            )
        elif isinstance(error, Exception) and self.check and self.size > 1:
            self._fail_together(error)

    def _fail_together(self, error: Exception) -> None:
        with contextlib.suppress(ArgumentError):
            self._read_timeout()
        self._begin()
        with self:
            outcome = self._explain(self._meet(_INVALID, _INVALID, b""), error)
        if outcome is not error:
            raise outcome from error
