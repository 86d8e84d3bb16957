"""The samplers' states, alone and in torchdata's StatefulDataLoader."""

import copy
import itertools
import json

import pytest

from dist_world import BatchSampler, Sampler, WorldInfo


def on_all(size, make):
    return [make(WorldInfo(rank, size)) for rank in range(size)]


@pytest.mark.parametrize(("length", "batch"), [(9, 4), (41, 10), (12, 3), (23, 5)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_after_any_step_the_rest_comes_once_on_any_world(length, batch, drop_last):
    def make(world):
        return BatchSampler(length, batch, shuffle=True, seed=5, drop_last=drop_last, world=world)

    one = make(WorldInfo(0, 1))
    one.set_epoch(2)
    order = [index for indices in one for index in indices]
    for before, after in itertools.product([1, 2, 3], repeat=2):
        first = on_all(before, make)
        for sampler in first:
            sampler.set_epoch(2)
        steps = [sum(slices, []) for slices in zip(*first, strict=True)]  # noqa: RUF017
        for taken in range(len(steps) + 1):
            (state,) = {json.dumps(sampler.state_dict(steps=taken)) for sampler in first}
            used, second = list(itertools.chain(*steps[:taken])), on_all(after, make)
            for sampler in second:
                sampler.load_state_dict(json.loads(state))
            if 0 < len(order) - len(used) < after:
                with pytest.raises(ValueError, match=f"skip={length} to set_epoch"):
                    iter(second[0])
            else:
                rest = [i for slices in zip(*second, strict=True) for each in slices for i in each]
                assert used + rest == order
        with pytest.raises(ValueError, match="beyond the end"):
            first[0].state_dict(steps=len(steps) + 1)


def test_a_state_that_does_not_fit_is_refused():
    state = Sampler(9, shuffle=True, seed=1).state_dict()
    assert state == {"version": 1, "length": 9, "shuffle": 1, "seed": 1, "epoch": 0, "skip": 0}
    sampler = Sampler(9, shuffle=True, seed=1)
    changes = {"length": "10 items", "seed": "seed=10", "version": "Upgrade", "skip": "beyond"}
    for key, message in changes.items():
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(state | {"epoch": 3, key: 10})
    with pytest.raises(ValueError, match="lacks version"):
        sampler.load_state_dict({"yielded": 3})
    assert sampler.state_dict() == state


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("batched", "workers"), [(True, 0), (False, 0), (True, 1), (False, 1)])
def test_a_stateful_data_loader_resumes_on_another_world(batched, workers):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")

    def make(world):
        if batched:
            sampler = BatchSampler(15, 6, shuffle=True, world=world)
            options = {"batch_sampler": sampler}
        else:
            sampler = Sampler(15, shuffle=True, world=world)
            options = {"sampler": sampler, "batch_size": 6 // world.world_size}
        loader = torchdata.StatefulDataLoader(
            range(15), collate_fn=list, num_workers=workers, **options
        )
        return sampler, loader

    def resumed(state, epoch=None):
        seen = []
        for sampler, loader in on_all(3, make):
            loader.load_state_dict(copy.deepcopy(state))
            if epoch is not None:
                sampler.set_epoch(epoch)
            seen.append(list(loader))
        return [sorted(itertools.chain(*step)) for step in zip(*seen, strict=True)]

    def unbroken(epoch):
        sampler, loader = make(WorldInfo(0, 1))
        sampler.set_epoch(epoch)
        return list(map(sorted, loader))

    sampler, loader = make(WorldInfo(1, 2))
    sampler.set_epoch(1)
    states, due = [loader.state_dict() for _ in loader], unbroken(1)
    assert [resumed(state) for state in states] == [due[1:], due[2:], []]
    assert resumed(states[0], epoch=1) == due[1:]
    assert resumed(loader.state_dict(), epoch=2) == unbroken(2)  # saved between two epochs

    def train(first_epoch, state=None):
        """The manual's loop. It gives each step's epoch, batch and state."""
        sampler, loader = make(WorldInfo(1, 2))
        if state:
            loader.load_state_dict(copy.deepcopy(state))
        steps = []
        for epoch in range(first_epoch, 3):
            sampler.set_epoch(epoch)
            steps += [(epoch, batch, loader.state_dict()) for batch in loader]
        return steps

    steps = train(0)
    for done, (epoch, _, state) in enumerate(steps[:6], start=1):
        assert [step[:2] for step in train(epoch, state)] == [step[:2] for step in steps[done:]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("length", "drop_last"), [(13, False), (15, True)])
def test_a_finished_loader_goes_on_to_the_chosen_epoch(length, drop_last):
    """Its workers' last state is short of the end, on a rank with fewer items or with drop_last."""
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        sampler = Sampler(length, shuffle=True, world=WorldInfo(1, 2))
        options = {"sampler": sampler, "num_workers": 1, "drop_last": drop_last}
        return sampler, torchdata.StatefulDataLoader(range(length), 2, collate_fn=list, **options)

    (sampler, loader), (new_sampler, resumed) = make(), make()
    first = list(loader)
    resumed.load_state_dict(loader.state_dict())
    sampler.set_epoch(1)
    new_sampler.set_epoch(1)
    assert list(resumed) == list(loader) != first
