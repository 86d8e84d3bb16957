"""Record the samples of every DataLoader, or collate all ranks' samples for one process.

The hooks are on the base class of the iterators, which the trainers and torchdata use too.
"""

import contextlib
import functools
import itertools
import operator
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset, dataloader

import dist_world

from .._records import OUT_OF_BATCHES, Batch, Draws, Pass, PassKey, Record, samples_path
from .._tensors import digest, dumps
from .operators import Replayer, Watcher, keep, unwatched
from .session import Session, script_line, wrap

_LONGEST_ORDER = 200_000


class _Fetched(NamedTuple):
    """A batch on its way out of a worker, with the pickles of its samples and of their draws."""

    batch: Any
    samples: list[bytes]
    draws: bytes
    worker: int
    error: str = ""


class _Collate(NamedTuple):
    """Stands in for the script's `collate_fn`, in workers too."""

    original: Callable[[Any], Any]
    has_rows: bool

    def __call__(self, data: Any) -> _Fetched:
        samples, error, draws = [], "", Draws()
        try:  # first, since the original may change them
            rows = data if self.has_rows and isinstance(data, list) else [_Ready(data)]
            samples = list(map(dumps, rows))
        except Exception as reason:
            error = repr(reason)
        with Watcher(functools.partial(keep, draws), Record()):
            batch = self.original(data)
        return _Fetched(batch, samples, dumps(draws), dist_world.get_worker_info().id, error)


class _Ready(NamedTuple):
    """What a dataset gave that is a whole batch already."""

    data: Any


class _Open(NamedTuple):
    key: PassKey
    loader: Any
    asked: list[list[int]]  # of the sampler, ahead of the batches


