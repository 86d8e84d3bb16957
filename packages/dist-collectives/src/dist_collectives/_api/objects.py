"""Collectives for any picklable object. They unpickle, so they trust the other ranks."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._errors import ArgumentError
from .._internals import untransformed
from .._ops import arguments, messages
from .._ops.messages import EVERYONE, Message
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.turn import Turn
from .._values.leaves import Refused, is_dtensor, whole_value
from .._values.memory import is_allocated, read, wrap
from .types import T

_DEVICELESS = {"cpu", "meta"}


class _HasTensors(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, (Tensor, torch.UntypedStorage)):
            raise _HasTensors
        return NotImplemented


def _noting_device_types(places: set[str]) -> Any:
    """A `pickle_module` for torch.save, which adds the device type of each tensor to `places`."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, Tensor):
                places.add(obj.device.type)
                if is_dtensor(obj):
                    value: Any = whole_value(obj.detach()).requires_grad_(obj.requires_grad)
                    value = (
                        Parameter(value, obj.requires_grad) if isinstance(obj, Parameter) else value
                    )
                    return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                is_dense = type(obj) in (Tensor, Parameter) and obj.layout is torch.strided
                if is_dense and not obj.is_nested and not is_allocated(obj):
                    raise ValueError("it holds a tensor that has lost its memory")
            return NotImplemented

    return SimpleNamespace(__name__="pickle", Pickler=Pickler)


def _dumps(obj: object) -> Message:
    """Tensors go through torch.save, which is slower but lets the receiver choose their device."""
    buffer = io.BytesIO()
    places: set[str] = set()
    try:
        try:
            _PlainPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
        except _HasTensors:
            buffer = io.BytesIO()
            torch.save(obj, buffer, _noting_device_types(places), pickle.HIGHEST_PROTOCOL)
    except Refused as reason:
        raise ArgumentError(f"A tensor in the object {reason}") from None
    except Exception as error:
        raise ArgumentError(
            f"The object cannot be pickled ({error}). Pass plain data, or instances of classes "
            "that are defined at the top of a module."
        ) from error
    return Message(b"", [wrap(buffer.getvalue())], needs_device=bool(places - _DEVICELESS))


def unpickle(turn: Turn, data: bytes) -> Any:
    if data.startswith(pickle.PROTO):
        return pickle.loads(data)

    def onto_own_device(storage: Any, location: str) -> Any:
        place = location.partition(":")[0]
        if place in _DEVICELESS:
            return None
        return storage.to(device=messages.own_device(turn, place))

    return torch.load(io.BytesIO(data), map_location=onto_own_device, weights_only=False)


def send_object(turn: Turn, obj: object, address: int | None) -> list[bytes]:
    """What each rank pickled for us. Callers unpickle after the call, where a failure is local."""
    outgoing = {} if address is None else {address: _dumps(obj)}
    address = EVERYONE if address is None else address
    received = messages.send(turn, outgoing, *messages.route_to(turn, address))[1]()
    return [read(piece) for piece in received.host.split_with_sizes(received.host_counts)]


@untransformed
def all_gather_object(
    obj: T, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> list[T]:
    """A copy of every rank's object, in rank order.

    Args:
        obj: Anything that can be pickled.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> all_gather_object(f"text {rank}")
        rank 0: ['text 0', 'text 1']
        rank 1: ['text 0', 'text 1']
    """
    turn = Turn("all_gather_object", Scope(group, timeout, True, tag))
    return [unpickle(turn, data) for data in turn.run(send_object, obj, EVERYONE)]


@untransformed
def gather_object(
    obj: T,
    dst: int | None = None,
    *,
    group_dst: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    tag: Tag = None,
) -> list[T] | None:
    """`all_gather_object` to one rank. The others get None.

    Args:
        obj: Anything that can be pickled.
        dst: The global rank that gets the result; by default the group's first.
        group_dst: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> gather_object({rank})
        rank 0: [{0}, {1}]
        rank 1: None
    """

    def send(turn: Turn) -> list[bytes] | None:
        target = arguments.root(turn, "dst", dst, group_dst)
        pickles = send_object(turn, obj, target)
        return pickles if turn.rank == target else None

    turn = Turn("gather_object", Scope(group, timeout, True, tag))
    pickles = turn.run(send)
    return None if pickles is None else [unpickle(turn, data) for data in pickles]


@untransformed
def broadcast_object(
    obj: T | None,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    tag: Tag = None,
) -> T:
    """A copy of the object of one rank, on every rank. The others' `obj` is ignored.

    Args:
        obj: Anything that can be pickled. Only that of `src` is read.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Examples:
        >>> broadcast_object("run-17" if rank == 0 else None)
        rank 0: 'run-17'
        rank 1: 'run-17'
    """

    def send(turn: Turn) -> bytes:
        source = arguments.root(turn, "src", src, group_src)
        return send_object(turn, obj, EVERYONE if turn.rank == source else None)[source]

    turn = Turn("broadcast_object", Scope(group, timeout, True, tag))
    result: T = unpickle(turn, turn.run(send))
    return result
