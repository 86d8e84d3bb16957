"""Clip gradients by the norm that one process would get, however the ranks share them.

Each rank knows how many distinct pieces a gradient is cut into, and so how many copies of its own
piece the group holds. It divides by that number, and one reduction over the group gives the norm.
So the ranks need not have the same parameters, meshes or gradients. The same call's handshake
counts the copies, and refuses if some are missing.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllReduce,
    Group,
    Pinned,
    Scope,
    Term,
    Timeout,
    eager,
    pin,
    run,
    together,
    weight_for,
)

from ._internals import is_flat_shard, multiply_each_, norm_of_each
from ._nestings import dtensor_type, without_dtensors

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

_NAME = "clip_grad_norm_"
_EPSILON = 1e-6  # as in torch
_COUNTERS = 32

Ranks = frozenset[int]


class _Layout(NamedTuple):
    """How a gradient lies on the ranks."""

    mesh: DeviceMesh | None
    placements: tuple[Any, ...]
    splits: tuple[Ranks, ...]


@eager
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    split: Mapping[Any, Tensor | Iterable[Tensor]] | None = None,
    group: Group = None,
    timeout: Timeout = None,
) -> Tensor:
    """Scale the gradients in place, so that the whole model's have a norm of at most `max_norm`.

    A DTensor says how it is sharded. A plain tensor is the same on all ranks, as under DDP, unless
    `split` names it. Every rank calls this, also one without gradients or parameters, but ranks
    that hold the same shard must all have its gradient or all lack it. It makes one reduction, and
    does not wait for the device. As in torch, a norm that is not finite spoils the gradients: test
    the result to skip such a step.

    Args:
        parameters: This rank's parameters, after their gradients have been reduced.
        max_norm: The largest norm to leave. With `float("inf")`, it only measures.
        norm_type: The order of the norm: more than 0, or `float("inf")`.
        split: For each group or mesh, those of `parameters` of which each of its ranks has its
            own: experts, a pipeline stage, or shards that were made by hand.
        group: All the ranks that hold the model, not only the data-parallel ones; by default all.
        timeout: How long to wait for them; by default the group's own timeout.

    Returns:
        The norm before clipping, as a plain tensor that is the same on every rank. It is float32,
        or float64 if one of this rank's parameters is.

    Examples:
        >>> expert = torch.ones(1, requires_grad=True)
        >>> expert.grad = torch.tensor([3.0 + rank])
        >>> clip_grad_norm_([expert], 1.0, split={None: [expert]})  # None is the default group
        rank 0: tensor(5.)
        rank 1: tensor(5.)
        >>> expert.grad
        rank 0: tensor([0.6000])
        rank 1: tensor([0.8000])
    """
    scope = Scope(group, timeout)
    with torch.no_grad():
        return together(_NAME, scope, _clip, parameters, max_norm, norm_type, split, scope)


def _clip(given: Any, max_norm: Any, norm_type: Any, split: Any, scope: Scope) -> Tensor:
    limit, order = _number("max_norm", max_norm), _number("norm_type", norm_type)
    if not order:
        raise ArgumentError('norm_type=0 is not a norm. Pass more, such as 2 or float("inf").')
    parameters = _tensors("parameters", given)
    gradients = _by_layout(parameters, _splits(split, given, parameters))
    members = _members(scope.group)
    pieces = {layout: _count_pieces(layout, members) for layout in gradients}
    values = _summed(gradients, scope)

    device = next((p.device for p in parameters if not p.is_cpu), torch.device("cpu"))
    zero = weight_for(0, "mean", [torch.empty(0, device=device)])  # of the widest dtype there
    # Unlike terms, a tag lets a rank without parameters pass None, and get the others' device.
    scope = scope._replace(tag=f"{_NAME} to max_norm={limit} with norm_type={order}")
    norms = [(pieces[key], each) for key in values for each in _norms(values[key], order, zero)]
    if order == math.inf:
        mine = torch.cat([zero[None], *[each for _, each in norms]]).max()
        norm = run(AllReduce("max"), mine if parameters else None, scope).result
    else:
        cut = sum([(each**order).sum() * (n / len(members)) for n, each in norms if n > 1], zero)
        whole = sum([(each**order).sum() for n, each in norms if n == 1], zero)
        # Whole gradients are averaged over the ranks that have any.
        mine = torch.stack([cut, whole, zero + any(n == 1 for n, _ in norms)])
        both = (mine, _count_holders(pieces)) if parameters else None
        sums, holders = run(AllReduce("sum"), both, scope).result or (None, None)
        if holders is not None and any(count % len(members) for count in holders.tolist()):
            raise ArgumentError(
                "Some ranks have the gradient of a shard, and others that should hold a copy of it "
                "have none. Reduce the gradients first, and pass as group= only the ranks that "
                "hold the model. Name in split= what only one stage or tower has, and list a layer "
                "that stages share on only one of them, as the manual's page on meshes shows."
            )
        norm = None if sums is None else (sums[0] + sums[1] / sums[2].clamp_min(1)) ** (1 / order)
    norm = zero if norm is None else norm  # no rank has a parameter

    if limit < math.inf:
        factor = (limit / (norm + _EPSILON)).clamp_max(1)
        for (place, dtype), tensors in _by_kind(itertools.chain(*gradients.values())).items():
            multiply_each_(tensors, factor.to(place, _precise(dtype)))
    is_double = any(_precise(dtype) is torch.float64 for dtype in {p.dtype for p in parameters})
    result: Tensor = norm if is_double or not parameters else norm.float()
    return result


def _number(name: str, value: Any) -> float:
    value = without_dtensors(name, value)
    try:
        if (number := float(value)) >= 0:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ArgumentError(f"{name}={value!r} is invalid. Pass one positive number.")


def _tensors(name: str, given: Any) -> dict[Tensor, None]:
    """Each once, since a tied parameter may be listed twice."""
    is_many = isinstance(given, Iterable) and not isinstance(given, Tensor)
    listed = list(given) if is_many else [given]
    for each in listed:
        if not isinstance(each, Tensor):
            raise ArgumentError(
                f"{name} has a {type(each).__name__}. Pass tensors, such as model.parameters()."
            )
    return dict.fromkeys(listed)


def _splits(
    split: Any, given: Any, parameters: dict[Tensor, None]
) -> dict[Tensor, tuple[Ranks, ...]]:
    """For each parameter that `split` names, the ranks of the groups that it is named under."""
    if not isinstance(split := {} if split is None else split, Mapping):
        raise ArgumentError(
            f"split is a {type(split).__name__}. Pass a dict, such as {{group: parameters}}."
        )
    found: dict[Tensor, tuple[Ranks, ...]] = {}
    read = {id(given): parameters}  # a generator may be passed twice, but can be read only once
    for group, named in split.items():
        ranks = _members(group)
        if id(named) not in read:
            read[id(named)] = _tensors("split", named)
        for parameter in read[id(named)]:
            if parameter not in parameters:
                raise ArgumentError(
                    f"split names a tensor of shape {list(parameter.shape)} that is not among "
                    "parameters. Pass all that are to be clipped as parameters."
                )
            found[parameter] = *found.get(parameter, ()), ranks
    return found


def _members(group: "Group | Pinned") -> Ranks:
    pinned = pin(group)
    if pinned.group is None or pinned.size == 1:
        return frozenset({dist.get_rank() if dist.is_initialized() else 0})
    try:
        return frozenset(dist.get_process_group_ranks(pinned.group))
    except KeyError:
        raise ArgumentError(
            "torch does not know the ranks of a group that was built by hand. "
            "Pass one from new_group."
        ) from None


def _by_layout(
    parameters: Iterable[Tensor], splits: Mapping[Tensor, tuple[Ranks, ...]]
) -> dict[_Layout, list[Tensor]]:
    """This rank's part of each gradient."""
    found: dict[_Layout, list[Tensor]] = {}
    dtensor = dtensor_type()
    parameter: Any
    for parameter in parameters:
        gradient = parameter.grad
        layout = _Layout(None, (), splits.get(parameter, ()) if splits else ())
        is_shared = isinstance(parameter, dtensor) and parameter.requires_grad and not layout.splits
        if is_shared and parameter.device_mesh.get_coordinate() is None:
            raise ArgumentError(
                "A parameter is a DTensor on a mesh without this rank, so the mesh's ranks would "
                "take it for one that all have. On every rank, name it in split={None: ...}."
            )
        if gradient is None:
            continue
        if isinstance(gradient, dtensor):
            layout = _Layout(gradient.device_mesh, tuple(gradient.placements), layout.splits)
            gradient = gradient.to_local()
        elif is_flat_shard(parameter) and not layout.splits:
            raise ArgumentError(
                "A parameter is a shard of FSDP1, which does not say how it is cut. "
                "Name it in split=, or use the model's own clip_grad_norm_."
            )
        found.setdefault(layout, []).append(gradient)
    return found


