"""The steps of `cached_backward`, and the points at which the ranks meet between them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllGather,
    Group,
    Scope,
    Term,
    Timeout,
    eager,
    flatten,
    run,
    together,
)

from .._forward_state import no_autocast
from .._graph.backward import attach
from .._nestings import tensors_in, without_dtensors
from .encoding import NAME, Encoding, before_a_meeting
from .modules import modules_of
from .wrappers import DDP, ddp_among, ddp_reducing_once, fsdp2_reducing_once, require_supported

Encoder = Callable[[Any], Any]

_SAME_ENCODERS = "Pass the same encoders on every rank, and use no_sync() on all ranks or on none."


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
            before_a_meeting(scope, encoding.encode)
        _meet("encoded", scope)
        loss = together(NAME, scope, _backward_of_loss, loss_fn, encodings, scope)
        for encoding in encodings:
            together(NAME, scope, encoding.backward)
        together(NAME, scope, _backward_of_inputs, encodings)
        _meet("finished", scope)
    return loss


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


def _meet(step: str, scope: Scope) -> None:
    run(AllGather(), None, scope, [Term(NAME, step)])


def _backward_of_loss(
    loss_fn: Callable[..., Tensor], encodings: list[Encoding], scope: Scope
) -> Tensor:
    outputs, shared = zip(*[encoding.output() for encoding in encodings], strict=True)
    loss = together(NAME, scope, _checked_loss, before_a_meeting(scope, loss_fn, *outputs))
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
    if pairs := [pair for encoding in encodings for pair in encoding.rows.gradients()]:
        inputs, gradients = zip(*pairs, strict=True)
        with no_autocast([device for encoding in encodings for device in encoding.devices]):
            torch.autograd.backward(inputs, gradients)
