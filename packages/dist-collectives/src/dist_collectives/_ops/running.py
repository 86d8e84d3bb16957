"""Run an operation now, run several as one call, or start one and finish it later."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._errors import GroupError
from .._internals import stops_recomputation, untransformed
from .._protocol.group import Scope, require_flag, resolve_group
from .._protocol.request import Term
from .._protocol.turn import Turn, ValuesDiffer, counts
from .._transport.lifetimes import Streams
from .._values.nesting import flatten, unflatten
from . import unlike_values
from .base import Finish, Operation, Outcome, Template

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@untransformed
def run(operation: Operation, x: Any, scope: Scope, terms: Sequence[Term] = ()) -> Outcome:
    """Make one call, outside any compiled graph. Its result carries no gradient.

    Args:
        operation: The collective and its arguments.
        x: A tensor or a nesting.
        scope: The group, timeout, check and tag of the call.
        terms: Anything else that the ranks must agree on.

    Examples:
        >>> run(AllGather(), torch.arange(rank + 1), Scope()).axes[0]
        rank 0: Axis(dim=0, sizes=[1, 2], is_new=False)
        rank 1: Axis(dim=0, sizes=[1, 2], is_new=False)
    """
    argument = x, "chunks" if operation.takes_chunks else "x"
    turn = Turn(operation.name, scope, tuple(terms), argument, operation.combines)
    return turn.run(_start, operation, x)()


def _start(turn: Turn, operation: Operation, x: Any) -> Finish:
    try:
        return operation._start(turn, x)
    except ValuesDiffer as error:  # which would be shown as the context of any error raised here
        value, headers = error.value, error.headers
    return operation._start(turn, unlike_values.convert(turn, value, headers))


@untransformed
def run_linear(
    operation: Operation,
    tensors: Sequence[Tensor],
    due: Sequence[Template],
    scope: Scope,
    terms: Sequence[Term] = (),
) -> Outcome:
    """`run` from one flat list of tensors to another, whose forms are `due`, as in a derivative.

    A rank that has nothing to send is ignored, and one that receives nothing gets zeros.

    Args:
        operation: The collective and its arguments.
        tensors: This rank's tensors.
        due: The shape, dtype and device of each result.
        scope: The group, timeout, check and tag of the call.
        terms: Anything else that the ranks must agree on.

    Examples:
        >>> due = [Template((1,), torch.int64, torch.device("cpu"))]
        >>> run_linear(Reduce(), [torch.tensor([1 + rank])], due, Scope()).result
        rank 0: [tensor([3])]
        rank 1: [tensor([0])]
    """
    turn = Turn(operation.name, scope, tuple(terms))
    outcome = turn.run(operation._start_linear, list(tensors), due)()
    results = outcome.result
    if results is None:
        results = [torch.zeros(tuple(s), dtype=dtype, device=device) for s, dtype, device in due]
    elif operation.gives_chunks:
        results = flatten(results)
    return Outcome(results, *outcome[1:])


def together(
    name: str, scope: Scope, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call a function that computes and makes collective calls, and fail as one call does.

    If it raises before its first handshake, all ranks raise. If it raises later, the group ends,
    unless that is an `ArgumentError`, which must then come on every rank.

    Args:
        name: The name that messages use.
        scope: The group, timeout, check and tag of the call.
        function: It computes, and makes collective calls.
        *args: Its arguments.
        **kwargs: Its keywords.

    Examples:
        >>> together("twice", Scope(), lambda: 2 * run(AllReduce(), rank, Scope()).result)
        rank 0: 2
        rank 1: 2
    """
    if isinstance(scope.group, DeviceMesh):
        resolve_group(scope.group, scope.timeout)  # a mesh's first call waits for its ranks here
    turns, failures = counts.turns, counts.failures
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if counts.failures == failures and not stops_recomputation(error):
            Turn(name, scope).fail(error, midway=counts.turns != turns)
        raise


class Pending(ABC, Generic[T_co]):
    """A call made with `async_op=True`. Its transfers go on whether or not anything waits."""

    @abstractmethod
    def wait(self) -> T_co:
        """The result, or the error of a failed transfer. Every `wait` gives the same one."""


class _Started(Pending[Any]):
    def __init__(self, turn: Turn, finish: Finish, streams: Streams) -> None:
        self._streams = streams
        self._rest: tuple[Turn, Finish] | None = turn, finish
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self._lock = threading.RLock()
        self._outcome: Outcome | None = None
        self._error: BaseException = GroupError(
            "An earlier wait() for this call was interrupted. Make the call again on a live group."
        )

    @untransformed
    def wait(self) -> Any:
        with self._lock:
            if self._rest:
                (turn, finish), self._rest = self._rest, None
                try:
                    # Buffers that were made in that mode can be written only in it.
                    with (
                        torch.inference_mode(self._in_inference_mode),
                        self._streams.continued(turn.completion, finish),
                    ):
                        turn.complete()
                        self._outcome = finish()
                except BaseException as error:
                    self._error = error if isinstance(error, Exception) else self._error
                    raise
            if self._outcome is None:
                raise self._error
            self._streams.hand_over(self._outcome.result)
            return self._outcome.result


@untransformed
def start(operation: Operation, x: Any, scope: Scope, async_op: object) -> Pending[Any]:
    """Shake hands and issue the transfers. The caller may then change `x`."""

    def begin(turn: Turn) -> Pending[Any]:
        require_flag("async_op", async_op)
        leaves = flatten(x)
        finish = _start(turn, operation, unflatten(x, leaves))
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor)}
        return _Started(turn, finish, Streams(devices | turn.devices))

    return Turn(operation.name, scope, converts=operation.combines, deferred=True).run(begin)