def _is_cut(placement: "Placement") -> bool:
    """Whether the ranks along its mesh dim hold different pieces."""
    return not (placement.is_replicate() or placement.is_partial())


def _count_pieces(layout: _Layout, members: Ranks) -> int:
    """How many ranks of the group hold different pieces of such a gradient."""
    spans, count = list(layout.splits), Fraction(1)
    if layout.mesh is not None and (coordinate := layout.mesh.get_coordinate()) is not None:
        pairs = zip(layout.placements, coordinate, strict=True)
        cuts = [slice(None) if _is_cut(each) else at for each, at in pairs]
        distinct = frozenset(layout.mesh.mesh[tuple(cuts)].flatten().tolist())
        on_mesh = frozenset(layout.mesh.mesh.flatten().tolist())
        # A group that holds the whole mesh splits the meshes, each of which keeps its copies.
        spans.append(on_mesh if any(on_mesh <= split for split in layout.splits) else distinct)
        count = Fraction(len(distinct), len(spans[-1]))
        if any((on_mesh - distinct) & split for split in layout.splits if not on_mesh <= split):
            raise ArgumentError(
                "split says that ranks have their own gradient, but it is a DTensor of which they "
                "have copies. Name a group that lies across the DTensor's mesh, or holds all of it."
            )
    # Spans that overlap, such as a mesh and a group that holds it, count the common ranks once.
    for number in range(1, len(spans) + 1):
        for some in itertools.combinations(spans, number):
            count *= Fraction(len(frozenset.intersection(*some))) ** (1 if number % 2 else -1)
    if outside := sorted(frozenset[int]().union(*spans) - members):
        raise ArgumentError(
            f"Rank {outside[0]} holds a piece of a gradient, but is not in the group. "
            "Leave out group=, or pass one with all the ranks that hold the model."
        )
    if count.denominator > 1 or len(members) % count:
        raise ArgumentError(
            f"A gradient is cut into {count} pieces, of which {len(members)} ranks cannot hold "
            "whole copies. Pass as group= only the ranks that hold this model."
        )
    return int(count)


