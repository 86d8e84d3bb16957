"""A container comes back whole, with nothing left of this rank's own values, or is refused."""

import collections
import dataclasses
import functools
import gc
import sys
import types

import pytest
import torch
from random_values import Table
from torch.testing import assert_close
from torch.utils import _pytree

import dist_collectives as dc
from dist_collectives.lowlevel import flatten
from in_memory import in_memory
from programs import run_in_a_group


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Labelled(tuple):
    """Its constructor takes something else than its items."""

    def __new__(cls, label, *, items):
        self = super().__new__(cls, items)
        self.label = label
        return self


class Sealed(dict):
    def __init__(self, a, b):
        super().__init__(a=a, b=b)

    def __setitem__(self, key, value):
        raise TypeError("immutable")


class Dotted(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, unit, a):
        super().__init__(a=a)
        self.unit, self.a = unit, a


class Row(collections.abc.Sequence):
    __slots__ = ("_items", "total")

    def __init__(self, *items):
        self._items, self.total = items, sum(items)

    def __getitem__(self, index):
        return self._items[index]

    def __len__(self):
        return len(self._items)


@dataclasses.dataclass
class Derived:
    x: torch.Tensor

    def __post_init__(self):
        self.doubled, self.rows = 2 * self.x, len(self.x)

    @functools.cached_property
    def total(self):
        return self.x.sum()


class Scaled:
    def __init__(self, x, scale):
        self.x, self.scale = x, scale


_pytree.register_pytree_node(Scaled, lambda s: ([s.x], s.scale), lambda xs, c: Scaled(*xs, c))

MAKERS = [
    lambda v: Point(v, 2 * v),
    lambda v: Labelled("name", items=[v]),
    lambda v: Sealed(v, 2 * v),
    lambda v: Dotted(a=v, b=Dotted(c=v)),
    lambda v: Mirrored("ms", v),
    lambda v: Row(v, v),
    lambda v: Derived(v),
    lambda v: Scaled(v, 0.5),
    lambda v: Table({"b": v, "a": [v]}),
    lambda v: types.MappingProxyType({"a": v}),
    lambda v: collections.ChainMap({"a": v}),
    lambda v: collections.Counter(a=v),
    lambda v: collections.UserDict(a=v),
    lambda v: collections.UserList([v]),
    lambda v: collections.deque([v], maxlen=4),
]


def assert_whole(got, expected):
    assert type(got) is type(expected)
    assert_close(flatten(got), flatten(expected))
    assert getattr(got, "__dict__", {}).keys() == getattr(expected, "__dict__", {}).keys()
    for name in ("a", "doubled", "rows", "total", "scale", "unit", "label", "maxlen"):
        mine, wanted = getattr(got, name, None), getattr(expected, name, None)
        if not callable(wanted):
            assert torch.equal(mine, wanted) if torch.is_tensor(wanted) else mine == wanted


@pytest.mark.parametrize("make", MAKERS)
def test_the_result_is_what_the_class_makes_of_the_combined_values(make):
    parts = [torch.tensor([1.0, 2.0]) * 10**rank for rank in range(3)]

    def body(group):
        rank = group.rank()
        x = make(parts[rank])
        getattr(x, "total", None)  # fills a cache
        assert_whole(dc.all_reduce(x, group=group), make(sum(parts)))
        assert_whole(dc.all_reduce(x if rank else None, group=group), make(sum(parts[1:])))
        assert_whole(dc.all_gather(x, group=group), make(torch.cat(parts)))
        assert_whole(dc.ring_shift(x, group=group), make(parts[rank - 1]))
        assert_whole(dc.broadcast(None if rank else x, group=group), make(parts[0]))
        assert_whole(dc.all_gather_list(x if rank else 5, group=group)[2], make(parts[2]))
        assert_close(flatten(x), flatten(make(parts[rank])))

    in_memory(3, body)


def test_state_beside_the_items_must_agree_or_is_refused():
    def body(group):
        rank, x = group.rank(), torch.ones(2)
        for mine, shown in [(Mirrored(f"u{rank}", x), "unit='u1'"), (Scaled(x, rank), "context=1")]:
            with pytest.raises(dc.MismatchError, match=shown):
                dc.all_reduce(mine, group=group)
        assert [s.scale for s in dc.all_gather_list(Scaled(x, rank), group=group)] == [0, 1]
        tagged = Derived(x)
        tagged.doubled = x * (3 + rank)
        for mine in (tagged, Mirrored(x * rank, x), Scaled(x, x)):
            for call in (dc.all_reduce, dc.all_gather, dc.broadcast, dc.all_gather_list):
                with pytest.raises(dc.ArgumentError, match=r"cannot be rebuilt.*plain dict"):
                    call(mine, group=group)
        with pytest.raises(dc.MismatchError, match="cannot be rebuilt"):
            dc.all_reduce(tagged if rank else Derived(x), group=group)
        with pytest.raises(dc.ArgumentError, match="a rank that passed None"):
            dc.broadcast(None if rank else Scaled(x, torch.float16), group=group)
        with pytest.raises(dc.ArgumentError, match="A Row cannot be rebuilt"):
            dc.all_gather(Row(1, 2), group=group)  # its constructor cannot add up lists
        return dc.all_reduce(rank, group=group)

    assert in_memory(2, body) == [1, 1]


