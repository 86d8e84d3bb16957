"""All packages on meshes of several dims, and on the DTensors that lie on them."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from test_arguments import ALONE, MEETING, TABLE, X, arguments_of, call, title
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import dist_autograd as da
import dist_collectives as dc
import dist_launch
import dist_rankzero as rz
import dist_world
from dist_launch._spawn import pickling
from dist_rankzero import _outcome
from meshes import mesh_of, needs_fsdp2, on_a_grid

pytestmark = pytest.mark.versions


@on_a_grid
def test_a_mesh_is_all_its_ranks_in_row_order(kind):
    rank = dist.get_rank()
    cube = mesh_of(kind, a=2, b=1, c=2)
    meshes = [cube, cube["a", "b"], cube["b"], DeviceMesh(kind, [[0, 3], [2, 1]])]
    meshes += [DeviceMesh(kind, [2, 0, 3, 1]), DeviceMesh(kind, [[3, 0, 2]])]
    for mesh in meshes:
        if mesh.get_coordinate() is None:
            with pytest.raises(dc.GroupError, match="not a member"):
                dc.barrier(group=mesh)
            continue
        members = mesh.mesh.flatten().tolist()
        place = dist_world.get_rank(mesh), dist_world.get_world_size(mesh)
        assert place == (members.index(rank), len(members))
        x = torch.tensor([1.0 + rank], device=kind, requires_grad=True)
        whole = da.all_gather(x, group=mesh)
        assert whole.tolist() == [1.0 + member for member in members]
        (whole * torch.arange(len(members), device=kind)).sum().backward()
        assert x.grad.item() == place[0] * place[1]
        assert dc.broadcast_object(rank, group=mesh) == members[0]
        assert dc.all_gather(rank, group=dc.split_group(0, group=mesh)) == members
        with dist_launch.stop_on_signal(group=mesh) as stop:
            assert not stop.requested()
        with dist_world.standalone():
            assert dc.all_gather(rank, group=mesh) == [rank]


@pytest.mark.slow
@pytest.mark.ranks(2, backend="gloo")
def test_compiled_code_tells_meshes_apart():
    @torch.compile(backend="eager", fullgraph=True)
    def gather(x, mesh):
        return dc.all_gather(x, group=mesh, check=False) + 10 * dist_world.get_rank(mesh)

    rank, grid = dist.get_rank(), mesh_of(dp=2, tp=1)
    for mesh in (DeviceMesh("cpu", [[1], [0]]), grid["dp"], grid["tp"]):
        members = mesh.mesh.flatten()
        expected = members + 10 * members.tolist().index(rank)
        assert gather(torch.tensor([rank]), mesh).tolist() == expected.tolist()


@pytest.mark.ranks(4, backend="gloo")
def test_the_first_call_on_a_mesh_names_a_rank_that_stays_away():
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [[0, 2], [1, 3]])
    with dist_world.only_ranks([rank]), pytest.raises(dc.GroupError, match="wait for ever"):
        dc.barrier(group=mesh)
    dist.barrier()
    if rank != 2:
        with pytest.raises(dc.CollectiveTimeout, match="first call on the mesh") as caught:
            da.all_reduce(torch.ones(1), group=mesh, timeout=1)
        assert 2 in caught.value.absent
        with pytest.raises(dc.GroupError, match="An earlier call failed"):
            dc.barrier(group=mesh)
    dist.barrier()


class Draws(IterableDataset):
    def __init__(self, group):
        self.group = group

    def __iter__(self):
        return ((item, random.random()) for item in dist_world.shard(range(4), group=self.group))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.ranks(2, backend="gloo")
def test_the_workers_of_a_group_of_one_draw_alike(start):
    mesh = mesh_of(dp=1, tp=2)
    dist_world.seed_everything(3, per_rank=True, group=mesh["dp"])
    options = {"multiprocessing_context": start, "worker_init_fn": dist_world.seed_everything}
    drawn = list(DataLoader(Draws(mesh["dp"]), batch_size=None, num_workers=1, **options))
    assert [item for item, _ in drawn] == [0, 1, 2, 3]
    dc.assert_in_sync(drawn)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.ranks(4, backend="gloo")
def test_data_and_seeds_follow_the_coordinate():
    """Ranks 0 and 3 are one replica, though each is second in the other's process group."""
    mesh = DeviceMesh("cpu", [[0, 3], [2, 1]], mesh_dim_names=("dp", "tp"))
    dp, row = mesh["dp"], int(dist.get_rank() in (1, 2))
    sampler, batches = dist_world.Sampler(5, group=dp), dist_world.BatchSampler(5, 3, group=dp)
    assert list(sampler) == list(dist_world.shard(range(5), group=dp)) == [*range(row, 5, 2)]
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)
    assert list(batches) == [[[0, 1], [3]], [[2], [4]]][row]
    assert dist_world.get_shard(group=dp) == (row, 2)
    with dist_world.standalone():
        assert len(sampler) == 5
    with pytest.raises(TypeError, match="only one"):
        dist_world.Sampler(5, group=dp, world=dist_world.get_world_info())

    def versions(group):
        dist_world.seed_everything(3, per_rank=True, group=group)
        loader = DataLoader(Draws(dp), num_workers=1, worker_init_fn=dist_world.seed_everything)
        draws = dc.all_gather_object((torch.rand(()).item(), next(iter(loader))[1].item()))
        return [[each.index(x) for x in each] for each in zip(*draws, strict=True)]

    assert versions(dp) == [[0, 1, 1, 0]] * 2
    assert versions(None) == [[0, 1, 2, 3]] * 2


