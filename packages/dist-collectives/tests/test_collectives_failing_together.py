"""Whatever goes wrong on one rank, all ranks learn of it, and the errors carry the facts."""

import enum
import os
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
import dist_world
from dist_collectives._protocol.state import state_for
from in_memory import in_memory
from programs import run_in_a_group
from routes import HOST, on_each_route, on_ranks, place


def test_a_key_that_a_rank_without_a_value_cannot_rebuild():
    x = {enum.Enum("Colour", "RED").RED: 1}

    def body(group):
        mine = None if group.rank() == 1 else x
        for call, value in [
            (dc.ring_shift, mine),
            (dc.all_gather, mine),
            (dc.all_gather_list, mine),
            (dc.broadcast, mine),
            (dc.scatter, mine and [mine] * 3),
            (dc.all_to_all, [mine] * 3),
        ]:
            with pytest.raises(dc.ArgumentError, match="a rank that passed None"):
                call(value, group=group)
        return dc.ring_shift(x, group=group)

    assert in_memory(3, body) == [x] * 3


def test_two_spellings_of_one_argument_agree():
    def body(group):
        rank, x = group.rank(), torch.arange(6.0).view(2, 3)
        dim = [1, -1, 1][rank]
        assert torch.equal(dc.all_gather(x, dim=dim, group=group), x.repeat(1, 3))
        assert dc.all_gather(x, dim=dim, pad=0, group=group).shape == (2, 9)
        assert dc.all_gather(x, dim=[2, -1, 2][rank], stack=True, group=group).shape == (2, 3, 3)
        assert dc.all_gather(None if rank == 1 else x, dim=dim, group=group).shape == (2, 6)
        assert dc.gather(x, group_dst=1, dim=dim, group=group) is None or rank == 1
        assert torch.equal(dc.reduce_scatter(x, dim=dim, group=group), 3 * x[:, rank : rank + 1])
        assert dc.ring_shift(rank, [1, 4, -2][rank], group=group) == (rank - 1) % 3
        for mine in (x[:, :2], None if rank == 1 else x):  # dim=0 and dim=-1 differ
            with pytest.raises(dc.MismatchError, match=r"(?s)dim=0.*dim=-1"):
                dc.all_gather(mine, dim=[0, -1, 0][rank], group=group)

    in_memory(3, body)


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: dc.all_gather(1, **options),
        lambda **options: dc.all_gather_list(1, **options),
        lambda **options: dc.all_gather_object(1, **options),
        lambda **options: dc.all_gather_samples(torch.ones(1), [0], **options),
        lambda **options: dc.all_gather_samples_object([1], [0], **options),
        lambda **options: dc.all_reduce(1, **options),
        lambda **options: dc.all_reduce_(torch.ones(1), **options),
        lambda **options: dc.all_to_all([1, 2], **options),
        lambda **options: dc.barrier(**options),
        lambda **options: dc.batch_span(1, **options),
        lambda **options: dc.broadcast(1, **options),
        lambda **options: dc.broadcast_object(1, **options),
        lambda **options: dc.gather(1, **options),
        lambda **options: dc.gather_object(1, **options),
        lambda **options: list(dc.lockstep([1], **options)),
        lambda **options: dc.reduce(1, **options),
        lambda **options: dc.reduce_scatter(torch.ones(2), **options),
        lambda **options: dc.ring_shift(1, **options),
        lambda **options: dc.scatter([1, 2], **options),
    ],
)
def test_every_call_compares_its_tag(call):
    def body(group):
        with pytest.raises(dc.MismatchError, match='tag="test"'):
            call(group=group, tag=["train", "test"][group.rank()])
        call(group=group, tag=7)

    in_memory(2, body)


def test_a_mismatch_carries_each_ranks_call():
    def body(group):
        with pytest.raises(dc.MismatchError) as caught:
            dc.all_reduce(1, ["sum", "max", "avrage"][group.rank()], group=group, tag="a")
        return pickle.loads(pickle.dumps(caught.value)).calls

    calls, *others = in_memory(3, body)
    assert others == [calls] * 2
    assert calls[1][:2] == ("all_reduce", {"op": "max", "tag": "a"})
    assert calls[1].site.startswith("test_collectives_failing_together.py:")
    assert calls[1].error is None
    assert "Unknown op 'avrage'" in calls[2].error


