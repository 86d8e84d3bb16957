"""Run one test body on real ranks, over the ways that data can travel.

Select one with `-k shm` or `-k gloo_only`; the CUDA ones with `-m cuda`.
"""

import contextlib
import doctest
import functools
import inspect
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dist_world
import simulated_gpus
from dist_collectives._protocol import routes as _routes
from dist_collectives._transport import negotiation
from dist_collectives._transport.device import DeviceBackend
from dist_collectives._transport.gloo import Gloo
from dist_collectives._values import nesting
from dist_launch._run.caller import preload
from full_run import FULL
from leaving import destroy_all_groups

# DDP, dispatch modes and assert_close would import these again in every rank, for seconds.
if simulated_gpus.ACTIVE or not torch.cuda.device_count():
    preload(["torch._dynamo", "torch.distributed.tensor", "numpy.testing"])

HOST = ("shm", "gloo_only", "hosts")
CUDA = ("cuda_mixed", "cuda_nccl", "cuda_hosts", "cuda_gloo")
NCCL = CUDA[:3]
EVERY_ROUTE = (*HOST, "unlinked", "private_hosts", "nccl_rules", *CUDA, "cuda_shm")
_BACKENDS = dict.fromkeys(["cuda_nccl", "cuda_shm", "cuda_hosts"], "nccl")
_BACKENDS["cuda_mixed"] = "cpu:gloo,cuda:nccl"
if simulated_gpus.ACTIVE:
    _BACKENDS["cuda_hosts"] = "nccl2"

needs_simulator = pytest.mark.skipif(
    not simulated_gpus.ACTIVE, reason="only the simulated GPUs can count or refuse this"
)


def on_ranks(*sizes, routes=HOST + CUDA, lacking=None):
    """Like the `ranks` marker: once on the first CPU route, and once on the first CUDA route.

    Those take the largest odd size, if there is one. The full run is `on_each_route`.
    """
    if not FULL:
        firsts = {route.startswith("cuda"): route for route in reversed(routes)}
        routes = [route for route in routes if route in firsts.values()]
        sizes = [max(sizes, key=lambda size: (size % 2, size))]
    return on_each_route(*sizes, routes=routes, lacking=lacking)


def on_each_route(*sizes, routes=EVERY_ROUTE, lacking=None):
    """Like the `ranks` marker, once per route. The body gets `route` if it asks for it.

    `lacking` names something that the test needs and the simulated GPUs do not have.
    """

    def decorate(test):
        signature = inspect.signature(test)
        wants_route = "route" in signature.parameters

        @functools.wraps(test)
        def run(route, **arguments):
            with _use(route):
                test(**arguments, **({"route": route} if wants_route else {}))

        extra = [] if wants_route else [inspect.Parameter("route", inspect.Parameter.KEYWORD_ONLY)]
        run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *extra])
        cases = [
            _case(test.__name__, route, size, lacking)
            for route in routes
            for size in _sizes(route, sizes)
        ]
        return pytest.mark.parametrize("route", cases)(run)

    return decorate


def _sizes(route, sizes):
    if route.endswith("hosts"):  # two ranks with Gloo make no tree, so they would be gloo_only
        return [max(sizes)] if max(sizes) > 2 or route != "hosts" else []
    if route == "cuda_gloo":  # two ranks share one GPU
        return [size for size in sizes if size == 2] or sizes[:1]
    if route.startswith("cuda"):  # a body that takes one rank takes any number
        return sorted({torch.cuda.device_count() or 1, *sizes[1:2]}) if 1 in sizes else sizes
    return [size for size in sizes if size > 1 or route == "shm"]


def _case(name, route, size, lacking):
    marks = [pytest.mark.ranks(size, backend=_BACKENDS.get(route, "gloo"))]
    if route.startswith("cuda"):
        marks += gpu_marks(1 if route == "cuda_gloo" else size)
        if lacking and simulated_gpus.ACTIVE:
            marks.append(pytest.mark.skip(f"{name}: the simulated GPUs have no {lacking}"))
    return pytest.param(route, marks=marks, id=f"{route}-{size}")