def leaves_as(x, mesh, placement):
    if isinstance(x, list):
        return [leaves_as(each, mesh, placement) for each in x]
    return DTensor.from_local(x.detach().clone(), mesh, [placement], run_check=False)


def as_tensors(value):
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return value
    is_number = type(value) in (int, float) or (type(value) is list and type(value[0]) is int)
    return torch.tensor(value) if is_number else value if type(value) is torch.Tensor else None


@pytest.mark.filterwarnings("ignore::ImportWarning")
@pytest.mark.ranks(3, backend="gloo")
def test_in_every_argument_a_replicated_dtensor_is_its_value_and_any_other_is_refused():
    mesh, wrong, tried = mesh_of(dp=3), [], 0
    # These are about shards, or do not read the value.
    exempt = dc.assert_in_sync, da.clip_grad_norm_, da.nn.SyncBatchNorm.__init__, dist_launch.spawn
    for function in [*MEETING, *ALONE]:
        if function in exempt or "rankzero" in title(function) or "launch" in title(function):
            continue
        for name, arg in arguments_of(function).items():
            plain = as_tensors(arg.other if arg.right is None else arg.right)
            if plain is None or TABLE[function].get(..., True) is None:
                continue
            try:
                expected = call(function, **{name: copy.deepcopy(plain)})
            except (TypeError, ValueError):
                continue  # it takes no tensor
            tried += 1
            try:
                result = call(function, **{name: leaves_as(plain, mesh, Replicate())})
                if isinstance(expected, torch.Tensor) and not function.__name__.endswith("_"):
                    assert type(result) is torch.Tensor
                    assert_close(result, expected, equal_nan=True)
                cut = Shard(0) if getattr(plain, "ndim", 0) else Partial()
                with pytest.raises(Exception, match=r"only a part.*\.full_tensor"):
                    call(function, **{name: leaves_as(plain, mesh, cut)})
            except BaseException as error:
                wrong.append(f"{title(function)}: {name}: {error!r}"[:300])
    assert not wrong, "\n".join(wrong)
    assert tried > 80


@pytest.mark.ranks(3, backend="gloo")
def test_dtensors_in_place_with_gradients_and_inside_objects():
    rank, mesh = dist.get_rank(), mesh_of(dp=3)
    whole, cut = leaves_as(X, mesh, Replicate()), leaves_as(X + rank, mesh, Shard(0))
    assert_close(dc.all_reduce_(whole.clone()).to_local(), 3 * X)
    weight = nn.Parameter(whole.clone())
    da.all_gather({"w": weight})["w"].sum().backward()
    assert_close(weight.grad.full_tensor(), torch.full_like(X, 3))

    def through_spawn(x):
        return pickling.unpack(pickling.pack(x).data)[0]

    def through_rank_zero(x):
        return rz.rank_zero_broadcast(lambda: x)()

    for send in (dc.broadcast_object, through_rank_zero, through_spawn):
        with pytest.raises(dist_world.DistributedError, match=r"only a part.*\.full_tensor"):
            send({"a": [cut]})
        assert_close(send(cut.full_tensor()), torch.cat([X, X + 1, X + 2]))
        got = send({"w": weight})["w"]
        if rank or send is not through_rank_zero:  # rank 0 keeps what its function returned
            assert type(got) is nn.Parameter
            assert_close(got, X)
    torch.save(cut, buffer := io.BytesIO())
    assert type(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)) is DTensor


@pytest.mark.ranks(3, backend="gloo")
def test_every_package_refuses_a_dtensor_on_a_rank_outside_its_mesh():
    x = leaves_as(X, dist.DeviceMesh("cpu", [1, 2]), Replicate())
    uses = [dist_world.shard, dist_world.Sampler, dc.all_reduce, dc.broadcast_object, da.all_reduce]
    for use in [*uses, pickling.pack, lambda x: _outcome.encode_result(x, "a test")]:
        with dist_world.standalone():
            if dist.get_rank():
                use(x)
            else:
                with pytest.raises(Exception, match=r"only a part.*\.full_tensor"):
                    use(x)