def test_a_constructor_that_works_in_place_changes_neither_input_nor_result():
    @dataclasses.dataclass
    class Shifted:
        x: torch.Tensor

        def __post_init__(self):
            self.x += 1
            self.name = "shifted"

    def body(group):
        mine = Shifted(torch.zeros(()))
        total = dc.all_reduce(mine, group=group)
        return mine.x.item(), total.x.item(), total.name

    assert in_memory(3, body) == [(1, 3, "shifted")] * 3


def test_a_state_dict_keeps_its_metadata_and_pairs_with_a_plain_dict():
    state = torch.nn.BatchNorm1d(2).state_dict()

    def body(group):
        got = dc.broadcast([state, dict(state), None][group.rank()], group=group)
        assert_close(got, state)
        return getattr(got, "_metadata", None)

    assert in_memory(3, body) == [state._metadata, None, state._metadata]


def test_a_container_that_makes_its_items_anew_is_not_reduced_in_place():
    class Copying(Table):
        def __getitem__(self, key):
            return super().__getitem__(key).clone()

    with pytest.raises(dc.ArgumentError, match="made anew"):
        dc.all_reduce_(Copying({"a": torch.ones(1)}))


def test_keys_that_print_alike_are_refused():
    class Key:
        def __repr__(self):
            return "Key"

    one, other = Key(), Key()

    def body(group):
        x = {one: 1, other: 10} if group.rank() else {other: 10, one: 1}
        with pytest.raises(dc.ArgumentError, match="several keys that print as Key"):
            dc.all_reduce(x, group=group)
        with pytest.raises(dc.MismatchError):
            dc.all_reduce({[1, "1"][group.rank()]: 1}, group=group)
        return dc.all_reduce({one: 1}, group=group)

    assert in_memory(2, body) == [{one: 2}] * 2


@pytest.mark.slow
def test_set_keys_match_whatever_the_hash_seed(tmp_path):
    program = """
import dist_collectives as dc

keys = [frozenset("abcdef"), frozenset("abcxyz"), ("pair", frozenset("klmn"))]
total = dc.all_reduce({key: 10**i for i, key in enumerate(keys)})
print([total[key] for key in keys], list(keys[0]))
dist.destroy_process_group()
"""
    outputs = run_in_a_group(program, [{"PYTHONHASHSEED": seed} for seed in "12"], tmp_path)
    assert outputs[0] != outputs[1]
    assert all("[2, 20, 200]" in output for output in outputs)


def nested(depth, wrap):
    return functools.reduce(lambda x, _: wrap(x), range(depth), 1)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: Table({"a": x})])
def test_the_depth_has_a_limit(wrap):
    circular = [0, 0]
    circular[:] = wrap(circular), circular

    def body(group):
        for x in (nested(201, wrap), nested(5000, lambda x: [x]), circular):
            for call in (dc.all_reduce, dc.broadcast, dc.all_reduce_, dc.all_gather_list):
                with pytest.raises(dc.ArgumentError, match="more than 200 deep, or holds itself"):
                    call(x, group=group)
        mine = nested(200, wrap) if group.rank() else None
        results = dc.all_reduce(mine, group=group), dc.broadcast(mine, group_src=1, group=group)
        return list(map(flatten, results))

    assert in_memory(2, body) == [[[1], [1]]] * 2


@pytest.mark.slow
def test_caches_are_bounded_by_size():
    def blocks_after(steps):
        def body(group):
            for step in steps:
                x = dict.fromkeys([f"{step}/{i}" for i in range(2000 + step)], torch.ones(()))
                dc.all_reduce(x, group=group)

        in_memory(2, body)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after([0])
    # Without a bound, there would be several objects for each of the 120,000 keys.
    assert blocks_after(range(1, 61)) - before < 150_000


@pytest.mark.parametrize("name", ["_metadata", "default_factory"])
def test_an_attribute_is_compared_whatever_its_name(name):
    @dataclasses.dataclass
    class Batch:
        x: int

    def body(group):
        for make in (Batch, lambda x: collections.OrderedDict(x=x)):
            mine = make(group.rank())
            setattr(mine, name, f"file {group.rank()}")
            with pytest.raises(dc.MismatchError, match="file 1"):
                dc.all_gather(mine, group=group)
            setattr(mine, name, "one file")
            assert getattr(dc.all_gather(mine, group=group), name) == "one file"

    in_memory(3, body)
