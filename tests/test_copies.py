"""Jobs that several packages each do for themselves, since sharing them would freeze a name.

Each test gives all copies the same inputs, so that they cannot drift apart.
"""

import functools
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dist_collectives
from dist_collectives import _errors
from dist_collectives._transport.base import Stalled
from dist_collectives._transport.store import StoreMeetings
from dist_launch import LaunchTimeout, spawn
from dist_launch._join import rendezvous
from dist_launch._spawn import pickling
from dist_launch._watch import report
from dist_rankzero import _outcome, _store_choice
from dist_rankzero._waiting import StoreMessage, StoreState


@pytest.mark.parametrize("module", [_errors, report])
def test_naming_ranks(module):
    assert module.name_ranks([3]) == "rank 3"
    assert module.name_ranks([7, 0, 2, 3, 4, 8]) == "ranks 0, 2-4, 7-8"
    assert module.name_ranks(range(0, 2000, 2)) == "ranks 0, 2, 4, 6, 8, 10, ... (1000 in all)"


def through_spawn(x):
    return pickling.unpack_reply(pickling.pack_reply(x, []), [])


def through_rank_zero(x):
    return _outcome.decode(_outcome.encode_result(x, "a test"))


@pytest.mark.parametrize(
    "copy", [through_spawn, through_rank_zero, dist_collectives.broadcast_object]
)
def test_pickling_tensors(copy):
    base = torch.arange(6.0).view(2, 3)
    x = {"base": base, "view": base[1, ::2], "parameter": torch.nn.Parameter(torch.ones(2))}
    x |= {"half": base.bfloat16(), "sparse": base.to_sparse(), "empty": torch.ones(0, 3).long()}
    got = copy(x)
    assert_close(got, x, rtol=0, atol=0)
    assert type(got["parameter"]) is torch.nn.Parameter
    got["base"].zero_()
    assert got["view"].tolist() == [0, 0]
    assert x["view"].tolist() == [3, 5]


class WithOwnArguments(OSError):
    def __init__(self, path, *, attempt):
        super().__init__(2, "gone", path)
        self.attempt = attempt


class WithOwnText(KeyError):
    def __init__(self, step):
        super().__init__(f"failed at step {step}")


def raised_by_spawn(error):
    return pickling.unpack_reply(pickling.pack_exception(error, [])[0], [])


def raised_by_rank_zero(error):
    with pytest.raises(type(error)) as caught:
        _outcome.decode(_outcome.encode_error(error, "a test"))
    return caught.value


@pytest.mark.parametrize("copy", [raised_by_spawn, raised_by_rank_zero])
@pytest.mark.parametrize(
    "error", [ValueError(1, "a"), WithOwnArguments("a.pt", attempt=3), WithOwnText(7)], ids=repr
)
def test_rebuilding_an_exception(copy, error):
    got = copy(error)
    assert (type(got), str(got), got.args) == (type(error), str(error), error.args)
    assert vars(got) == vars(error)


def through_meetings(store, rank, text, timeout):
    try:
        return StoreMeetings(store, rank, 2, int).meet(text, timeout)[0]
    except Stalled:
        return None


def through_the_rendezvous(store, rank, text, timeout):
    try:
        poller = rendezvous.Poller(timeout)
        return rendezvous.exchange(store, "rank", rank, 2, text.decode(), poller)[1][0].encode()
    except LaunchTimeout:
        return None


def through_a_message(store, rank, text, timeout):
    state = StoreState("the store", rank, lambda: store, reused=True)
    message = StoreMessage(state, 0, frozenset({1}))
    return message.receive(timeout) if rank else message.send(text, timeout) or text


@pytest.mark.parametrize("scheme", [through_meetings, through_the_rendezvous, through_a_message])
def test_ignoring_the_keys_of_an_earlier_run(scheme):
    """A launcher's store outlives its ranks. Rank 1 must get this run's word from rank 0."""
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        for text in (b"first", b"again"):
            run = functools.partial(scheme, store, timeout=60)
            assert list(pool.map(run, [0, 1], itertools.repeat(text))) == [text, text]
            assert scheme(store, 1, b"alone", 0.05) is None


FINDING_THE_LAUNCHER = """
import dist_world
from dist_launch._join.rendezvous import _launcher_pid
from dist_rankzero._own_store import _launcher_process

print(*_launcher_pid(dist_world.get_world_info()), *_launcher_process("MPI_LOCALRANKID"))
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit', "wrapper"]], ids=len)
def test_naming_a_job_after_its_launchers_process(wrapper):
    """MPICH names no job. This process stands for it, and may start a rank through a script."""
    rank = {"PMI_RANK": "1", "PMI_SIZE": "3", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "3"}
    command = [*wrapper, sys.executable, "-c", FINDING_THE_LAUNCHER]
    found = subprocess.check_output(command, env={**os.environ, **rank}, text=True)
    assert found.split() == [str(os.getpid())] * 2


def may_restart_on_two_nodes():
    os.environ["GROUP_WORLD_SIZE"] = "2"
    under_dist_launch = _store_choice._may_restart()
    os.environ["TORCHELASTIC_ERROR_FILE"] = "/tmp/torchelastic_a/none_b/attempt_0/0/error.json"
    return under_dist_launch, _store_choice._may_restart()


def test_dist_rankzero_tells_dist_launchs_ranks_from_torchruns():
    """It goes by the name of a folder that dist-launch chooses."""
    assert spawn(may_restart_on_two_nodes, nprocs=1) == [(False, True)]