@contextlib.contextmanager
def _use(route):
    private = route in ("gloo_only", "unlinked", "cuda_nccl", "nccl_rules")
    os.environ["DIST_COLLECTIVES_SHM"] = "0" if private else "1"
    os.environ["DIST_COLLECTIVES_LINK"] = "0" if route in ("unlinked", "nccl_rules") else "1"
    with contextlib.ExitStack() as stack:
        if route.endswith("hosts"):
            stack.enter_context(on_host(dist.get_rank() % 2))
        if route.startswith("cuda"):
            stack.enter_context(torch.device("cuda", torch.cuda.current_device()))
        if route == "nccl_rules":  # the simulator needs one version of torch, and this takes any
            stack.enter_context(mock.patch.object(_routes, "Gloo", DeviceBackend))
            stack.enter_context(mock.patch.object(nesting, "inspect_leaf", _floats_on_a_device))
        simulated_gpus.take_early_frees()
        yield
    assert not simulated_gpus.take_early_frees(), "a buffer was freed while the device needed it"


def group_of(route, **options):
    """A new group of all ranks. Only this has the route `private_hosts`, and the others too."""
    group = (group_without_cpu_backend if route == "private_hosts" else dist.new_group)(**options)
    dist.barrier()  # or a failure could close its connections while a slow rank is making them
    return group


def on_host(name):
    """Make this rank believe that it is on another host than the ranks with other names."""
    return mock.patch.object(negotiation, "host_identity", return_value=f"{name:<8}".encode())


def group_without_cpu_backend(**options):
    """A new group that, like a plain NCCL one, has a backend for GPUs only. That is never used."""

    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size)

    if "unusable" not in dist.Backend.backend_list:
        dist.Backend.register_backend("unusable", create, devices=["cuda"])
    return dist.new_group(backend="unusable", **options)


def _floats_on_a_device(leaf, inspect_leaf=nesting.inspect_leaf):
    """Send float tensors the way device tensors go: apart, and never in the handshake."""
    data, spec, shape = inspect_leaf(leaf)
    is_float = spec[0] == "tensor" and spec[1].is_floating_point
    return data, (*spec[:2], "cpu:0") if is_float else spec, shape


def gpu_marks(count):
    missing = torch.cuda.device_count() < count
    return [pytest.mark.cuda, pytest.mark.skipif(missing, reason=f"needs {count} GPUs")]


def needs_gpus(count):
    """Marks a test that sets up its GPUs itself."""
    cuda, skip = gpu_marks(count)
    return lambda test: cuda(skip(test))


def make_group_again(backend, folder, shm=True):
    """Replace the rank's group as a plain script would make it, without choosing a device."""
    rank, size = place()
    dist.barrier()
    destroy_all_groups()
    os.environ["DIST_COLLECTIVES_SHM"] = str(int(shm))
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    return rank, size


class BackendCalls(TorchDispatchMode):
    """Records the name and tensors of each call into a backend."""

    def __init__(self):
        super().__init__()
        self.calls = []
        meet, all_to_all = Gloo.meet, Gloo._all_to_all  # these go past the dispatcher

        def handshake(transport, packet, timeout):
            self.calls.append(("handshake", []))
            return meet(transport, packet, timeout)

        def transfer(transport, send, send_counts, recv, *rest):
            self.calls.append(("alltoall_base_", [recv.nbytes, send.nbytes]))
            return all_to_all(transport, send, send_counts, recv, *rest)

        self._direct = mock.patch.multiple(Gloo, meet=handshake, _all_to_all=transfer)

    def __enter__(self):
        self._direct.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._direct.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            name = func.__name__.partition(".")[0]
            self.calls.append((name, [tensor.nbytes for tensor in tensors]))
        return func(*args, **(kwargs or {}))


def place(group=None):
    """This rank and the world size."""
    if isinstance(group, dist.ProcessGroup):  # the oldest dist-world refuses one built by hand
        return group.rank(), group.size()
    return dist_world.get_rank(group), dist_world.get_world_size(group)


def run_examples(module):
    """Run the docstring examples of a module's public functions, each of which must have one.

    An example's output is the same on all ranks, or has a line `rank N: ...` for each.
    """
    names = {"torch": torch, "rank": dist.get_rank(), **vars(module)}
    names |= {name: getattr(module, name) for name in module.__all__}  # some load on first use
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isclass(member) and issubclass(member, torch.autograd.Function):
            member = member.apply
        if inspect.isfunction(member) or (
            inspect.isclass(member) and ">>>" in (member.__doc__ or "")
        ):
            test = doctest.DocTestParser().get_doctest(member.__doc__, dict(names), name, None, 0)
            assert test.examples, f"{name} has no example"
            for example in test.examples:
                if by_rank := re.findall(r"^rank \d+: (.*\n)", example.want, re.MULTILINE):
                    example.want = by_rank[dist.get_rank()].removeprefix("None\n")
            assert not doctest.DocTestRunner().run(test).failed, f"the example of {name} failed"
