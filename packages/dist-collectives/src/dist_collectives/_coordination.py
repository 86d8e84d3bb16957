"""Calls that are a handshake and nothing more: they keep ranks in step or tell them their place."""

import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

import dist_world

from . import _arguments, _internals
from ._call import Call
from ._eager import eager
from ._errors import ArgumentError
from ._group import Group, Timeout, resolve_group
from ._types import T


class Span(NamedTuple):
    """This rank's rows within a gather are `start:stop`, out of `total`."""

    start: int
    stop: int
    total: int


@eager
def barrier(*, group: Group = None, timeout: Timeout = None) -> None:
    """Wait until every rank has called this. It does not wait for work queued on a GPU.

    Examples:
        >>> barrier(timeout=60)
    """
    with Call("barrier", group, timeout) as call:
        call.agree()


@eager
def batch_span(n: int, *, group: Group = None, timeout: Timeout = None) -> Span:
    """Where this rank's `n` rows lie in the result of `all_gather`.

    Examples:
        >>> batch_span([3, 2][rank]) == [(0, 3, 5), (3, 5, 5)][rank]  # on 2 ranks
        True
    """
    with Call("batch_span", group, timeout) as call:
        n = _arguments.integer("n", n)
        if n < 0:
            raise ArgumentError(f"n={n} is negative. Pass this rank's number of rows.")
        counts = [int(note) for note in call.agree(b"%d" % n)]
    start = sum(counts[: call.rank])
    return Span(start, start + n, sum(counts))


def lockstep(iterable: Iterable[T], *, group: Group = None, timeout: Timeout = None) -> Iterator[T]:
    """Yield this rank's items until any rank's run out, so that all take the same number of steps.

    The longer ranks have then drawn one item that they do not yield. If one rank's iterable
    raises, every rank raises.

    Examples:
        >>> len(list(lockstep(range(3 - rank))))  # on 2 ranks: 3 items | 2 items
        2
    """
    items = _items(iterable)
    while step := _step(items, group, timeout):
        yield step.pop()


def _items(iterable: Iterable[T]) -> Iterator[T]:
    """Defers `iter`, so that its errors also reach every rank."""
    for item in iterable:  # noqa: UP028 - `yield from` would close the caller's generator
        yield item


@eager
def _step(items: Iterator[T], group: Group, timeout: Timeout) -> list[T]:
    step, failure = [], None
    try:  # before the call, since the iterable may make calls of its own
        step.append(next(items))
    except StopIteration:
        pass
    except Exception as error:
        failure = error
    with Call("lockstep", group, timeout) as call:
        if failure:
            raise failure
        return step if all(call.agree(b"more" if step else b"")) else []


@eager
def node_group(*, group: Group = None, timeout: Timeout = None) -> ProcessGroup | None:
    """A process group of the ranks on this node, made on the first call and then reused.

    Without a process group it is None, which as a `group=` means the same world of one.

    Examples:
        >>> all_gather(rank, group=node_group())  # on 2 ranks of one node
        [0, 1]
    """
    with Call("node_group", group, timeout) as call:
        channel, parent = call.channel, resolve_group(group)
        known = channel.node_group
        is_live = known is not None and _internals.registered_store(known) is not None
        node = f"{socket.gethostname()} {dist_world.get_world_info().node_rank}".encode()
        notes = call.agree(bytes([is_live]) + node)
    if call.size == 1:
        return parent
    if not all(note[0] for note in notes):
        nodes: dict[bytes, list[int]] = {}
        for rank, note in zip(channel.ranks, notes, strict=True):
            nodes.setdefault(note[1:], []).append(rank)
        backend = dist.get_backend(parent)
        if call.size == dist.get_world_size():
            made = {key: dist.new_group(ranks, backend=backend) for key, ranks in nodes.items()}
            channel.node_group = made[node]
        else:  # the ranks outside the parent are not here to take part
            channel.node_group = dist.new_group(
                nodes[node], backend=backend, use_local_synchronization=True
            )
    return channel.node_group
