"""Run a loss on all ranks or on one process, always from the same state, and undo the run."""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

import dist_collectives
import dist_world
from dist_collectives import ArgumentError, MismatchError
from dist_collectives.operations import Group, pin

from .._forward_state import ModelState, RandomState, is_equal, no_autocast, overwrite
from .._internals import may_have_compiled
from .batch import Batches
from .calls import NEEDS_REFERENCE, Call, Repair, Seen, Watch, without_autocast

LossFn = Callable[[Any, Any], Tensor]
Vectors = dict[str, Tensor]


class Run(NamedTuple):
    """The outcome of a run. Its tensors are on the CPU, since not every device has float64."""

    losses: list[float]  # of each rank
    seen: list[Seen]  # by each rank
    grads: Vectors  # flat and in float64
    buffers: dict[str, Tensor]  # this rank's, and any parameters, if the run has changed them
    has_graph: bool

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)


def vector(x: Tensor) -> Tensor:
    x = x.detach().to_dense().cpu()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten().double()


def norm(vectors: Vectors) -> float:
    return math.hypot(*(float(x.norm()) for x in vectors.values()))


def distance(a: Vectors, b: Vectors) -> float:
    return norm({name: a[name] - b[name] for name in a})


class Runner:
    """Every rank calls the same methods. If the loss raises on any rank, they raise on all."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFn, reference: LossFn, batches: Batches, group: Group
    ) -> None:
        self.model, self.loss_fn, self.reference = model, loss_fn, reference
        self.batches, self.group = batches, group
        self.rank, self.size = pin(group).rank, pin(group).size
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._devices = {tensor.device for tensor in self._state().values()}
        self.without_autocast = False  # for all later runs
        self._model_state = ModelState(model)
        self._failure: Exception | None = None  # the last one that all ranks know of
        self._generators = RandomState(self._devices, self._model_state.generators)
        state = {name: tensor.detach() for name, tensor in self._state().items()}
        self.start = dist_collectives.broadcast(None if self.rank else state, group=group)

    def on_ranks(self, *repairs: Repair, batch: Any = None, weight: float = 1.0) -> Run:
        """The gradients that DDP gives for `weight` times the loss."""
        run = self.on_own_rank(*repairs, batch=batch, weight=weight)
        return run._replace(grads=dist_collectives.all_reduce(run.grads, "mean", group=self.group))

    def on_own_rank(self, *repairs: Repair, batch: Any = None, weight: float = 1.0) -> Run:
        """The same before DDP averages them."""
        batch = self.batches.own() if batch is None else batch
        return self._together(lambda: self._run(self.loss_fn, batch, repairs, weight, alone=False))

    def on_one_process(self, *repairs: Repair, batch: Any = None, weight: float = 1.0) -> Run:
        """The first rank's result for the joined batch."""
        batch = self.batches.whole() if batch is None else batch
        run = self._together(lambda: self._run(self.reference, batch, repairs, weight, alone=True))
        results = None if self.rank else (run.grads, run.buffers)
        grads, buffers = dist_collectives.broadcast(results, group=self.group)
        return run._replace(grads=grads, buffers=buffers)

    def each_rank_alone(self) -> Run:
        """This rank's result for its own rows, as if there were no other rank."""
        has_rows = self.batches.lengths[self.rank]
        loss_fn = self.reference if has_rows else lambda *_: torch.zeros(())
        return self._together(lambda: self._run(loss_fn, self.batches.own(), (), 1.0, alone=True))

    def other_numbers(self, calls: Collection[str]) -> Repair:
        """Give the next run other random numbers, and also these calls, in case it sets a seed."""
        self._generators.advance()  # which that run undoes

        def repair(call: Call) -> Call:
            if call.name in calls:
                self._generators.advance()
            return call

        return repair

    @contextlib.contextmanager
    def experiment(self) -> Iterator[None]:
        """A block that all ranks leave quietly if the loss does not allow one of its runs."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except Exception as error:
            if error is not self._failure:
                raise

    def share(self, fact: Any) -> list[Any]:
        return dist_collectives.all_gather_object(fact, group=self.group, tag="checker")

    def _state(self) -> dict[str, Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    def _together(self, attempt: Callable[[], Run]) -> Run:
        run, error = None, None
        try:
            run = attempt()
        except Exception as raised:
            error = raised
        text = None if error is None else f"{type(error).__name__}: {error}"
        mine = text, isinstance(error, MismatchError), run and run._replace(grads={}, buffers={})
        while True:
            # This call breaks off any collective in which the others still await a rank that has
            # raised. They then come here too.
            with contextlib.suppress(MismatchError):
                texts, are_secondary, runs = zip(*self.share(mine), strict=True)
                break
        if run and not any(texts):
            return run._replace(
                losses=[each.loss for each in runs],
                seen=[each.seen[0] for each in runs],
                has_graph=any(each.has_graph for each in runs),
            )
        if error is not None and len(set(texts)) == 1:
            self._failure = error
            raise error
        rank = min(range(self.size), key=lambda rank: (not texts[rank], are_secondary[rank]))
        self._failure = MismatchError(
            f"The loss raised on rank {rank} of the group:\n  {texts[rank]}\n"
            "Fix that error, then check again."
        )
        raise self._failure from error

    def _run(
        self, loss_fn: LossFn, batch: Any, repairs: Sequence[Repair], weight: float, alone: bool
    ) -> Run:
        generators = self._generators
        with self._lent_state(alone), torch.enable_grad():
            if self.without_autocast:
                repairs = [*repairs, without_autocast(self._devices)]
            watch, other_generators = Watch(generators, repairs, alone), generators.other_digest()
            with watch:
                loss = loss_fn(self.model, batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ArgumentError("The loss is not a single number. Return a 0-d tensor.")
            watch.seen.generators = (
                generators.digest() if watch.seen.draws else 0,
                0 if generators.other_digest() == other_generators else generators.other_digest(),
            )
            scaled = loss * weight
            nodes = _graph(scaled)
            watch.seen.sends_gradients = any(map(_may_send_gradients, nodes))
            found = self._backward(scaled, nodes) if nodes else {}
            grads, has_graph = {}, False
            for name, p in self.parameters.items():
                # A loss that has run a backward of its own has left that in `.grad`.
                parts = [vector(x) for x in (found.get(p), p.grad) if x is not None]
                grads[name] = sum(parts, vector(torch.zeros_like(p, device="cpu")))
                has_graph |= bool(parts)
            buffers = {
                name: tensor.detach().to_dense().to("cpu", copy=True)
                for name, tensor in self._state().items()
                if self._is_updated(tensor, self.start.get(name))
            }
        return Run([float(loss.detach())], [watch.seen], grads, buffers, has_graph)

    def _is_updated(self, tensor: Tensor, start: Tensor | None) -> bool:
        if start is not None and start.shape == tensor.shape:
            return not is_equal(tensor, start)
        # One that is resized but not saved is a cache, such as a table of positions.
        return any(tensor is saved for saved in self.model.state_dict(keep_vars=True).values())

    def _backward(self, loss: Tensor, nodes: list[Any]) -> dict[Tensor, Tensor | None]:
        """It avoids `.grad` if it can: DDP counts each write, and some leaves are not ours."""
        with no_autocast(self._devices):  # a training loop has left autocast by now
            if any("Checkpoint" in node.name() for node in nodes):  # the reentrant kind needs it
                torch.autograd.backward(loss)
                return {}
            # With all leaves, autograd skips no collective that another rank runs.
            leaves = [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]
            grads = torch.autograd.grad(loss, leaves, allow_unused=True)
        return dict(zip(leaves, grads, strict=True))

    @contextlib.contextmanager
    def _lent_state(self, alone: bool) -> Iterator[None]:
        """Lend the model the first rank's state, as DDP would, and undo whatever a run changes."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._generators.restore)
            stack.callback(self._model_state.restore)
            # An autocast around the checker keeps its casts of the parameters.
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            for name, tensor in self._state().items():
                tensor.grad = None
                overwrite(tensor, self.start.get(name, tensor))
            for module in self.model.modules():
                stack.enter_context(getattr(module, "no_sync", contextlib.nullcontext)())
                # DDP would broadcast its buffers, and take this for a static graph's first step.
                if isinstance(module, DistributedDataParallel):
                    for flag in ("require_forward_param_sync", "static_graph"):
                        stack.callback(setattr, module, flag, getattr(module, flag))
                        setattr(module, flag, False)
            if may_have_compiled():  # compiled code would hide its calls from the watch
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if alone:
                stack.enter_context(_as_one_process())
            yield


@contextlib.contextmanager
def _as_one_process() -> Iterator[None]:
    """Hide the group from torch too, or its collectives would repeat the ranks' faults here."""
    world = dist.group.WORLD
    try:
        dist.group.WORLD = None
        with dist_world.standalone():
            yield
    except ValueError as error:
        if "process group has not been initialized" not in str(error):
            raise
        raise ArgumentError(NEEDS_REFERENCE) from error
    finally:
        dist.group.WORLD = world


def _graph(loss: Tensor) -> list[Any]:
    waiting: list[Any] = [loss.grad_fn]
    nodes: dict[Any, None] = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(nodes)


def _may_send_gradients(node: Any) -> bool:
    """True of any custom function, apart from our collectives of single numbers."""
    if not isinstance(node, BackwardCFunction):
        return "c10d" in node.name()
    outputs = getattr(getattr(node, "derivative", None), "outputs", None)
    return outputs is None or any(output and len(output.shape) for output in outputs)
