"""`cached_backward`: two passes over each encoder's chunks, and the ranks' meetings between."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllGather,
    Broadcast,
    Group,
    Scope,
    Term,
    Timeout,
    eager,
    flatten,
    pin,
    run,
    together,
)
from dist_world import DistributedError

from .._forward_state import Buffers, RandomState, no_autocast
from .._graph.backward import attach
from .._graph.node import apply
from .._nestings import tensors_in, without_dtensors
from .chunks import Outputs, Rows, require_repeat
from .modules import (
    devices_of,
    generators_of,
    has_state,
    modules_of,
    require_initialised,
    that_communicate,
    warn_of_a_miss,
    warn_of_batch_norm,
    watching,
)
from .wrappers import DDP, ddp_among, ddp_reducing_once, fsdp2_reducing_once, require_supported

Encoder = Callable[[Any], Any]
T = TypeVar("T")

NAME = "cached_backward"
_SAME_ENCODERS = "Pass the same encoders on every rank, and use no_sync() on all ranks or on none."
_MISSED = (
    "The encoder runs a {} that it was not known to run. That would communicate in every chunk, "
    "and the ranks have different numbers of them. Name it in modules=."
)


@eager
def cached_backward(
    encoder: Encoder | Sequence[Encoder],
    inputs: Any,
    loss_fn: Callable[..., Tensor],
    *,
    chunk_size: int | Sequence[int],
    modules: nn.Module | Iterable[nn.Module] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> Tensor:
    """`loss_fn(encoder(inputs)).backward()`, with the activations of only one chunk at a time.

    It encodes the chunks, takes the loss's gradient by their outputs, and encodes each chunk again
    for its backward, with the same dropout, buffers and autocast. DDP and FSDP2 reduce once, at the
    end. Every rank of the group must call it, with any number of rows or none.

    The encoder must treat each row by itself. Batch norm in training mode does not: it normalises
    each chunk separately, and updates its running statistics once for each chunk.

    Args:
        encoder: A module or a function of one argument, or a list of them. It returns a nesting of
            tensors that have one row for each input row, or that are 0-d and equal for all chunks.
        inputs: A nesting whose tensors, arrays and lists without tensors, such as lists of strings,
            have the same number of rows. For a list of encoders, a list with the inputs of each.
        loss_fn: Takes each encoder's output for all of this rank's rows, and returns one number.
        chunk_size: The most rows that an encoder gets at once, or a list with one for each encoder.
        modules: The modules that the encoders run, each with its children. By default they are
            searched for among what the encoders refer to.
        group: By default that of the encoder's DDP, if it has one.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Returns:
        The loss, detached.

    Examples:
        >>> weight = torch.tensor(2.0, requires_grad=True)
        >>> rows = torch.tensor([1.0, 2.0, 3.0])
        >>> cached_backward(lambda x: weight * x, rows, torch.var, chunk_size=2)
        rank 0: tensor(4.)
        rank 1: tensor(4.)
        >>> weight.grad
        rank 0: tensor(4.)
        rank 1: tensor(4.)
    """
    if not isinstance(encoder, (Sequence, nn.ModuleList)):
        encoder, inputs = [encoder], [inputs]
    scope = Scope(group, timeout, True, tag)
    found = together(NAME, scope, modules_of, encoder, modules)
    every_module = dict.fromkeys(module for each in found for module in each)
    wrappers = ddp_among(every_module)
    if group is None and wrappers:
        scope = scope._replace(group=wrappers[0].process_group)
    # Each step ends in a meeting or leads to one, so an error on one rank reaches the others.
    encodings = together(
        NAME, scope, _plan, encoder, found, inputs, loss_fn, chunk_size, wrappers, scope
    )
    with ddp_reducing_once(wrappers, scope), fsdp2_reducing_once(every_module):
        for encoding in encodings:
            _before_a_meeting(scope, encoding.encode)
        _meet("encoded", scope)
        loss = together(NAME, scope, _backward_of_loss, loss_fn, encodings, scope)
        for encoding in encodings:
            together(NAME, scope, encoding.backward)
        together(NAME, scope, _backward_of_inputs, encodings)
        _meet("finished", scope)
    return loss


class Encoding:
    """One encoder's two passes over its chunks.

    Its steps are `agree`, `encode`, `output` and, once the loss has had its own, `backward`.
    """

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
        require_initialised(self._modules)
        self._generators = generators_of(encoder, self._modules)
        self.rows = Rows(inputs)
        self.devices = devices_of(self._modules, tensors_in(self.rows.leaves))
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
        kinds = that_communicate(self._modules)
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
            warn_of_batch_norm(self._modules)

    def encode(self) -> None:
        """The first pass. It records each chunk's graph, only to drop it.

        Under no_grad, a model may take other kernels, with other random numbers. Nor would that
        show which outputs need gradients.
        """
        self._buffers = Buffers(self._modules)
        with watching(self._note_run):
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
        kinds = ["DDP"] if ddp_among(missed) else that_communicate(missed)
        kind = next(iter(kinds), None)
        if kind and len(set(self._chunks_by_rank)) > 1:
            together(NAME, self._scope, _raise, ArgumentError(_MISSED.format(kind)))
        together(NAME, self._scope, require_initialised, missed)
        self._communicates |= bool(kind)
        self._buffers.add(missed)
        generators = generators_of(None, missed)
        self._generators += generators
        self.devices |= devices_of(missed, ())
        for state in self._random_states:
            state.add(self.devices, generators)
        if kind or generators or has_state(module):
            warn_of_a_miss(type(module).__name__)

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
            with self._buffers.rewound(), watching(id):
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
            _backward(pairs, self.devices)
            self.rows.keep_gradients()

    def _backward_of_repeat(self) -> None:
        span = self.spans[-1]
        pairs = self._outputs.with_gradients(self._encode(span), span)
        _backward([(x, torch.zeros_like(x)) for x, _ in pairs if x.ndim], self.devices)


def _plan(
    encoders: Any,
    found: list[list[nn.Module]],
    inputs: Any,
    loss_fn: object,
    chunk_size: Any,
    wrappers: list[DDP],
    scope: Scope,
) -> list[Encoding]:
    if not torch.is_grad_enabled():
        raise ArgumentError(f"{NAME} needs gradients. Call it outside no_grad and inference_mode.")
    if not callable(loss_fn):
        raise ArgumentError(f"loss_fn is a {type(loss_fn).__name__}. Pass a function.")
    if not isinstance(chunk_size, (list, tuple)):
        chunk_size = [chunk_size] * len(encoders)
    for name, values in (("inputs", inputs), ("chunk_size", chunk_size)):
        if not (isinstance(values, (list, tuple)) and 0 < len(values) == len(encoders)):
            raise ArgumentError(
                f"{name} does not fit a list of {len(encoders)} encoders. "
                "Pass at least one encoder, and a list with one item for each."
            )
    require_supported(wrappers)
    encodings = [
        Encoding(*each, scope) for each in zip(encoders, found, inputs, chunk_size, strict=True)
    ]

    reduces = tuple([wrapper.require_backward_grad_sync for wrapper in wrappers])
    terms = [Term(NAME), Term("encoders", len(encodings), _SAME_ENCODERS)]
    terms.append(Term("ddp_reduces", reduces, _SAME_ENCODERS))
    counts = torch.tensor([len(encoding.spans) for encoding in encodings], device="cpu")
    everyone = run(AllGather(stack=True), counts, scope, terms).result
    for encoding, by_rank in zip(encodings, everyone.T.tolist(), strict=True):
        encoding.agree(by_rank)
    return encodings


def _before_a_meeting(scope: Scope, function: Callable[..., T], *args: Any) -> T:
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


def _meet(step: str, scope: Scope) -> None:
    run(AllGather(), None, scope, [Term(NAME, step)])


def _backward_of_loss(
    loss_fn: Callable[..., Tensor], encodings: list[Encoding], scope: Scope
) -> Tensor:
    outputs, shared = zip(*[encoding.output() for encoding in encodings], strict=True)
    loss = together(NAME, scope, _checked_loss, _before_a_meeting(scope, loss_fn, *outputs))
    _meet("computed the loss", scope)
    # The loss may share a part of the graph behind the inputs, whose backward is still to come.
    sources = [x for encoding in encodings for x in tensors_in(encoding.rows.leaves)]
    keep = any(x.grad_fn is not None for x in sources)
    whole = attach(loss, shared) if flatten(shared) else loss
    with no_autocast([loss.device, *[d for encoding in encodings for d in encoding.devices]]):
        together(NAME, scope, torch.autograd.backward, whole, retain_graph=keep)
    return loss.detach()


def _checked_loss(loss: object) -> Tensor:
    loss = without_dtensors("The loss", loss)
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ArgumentError(f"loss_fn returned {found}. Return a tensor with one element.")
    return loss


def _backward_of_inputs(encodings: list[Encoding]) -> None:
    """One backward for all, since they may come from one graph."""
    pairs = [pair for encoding in encodings for pair in encoding.rows.gradients()]
    _backward(pairs, [device for encoding in encodings for device in encoding.devices])


def _backward(pairs: Sequence[tuple[Tensor, Tensor]], devices: Iterable[torch.device]) -> None:
    """From these tensors, each with its gradient."""
    if pairs:
        tensors, gradients = zip(*pairs, strict=True)
        with no_autocast(devices):
            torch.autograd.backward(tensors, gradients)
