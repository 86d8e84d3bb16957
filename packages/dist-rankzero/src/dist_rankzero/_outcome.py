"""What a function returned or raised, as bytes that another rank can turn back into it."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import traceback
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

from dist_world import DistributedError, WorldError, get_rank


def this_rank() -> str:
    """The subject of an error's first sentence."""
    try:
        return f"Rank {get_rank()}"
    except WorldError:  # Lightning gives none beyond its first node
        return "A rank"


def encode_result(value: object, what: str) -> bytes:
    try:
        return _dumps((value, None))
    except _HoldsAShard:
        raise DistributedError(
            f"The result of {what} holds a DTensor of which this rank has only a part. Before "
            "the call, take .full_tensor() of it on every rank of its mesh, or move a model's "
            "state with torch.distributed.checkpoint."
        ) from None
    except Exception as error:
        raise DistributedError(
            f"The result of {what} cannot be pickled, so the other ranks cannot have it "
            f"({type(error).__name__}: {error}). Return plain data, such as a path."
        ) from error


def encode_error(error: BaseException, what: str) -> bytes:
    trace = "".join(traceback.format_exception(error)).rstrip()
    origin = f"{this_rank()} raised this in {what}:\n{trace}"
    # An exception whose __init__ has parameters of its own fails to unpickle, or changes its text.
    has_own_reduce = isinstance(type(error).__reduce__, FunctionType)
    skips_init = isinstance(type(error).__init__, FunctionType) and not has_own_reduce
    for candidate in (_WithoutInit(error), error) if skips_init else (error, _WithoutInit(error)):
        try:
            data = _dumps((candidate, origin))
            copy = _loads(data)[0]
            if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                return data
        except Exception:
            continue
    summary = traceback.format_exception_only(error)[-1].strip()
    return _dumps((DistributedError(f"{this_rank()} failed in {what}: {summary}"), origin))


def decode(data: bytes) -> Any:
    """Return the result, or raise the exception with the sender's traceback as its cause."""
    try:
        value, origin = _loads(data)
    except Exception as error:
        raise DistributedError(
            f"{this_rank()} cannot unpickle what it was sent ({type(error).__name__}: {error})"
            ". Use only classes that every rank can import."
        ) from error
    if origin is not None:
        raise value from secondary_error("another rank", origin)
    return value


class _WithoutInit:
    """Unpickles as the exception that it holds, without calling that one's ``__init__``."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[object, ...]:
        # A built-in class knows the fields that are not in `args`, such as an OSError's file name.
        _, args, *state = _built_in_base(type(self.error)).__reduce__(self.error)
        return _bare_exception, (type(self.error), args), *state


def _built_in_base(cls: Any) -> Any:
    while cls.__module__ != "builtins":
        cls = cls.__base__  # of several bases, the one that gives the object its layout
    return cls


def _bare_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error: BaseException = _built_in_base(cls).__new__(cls, *args)
    _built_in_base(cls).__init__(error, *args)
    return error


class _HoldsTensors(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and (isinstance(value, torch.Tensor) or torch.is_storage(value)):
            raise _HoldsTensors
        return NotImplemented


class _HoldsAShard(Exception):
    pass


class _TensorPickler(pickle.Pickler):
    """A DTensor goes as its value. Whole, it would carry the sender's place in its mesh."""

    def reducer_override(self, value: Any) -> Any:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        if not isinstance(value, dtensor):
            return NotImplemented
        is_member = value.device_mesh.get_coordinate() is not None
        if not (is_member and all(each.is_replicate() for each in value.placements)):
            raise _HoldsAShard
        plain = value.detach().to_local().requires_grad_(value.requires_grad)
        if isinstance(value, parameter := sys.modules["torch"].nn.Parameter):
            plain = parameter(plain, value.requires_grad)
        return plain.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _dumps(value: object) -> bytes:
    """Plain pickle needs no torch on either rank, but would put a tensor on the sender's GPU."""
    buffer = io.BytesIO()
    try:
        _PlainPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except _HoldsTensors:
        buffer = io.BytesIO()
        module = SimpleNamespace(__name__="pickle", Pickler=_TensorPickler)
        sys.modules["torch"].save(value, buffer, module, pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    if data.startswith(pickle.PROTO):
        return pickle.loads(data)
    torch = importlib.import_module("torch")  # as unpickling any tensor does

    def on_own_device(storage: object, location: str) -> object:
        device_type = location.partition(":")[0]  # with no index it means the current device
        return torch.serialization.default_restore_location(storage, device_type)

    return torch.load(io.BytesIO(data), map_location=on_own_device, weights_only=False)


def secondary_error(
    origin: Literal["another rank", "disagreement"], message: str
) -> DistributedError:
    """An error that follows from another, which dist-launch then looks for."""
    error = DistributedError(message)
    vars(error)["_origin"] = origin  # dist-launch reads this
    return error
