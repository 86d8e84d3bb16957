"""Accelerate on three ranks, against one process."""

import pytest
from one_process import (
    SIZE,
    all_read,
    assert_matches,
    example_line,
    steps,
    train_tagger,
    train_towers,
)
from trainer_runs import DEADLINE, launch

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(DEADLINE + 20)]
RANKS = 3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch("accelerate_scenarios.py", RANKS, tmp_path_factory.mktemp("accelerate"))


def test_the_example_prints_the_result_of_one_process_once(runs):
    assert runs["example"] == [example_line() + "\n", "", ""]


def test_init_describes_the_group_and_leaves_it(runs):
    assert runs["init"] == [(RANKS, True)] * RANKS


def test_clip_loss_with_batch_norm_and_exact_evaluation(runs):
    assert_matches(runs["clip"], train_towers(steps()), "batch_losses", "similarity")


def test_accumulation_runs_on_into_the_next_epoch(runs):
    expected = train_towers(steps(accumulate=2, across_epochs=True))
    assert_matches(runs["clip, accumulated"], expected, "batch_losses", "similarity")


def test_global_mean(runs):
    assert_matches(runs["tokens"], train_tagger(steps()), "batch_losses")


def test_accumulation_averages_the_micro_batches_global_means(runs):
    expected = train_tagger(steps(accumulate=2, across_epochs=True))
    assert_matches(runs["tokens, accumulated"], expected, "batch_losses")


def test_micro_batches_left_after_the_last_epoch_make_no_step(runs):
    *full, _ = steps(accumulate=3, across_epochs=True)
    assert_matches(runs["tokens, one left over"], train_tagger(full))


def test_each_index_comes_once_in_each_epoch(runs):
    assert all_read(runs["clip"]) == sorted([*range(SIZE)] * 2)


@pytest.mark.parametrize("ours", ["Sampler", "BatchSampler", "shard", "shard in a worker"])
def test_our_samplers_and_streams_refuse_a_prepared_loader(runs, ours):
    assert all("out of Accelerate's prepare" in text for text in runs[ours])


def test_a_stream_that_is_not_prepared_gives_each_item_once(runs):
    assert all_read(runs["shard, not prepared"]) == list(range(SIZE))


def test_a_prepared_loader_repeats_samples_to_fill_the_last_batches(runs):
    assert all_read(runs["their sampler"]) == sorted([*range(SIZE), *range(48 - SIZE)])


def test_all_gather_samples_removes_the_repeats(runs):
    assert runs["their sampler, gathered"] == [[10 * index for index in range(SIZE)]] * RANKS


def test_a_prepared_scheduler_steps_once_for_each_rank(runs):
    assert runs["prepared scheduler"] == [2 * RANKS] * RANKS
    assert runs["plain scheduler"] == [2] * RANKS