def _count_holders(pieces: Mapping[_Layout, int]) -> Tensor:
    """Over the group these add up to multiples of its size, if no piece lacks a copy.

    Pieces that share a counter can hide a fault, but cannot show one that is not there.
    """
    counters = [0] * _COUNTERS
    for (mesh, placements, _), count in pieces.items():
        pairs = zip(placements, (mesh and mesh.get_coordinate()) or (), strict=False)
        piece = [(each, at) for each, at in pairs if _is_cut(each)]
        if count > 1:
            counters[zlib.crc32(repr((count, piece)).encode()) % _COUNTERS] += count
    return torch.tensor(counters, device="cpu")


def _summed(gradients: dict[_Layout, list[Tensor]], scope: Scope) -> dict[_Layout, list[Tensor]]:
    """The gradients' dense values. Partial ones, as sequence parallelism leaves, are added up."""
    values = {
        key: [g.coalesce().values() if g.is_sparse else g for g in each]
        for key, each in gradients.items()
    }
    waiting: dict[tuple[Any, str], list[_Layout]] = {}
    for layout in gradients:
        for dim, placement in enumerate(layout.placements):
            if placement.is_partial() and layout.mesh is not None:
                if (op := {"sum": "sum", "avg": "mean"}.get(placement.reduce_op)) is None:
                    raise ArgumentError(
                        f"A gradient is a DTensor with the placement {placement}. "
                        "Redistribute it to its parameter's placements first."
                    )
                waiting.setdefault((layout.mesh.get_group(dim), op), []).append(layout)
    for (group, op), layouts in waiting.items():
        terms, among = [values[layout] for layout in layouts], scope._replace(group=group)
        sums = run(AllReduce(op), terms, among, [Term(_NAME)]).result  # type: ignore[arg-type]
        values.update(zip(layouts, sums, strict=True))
    return values


def _by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():  # an empty shard has no infinity norm
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return kinds


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32).to_real()


def _norms(tensors: list[Tensor], order: float, like: Tensor) -> Iterable[Tensor]:
    """Each tensor's norm, in vectors of the dtype and on the device of `like`."""
    for (_, dtype), some in _by_kind(tensors).items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = torch.stack([*norm_of_each(some, order, None if wide is dtype else wide)])
        yield norms.to(like.dtype).to(like.device, non_blocking=like.device.type != "mps")
