"""One encoder's two passes over its chunks."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from dist_collectives import ArgumentError
from dist_collectives.operations import Broadcast, Scope, pin, together
from dist_world import DistributedError

from .._forward_state import Buffers, RandomState, no_autocast
from .._graph.node import apply
from .._nestings import tensors_in, without_dtensors
from . import modules
from .chunks import Outputs, Rows, require_repeat
from .wrappers import ddp_among

NAME = "cached_backward"
T = TypeVar("T")

_MISSED = (
    "The encoder runs a {} that it was not known to run. That would communicate in every chunk, "
    "and the ranks have different numbers of them. Name it in modules=."
)


def before_a_meeting(scope: Scope, function: Callable[..., T], *args: Any) -> T:
    """Call the user's code. The ranks meet next, so its error reaches all and the group lives on.

    `together` alone would end the group if that code had made a call of its own before.
    """

    def attempt() -> T:
        try:
            return function(*args)
        except Exception as error:
            if not isinstance(error, DistributedError):
                together(NAME, scope, _raise, error)
            raise

    return together(NAME, scope, attempt)


def _raise(error: Exception) -> NoReturn:
    raise error


class Encoding:
    """Its steps are `agree`, `encode`, `output` and, once the loss has had its own, `backward`."""

    def __init__(
        self, encoder: Any, found: list[nn.Module], inputs: Any, chunk_size: Any, scope: Scope
    ) -> None:
        if not callable(encoder):
            raise ArgumentError(
                f"encoder is a {type(encoder).__name__}. Pass a module, a function or a list."
            )
        chunk_size = without_dtensors("chunk_size", chunk_size)
        if not hasattr(chunk_size, "__index__") or operator.index(chunk_size) < 1:
            raise ArgumentError(f"chunk_size={chunk_size!r} is invalid. Pass a positive integer.")
        self._encoder, self._scope = encoder, scope
        self._modules, self._known = found, set(found)
        modules.require_initialised(self._modules)
        self._generators = modules.generators_of(encoder, self._modules)
        self.rows = Rows(inputs)
        self.devices = modules.devices_of(self._modules, tensors_in(self.rows.leaves))
        count, step = self.rows.count, operator.index(chunk_size)
        self.spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        self._outputs = Outputs(count)
        self._random_states: list[RandomState] = []
        # FSDP2 gathers in every chunk, so a rank with fewer repeats its last, to no effect.
        self._repeats = 0
        self._source: int | None = None  # the rank that shows its outputs to those without rows

    def agree(self, chunks_by_rank: list[int]) -> None:
        """Every rank comes to the same decision here."""
        self._chunks_by_rank = chunks_by_rank
        kinds = modules.that_communicate(self._modules)
        self._communicates = bool(kinds)
        others = [kind for kind in kinds if kind != "FSDP2"]
        if others and len({max(count, 1) for count in chunks_by_rank}) > 1:
            raise ArgumentError(
                f"The encoder's {others[0]} communicates in every chunk, but the ranks have "
                f"{chunks_by_rank} chunks. Choose each rank's chunk_size so that all have as many."
            )
        if kinds or not any(chunks_by_rank):
            self.spans = self.spans or [slice(0, 0)]
            self._repeats = max(*chunks_by_rank, 1) - len(self.spans)
        elif not all(chunks_by_rank):  # many models fail on zero rows, so they are not asked to
            self._source = chunks_by_rank.index(max(chunks_by_rank))
        if len(self.spans) > 1:
            modules.warn_of_batch_norm(self._modules)

    def encode(self) -> None:
        """The first pass. It records each chunk's graph, only to drop it.

        Under no_grad, a model may take other kernels, with other random numbers. Nor would that
        show which outputs need gradients.
        """
        self._buffers = Buffers(self._modules)
        with modules.watching(self._note_run):
            for span in self.spans:
                self._random_states.append(RandomState(self.devices, self._generators))
                output = self._encode(span)
                together(NAME, self._scope, self._outputs.store, output, span)
                del output
            if self._repeats:
                afterwards = RandomState(self.devices, self._generators)
                with Buffers(self._modules).rewound():
                    for _ in range(self._repeats):
                        self._encode(self.spans[-1])
                afterwards.restore()

    def _encode(self, span: slice) -> Any:
        return without_dtensors("output", self._encoder(self.rows.chunk(span)))

    def _note_run(self, module: nn.Module) -> None:
        """A module that was not found has yet to run, so its state can still be saved."""
        if module in self._known:
            return
        missed = [each for each in module.modules() if each not in self._known]
        self._known.update(missed)
        kinds = ["DDP"] if ddp_among(missed) else modules.that_communicate(missed)
        kind = next(iter(kinds), None)
        if kind and len(set(self._chunks_by_rank)) > 1:
            together(NAME, self._scope, _raise, ArgumentError(_MISSED.format(kind)))
        together(NAME, self._scope, modules.require_initialised, missed)
        self._communicates |= bool(kind)
        self._buffers.add(missed)
        generators = modules.generators_of(None, missed)
        self._generators += generators
        self.devices |= modules.devices_of(missed, ())
        for state in self._random_states:
            state.add(self.devices, generators)
        if kind or generators or modules.has_state(module):
            modules.warn_of_a_miss(type(module).__name__)

    def output(self) -> tuple[Any, Any]:
        """What `loss_fn` gets, and anything else that the loss's backward must reach."""
        if self._source is None:
            return self._outputs.whole(), None
        is_source = pin(self._scope.group).rank == self._source
        form = self._outputs.without_rows() if is_source else None
        shared = apply(Broadcast(group_src=self._source), form, self._scope).result
        return self._outputs.whole() if self.spans else shared, shared

    def backward(self) -> None:
        """The second pass. It leaves the buffers and the random generators as it found them."""
        if not self._outputs.have_gradients():
            return
        afterwards = RandomState(self.devices, self._generators)
        try:
            # With the first pass's hook, so that compiled code is used again.
            with self._buffers.rewound(), modules.watching(id):
                for span, state in zip(self.spans, self._random_states, strict=True):
                    self._backward_of_chunk(span, state)
                for _ in range(self._repeats):
                    self._backward_of_repeat()
        finally:
            afterwards.restore()

    def _backward_of_chunk(self, span: slice, state: RandomState) -> None:
        def encode() -> Any:
            state.restore()
            return self._encode(span)

        output = encode()
        if together(NAME, self._scope, self._outputs.has_changed, output, span):
            # Compiled code may round differently once it has seen a second shape, but it then
            # repeats itself. One rank alone cannot ask an encoder that communicates.
            second, output = output, None if self._communicates else encode()
            together(NAME, self._scope, require_repeat, second, output)
            del second
        pairs = self._outputs.with_gradients(output, span)
        del output
        if pairs:
            tensors, gradients = zip(*pairs, strict=True)
            with no_autocast(self.devices):
                torch.autograd.backward(tensors, gradients)
            self.rows.keep_gradients()

    def _backward_of_repeat(self) -> None:
        span = self.spans[-1]
        pairs = self._outputs.with_gradients(self._encode(span), span)
        if tensors := [tensor for tensor, _ in pairs if tensor.ndim]:
            with no_autocast(self.devices):
                torch.autograd.backward(tensors, list(map(torch.zeros_like, tensors)))
