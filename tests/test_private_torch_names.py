"""Each private name of torch that the source uses is still there.

Many uses tolerate an AttributeError, so a rename would otherwise switch a feature off in silence.
"""

import ast
import importlib.util
import inspect
import re
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from dist_autograd._internals import fsdp2_groups

pytestmark = pytest.mark.versions

SOURCES = sorted(Path(__file__).parents[1].glob("packages/*/src/**/*.py"))
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Those of the standard library, pytest and the trainers, those that we share, and our old modules.
NOT_TORCHS = {
    *("_eager", "_global_mean", "_moves"),
    *("_actions", "_asdict", "_current_frames", "_data", "_exit", "_fd", "_fields", "_getframe"),
    *("_make", "_replace", "_resource_tracker", "_run_module_as_main", "_semlock"),
    *("_fixtureinfo", "_pytest", "_reprcompare", "_use_item_location", "_DatasetSamplerWrapper"),
    *("_VISIBLE_DEVICES", "_dist_launch_operands", "_dist_launch_rank_fixture"),
    *("_dist_launch_world_size", "_origin", "_config", "_plain"),
    *("_dist_compare", "_forward_module"),
}
IN_SOME_BUILDS = {"_dump_fr_trace", "_dump_nccl_trace", "_fsdp_param_groups", "_fsdp_param_group"}
IN_SOME_BUILDS |= {"_fsdp_flattened"}  # FSDP1 sets it, and needs a GPU


def private_names():
    """The private names that the source mentions, and those that it defines itself."""
    used, defined = set(), {part.removesuffix(".py") for path in SOURCES for part in path.parts}
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.keyword(str(name)):
                used.add(name)
            case ast.alias(name) | ast.ImportFrom(str(name)) | ast.Constant(str(name)):
                used.update(name.split(".") if re.fullmatch(r"[\w.]+", name) else ())
    return set(filter(PRIVATE.fullmatch, used)), defined


def owners():
    """Objects and modules, each with the private names that we expect it to have."""
    group, c10d = dist.group.WORLD, dist.distributed_c10d
    gloo, module = group._get_backend(torch.device("cpu")), torch.nn.Linear(1, 1)
    operator = torch.library.custom_op("tests::nothing", None, mutates_args=(), schema="() -> ()")
    sharded = fully_shard(torch.nn.Linear(1, 1), mesh=dist.init_device_mesh("cpu", (1,)))
    return [
        (sharded, "_get_fsdp_state"),
        (sharded._get_fsdp_state(), "_is_root _state_ctx"),
        (sharded._get_fsdp_state(), "_register_root_post_backward_final_callback"),
        (fsdp2_groups(sharded._get_fsdp_state())[0], "reduce_grads"),
        ("torch", "_foreach_mul_ _foreach_norm"),
        ("torch", "_C _dynamo _higher_order_ops _inductor _is_functional_tensor _ops"),
        ("torch._C", "_DisableFuncTorch _are_functorch_transforms_active _current_graph_task_id"),
        ("torch._C", "_autograd _distributed_c10d _dynamo _functorch"),
        (torch._C._autograd, "_get_current_graph_task_keep_graph"),
        (torch._C._distributed_c10d, "_resolve_process_group PrefixStore Store"),
        (torch._C._distributed_c10d, "_dump_fr_trace" * (torch.__version__ >= "2.8")),
        (torch._C._distributed_c10d, "_dump_nccl_trace" * dist.is_nccl_available()),
        (torch._C._dynamo.eval_frame, "set_eval_frame"),
        (torch._C._functorch, "is_functorch_wrapped_tensor"),
        ("torch._higher_order_ops.effects", "_register_effectful_op _EffectType"),
        ("torch._inductor.lowering", "V fallback_handler lowerings"),
        ("torch.autograd.forward_ad", "_current_level"),
        ("torch.autograd.graph", "_engine_run_backward"),
        (torch.autograd.Variable, "_execution_engine"),
        (torch.autograd.Variable._execution_engine, "queue_callback"),
        ("torch.distributed", "_functional_collectives"),
        ("torch.distributed.rpc.api", "_all_gather"),
        ("torch.nn.modules.batchnorm", "_BatchNorm"),
        ("torch.nn.modules.module", "_global_forward_pre_hooks"),
        ("torch.utils", "_device _python_dispatch _pytree"),
        ("torch.utils._python_dispatch", "_disable_current_modes"),
        (torch.ops.c10d, "_allgather_base_ allgather_"),
        (torch.amp.GradScaler("cpu"), "_init_scale"),
        (module, "_call_impl"),
        (checkpoint_wrapper(module), "_checkpoint_wrapped_module"),
        (iter(torch.utils.data.DataLoader([])), "_collate_fn _next_index _reset _sampler_iter"),
        ("torch.utils._pytree", "SUPPORTED_NODES"),
        ("torch.utils.checkpoint", "_StopRecomputationError"),
        ("torch.utils.data", "_utils"),
        ("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
        ("torch.utils.data._utils", "fetch worker"),
        (c10d, "_abort_process_group _get_default_group _get_default_store"),
        (c10d, "_new_process_group_helper _world"),
        (c10d._world, "pg_map pg_group_ranks"),
        (group, "_device_types _get_backend bound_device_id group_name"),
        (gloo, "_Options _get_sequence_number_for_group _set_default_timeout"),
        (gloo.options, "_timeout"),
        (gloo._Options(), "_devices _timeout"),
        (c10d._get_default_store(), "underlying_store"),
        (torch.ones(1), "_is_view _is_zerotensor"),
        (torch.TypedStorage(_internal=True), "_untyped_storage"),
        (inspect.signature(torch.TypedStorage.__init__).parameters, "_internal"),
        (operator(lambda: None), "_opoverload"),
        (vars(torch.compiler.assume_constant_result(lambda: None)), "_dynamo_marked_constant"),
        (torch.compile(module, backend="eager"), "_orig_mod"),
        (module.state_dict(), "_metadata"),
        (dist.Reducer, "_get_zeros_like_grad_buckets"),
        (torch.nn.BatchNorm1d, "_check_input_dim"),
        (
            torch.nn.parallel.DistributedDataParallel(module, static_graph=True),
            "_check_reducer_finalized _delay_all_reduce_params _join_config _module_parameters "
            "_post_forward _pre_forward _static_graph_delay_allreduce_enqueued mixed_precision",
        ),
    ]


def has(owner, name):
    if isinstance(owner, str):
        module = importlib.import_module(owner)
        return hasattr(module, name) or importlib.util.find_spec(f"{owner}.{name}") is not None
    return hasattr(owner, name) or (isinstance(owner, Mapping) and name in owner)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(1, backend="gloo")
def test_every_private_name_that_we_use_is_listed_and_exists():
    pairs = [(owner, name) for owner, names in owners() for name in names.split()]
    assert [name for owner, name in pairs if not has(owner, name)] == []
    used, defined = private_names()
    listed = {name for _, name in pairs if PRIVATE.fullmatch(name)} | IN_SOME_BUILDS
    assert not (new := used - defined - NOT_TORCHS - listed), f"add {new} to `owners`"
    assert not (old := (listed | NOT_TORCHS) - used), f"the source no longer uses {old}"
