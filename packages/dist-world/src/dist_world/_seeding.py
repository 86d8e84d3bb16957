"""`seed_everything`: one call for the global generators, with a stream of its own for each rank."""

from __future__ import annotations

import sys
from types import FrameType, ModuleType
from typing import Any, SupportsIndex

from ._arguments import flag, integer
from ._order import hashed, permutation
from ._queries import Group, get_rank, torch_worker
from ._scopes import is_standalone

# NumPy refuses other seeds, torch's CPU generator drops their high bits, and random their sign.
_PORTABLE = range(2**32)
_BLOCK = 2**16  # this many runs of this many ranks use up the portable seeds

# Where the Mersenne Twister's words lie in torch.get_rng_state(), whose layout checkpoints fix.
_TWISTER_OFFSET, _TWISTER_WORDS = 24, 624

_CALLS_THE_DATASET = "torch.utils.data._utils.fetch"
_CALLS_WORKER_INIT_FN = "torch.utils.data._utils.worker"


def seed_everything(
    seed: SupportsIndex, *, per_rank: bool = False, group: Group | None = None
) -> int:
    """Seed ``random``, and NumPy and torch on all its devices if the program has imported them.

    As a DataLoader's ``worker_init_fn``, or in one, it always gives the worker a seed of its own,
    made from ``seed``, the rank and the seed that the loader draws whenever it starts its workers.

    Args:
        seed: Any integer.
        per_rank: Give each rank, and each DataLoader worker, a seed of its own. Rank 0 keeps
            ``seed``. The others get a hash, so that the run with ``seed + 1`` shares no stream.
        group: The data-parallel group or mesh; by default all ranks. Ranks that have the same
            place in their groups get the same seed, and so do the workers that they start later.

    Returns:
        The seed that this process now uses.

    Examples:
        >>> seed_everything(42)
        42
        >>> seed_everything(42, per_rank=True)
        rank 0: 42
        rank 1: 2489925668
    """
    seed, per_rank = integer("seed", seed), flag("per_rank", per_rank)
    worker = torch_worker()
    rank = _rank_for_seeds(group, per_rank, worker is not None)
    if worker is not None and not _called_by_a_dataset():
        # Without the loader's seed, the workers of every epoch would repeat the first one's draws.
        seed = _wide_seed("worker_init_fn", seed, rank, worker.id, worker.seed)
    elif worker is not None and per_rank:
        seed = _wide_seed("worker", seed, rank, worker.id)
    elif per_rank:
        seed = _seed_of_rank(seed, rank)

    import random  # slow to import

    random.seed(seed if seed >= 0 else _wide_seed("random", seed))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed if seed in _PORTABLE else hashed("numpy", (seed,), count=8, size=4))
    if torch := sys.modules.get("torch"):
        _seed_torch(torch, seed)
    return seed


def _rank_for_seeds(group: Group | None, per_rank: bool, is_worker: bool) -> int:
    """A rank leaves its place in ``group`` for its workers, whose ``worker_init_fn`` gets none."""
    if is_standalone() or not (is_worker or per_rank or group is not None):
        return 0
    import multiprocessing  # slow to import

    # Unlike a global or a variable, this dict reaches a worker under every start method.
    process: Any = multiprocessing.current_process()
    left: dict[str, int] = process._config
    if group is not None:
        left[__name__] = get_rank(group)
    elif not is_worker:
        left.pop(__name__, None)
    return left[__name__] if __name__ in left else get_rank()


def _seed_of_rank(seed: int, rank: int) -> int:
    if rank == 0:
        return seed
    if seed not in _PORTABLE or rank >= _BLOCK:
        return _wide_seed("rank", seed, rank)
    # A plain hash of 32 bits would collide within a sweep. So a block of neighbouring seeds deals
    # out all the seeds outside it, each to one run and rank.
    block, run = divmod(seed, _BLOCK)
    drawn = permutation(_BLOCK * (_BLOCK - 1), "rank", block)((rank - 1) * _BLOCK + run)
    return drawn if drawn < block * _BLOCK else drawn + _BLOCK


def _wide_seed(purpose: str, *key: int) -> int:
    return hashed(purpose, key, count=1, size=8)[0] >> 1  # it fits into an int64 tensor


def _seed_torch(torch: ModuleType, seed: int) -> None:
    torch.manual_seed(seed if 0 <= seed < 2**64 else _wide_seed("torch", seed))
    if seed not in _PORTABLE:
        state = torch.get_rng_state()
        words = state[_TWISTER_OFFSET:][: 8 * _TWISTER_WORDS].view(torch.int64)
        words.copy_(words.new_tensor(hashed("twister", (seed,), count=_TWISTER_WORDS, size=4)))
        torch.set_rng_state(state)


def _called_by_a_dataset() -> bool:
    """A dataset that seeds each sample, or a shuffle for all readers, needs that very seed."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__")
        # The nearest one counts, since a forked worker also has its parent's frames.
        if module in (_CALLS_THE_DATASET, _CALLS_WORKER_INIT_FN):
            return bool(module == _CALLS_THE_DATASET)
        frame = frame.f_back
    return False
