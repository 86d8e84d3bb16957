"""Make the ranks' copies of a model equal, and check that they have stayed so."""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from os import PathLike
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .._errors import ArgumentError, CallInfo, MismatchError, name_ranks
from .._internals import untransformed
from .._ops import arguments
from .._ops.in_place import broadcast_in_place
from .._protocol.group import Group, Scope, Tag, Timeout
from .._protocol.sites import call_site
from .._protocol.turn import Turn
from .._values.leaves import Refused, is_dtensor, to_tensor
from .._values.memory import as_bytes, from_bytes
from .._values.nesting import ByPath, flatten, walk
from .._values.spelling import NotPlain, digest, spell
from .types import T

# Limits that keep the second round and the message small on a thousand ranks.
_MOST_VERSIONS, _MOST_LEAVES = 8, 20
_COMMON = ""  # the part that is not a shard
_COPY = (
    "broadcast_ copies one rank's parameters and buffers to the others, and "
    "load_state_dict(broadcast_object(state_dict())) any other state."
)
_COPY_SHARDED = (
    "Build the model with one seed before you shard it, and pass the data-parallel mesh as group= "
    "to the sampler and to seed_everything."
)


@untransformed
def broadcast_(
    x: T,
    src: int | None = None,
    *,
    group_src: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`broadcast` in place, a few megabytes at a time. Returns `x`.

    Args:
        x: A tensor, an array, a Module or a nesting of them, with the same shapes on every rank.
            A Module stands for its parameters and buffers.
        src: The global rank that sends; by default the group's first.
        group_src: The same, counted within the group.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> broadcast_({"centre": torch.full((2,), 1.0 + rank)}, src=1)
        rank 0: {'centre': tensor([2., 2.])}
        rank 1: {'centre': tensor([2., 2.])}
    """

    def copy(turn: Turn) -> None:
        source = arguments.root(turn, "src", src, group_src)
        if any(isinstance(leaf, Optimizer) for leaf in flatten(x)):
            raise ArgumentError(
                "An optimizer's state may be missing, and is not all tensors. "
                "Use optimizer.load_state_dict(broadcast(optimizer.state_dict()))."
            )
        broadcast_in_place(turn, lambda: _state_of(x), source)

    Turn("broadcast_", Scope(group, timeout, check, tag)).run(copy)
    return x


@untransformed
def assert_in_sync(
    x: object, *, group: Group = None, timeout: Timeout = None, tag: Tag = None
) -> None:
    """Raise on every rank unless `x` has the same bits on all. Only digests travel.

    A DTensor's shard is compared among the ranks that should hold the same one, such as the
    replicas of HSDP. Its shape and placements are compared among all.

    Args:
        x: A Module, for its state dict and buffers; an Optimizer, for its parameters, settings and
            state; or a nesting of those, tensors, arrays, numbers and text.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        tag: A label that must be the same on every rank.

    Raises:
        MismatchError: It names the leaves that differ and the odd ranks. The group stays usable.

    Examples:
        >>> try:
        ...     assert_in_sync({"weight": torch.ones(3), "step": 7 + rank})
        ... except MismatchError as error:
        ...     print(str(error).splitlines()[1].strip())
        rank 0: x["step"]: rank 1 differs from rank 0
        rank 1: x["step"]: rank 1 differs from rank 0
    """
    Turn("assert_in_sync", Scope(group, timeout, True, tag)).run(_compare, x)


def _compare(turn: Turn, x: Any) -> None:
    parts = _own_digests(turn, x)
    summary = {
        part: f"{digest(list(table)).hex()} {digest(list(table.values())).hex()}"
        for part, table in parts.items()
    }
    notes = turn.agree(json.dumps(summary).encode()).notes
    holders: dict[str, dict[str, list[int]]] = {}  # by part and version
    for rank, note in enumerate(notes if len(set(notes)) > 1 else ()):
        for part, version in json.loads(note).items():
            holders.setdefault(part, {}).setdefault(version, []).append(rank)
    differing = [part for part in sorted(holders) if len(holders[part]) > 1][:_MOST_VERSIONS]
    if not differing:
        return
    if have_other_paths := len({version.split()[0] for version in holders[_COMMON]}) > 1:
        differing = [_COMMON]  # with other leaves, the shards have nothing to be compared with

    versions = {part: sorted(holders[part].values(), key=len, reverse=True) for part in differing}
    own = {
        part: list(map(parts[part].get, parts[_COMMON]))
        for part in differing
        if turn.rank in [ranks[0] for ranks in versions[part][:_MOST_VERSIONS]]
    }
    account = call_site(), list(parts[_COMMON]) if own and have_other_paths else [], own
    sites, named, found = zip(
        *map(json.loads, turn.share(json.dumps(account).encode())), strict=True
    )
    paths = named if have_other_paths else [parts[_COMMON]] * turn.size
    rows: dict[str, list[str]] = {}
    unlisted: set[int] = set()
    for part in differing:
        ranks = [[turn.state.ranks[rank] for rank in each] for each in versions[part]]
        firsts = [each[0] for each in versions[part][:_MOST_VERSIONS]]
        listed = [dict(zip(paths[rank], found[rank][part], strict=True)) for rank in firsts]
        for path, text in _rows(listed, ranks):
            rows.setdefault(path, []).append(text)
        unlisted.update(*ranks[_MOST_VERSIONS:])
    count = len(set(parts[_COMMON]).union(*named))
    error = MismatchError(_report(rows, count, unlisted, is_sharded=len(holders) > 1))
    error.calls = {
        rank: CallInfo(turn.function, {}, site, None)
        for rank, site in zip(turn.state.ranks, sites, strict=True)
    }
    raise error


def _own_digests(turn: Turn, x: Any) -> dict[str, dict[str, str]]:
    """By path, for what all ranks have in common and for each kind of shard that this one holds."""
    leaves = _state_of(x, whole=True)
    shards = {path: shard for path, leaf in leaves.items() if (shard := _shard_of(leaf))}
    leaves.update({path: leaves[path].detach().to_local() for path in shards})
    plain = _comparable_leaves(leaves)
    for leaf in plain.values():
        if not isinstance(leaf, str) and not leaf.is_cpu:
            turn.state.routes.adopt(leaf.device)
            break
    parts: dict[str, dict[str, str]] = {_COMMON: {}}
    found = digests(plain) if turn.size > 1 else {}
    for path in sorted(found):
        parts[_COMMON][path] = digest(shards[path][0]).hex() if path in shards else found[path]
        if path in shards:
            parts.setdefault(shards[path][1], {})[path] = found[path]
    return parts


def _rows(
    tables: Sequence[Mapping[str, str]], versions: Sequence[list[int]]
) -> Iterator[tuple[str, str]]:
    """`versions` are the sets of ranks that agree, largest first. The first few have a table."""
    for path in {path for table in tables for path in table}:
        holders: dict[str | None, list[int]] = {}
        for table, ranks in zip(tables, versions, strict=False):
            holders.setdefault(table.get(path), []).extend(ranks)
        if len(holders) > 1:
            yield path, _differences(holders)


def _report(rows: Mapping[str, list[str]], count: int, unlisted: set[int], is_sharded: bool) -> str:
    lines = [f"the ranks are out of sync in {len(rows)} of {count} leaves"]
    lines += [f"  {path}: {'; '.join(rows[path])}" for path in sorted(rows)[:_MOST_LEAVES]]
    if len(rows) > _MOST_LEAVES:
        lines.append(f"  and {len(rows) - _MOST_LEAVES} more")
    if unlisted:
        lines.append(f"  not listed, but different again: {name_ranks(unlisted)}")
    advice = (
        "Leave out what a rank has for itself, such as its experts. Otherwise, make every rank "
        "start from the same state and take the same steps. "
    )
    return "\n".join([*lines, advice + (_COPY_SHARDED if is_sharded else _COPY)])


def _differences(holders: dict[str | None, list[int]]) -> str:
    missing = holders.pop(None, None)
    usual, *others = sorted(holders.values(), key=len, reverse=True)
    parts = [f"missing on {name_ranks(missing)}"] if missing else []
    if odd := [rank for ranks in others for rank in ranks]:
        verb = "differs" if len(odd) == 1 else "differ"
        parts.append(f"{name_ranks(odd)} {verb} from {name_ranks(usual)}")
    return "; ".join(parts)


def _state_of(x: Any, path: str = "x", whole: bool = False) -> ByPath:
    """Each leaf and None, with a module's parameters and buffers in the place of the module.

    With `whole`, the rest of its state dict counts too, such as extra state and packed weights.
    """
    flatten(x)  # it refuses a nesting that holds itself
    found = ByPath()
    for name, kind, node in walk(x, path):
        if isinstance(node, Module):
            others = _other_state(node) if whole else {}  # first, since FSDP2 then reshards
            found.update([*node.named_parameters(name), *node.named_buffers(name)])
            for key, rest in others.items():
                found.update(_state_of(rest, f"{name}.{key}", whole))
        elif isinstance(node, Optimizer):
            parameters = [each for group in node.param_groups for each in group["params"]]
            states = {
                i: node.state[each] for i, each in enumerate(parameters) if each in node.state
            }
            found.update(_state_of(node.param_groups, f"{name}.param_groups"))
            found.update(_state_of(states, f"{name}.state"))
        elif kind is None or node is None:
            found[name] = node
    return found


def _other_state(module: Module) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    known = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return {key: value for key, value in state.items() if id(value) not in known}


# A part and its temporaries fit a CPU's cache. On a device, they must outlast a kernel's launch.
_HOST_BYTES, _DEVICE_BYTES = 512 << 10, 16 << 20
# The constants of SplitMix64, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None)
_SPELT = (
    Number,
    str,
    bytes,
    set,
    frozenset,
    Enum,
    PathLike,
    type,
    FunctionType,
    torch.dtype,
    torch.device,
)


def _shard_of(leaf: Any) -> tuple[str, str] | None:
    """If the ranks hold different parts of `leaf`: how it is cut, and which part this rank has."""
    if not is_dtensor(leaf) or all(each.is_replicate() for each in leaf.placements):
        return None
    mesh = leaf.device_mesh
    cuts = zip(leaf.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    kept = [(size, at) if not each.is_replicate() else None for each, size, at in cuts]
    return repr((leaf.dtype, tuple(leaf.shape), leaf.placements, mesh.shape)), repr(kept)


def _comparable_leaves(leaves: ByPath) -> dict[str, Tensor | str]:
    """Each leaf as a plain tensor, or else as its text."""
    return {path: _comparable(path, leaf) for path, leaf in leaves.items()}


def _comparable(path: str, leaf: Any) -> Tensor | str:
    if isinstance(leaf, io.BytesIO):  # as some modules keep their extra state
        leaf = leaf.getvalue()
    elif isinstance(leaf, Tensor) and leaf.is_quantized:
        leaf = leaf.dequantize()
    try:
        if isinstance(leaf, Tensor) or getattr(leaf, "shape", ()) != ():
            return to_tensor(leaf)
    except Refused as reason:
        raise ArgumentError(f"{path} {reason}") from None
    plain = leaf.item() if getattr(leaf, "shape", None) == () else leaf
    # Other objects may keep state where their text does not show it, as random.Random does.
    if plain is None or isinstance(plain, _SPELT):
        with contextlib.suppress(NotPlain):
            return spell(plain)
    raise ArgumentError(
        f"{path} is a {type(leaf).__name__}, which the ranks cannot compare. "
        "Pass its state, such as its state_dict(), or leave it out."
    )


def digests(leaves: dict[str, Tensor | str]) -> dict[str, str]:
    """They do not depend on a tensor's strides or device. Each device is waited for once."""
    found = {path: digest(leaf).hex() for path, leaf in leaves.items() if isinstance(leaf, str)}
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, Tensor):
            by_device.setdefault(leaf.device, {})[path] = leaf
    for tensors in by_device.values():
        sums = torch.stack([_checksum(tensor) for tensor in tensors.values()]).tolist()
        for (path, tensor), checksum in zip(tensors.items(), sums, strict=True):
            found[path] = digest((tensor.dtype, tuple(tensor.shape), checksum)).hex()
    return found


def _checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of the tensor's 64-bit words, each scrambled together with its position.

    The scrambling is one to one, so a change within one word always shows. Integers add up to the
    same bits in any order, and so on any device.
    """
    step = _HOST_BYTES if tensor.is_cpu else _DEVICE_BYTES
    data, total = as_bytes(tensor), torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(data), step):
        part = data[start : start + step]
        if len(part) % 8:
            part = torch.cat([part, part.new_zeros(-len(part) % 8)])
        first, count = start // 8, len(part) // 8
        words = torch.arange(first, first + count, dtype=torch.int64, device=tensor.device)
        words.mul_(_STEP).add_(from_bytes(part, torch.int64, (count,)))
        for shift, factor in _ROUNDS:
            words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # an unsigned shift
            if factor:
                words *= factor
        total += words.sum()
    return total