class Loaders:
    """`on_batch` is called around each fetch, with whether that is over."""

    def __init__(self, session: Session, on_batch: Callable[[bool], None]) -> None:
        self._session, self._on_batch = session, on_batch
        self._counts = Counter[tuple[str, str]]()
        self._epochs_set: set[int] = set()
        self._unfinished: dict[PassKey, tuple[_Open, Iterator[Any]]] = {}
        base = dataloader._BaseDataLoaderIter
        wrap(base, "__init__", self._init)
        wrap(base, "_reset", self._reset)
        wrap(base, "_next_index", self._next_index)
        wrap(base, "__next__", self._next)
        wrap(DataLoader, "__iter__", self._iter)
        wrap(DataLoader, "__len__", self._len)
        wrap(DistributedSampler, "set_epoch", self._set_epoch)

    def _iter(self, original: Any, loader: Any) -> Any:
        with _loaders_own():
            return original(loader)

    def _init(self, original: Any, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        self._begin(iterator, loader)
        iterator._collate_fn = _Collate(iterator._collate_fn, loader.batch_sampler is not None)

    def _reset(self, original: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._begin(iterator, loader)
        original(iterator, loader, first_iter)

    def _begin(self, iterator: Any, loader: Any) -> None:
        iterator._dist_compare = None
        if not torch.is_grad_enabled():  # it evaluates
            return
        *_, dataset = _chain(loader.dataset, "dataset")
        place = script_line(), type(dataset).__name__
        key = *place, self._counts[place]
        self._counts[place] += 1
        is_map = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        made = Pass(is_map, _kind(loader), _length(loader) if is_map else None)
        for sampler in _chain(loader, "batch_sampler", "sampler"):
            has_epochs = hasattr(sampler, "set_epoch") and sampler is not loader
            made.may_shuffle |= has_epochs or isinstance(sampler, RandomSampler)
            made.has_replacement |= getattr(sampler, "replacement", False) is True
        self._session.record.passes[key], self._session.has_begun = made, True
        iterator._dist_compare = _Open(key, loader, [])

    def _set_epoch(self, original: Any, sampler: Any, *args: Any, **kwargs: Any) -> Any:
        self._epochs_set.add(id(sampler))
        return original(sampler, *args, **kwargs)

    def _len(self, original: Any, loader: Any) -> Any:
        """An epoch of joined batches is as long as on the ranks."""
        session = self._session
        if session.run.rounds is not None and (kind := _kind(loader)):
            theirs = session.recorded[0].passes
            known = [
                key
                for key in session.run.rounds
                if theirs.get(key, Pass(False, None, 0)).loader == kind
            ]
            joins = all(len(r) > 1 for key in known for r in session.run.rounds[key][:1])
            if joins and len(lengths := {theirs[key].length for key in known} - {None}) == 1:
                return lengths.pop()
        return original(loader)

    def _next_index(self, original: Any, iterator: Any) -> Any:
        index = original(iterator)
        if opened := iterator._dist_compare:
            opened.asked.append(_indices(index))
        return index

    def _next(self, original: Any, iterator: Any) -> Any:
        opened, rounds = iterator._dist_compare, self._session.run.rounds or {}
        if opened is None:
            with _loaders_own():
                return original(iterator).batch
        own = self._session.record.passes[opened.key]
        self._unfinished[opened.key] = opened, iterator._sampler_iter
        self._on_batch(False)
        try:
            with _loaders_own():
                if opened.key in rounds:
                    return self._replay(opened, own, iterator._collate_fn.original)
                return self._record(opened, own, original(iterator))
        except StopIteration:
            own.has_ended = True
            self._finish(opened.key)
            raise
        finally:
            self._on_batch(True)

    def _record(self, opened: _Open, own: Pass, fetched: _Fetched) -> Any:
        session, number = self._session, len(own.batches)
        if fetched.error:
            session.give_up(
                f"The samples of the loader at {opened.key[0]} cannot be pickled: {fetched.error}. "
                "Return tensors, arrays, or instances of classes at the top of a module."
            )
        own.batches.append(Batch(list(map(digest, fetched.samples)), fetched.worker))
        if not session.recorded:
            data = pickle.dumps((fetched.samples, fetched.draws))
            session.require_room(len(data))
            keys = list(session.record.passes)
            samples_path(session.run.folder, session.rank, opened.key, number, keys).write_bytes(
                data
            )
        return fetched.batch

    def _replay(self, opened: _Open, own: Pass, collate: Callable[[Any], Any]) -> Any:
        run, key, number = self._session.run, opened.key, len(own.batches)
        assert run.rounds is not None
        if number >= len(run.rounds[key]):
            if all(
                r.passes[key].has_ended
                for r in self._session.recorded
                if key in r.passes and r.passes[key].batches
            ):
                raise StopIteration
            self._session.give_up(OUT_OF_BATCHES)
        samples, draws = self._read(key, number)
        if (key, number) in (together := run.redealt):
            parts = [self._read(*each)[0] for each in together]
            pool, at = list(itertools.chain(*parts)), together.index((key, number))
            pool = [sample for start in range(len(parts)) for sample in pool[start :: len(parts)]]
            samples = pool[sum(map(len, parts[:at])) :][: len(samples)]
        own.batches.append(Batch(list(map(digest, samples)), 0))
        data: Any = list(map(pickle.loads, samples))
        if data and isinstance(data[0], _Ready):
            data = _concatenate([each.data for each in data])
        with Watcher(Replayer([draws], self._session.record, False), Record()):
            return collate(data)

    def _read(self, key: PassKey, number: int) -> tuple[list[bytes], list[Draws]]:
        run, samples, draws = self._session.run, [], []
        assert run.rounds is not None
        for rank, batch in run.rounds[key][number][:: -1 if run.is_perturbed else 1]:
            keys = list(self._session.recorded[rank].passes)
            some, drawn = pickle.loads(
                samples_path(run.folder, rank, key, batch, keys).read_bytes()
            )
            samples += some
            draws.append(pickle.loads(drawn))
        return samples, draws

    def finish(self) -> None:
        """Read the rest of each sampler's order, which shows repeats that no step has reached."""
        for key in list(self._unfinished):
            self._finish(key)

    def _finish(self, key: PassKey) -> None:
        opened, sampler = self._unfinished.pop(key)
        own = self._session.record.passes[key]
        if not own.is_map:
            return
        # Only now, since a trainer may begin the pass first.
        own.lacks_set_epoch = any(
            isinstance(each, DistributedSampler)
            and each.shuffle
            and id(each) not in self._epochs_set
            for each in _chain(opened.loader, "batch_sampler", "sampler")
        )
        own.order, count = list(opened.asked), 0
        with contextlib.suppress(Exception), _loaders_own(), _with_one_seed():
            dataset, own.subset = _whole_dataset(opened.loader.dataset)
            rows = [dataset[at] for at in (0, len(dataset) // 2, len(dataset) - 1)]
            own.probe = digest(dumps((len(dataset), rows)))
            for index in sampler:
                own.order.append(_indices(index))
                if (count := count + len(own.order[-1]) + 1) > _LONGEST_ORDER:
                    return
            own.is_order_whole = True


@contextlib.contextmanager
def _loaders_own() -> Iterator[None]:
    with_gradients = torch.is_grad_enabled()
    with unwatched(), torch.set_grad_enabled(with_gradients):
        yield


@contextlib.contextmanager
def _with_one_seed() -> Iterator[None]:
    """So that each rank would augment a sample alike. The script's generators stay as they are."""
    numpy = sys.modules.get("numpy.random")
    python, theirs, ours = random.getstate(), numpy and numpy.get_state(), torch.get_rng_state()
    random.seed(0)
    torch.default_generator.manual_seed(0)
    if numpy:
        numpy.seed(0)
    try:
        yield
    finally:
        random.setstate(python)
        torch.set_rng_state(ours)
        if numpy:
            numpy.set_state(theirs)


def _chain(start: Any, *attributes: str) -> Iterator[Any]:
    """A dataset or a sampler, and those that it wraps."""
    for _ in range(8):
        yield start
        inner = [getattr(start, name, None) for name in attributes]
        if (start := next((each for each in inner if each is not None), None)) is None:
            return


def _whole_dataset(dataset: Any) -> tuple[Any, dict[int, int]]:
    """What a Subset was taken from, and its indices there. Each rank may have taken another."""
    if type(dataset) is not Subset or len(dataset) > _LONGEST_ORDER:
        return dataset, {}
    whole, outer = _whole_dataset(dataset.dataset)
    indices = [outer.get(at, at) for at in map(int, dataset.indices)]
    return (whole, dict(enumerate(indices))) if len({*indices}) == len(indices) else (dataset, {})


def _kind(loader: Any) -> tuple[str, int] | None:
    length = _length(loader.dataset)
    return None if length is None else (type(loader.dataset).__name__, length)


def _length(x: object) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(x) if isinstance(x, Sized) else None
    return None


def _indices(index: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        return list(map(operator.index, index if _length(index) is not None else [index]))
    return []


def _concatenate(batches: list[Any]) -> Any:
    """Batches that a dataset has made itself, joined along their first dim."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: _concatenate([each[key] for each in batches]) for key in first}
    if isinstance(first, torch.Tensor):
        return torch.cat(batches)
    if hasattr(first, "ndim"):
        return sys.modules["numpy"].concatenate(batches)
    if isinstance(first, tuple) or any(hasattr(each, "ndim") for each in first):
        columns = [_concatenate(list(column)) for column in zip(*batches, strict=True)]
        return getattr(first, "_make", type(first))(columns)
    return list(itertools.chain(*batches))