@on_ranks(3, routes=HOST)
def test_waiting_for_another_thread_obeys_the_timeout():
    dc.barrier()
    if place()[0] == 0:
        state, has_turn, is_done = state_for(None), threading.Event(), threading.Event()

        def hold():
            state.begin(10)
            has_turn.set()
            is_done.wait(60)
            state.release()

        thread = threading.Thread(target=hold)
        thread.start()
        has_turn.wait(60)
        with pytest.raises(dc.CollectiveTimeout, match="another thread of rank 0"):
            dc.barrier(timeout=0.2)
        is_done.set()
        thread.join(60)
    else:  # rank 0 has missed this call, so it must never pair it with a later one
        with pytest.raises(dist_world.DistributedError, match="another thread of rank 0"):
            dc.barrier(timeout=30)


@pytest.mark.filterwarnings("ignore:.*fork")
@on_ranks(3, routes=HOST)
def test_a_forked_child_is_refused_before_the_groups_first_call():
    for _ in range(2):
        if (child := os.fork()) == 0:
            try:
                dc.all_reduce(1, timeout=5)
            except dc.GroupError as error:
                os._exit(7 * ("forked process" in str(error)))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert dc.all_reduce(1) == 3


LATE_IMPORT = """
import os

if (child := os.fork()) == 0:
    import dist_collectives as dc
    try:
        dc.barrier(timeout=5)
    except dc.GroupError as error:
        os._exit(7 * ("forked process" in str(error)))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
import dist_collectives as dc
print(dc.all_reduce(1))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_child_that_was_forked_before_our_import_is_refused(tmp_path):
    assert run_in_a_group(LATE_IMPORT, [{}, {}], tmp_path) == ["2\n"] * 2


def built_by_hand(name, bare):
    rank, size = place()
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    backend = dist.ProcessGroupGloo(store, size - 1 - rank, size)
    if bare:
        return backend
    group = dist.ProcessGroup(store, size - 1 - rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


@pytest.mark.versions
@on_each_route(3, routes=HOST)
def test_a_group_that_was_built_by_hand():
    rank, _ = place()
    groups = [built_by_hand(str(bare), bare) for bare in (False, True)]
    for is_the_only_group in (False, True):
        if is_the_only_group:
            dist.barrier()
            dist.destroy_process_group()
        for group in groups:
            assert dc.all_gather(rank, group=group) == [2, 1, 0]
            assert dc.broadcast(rank, src=0, group=group) == 2
            assert dc.all_reduce(torch.ones(400_000), group=group).unique() == 3
            assert dc.ring_shift(torch.full((999,), rank), group=group).unique() == (rank + 1) % 3
            with pytest.raises(dc.MismatchError):
                dc.all_reduce(1, group=group, tag=rank)


class Empty(Exception):
    def __len__(self):
        return 0


def test_an_exception_that_counts_as_false_is_still_raised():
    def items(fails):
        if fails:
            raise Empty("no more")
        yield 1

    def body(group):
        with pytest.raises(Empty):
            list(dc.lockstep(items(True), group=group))
        with pytest.raises(dc.MismatchError, match="Empty: no more"):
            list(dc.lockstep(items(group.rank() == 1), group=group))

    in_memory(3, body)
    with pytest.raises(Empty):
        list(dc.lockstep(items(True)))


def test_numpys_numbers_are_tags_like_pythons():
    def body(group):
        for tags in ([3, np.int64(3), np.uint8(3)], [0.5, np.float32(0.5), 0.5]):
            assert dc.all_reduce(1, group=group, tag=tags[group.rank()]) == 3
            assert dc.all_reduce(1, group=group, tag=("step", tags[group.rank()])) == 3
        with pytest.raises(dc.MismatchError):
            dc.barrier(group=group, tag=np.int64(group.rank()))

    in_memory(3, body)
