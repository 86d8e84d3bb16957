"""The choice of GPU and backend: its logic anywhere, and the real thing where there is a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import simulated_gpus
from dist_launch import LaunchError, init, spawn
from dist_launch._cli.main import _count_ranks
from dist_launch._join.devices import RankInfo, choose
from dist_launch._torch_private import collective_counts
from leaving import destroy_all_groups
from routes import needs_gpus

BOTH = "cpu:gloo,cuda:nccl"


def infos(text, **fields):
    """``"a0:xy"`` is local rank 0 on host a, which sees the GPUs x and y."""
    usual = {
        "master": None,
        "kind": "cuda",
        "own_backend": "nccl",
        "demanded": False,
        "index": None,
    }
    return [
        RankInfo(
            usual | fields, host=s[0], local_rank=None if s[1] == "?" else int(s[1]), gpus=[*s[3:]]
        )
        for s in text.split()
    ]


@pytest.mark.parametrize(
    ("layout", "backend", "indices"),
    [
        ("a0: a1:", "gloo", [None, None]),
        ("a0:xy a1:xy b0:uv", BOTH, [0, 1, 0]),
        ("a0:x a1:y a2:z", BOTH, [0, 0, 0]),  # SLURM shows each task only its own GPU
        ("a?:xy b?:uv a?:xy", BOTH, [0, 0, 1]),  # the launcher gives no local rank
        ("a0:xy a1:xy a2:xy", "gloo", [0, 1, 0]),
        ("a0:x b0:", "gloo", [0, None]),
    ],
)
def test_the_default(layout, backend, indices):
    choices = [choose(infos(layout), rank, None) for rank in range(len(indices))]
    assert choices == [(backend, index) for index in indices]


@pytest.mark.parametrize(
    ("layout", "nccl", "obstacle"),
    [
        ("a0:xy a1:xy a2:xy", True, r"ranks \[0, 2\] would share a GPU"),
        ("a0:x b0:", True, "rank 1 sees no GPU"),
        ("a0:x", False, "this build of torch has none"),
    ],
)
def test_nccl_is_refused_on_every_rank(layout, nccl, obstacle):
    for rank in range(len(infos(layout))):
        with pytest.raises(LaunchError, match=obstacle):
            choose(infos(layout, own_backend="nccl" if nccl else None), rank, "nccl")


def test_sharing_a_gpu_when_nccl_is_told_to_allow_it():
    assert choose(infos("a0:x a1:x"), 1, "nccl", may_share=True) == ("nccl", 0)


def test_other_accelerators():
    xpu = {"kind": "xpu", "own_backend": "xccl"}
    assert choose(infos("a0:xy a1:xy", **xpu), 1, None) == ("cpu:gloo,xpu:xccl", 1)
    # DDP cannot use Gloo for their tensors, so only a caller who asks gets a shared one.
    assert choose(infos("a0:x a1:x", **xpu), 1, None) == ("gloo", None)
    assert choose(infos("a0:x a1:x", **xpu, demanded=True), 1, None) == ("gloo", 0)
    with pytest.raises(LaunchError, match="Cannot use XCCL"):
        choose(infos("a0:x a1:x", **xpu), 1, "xccl")
    mixed = infos("a0:x") + infos("b0:x", **xpu)
    assert [choose(mixed, rank, None)[0] for rank in (0, 1)] == ["gloo", "gloo"]


def test_a_device_that_one_rank_lacks_is_refused_on_all():
    for rank in (0, 1):
        with pytest.raises(LaunchError, match="Rank 1 was told to use 'cuda:1', but sees 1"):
            choose(infos("a0:xy b0:x", demanded=True, index=1), rank, None)


def test_bad_devices():
    for options, kind, message in [
        ({"device": 0}, TypeError, "not a device"),
        ({"device": "abacus"}, ValueError, "not a device that torch knows"),
        ({"device": "cpu", "backend": "nccl"}, ValueError, "Leave out one of them"),
        ({"device": "meta"}, LaunchError, "sees 0 such devices"),
    ]:
        with pytest.raises(kind, match=message):
            init(**options)
        assert not dist.is_initialized()


def pretend_to_have(kind, backend, count, calls):
    """Stand-ins for a device module, and for a backend. The patches end with the rank."""
    devices = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: count,
        get_device_properties=lambda index: SimpleNamespace(uuid=index),
        set_device=calls.append,
    )
    if kind == "npu":  # as torch_npu does
        torch.utils.rename_privateuse1_backend(kind)
        torch.npu = devices
        dist.Backend.register_backend(backend, print, devices=[kind])
    else:
        mock.patch.multiple(getattr(torch, kind), create=True, **vars(devices)).start()
        mock.patch.dict(dist.Backend.default_device_backend_map, {kind: backend}).start()
    mock.patch.object(dist, "is_backend_available", lambda name: name == backend).start()


@pytest.mark.parametrize(
    ("kind", "backend", "asked"),
    [
        ("cuda", "nccl", {}),
        ("xpu", "xccl", {}),
        ("xpu", "xccl", {"device": "xpu"}),
        ("xpu", "xccl", {"backend": "cpu:gloo,xpu:xccl"}),
        ("npu", "hccl", {}),
    ],
)
@pytest.mark.ranks(3, backend="gloo")
def test_the_device_is_set_before_the_group_is_made_and_given_to_it(kind, backend, asked):
    rank = dist.get_rank()
    dist.barrier()
    destroy_all_groups()
    calls, real = [], dist.init_process_group

    def init_process_group(backend, *, device_id, **options):
        calls.append((backend, device_id))
        real("gloo", **options)

    pretend_to_have(kind, backend, 4, calls)
    with mock.patch.object(dist, "init_process_group", init_process_group):
        device = init(**asked).device
    assert device == torch.device(kind, rank)
    assert calls == [device, (f"cpu:gloo,{kind}:{backend}", device)]
    assert {_count_ranks(text) for text in ("auto", "gpu", kind)} == {4}


def init_as_far_as_torch(backend):
    """The backend, device and NCCL's mode with which `init` calls torch."""
    seen, real = [], dist.init_process_group

    def init_process_group(backend, *, device_id, **options):
        seen.append((backend, device_id, os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING")))
        real("gloo", **options)

    with mock.patch.object(dist, "init_process_group", init_process_group), init(backend):
        return seen[0]


@pytest.mark.ranks(1, backend="gloo")
def test_what_init_avoids_on_each_torch():
    destroy_all_groups()
    pretend_to_have("cuda", "nccl", 1, [])
    gpu = torch.device("cuda", 0)
    for version, backend, expected in [
        ("2.7.0+cu126", None, (BOTH, gpu, "0")),
        ("2.7.1", None, (BOTH, gpu, None)),
        ("2.8.0", None, (BOTH, None, None)),
        ("2.9.1+cu128", None, (BOTH, None, None)),
        ("2.9.1", "nccl", ("nccl", gpu, None)),
        ("2.10.0", None, (BOTH, gpu, None)),
    ]:
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            assert init_as_far_as_torch(backend) == expected
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    with mock.patch.object(torch, "__version__", type(torch.__version__)("2.7.0")):
        assert init_as_far_as_torch(None)[2] == "1"


@pytest.mark.versions
@pytest.mark.parametrize("backend", ["nccl2", "nccl-lazy", "cuda:nccl-lazy"])
@pytest.mark.ranks(1, backend="gloo")
def test_a_backend_that_torch_registers_on_first_use(backend):
    destroy_all_groups()
    torchs = dist.is_backend_available

    def register(name):
        if torch.__version__ < "2.16" and name in backend and name not in dist.Backend.backend_list:
            dist.Backend.register_backend(name, print, devices=["cuda"])
        return name == "nccl" or torchs(name)

    pretend_to_have("cuda", "nccl", 1, [])
    with mock.patch.object(dist, "is_backend_available", register):
        assert init_as_far_as_torch(backend)[:2] == (backend, torch.device("cuda", 0))
        with pytest.raises(ValueError, match="'mccl' is not a backend"):
            init("mccl")


@needs_gpus(2)
@pytest.mark.ranks(2, backend="nccl2" if simulated_gpus.ACTIVE else "nccl")
def test_the_hang_report_counts_the_calls_of_any_nccl():
    before = collective_counts()[1]
    dist.all_reduce(torch.ones(1, device="cuda"))
    assert collective_counts()[1] == {group: count + 1 for group, count in before.items()} != {}


@pytest.mark.ranks(2, backend="gloo")
def test_mps_is_used_only_when_asked_for():
    dist.barrier()
    destroy_all_groups()
    pretend_to_have("mps", "gloo", 1, [])
    with init() as job:
        assert job.device == torch.device("cpu")
    with init(device="mps") as job:
        assert (job.device, dist.get_backend()) == (torch.device("mps", 0), "gloo")


@needs_gpus(1)
def test_each_rank_gets_a_gpu_after_the_caller_has_used_cuda():
    def body(given):
        device = init().device
        assert given.device == device == torch.device("cuda", dist.get_rank())
        dist.all_reduce(given)
        return given, torch.nn.Linear(1, 1, device=device)

    count = torch.cuda.device_count()
    results = spawn(body, (torch.tensor([1.0, 2.0], device="cuda"),))
    assert [tensor.tolist() for tensor, _ in results] == [[count, 2 * count]] * count
    assert {x.device.type for tensor, model in results for x in (tensor, model.weight)} == {"cpu"}


@needs_gpus(1)
def test_more_ranks_than_gpus_share_them_over_gloo():
    count = torch.cuda.device_count()
    results = spawn(lambda: (dist.get_backend(), init().device.index), nprocs=count + 1)
    assert results == [("gloo", rank % count) for rank in range(count + 1)]


def leave_the_group():
    dist.barrier()
    destroy_all_groups()
    return int(os.environ["RANK"])


@needs_gpus(2)
@pytest.mark.ranks(2, backend="gloo")
def test_naming_the_device():
    rank = leave_the_group()
    with init(device="cpu") as job:
        assert (job.device.type, dist.get_backend()) == ("cpu", "gloo")
    with init("gloo", device="cuda") as job:
        assert (job.device, dist.get_backend()) == (torch.device("cuda", rank), "gloo")
    with init(device=f"cuda:{1 - rank}") as job:
        assert job.device.index == torch.cuda.current_device() == 1 - rank
        assert init(device="cuda") == job
        with pytest.raises(LaunchError, match="bound to"):
            init(device=f"cuda:{rank}")
        total = torch.ones(1, device=job.device)
        dist.all_reduce(total)
        assert total.item() == 2
    with pytest.raises(LaunchError, match=r"ranks \[0, 1\] would share a GPU"):
        init("nccl", device="cuda:1")


@needs_gpus(2)
@pytest.mark.parametrize("has_variables", [True, False])
@pytest.mark.parametrize("program", ["does nothing", "moves its model", "chooses in reverse"])
@pytest.mark.ranks(2, backend="gloo")
def test_a_group_that_the_program_made(program, has_variables, tmp_path):
    rank = leave_the_group()
    if not has_variables:  # as under torch.multiprocessing.spawn
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
    own = 1 - rank if program == "chooses in reverse" else rank
    if program == "moves its model":
        torch.nn.Linear(1, 1).to(rank)
    elif program == "chooses in reverse":
        torch.cuda.set_device(own)
    assert init().device == init().device == torch.device("cuda", own)
    assert torch.cuda.current_device() == own


@needs_gpus(2)
@pytest.mark.ranks(2, backend="gloo")
def test_one_rank_alone_can_ask_for_its_device(tmp_path):
    rank = leave_the_group()
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
    torch.nn.Linear(1, 1).to(rank)
    if rank == 1:
        with mock.patch("dist_launch._join.devices._FIRST_RANK_TIMEOUT", 0.1):
            assert init().device == torch.device("cuda", 1)


@needs_gpus(1)
def test_the_command_starts_a_rank_on_each_gpu(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import dist_launch; print(dist_launch.init().device)")
    command = [sys.executable, "-m", "dist_launch", "--nproc-per-node", "gpu", script]
    printed = subprocess.check_output(command, text=True, timeout=90).split()
    devices = {word for word in printed if word.startswith("cuda:")}
    assert devices == {f"cuda:{index}" for index in range(torch.cuda.device_count())}
