"""Watch the torch calls of a loss, and repair one kind of call as an experiment."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dist_collectives import ArgumentError, all_gather_object
from dist_collectives.operations import Group, pin

from .._collectives.functions import all_gather
from .._forward_state import RandomState, no_autocast

NEEDS_REFERENCE = (
    "The loss uses torch.distributed even when it runs as one process, which has no group. "
    "Pass reference=, the same loss without communication."
)
_CUDNN = ("conv", "lstm", "gru", "rnn_")
_PRODUCTS = {
    *("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "inner"),
    *("linear", "bilinear", "cdist", "cosine_similarity"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
_DIVISIONS = {"div", "truediv", "itruediv", "divide", "true_divide"}
_LABELLED = {"cross_entropy", "nll_loss"}


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", "")).strip("_")

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return _tensors([*self.args, *self.kwargs.values()])

    def normalises_batch(self) -> bool:
        return self.function is functional.batch_norm and self.kwargs["training"]


# It takes a call, and gives the call to make in its place.
Repair = Callable[[Call], Call]


@dataclasses.dataclass
class Seen:
    """What one run did on one rank."""

    precisions: set[str] = dataclasses.field(default_factory=set)
    draws: list[tuple[str, list[Any]]] = dataclasses.field(default_factory=list)  # name and shapes
    generators: tuple[int, int] = (0, 0)  # digests of the states of those that it used
    counts: list[float] = dataclasses.field(default_factory=list)  # what each mean divided by
    matrices: list[tuple[int, ...]] = dataclasses.field(default_factory=list)  # of similarities
    batch_norms: int = 0
    sends_gradients: bool = False  # backward may send more than single numbers to other ranks


class Watch(TorchFunctionMode):
    """Fills in `seen`. A run that is `alone` may not reach other ranks."""

    def __init__(self, generators: RandomState, repairs: Sequence[Repair], alone: bool) -> None:
        super().__init__()
        self.seen = Seen()
        self._generators, self._repairs, self._alone = generators, repairs, alone

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = repaired = Call(func, args, kwargs or {})
        if call.name in ("get", "set"):  # an attribute
            return call()
        if self._alone and "c10d" in str(getattr(func, "__module__", "")):
            raise ArgumentError(NEEDS_REFERENCE)
        for repair in self._repairs:
            repaired = repair(repaired)
        before = self._generators.torch_states()
        result = repaired()
        results = _tensors([result])
        if not all(map(torch.equal, before, self._generators.torch_states())):
            self.seen.draws.append((call.name, [tuple(x.shape) for x in results]))
        self._note(call, results)
        return result

    def _note(self, call: Call, results: list[Tensor]) -> None:
        is_product = call.name in _PRODUCTS or call.name.startswith(_CUDNN)
        # Other values, such as masks and metrics, do not round the gradient.
        if is_product or any(x.requires_grad for x in [*results, *call.tensors()]):
            for x in results:
                if x.numel() and (x.is_floating_point() or x.is_complex()):
                    self.seen.precisions.add(_precision(x, call.name if is_product else None))
        self.seen.batch_norms += call.normalises_batch()
        if (count := _count(call)) is not None:
            self.seen.counts.append(count)
        if _multiplies_activations(call) and results and results[0].ndim == 2:
            self.seen.matrices.append(tuple(results[0].shape))
        elif call.name in _LABELLED and call.args[0].ndim == 2 and call.args[0].requires_grad:
            self.seen.matrices.append(tuple(call.args[0].shape))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = [value if isinstance(value, (list, tuple)) else [value] for value in values]
    return [x for items in nested for x in items if isinstance(x, Tensor)]


def _precision(x: Tensor, product: str | None) -> str:
    """The name of its dtype, or of the format in which torch may compute a float32 product."""
    if product is None or x.dtype != torch.float32:
        return str(torch.finfo(x.dtype).dtype)
    backends: Any = torch.backends
    uses_cudnn = product.startswith(_CUDNN)
    if hasattr(backends, "fp32_precision"):  # newer torch refuses to read a mix of old and new
        kind = "matmul" if not uses_cudnn else "conv" if product.startswith("conv") else "rnn"
        library = backends.mkldnn if x.is_cpu else backends.cudnn if uses_cudnn else backends.cuda
        setting = getattr(library, kind).fp32_precision
    elif x.is_cpu:
        setting = "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee"
    else:
        allowed = (backends.cudnn if uses_cudnn else backends.cuda.matmul).allow_tf32
        setting = "tf32" if allowed else "ieee"
    if setting == "tf32" and x.is_cuda:
        return "tf32"
    return "bfloat16" if setting == "bf16" else "float32"


def _multiplies_activations(call: Call) -> bool:
    if call.name not in _PRODUCTS or "attention" in call.name or not torch.is_grad_enabled():
        return False
    tensors = call.tensors()
    has_weights = any(isinstance(x, nn.Parameter) for x in tensors)
    return not has_weights and any(x.requires_grad for x in tensors)


def _count(call: Call) -> float | None:
    """What a call divides by, if it may be a mean over rows."""
    try:
        return _divisor(call)
    except (RuntimeError, TypeError, ValueError):  # it is not one real number, as under vmap
        return None


def _divisor(call: Call) -> float | None:
    name, args, kwargs = call.name, call.args, call.kwargs
    if not args or not isinstance(x := args[0], Tensor):
        return None
    if name == "mean":
        dims = args[1] if len(args) > 1 else kwargs.get("dim")
        return x.numel() if dims is None else len(x) if dims == 0 and x.ndim else None
    if not (x.requires_grad and torch.is_grad_enabled()):
        return None
    if name in _DIVISIONS and x.numel() == 1 and len(args) == 2:
        is_constant = not isinstance(args[1], Tensor) or not args[1].requires_grad
        return float(args[1]) if is_constant else None
    if kwargs.get("reduction") != "mean":
        return None
    if name in _LABELLED and not args[1].is_floating_point():
        labels, weight = args[1][args[1] != kwargs["ignore_index"]], kwargs["weight"]
        return len(labels) if weight is None else float(weight[labels].sum())
    return x.numel()


def without_dropout(call: Call) -> Call:
    if "dropout" in call.name or call.name == "multi_head_attention_forward":
        changed: dict[str, Any] = {"training": False} if "training" in call.kwargs else {}
    else:
        changed = {"dropout_p": 0.0} if "dropout_p" in call.kwargs else {}
    return call._replace(kwargs=call.kwargs | changed)


def without_autocast(devices: Collection[torch.device]) -> Repair:
    """It also reaches an autocast inside the loss or the model."""

    def repair(call: Call) -> Call:
        def compute() -> Any:
            with no_autocast(devices):
                return call()

        # The calls that switch autocast on and off must not be undone.
        return _replaced(call, compute) if call.tensors() else call

    return repair


def global_batch_norm(group: Group) -> Repair:
    """Give batch norm the rows of all ranks."""

    def repair(call: Call) -> Call:
        if not call.normalises_batch():
            return call
        rest = inspect.signature(functional.batch_norm).bind(*call.args, **call.kwargs).arguments
        given: Tensor = rest.pop("input")

        def normalise() -> Tensor:
            x = given.movedim(1, -1)
            rows = x.flatten(0, -2)
            lengths = all_gather_object(len(rows), group=group)
            whole = all_gather(rows, group=group)
            first, *others = torch.split(whole, lengths)
            if all(torch.equal(first, other) for other in others):  # they were gathered before
                return functional.batch_norm(given, **rest)
            own = torch.split(functional.batch_norm(whole, **rest), lengths)[pin(group).rank]
            return own.reshape(x.shape).movedim(-1, 1).contiguous()

        return _replaced(call, normalise)

    return repair


def global_counts(counts: Sequence[Sequence[float]]) -> Repair:
    """Divide each mean by the average of its `counts` on the ranks, which DDP turns into a sum."""
    averages = iter([math.fsum(each) / len(each) for each in counts])

    def repair(call: Call) -> Call:
        count = _count(call)
        if count is None or (average := next(averages, count)) == count:
            return call
        if call.name in _DIVISIONS:
            return call._replace(args=(call.args[0], average))
        return _replaced(call, lambda: call().nan_to_num() * (count / average))

    return repair


def shifted_columns(rows: int, total: int, shift: int, views: int, is_late: bool) -> Repair:
    """Rotate each matrix of this rank's rows against all ranks', which moves any kind of label.

    `views` is how many sets of rows each rank has put together before its gather. A matrix is
    rotated where a product makes it, or if `is_late` where a cross-entropy takes it.
    """

    def rotate(x: Any) -> Any:
        if (
            getattr(x, "ndim", 0) != 2
            or not rows
            or x.shape[0] % rows
            or x.shape[1] % (views * total)
        ):
            return x
        return x.unflatten(1, (-1, views * total)).roll(-views * shift, 2).flatten(1)

    def repair(call: Call) -> Call:
        if is_late and call.name in _LABELLED:
            return call._replace(args=(rotate(call.args[0]), *call.args[1:]))
        is_wanted = not is_late and _multiplies_activations(call)
        return _replaced(call, lambda: rotate(call())) if is_wanted else call

    return repair


def _replaced(call: Call, compute: Callable[[], Any]) -> Call:
    """Another computation, which later repairs still take for `call`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return compute()

    function.__name__ = call.name
    return call._replace(function=function)
