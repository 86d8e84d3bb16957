"""The backends "nccl" and "nccl2": NCCL's rules are checked here. native/nccl.h does the rest."""

import ctypes
import functools
import types
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from . import native

# Real NCCL would wait for ever.
_CONNECT_TIMEOUT = timedelta(seconds=30)
_UNKNOWN_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_OPS = dist.ReduceOp.RedOpType

# Python must keep these: a backend would turn into plain Gloo, and the kernels would be dropped.
_backends = []
_kernels = torch.library.Library("c10d", "IMPL")


class SimulatedNccl(dist.ProcessGroupGloo):
    class Options:
        """torch sets attributes on this."""

    def __init__(self, store, rank, size, options, name="nccl"):
        self._store = dist.PrefixStore("communicators", store)
        self._devices, self._name, self.calls = [], name, 0
        self.number = native().new_communicator(rank)
        self._store.set(f"address/{rank}", f"{native().get_address()} {self.number}")
        super().__init__(store, rank, size, timeout=options._timeout)  # which waits for all ranks
        for entry in self._store.multi_get([f"address/{peer}" for peer in range(size)]):
            address, number = map(int, entry.split())
            native().add_peer(self.number, ctypes.c_int64(address), number)
        _backends.append(self)

    def name(self):
        return self._name

    def _get_sequence_number_for_group(self):
        return self.calls

    def eager_connect_single_device(self, device):
        """Make the device's communicator on first use, which waits until all ranks make one."""
        if device in self._devices:
            return
        if native().is_capturing():
            raise dist.DistBackendError("NCCL cannot make a communicator during a capture")
        keys = [f"{len(self._devices)}/{rank}" for rank in range(self.size())]
        self._store.set(keys[self.rank()], str(device))
        try:
            self._store.wait(keys, _CONNECT_TIMEOUT)
        except RuntimeError:
            # Not an error that the code under test could take for one of NCCL's, and handle.
            raise AssertionError(f"NCCL would hang: no other rank connects with {device}") from None
        if len(set(self._store.multi_get(keys))) < self.size():
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        self._devices.append(device)

    def _ignore(self, *arguments):
        pass

    comm_split_count = int
    _group_start = _group_end = perform_nocolor_split = _ignore


def require_valid(arguments, tensors):
    """Refuse what NCCL refuses, and what it would silently get wrong."""
    op = _OPS(arguments["reduce_op"].op()) if "reduce_op" in arguments else None
    assert not arguments.get("tag"), "NCCL has no tags"
    assert op not in (_OPS.BAND, _OPS.BOR, _OPS.BXOR), "NCCL has no bitwise ops"
    assert len({tensor.device for tensor in tensors}) == 1, "NCCL takes one device per call"
    for tensor in tensors:
        dtype = tensor.dtype
        assert tensor.is_contiguous(), "NCCL needs contiguous tensors"
        assert dtype not in _UNKNOWN_DTYPES, f"NCCL has no {dtype}"
        assert op is None or not dtype.is_complex, "NCCL has no complex numbers"
        assert op != _OPS.SUM or dtype != torch.bool, "NCCL would OR bools"
        assert op != _OPS.AVG or dtype.is_floating_point, "NCCL would truncate the mean"


def _run(operator, keys, *values):
    """The kernel of each c10d operator."""
    keys = keys.remove(DispatchKey.BackendSelect)
    if not keys.has(DispatchKey.CUDA):
        return operator.redispatch(keys, *values)
    arguments = dict(zip((a.name for a in operator._schema.arguments), values, strict=False))
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    backend = group._get_backend(torch.device("cuda"))
    if not isinstance(backend, SimulatedNccl):
        return _run_on_gloo(operator, keys, values)
    name = operator.__name__.partition(".")[0]
    if name != "barrier":
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        require_valid(arguments, tensors)
        if group.bound_device_id not in (None, tensors[0].device):
            raise dist.DistBackendError(f"The group is bound to {group.bound_device_id}")
        backend.eager_connect_single_device(tensors[0].device)
        native().add_event(b"nccl", name.encode())
    backend.calls += name not in ("send", "recv_")
    native().choose_communicator(backend.number)
    with torch._C.DisableTorchFunction():
        return operator.redispatch(DispatchKeySet(DispatchKey.Lazy), *values)


def _run_on_gloo(operator, keys, values):
    """It gets the tensors' host memory, once the work that is queued on them has run."""
    originals = {}

    def to_host(tensor):
        torch.ops.simulated_gpus.run_queued(tensor)
        alias = torch.ops.simulated_gpus.host_alias(tensor)
        originals[alias] = tensor
        return alias

    with torch._C.DisableTorchFunction():
        results = operator.redispatch(keys, *tree_map_only(torch.Tensor, to_host, values))
        return tree_map_only(torch.Tensor, lambda alias: originals.get(alias, alias), results)


def _batch_isend_irecv(operations, one_by_one=dist.batch_isend_irecv):
    native().begin_batch()
    try:
        return one_by_one(operations)
    finally:
        native().end_batch()


def _split_group(parent, ranks, *, timeout, group_name, group_desc, **ignored):
    """torch's own would split the simulated backend into a plain Gloo."""
    if parent.rank() not in ranks:
        return None
    store = dist.PrefixStore(f"{group_name}/", parent.get_group_store())
    place = ranks.index(parent.rank()), len(ranks)
    group, kinds = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType
    for device in parent._device_types:
        own = dist.PrefixStore(device.type, store)
        if device.type == "cpu":
            group._register_backend(device, kinds.GLOO, dist.ProcessGroupGloo(own, *place, timeout))
        else:
            group._register_backend(device, kinds.NCCL, _new_nccl2(own, *place, timeout))
    group._set_default_backend(kinds.NCCL)
    group._set_group_name(group_name)
    group._set_group_desc(group_desc)
    return group


def _new_nccl2(store, rank, size, timeout):
    return SimulatedNccl(store, rank, size, types.SimpleNamespace(_timeout=timeout), "nccl2")


def install():
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = SimulatedNccl
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = _batch_isend_irecv
    dist.ProcessGroupGloo._Options.__deepcopy__ = lambda options, memo: options
    dist.ProcessGroup.split_group = _split_group
    dist.Backend.register_backend("nccl2", _new_nccl2, devices=["cuda"])
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "CUDA"
        ):
            operator = getattr(torch.ops.c10d, name).default
            if any(argument.name == "process_group" for argument in operator._schema.arguments):
                native().register_nccl_operator(name.encode())
                kernel = functools.partial(_run, operator)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about overriding a kernel
                    _kernels.impl(name, kernel, "BackendSelect", with_keyset=True)