@needs_fsdp2
@on_a_grid
def test_assert_in_sync_on_a_sharded_model_and_its_optimizer(kind):
    from torch.distributed.fsdp import fully_shard

    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).to(kind)
    fully_shard(model, mesh=mesh_of(kind, replicate=2, shard=2))
    optimizer = torch.optim.Adam(model.parameters())
    model(X.to(kind) + rank).sum().backward()
    meter = dc.Meter()
    meter.update({"norm": nn.utils.clip_grad_norm_(model.parameters(), 1e9)})
    assert meter.compute()["norm"] == pytest.approx(
        da.clip_grad_norm_(model.parameters(), 1e9).item()
    )
    optimizer.step()
    with torch.no_grad():
        model(X.to(kind))  # which leaves the parameters gathered
    dc.assert_in_sync([model, optimizer])

    with torch.no_grad():
        model[0].weight.to_local().add_(rank == 3)
        optimizer.state[model[1].bias]["step"] += rank == 0
    with pytest.raises(dc.MismatchError) as caught:
        dc.assert_in_sync({"model": model, "optimizer": optimizer})
    _, *rows, advice = str(caught.value).splitlines()
    assert rows == [
        '  x["model"].0.weight: rank 3 differs from rank 1',
        '  x["optimizer"].param_groups[0]["params"][0]: rank 3 differs from rank 1',
        '  x["optimizer"].state[3]["step"]: rank 0 differs from ranks 1-3',
    ]
    assert "broadcast" not in advice
    with pytest.raises(dc.ArgumentError, match="checkpoint"):
        dc.broadcast_(model)
    with pytest.raises(dc.MismatchError, match="missing on rank 2"):
        dc.assert_in_sync({"a": model[1].weight} | ({} if rank == 2 else {"b": model[1].bias}))


@pytest.mark.slow
@needs_fsdp2
@pytest.mark.ranks(4, backend="gloo")
def test_the_manuals_advice_on_experts_divide_factors_and_micro_batches():
    from torch.distributed.fsdp import fully_shard

    rank, mesh, line = dist.get_rank(), mesh_of(dp=2, ep=2), mesh_of(dp=4)
    torch.manual_seed(0)
    x, body = torch.randn(4, 3, 3).double(), nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    experts = [nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double() for _ in range(4)]
    lengths = [3, 1, 0, 2]  # in micro-batches of one row

    expert_meshes = {"sharded": mesh["dp"], "alone": mesh_of(ep=4, dp=1)["dp"]}
    expert_meshes["replicated"] = mesh_of(copies=2, shard=1, ep=2)["copies", "shard"]

    for way in ("ignored", *expert_meshes, "summed"):
        whole, heads = copy.deepcopy((body, experts))
        owner = [r % {"ignored": 4, "alone": 4, "summed": 1}.get(way, 2) for r in range(4)]
        rows = [heads[owner[r]](whole(x[r, : lengths[r]])) for r in range(4)]
        (torch.cat(rows).sum() / sum(lengths)).backward()

        model = nn.Sequential(*copy.deepcopy((body, experts[owner[rank]])))
        ignored = set(model[1].parameters()) if way == "ignored" else set()
        for parameter in ignored:
            parameter.register_hook(lambda gradient: gradient / 4)
        if way in expert_meshes:
            fully_shard(model[1], mesh=expert_meshes[way])
        fully_shard(model, mesh=line, ignored_params=ignored)
        if way == "summed":
            model.set_gradient_divide_factor(1)
            model.set_force_sum_reduction_for_comms(True)
        micro_batches = [(row, 1) for row in x[rank, : lengths[rank]]]
        for row, mask in dc.lockstep(micro_batches, fill=(x[0, 0], 0)):
            loss = da.global_mean((model(row) * mask).sum(), lengths[rank])
            (loss / 4 if way == "summed" else loss).backward()
        for parameter in model[1].parameters() if way in expert_meshes else ():
            parameter.grad *= expert_meshes[way].size() / 4
        if way in expert_meshes:
            dc.assert_in_sync(model[0])
            dc.assert_in_sync(model[1], group=expert_meshes[way])
        due = [*whole.parameters(), *heads[owner[rank]].parameters()]
        for got, expected in zip(model.parameters(), due, strict=True):
            assert_close(getattr(got.grad, "full_tensor", got.grad.clone)(), expected.grad, msg=way)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(3, backend="gloo")
def test_the_manuals_advice_on_checkpoints_of_batch_norm_and_unused_parameters(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def make():
        model = nn.BatchNorm1d(2)
        model.spare = nn.Parameter(torch.ones(1))
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), resumed = make(), make()
    model(torch.arange(6.0).view(3, 2) * (1 + dist.get_rank())).sum().backward()
    dc.all_reduce_([parameter.grad for parameter in model.parameters()])
    optimizer.step()
    dc.broadcast_([*model.buffers()])
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)

    saved = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(*resumed, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    assert_close(resumed[0].state_dict(), model.state_dict())
    assert_close(resumed[1].state[resumed[0].bias], optimizer.state[model.bias])
