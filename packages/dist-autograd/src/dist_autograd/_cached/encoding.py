"""One encoder's two passes over its chunks."""

import operator
from typing import Any

import torch

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Scope, pin
from dist_collectives.operations import Broadcast, together

from .._autocast import no_autocast
from .._graph import apply
from .._step import tensors_in
from . import modules
from .inputs import Rows
from .outputs import Outputs
from .state import Buffers, RandomState

NAME = "cached_backward"


class Encoding:
    """Its steps are `agree`, `encode`, `output` and, once the loss has had its own, `backward`."""

    def __init__(self, encoder: Any, inputs: Any, chunk_size: Any, scope: Scope) -> None:
        if not callable(encoder):
            raise ArgumentError(
                f"encoder is a {type(encoder).__name__}. Pass a module, a function or a list."
            )
        if not hasattr(chunk_size, "__index__") or operator.index(chunk_size) < 1:
            raise ArgumentError(f"chunk_size={chunk_size!r} is invalid. Pass a positive integer.")
        self._encoder, self._scope = encoder, scope
        self._modules = modules.reachable_from(encoder)
        modules.require_initialised(self._modules)
        self._generators = modules.generators_of(encoder, self._modules)
        self.rows = Rows(inputs)
        self.devices = modules.devices_of(self._modules, tensors_in(self.rows.leaves))
        count, step = self.rows.count, operator.index(chunk_size)
        self.spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        self._outputs = Outputs(count)
        self._random_states: list[RandomState] = []
        self._source: int | None = None  # the rank that shows its outputs to those without rows

    def agree(self, chunks_by_rank: list[int]) -> None:
        """Every rank comes to the same decision here."""
        communicates = modules.first_that_communicates(self._modules)
        if communicates and len({max(count, 1) for count in chunks_by_rank}) > 1:
            raise ArgumentError(
                f"The encoder's {communicates} communicates in every chunk, but the ranks have "
                f"{chunks_by_rank} chunks. Choose each rank's chunk_size so that all have as many."
            )
        if communicates or not any(chunks_by_rank):
            self.spans = self.spans or [slice(0, 0)]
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
        for span in self.spans:
            self._random_states.append(RandomState(self.devices, self._generators))
            output = self._encoder(self.rows.chunk(span))
            together(NAME, self._scope, self._outputs.store, output, span)
            del output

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
            with self._buffers.rewound():
                for span, state in zip(self.spans, self._random_states, strict=True):
                    state.restore()
                    self._backward_of_chunk(span)
        finally:
            afterwards.restore()

    def _backward_of_chunk(self, span: slice) -> None:
        output = self._encoder(self.rows.chunk(span))
        pairs = together(NAME, self._scope, self._outputs.with_gradients, output, span)
        del output
        if pairs:
            tensors, gradients = zip(*pairs, strict=True)
            with no_autocast(self.devices):
                torch.autograd.backward(tensors, gradients)
            self.rows.keep_gradients()
